// Joins the controls to the actions, and draws the session that the URL's fragment names.

import { answer, dismissUndo, resume, stop, tryUndos } from "./actions.js";
import { addressOf, readAddress } from "./address.js";
import { json, now } from "./api.js";
import { activityOf, draftsOf, messagesOf } from "./chat.js";
import { findLostMessage, moveDraftTo, openDraft, sendDraft } from "./composer.js";
import { confirm } from "./confirm.js";
import { loadConversations, pollConversations, showConversations } from "./conversations.js";
import { byId, h, show } from "./dom.js";
import { nameOfEffect } from "./effects.js";
import { checkGuards } from "./guard.js";
import { showInspector, showTimelineOf } from "./inspector.js";
import { canBeExact } from "./json.js";
import { literal } from "./literal.js";
import { fetchMedia, forgetMedia } from "./media.js";
import { showPane } from "./panes.js";
import { report } from "./problems.js";
import { answerCard, explainTyped, questionsOf } from "./questions.js";
import { Session } from "./session.js";
import { isBusy, isLive, isResting, isUnderWay, statusOf } from "./status.js";
import { badge, clip, inFull } from "./text.js";

const UNATTENDED = "trioagent unattended";
const FRAME = 100;
const LONGEST_PAUSE = 300;
const LOST_MESSAGE_POLL = 2000;
const PROMPTS = {
  waiting: "Answer above, or stop the run, to send another message",
  asleep: "The run is asleep. Stop it to send another message",
};

let session = null;
// The turns that the controls were last drawn for. A press acts on those, whatever has come since.
let drawn = {};
let pagesOfTurns = 1;
// Where the chat is to scroll once it has been drawn: "end", "chosen", or null to leave it.
let scrollTo = null;
// What the person has chosen for a run at rest, in place of its own setting.
let unattendedFor = null;
let isDrawDue = false;
let isAllDue = false;
let isDrawing = false;

// Following the address.

function open() {
  const address = readAddress();
  if (session && address.session && address.session === session.id && address.user === session.user) {
    session.choose(address.run);
  } else {
    session?.close();
    forgetMedia();
    report("action", null);
    report("session", null);
    session = address.session || address.run ? new Session(address, redraw, reportOfSession) : null;
    openDraft(address);
    pagesOfTurns = 1;
  }
  scrollTo = address.run ? "chosen" : "end";
  // The controls of the last session must not stay on show through a pause between drawings.
  isAllDue = true;
  drawFrame();
}

function reportOfSession(error) {
  report("session", error);
  const { run, session: named } = readAddress();
  if (error || named || !run) return;
  // The address named only a run, and its session is known now.
  history.replaceState(null, "", addressOf({ session_id: session.id, user: session.user }, session.chosenId));
  moveDraftTo(session);
}

/** Show the session of a run that this tab has just started. */
function goTo(record) {
  if (!record) return;
  if (location.hash !== addressOf(record)) history.pushState(null, "", addressOf(record));
  open();
  loadConversations();
}

// Drawing.

function redraw(all = true) {
  isAllDue ||= all;
  isDrawDue = true;
  if (!isDrawing) keepDrawing();
}

/** Drawing gets about a quarter of the time at most, so that typing stays smooth under any stream. */
async function keepDrawing() {
  const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
  isDrawing = true;
  try {
    while (isDrawDue) {
      await new Promise(requestAnimationFrame);
      const began = performance.now();
      drawFrame();
      // The browser paints before any timer fires, and in a long answer that is most of the cost.
      await pause(0);
      await pause(Math.min(3 * (performance.now() - began), LONGEST_PAUSE));
    }
  } finally {
    isDrawing = false;
  }
}

function isAtEnd() {
  const { scrollHeight, scrollTop, clientHeight } = byId("scroller");
  return scrollHeight - scrollTop - clientHeight < 40;
}

/** Keep the end of the chat in view when an error, a pane or a long draft takes some of its room. */
function stayAtEnd(scroller) {
  let wasAtEnd = true;
  scroller.onscroll = () => (wasAtEnd = isAtEnd());
  new ResizeObserver(() => wasAtEnd && !scrollTo && scroller.scrollTo(0, scroller.scrollHeight)).observe(scroller);
}

