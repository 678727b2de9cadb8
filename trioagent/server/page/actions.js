// Starting, resuming, answering and stopping runs. One that is `unattended` outlives the tab.

import { json, runPath } from "./api.js";
import { LINGER, keep } from "./presence.js";

/** Start a run in the session of `record`, or in a new one, and return its id. */
export function start(message, record, unattended) {
  const session = record && { session: record.session_id, user: record.user };
  return launch("runs", { message, ...session }, unattended);
}

export const resume = (id, unattended) => launch(runPath(id, "/resume"), {}, unattended);

/** `given` has `answers` or `declines`. A run at rest is resumed with them. */
export async function answer(id, given, live, unattended) {
  try {
    if (!live) return await launch(runPath(id, "/resume"), given, unattended);
  } catch (error) {
    // A worker may have woken it since the page last looked.
    if (error.type !== "RunBusy") throw error;
  }
  return json(runPath(id, "/answer"), { body: given });
}

export const tryUndos = (id) => json(runPath(id, "/try-undos"), { body: {} });

export const dismissUndo = (id, key) => json(runPath(id, "/dismiss-undo"), { body: { key } });

export const stop = (id, reason, message) => json(runPath(id, "/stop"), { body: { reason, message } });

async function launch(path, body, unattended) {
  const leaving = !unattended && { on_disconnect: "detach", linger: LINGER };
  const { id } = await json(path, { body: { ...body, ...leaving, stream: false } });
  if (leaving) keep(id);
  return id;
}
