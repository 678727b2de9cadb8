// The message box: a draft for each conversation, and sending it so that it starts one run.
//
// A draft gets the id of its run before it is first sent, and keeps it until the server has shown
// that run. So a message whose response was lost is never a second run, even after a reload.

import { findStarted, newRunId, start } from "./actions.js";
import { ROOT } from "./api.js";
import { confirm } from "./confirm.js";
import { byId } from "./dom.js";
import { report } from "./problems.js";
import { isBusy, isResting } from "./status.js";

const NEW_CHAT = "new";
const LOOKS_FOR_A_LOST_MESSAGE = 60;

const box = byId("message");
// By conversation: its `text`, and as `sent` the `id` and `text` of a message that may have arrived.
const drafts = new Map();
// By the id of a run, how much more often to ask whether it has begun.
const looksLeft = new Map();
let key = NEW_CHAT;
let isSending = false;

const keyOf = (id, user) => (id ? JSON.stringify([id, user]) : NEW_CHAT);
const storageKey = (key) => `trioagent draft ${ROOT.pathname} ${key}`;

function draftOf(key) {
  if (!drafts.has(key)) drafts.set(key, JSON.parse(sessionStorage.getItem(storageKey(key))) ?? { text: "" });
  return drafts.get(key);
}

function change(which, fields) {
  const draft = Object.assign(draftOf(which), fields);
  if (draft === draftOf(key) && box.value !== draft.text) box.value = draft.text;
  try {
    if (draft.text || draft.sent) sessionStorage.setItem(storageKey(which), JSON.stringify(draft));
    else sessionStorage.removeItem(storageKey(which));
  } catch {
    // The storage is full. Without its stored text, a draft cannot be sent again after a reload.
    sessionStorage.removeItem(storageKey(which));
  }
}

/** Show the draft of a session, or with no id that of a new chat. An address may name only a `run`. */
export function openDraft({ session, user, run }) {
  key = session || !run ? keyOf(session, user) : `run ${run}`;
  box.value = draftOf(key).text;
}

/** Show the draft of the session that a run has turned out to be in, with what was typed until then. */
export function moveDraftTo({ id, user }) {
  const early = draftOf(key);
  const stored = draftOf(keyOf(id, user));
  sessionStorage.removeItem(storageKey(key));
  // Both keys now lead to one draft, since a send may be under way with the first.
  drafts.set((key = keyOf(id, user)), early);
  change(key, { text: stored.text + early.text, sent: stored.sent ?? early.sent });
}

/** Find out whether a message whose response was lost has arrived. If so, return the record of its run. */
export async function findLostMessage() {
  const which = key;
  const { sent } = draftOf(which);
  const looks = looksLeft.get(sent?.id) ?? LOOKS_FOR_A_LOST_MESSAGE;
  if (!sent || isSending || !looks) return null;
  const record = await findStarted(sent.id);
  looksLeft.set(sent.id, looks - 1);
  if (!record || isSending || draftOf(which).sent !== sent) return null;
  report("action", null);
  return arrived(which, record);
}

/** Send the draft in `session`, or in a new one. Return the record of its run if that is to be shown. */
export async function sendDraft(session, unattended) {
  const which = key;
  const { text, sent } = draftOf(which);
  if (isSending || !text.trim()) return null;
  isSending = true;
  try {
    const earlier = sent && (await findStarted(sent.id));
    if (earlier) return arrived(which, earlier);
    const current = await session?.look();
    if (isBusy(current)) throw Object.assign(new Error(), { type: "SessionBusy" });
    if (isResting(current) && !(await agreesToAbort(current))) return null;
    const id = sent?.id ?? newRunId();
    change(which, { sent: { id, text } });
    const where = session?.id && { session: session.id, user: session.user };
    const record = await start({ run_id: id, message: text, ...where }, unattended).catch((error) => {
      looksLeft.set(id, error.isLost ? LOOKS_FOR_A_LOST_MESSAGE : 0);
      if (error.type !== "RunConflict" || !sent) throw error;
      // The earlier text has arrived after all, so this one is still a draft.
      change(which, { sent });
      return findStarted(id);
    });
    return arrived(which, record);
  } finally {
    isSending = false;
  }
}

const agreesToAbort = ({ status }) =>
  confirm(
    `Abort the ${status === "failed" ? "failed" : "paused"} run?`,
    "A new message aborts it, so it can no longer be resumed, and the effects of its unfinished calls are undone.",
    "Abort it and send");

function arrived(which, record) {
  const { text, sent } = draftOf(which);
  // What has been typed since stays, and goes with a new chat into its session.
  const rest = text.startsWith(sent.text) ? text.slice(sent.text.length) : text;
  change(which, { text: "", sent: undefined });
  change(keyOf(record.session_id, record.user), { text: rest, sent: undefined });
  return draftOf(which) === draftOf(key) ? record : null;
}

box.oninput = () => change(key, { text: box.value });
box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