function drawFrame() {
  const scroller = byId("scroller");
  const wasAtEnd = isAtEnd();
  const all = isAllDue;
  isDrawDue = isAllDue = false;
  if (all) draw();
  show(byId("drafts"), draftsOf(session));
  drawActivity();
  const chosen = scrollTo === "chosen" && scroller.querySelector(".turn[aria-current]");
  if (chosen) chosen.scrollIntoView({ block: "nearest" });
  else if (wasAtEnd || scrollTo) scroller.scrollTop = scroller.scrollHeight;
  if (session?.isLoaded) scrollTo = null;
  checkGuards();
}

function draw() {
  const focused = document.activeElement;
  const { current, chosen, turns = [] } = session ?? {};
  const record = current?.record;
  const status = record && statusOf(record);
  drawn = { record, chosen };
  byId("stop").disabled = !isLive(record) && !isResting(record);
  byId("detach").disabled = !["queued", "running"].includes(record?.status);
  byId("resume").disabled = !isResting(record) || record.status === "waiting";
  byId("resume").dataset.guard = `${record?.id} ${record?.started_at} ${status}`;
  byId("send").disabled = isBusy(record);
  byId("message").placeholder = PROMPTS[status] ?? "Write a message, then press Enter";
  // The choice is sent when a run starts or resumes, and cannot be changed under it.
  byId("unattended").disabled = isUnderWay(record);
  byId("unattended").checked = isUnattended(record);

  const opening = turns.flatMap(({ events }) => events.slice(0, 1)).find(({ type }) => type === "UserMessage");
  show(byId("title"), clip(opening?.text || session?.id || (session ? "" : "New chat"), 200));
  show(byId("session"), record && [h("bdi", {}, record.user), " · ", h("bdi", {}, record.session_id)]);
  show(byId("status"), record && badge(status));
  show(byId("messages"), messagesOf(session, pagesOfTurns));
  show(byId("questions"), questionsOf(current));
  showInspector(session);
  showConversations(session);
  if (focused.disabled || !focused.isConnected) keepFocus(focused);
}

const drawActivity = () => show(byId("activity"), activityOf(session?.current, session?.drafts, now()));

/** An unfinished run has a setting of its own. Otherwise the box is for the next run. */
function isUnattended(record) {
  if (!isLive(record) && !isResting(record)) return localStorage.getItem(UNATTENDED) === "true";
  return isResting(record) && unattendedFor?.id === record.id ? unattendedFor.checked : !record.linger;
}

/** Move the focus off a control that has gone. It never lands on a button that answers a question. */
function keepFocus(from) {
  const pair = { detach: byId("resume"), resume: byId("detach") }[from.id];
  const card = from.closest(".question") && byId("questions").querySelector(".question");
  (pair && !pair.disabled ? pair : card || byId("message")).focus({ preventScroll: true });
}

function animate() {
  const began = performance.now();
  if (!document.hidden) {
    if (isBusy(session?.chosen?.record)) showTimelineOf(session.chosen);
    drawActivity();
  }
  setTimeout(animate, Math.max(isLive(session?.chosen?.record) ? FRAME : 10 * FRAME, 10 * (performance.now() - began)));
}

// Acting.

/** Do something for the person. `what` names it in an error, as in "Your message". */
async function act(what, action) {
  report("action", null);
  try {
    await action();
  } catch (error) {
    report("action", error, `${what} ${error.isLost ? "may not have arrived" : "did not go through"}.`);
  }
  redraw();
  session?.refresh();
  loadConversations();
}

const unattended = () => byId("unattended").checked;

async function lookForLostMessage() {
  // If the server cannot be reached, the polls say so.
  goTo(await findLostMessage().catch(() => null));
  setTimeout(lookForLostMessage, LOST_MESSAGE_POLL);
}

