// Joins the controls to the actions, and draws the run that the URL's fragment names.

import { answer, dismissUndo, resume, start, stop, tryUndos } from "./actions.js";
import { json, now } from "./api.js";
import { draftsOf, messagesOf, questionsOf } from "./chat.js";
import { byId, show } from "./dom.js";
import { effectsOf, isDue } from "./effects.js";
import { fetchMedia, forgetMedia } from "./media.js";
import { tokensOf } from "./replies.js";
import { rowsOf } from "./rows.js";
import { linkTo, loadRuns, showRuns } from "./runs.js";
import { badge, count, facts, hint, statusOf } from "./text.js";
import { showTimeline } from "./timeline.js";
import { Watch, canResume, isLive } from "./watch.js";

const UNATTENDED = "trioagent unattended";
const LIST_POLL = 3000;
const FRAME = 100;

const problems = { action: null, watch: null, list: null };
let watch = null;
let launching = false;
let frame = null;
let dirty = false;

function open() {
  watch?.close();
  forgetMedia();
  const id = new URLSearchParams(location.hash.slice(1)).get("run");
  watch = id ? new Watch(id, redraw, (error) => report("watch", error)) : null;
  report("action", null);
  report("watch", null);
  if (!watch) redraw();
}

function report(source, error) {
  problems[source] = error?.message;
  show(byId("problem"), Object.values(problems).find(Boolean));
  if (error) redraw();
}

function redraw(all = true) {
  dirty ||= all;
  frame ??= requestAnimationFrame(() => {
    const scroller = byId("scroller");
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    const all = dirty;
    [frame, dirty] = [null, false];
    if (all) draw();
    show(byId("drafts"), draftsOf(watch));
    if (atEnd) scroller.scrollTop = scroller.scrollHeight;
  });
}

function draw() {
  const record = watch?.record;
  const focused = document.activeElement;
  byId("stop").disabled = !isLive(record) && !canResume(record);
  byId("detach").disabled = !["queued", "running"].includes(record?.status);
  byId("resume").disabled = !canResume(record) || record.status === "waiting";
  byId("send").disabled = isLive(record) || record?.status === "waiting";
  // The choice is sent when a run starts or resumes, and cannot be changed under it.
  byId("unattended").disabled = isLive(record);
  show(byId("status"), record && badge(statusOf(record)));
  show(byId("messages"), messagesOf(watch));
  show(byId("questions"), questionsOf(watch));
  const effects = watch?.tree.flatMap((run) => run.record.effects) ?? [];
  byId("effects-section").hidden = !effects.length;
  byId("try-undos").hidden = !effects.some(isDue);
  show(byId("effects"), effectsOf(watch?.tree ?? []));
  show(byId("session"), record?.session_id);
  const state = Object.entries(watch?.session?.state ?? {});
  show(byId("state"), state.length ? facts(state) : hint("Nothing is stored."));
  show(byId("facts"), record && usageOf(watch));
  showRuns(record);
  drawTimeline();
  if (focused.disabled || !focused.isConnected) keepFocus(focused);
}

/** Move the focus off a control that has gone, to the one that is likely to be wanted next. */
function keepFocus(from) {
  const next = { detach: "resume", resume: "detach" }[from.id];
  byId(next && !byId(next).disabled ? next : "message").focus({ preventScroll: true });
}

function usageOf({ tree, record: { total_usage: total } }) {
  return [count(tree.length, "run"), count(total.model_calls, "model call"), tokensOf(total)].filter(Boolean).join(" · ");
}

function drawTimeline() {
  showTimeline(byId("timeline"), watch ? rowsOf(watch.tree, watch.id, now()) : []);
}

function animate() {
  const began = performance.now();
  if (isLive(watch?.record) && !document.hidden) drawTimeline();
  setTimeout(animate, Math.max(FRAME, 10 * (performance.now() - began)));
}

async function listRuns(options) {
  try {
    await loadRuns(options);
    showRuns(watch?.record);
    report("list", null);
  } catch (error) {
    report("list", error);
  }
}

async function pollRuns() {
  if (!document.hidden) await listRuns();
  setTimeout(pollRuns, LIST_POLL);
}

async function act(action) {
  report("action", null);
  try {
    await action();
  } catch (error) {
    report("action", error);
  }
  watch?.refresh();
  listRuns();
}

/** Do what sets a run going, but not twice for a double click. */
async function launch(action) {
  if (launching) return;
  launching = true;
  await act(() => action(byId("unattended").checked));
  launching = false;
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = byId("message").value;
  if (!text.trim() || byId("send").disabled || (watch && !watch.record && !problems.watch)) return;
  launch(async (unattended) => {
    const id = await start(text, watch?.record, unattended);
    if (byId("message").value === text) byId("message").value = "";
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
    location.hash = linkTo(id);
  });
};
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("questions").onsubmit = (event) => {
  event.preventDefault();
  const { dataset, elements } = event.target;
  const { value } = elements.answer ?? elements.reason;
  let given = { answers: { [dataset.id]: elements.answer ? parsed(value) : true } };
  if (event.submitter?.name === "decline") given = { declines: { [dataset.id]: value } };
  launch((unattended) => answer(watch.id, given, isLive(watch.record), unattended));
};
// Enter would press the form's first button, and so approve what the user is giving a reason against.
byId("questions").onkeydown = (event) => {
  const { name, form } = event.target;
  if (event.key !== "Enter" || name !== "reason" || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit(form.elements.decline);
};
byId("messages").onclick = ({ target }) => {
  if (target.dataset.media) act(() => fetchMedia(target).then(() => redraw()));
};
byId("try-undos").onclick = () => act(() => tryUndos(watch.id));
byId("effects").onclick = ({ target }) => {
  if (!target.matches("button") || !confirm("Nothing will try this undo again, and its effect may stand.")) return;
  act(() => dismissUndo(watch.id, target.value));
};
byId("stop").onclick = () => act(() => stop(watch.id, "abort", "stopped from the page"));
byId("detach").onclick = () => act(() => stop(watch.id, "detach", "paused from the page"));
byId("resume").onclick = () => launch((unattended) => resume(watch.id, unattended));
byId("older").onclick = () => listRuns({ older: true });
byId("new").onclick = (event) => {
  event.preventDefault();
  location.hash = "";
  byId("message").focus();
};
byId("unattended").checked = localStorage.getItem(UNATTENDED) === "true";
byId("unattended").onchange = (event) => localStorage.setItem(UNATTENDED, event.target.checked);
addEventListener("hashchange", open);
// A page that is kept for the Back button keeps its stream, which would count as a follower.
addEventListener("pagehide", () => watch?.close());
addEventListener("pageshow", (event) => event.persisted && open());

json("health").then(({ app }) => {
  show(byId("app"), app);
  if (app) document.title = `${app} · trioagent`;
}, () => {});
open();
pollRuns();
animate();