function stopRun() {
  const { record } = drawn;
  if (!byId("stop").disabled) act("The stop", () => stop(record.id, "abort", "stopped from the page"));
}

async function dismiss(key) {
  const { record, tree } = drawn.chosen;
  const effect = tree.flatMap((run) => run.record.effects).find((each) => each.key === key);
  const body = [
    h("pre", {}, literal(`${nameOfEffect(effect)} ${inFull(effect.args)}`)),
    "Nothing will try this undo again, and the effect may stand.",
  ];
  if (await confirm("Give up this undo?", body, "Give it up")) act("The dismissal", () => dismissUndo(record.id, key));
}

function joinControls() {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (byId("message").value.trim()) act("Your message", async () => goTo(await sendDraft(session, unattended())));
  };
  byId("questions").onsubmit = (event) => {
    event.preventDefault();
    act("Your answer", () => answerCard(event.target, event.submitter, ({ record }, given) => {
      redraw();
      return answer(record, given, unattended());
    }));
  };
  byId("questions").oninput = ({ target }) => explainTyped(target);
  // Enter after a reason declines.
  byId("questions").onkeydown = (event) => {
    const { name, form, value } = event.target;
    if (event.key !== "Enter" || name !== "reason" || event.isComposing) return;
    event.preventDefault();
    if (value) form.elements.decline.click();
  };
  document.querySelector("main").onclick = ({ target }) => {
    if (target.dataset.media) act("The download", () => fetchMedia(target));
    if ("inspect" in target.dataset) showPane("inspector");
    if (target.id === "earlier") showEarlierTurns();
  };
  byId("timeline").addEventListener("toggle", () => redraw(), true);
  byId("try-undos").onclick = () => act("The undo", async () => {
    const { runs } = await tryUndos(drawn.chosen.record.id);
    if (runs.length) throw new Error("It is still due, and the server keeps trying it.");
  });
  byId("effects").onclick = ({ target }) => {
    if (target.matches("button")) dismiss(target.value);
  };
  byId("stop").onclick = ({ detail }) => detail > 1 || stopRun();
  byId("detach").onclick = () => act("The pause", () => stop(drawn.record.id, "detach", "paused from the page"));
  byId("resume").onclick = () => act("The resume", () => resume(drawn.record, unattended()));
  byId("latest").onclick = () => (location.hash = addressOf(drawn.record));
  byId("new").onclick = (event) => {
    event.preventDefault();
    history.pushState(null, "", "#");
    open();
    showPane("chat");
    byId("message").focus();
  };
  byId("unattended").onchange = ({ target: { checked } }) => {
    if (isResting(drawn.record)) unattendedFor = { id: drawn.record.id, checked };
    else localStorage.setItem(UNATTENDED, checked);
  };
  addEventListener("keydown", (event) => {
    if (event.key !== "." || !(event.ctrlKey || event.metaKey) || document.querySelector("dialog[open]")) return;
    event.preventDefault();
    if (!event.repeat) stopRun();
  });
  addEventListener("panes", () => redraw());
  addEventListener("hashchange", open);
  document.addEventListener("visibilitychange", () => document.hidden || session?.refresh());
  // A page that is kept for the Back button keeps its stream, which would count as a follower.
  addEventListener("pagehide", () => {
    session?.close();
    session = null;
  });
  addEventListener("pageshow", (event) => event.persisted && open());
}

function showEarlierTurns() {
  const scroller = byId("scroller");
  const fromEnd = scroller.scrollHeight - scroller.scrollTop;
  pagesOfTurns += 1;
  draw();
  scroller.scrollTop = scroller.scrollHeight - fromEnd;
}

if (canBeExact) {
  json("health").then(({ app }) => {
    show(byId("app"), app);
    if (app) document.title = `${app} · trioagent`;
  }, () => {});
  joinControls();
  stayAtEnd(byId("scroller"));
  byId("unattended").checked = isUnattended(null);
  open();
  pollConversations();
  lookForLostMessage();
  animate();
} else {
  byId("problem").textContent = "This browser would round long numbers, such as those of accounts. Update it to use this page.";
}
