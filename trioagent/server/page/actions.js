// Starting, resuming and stopping runs. One that is `unattended` outlives the tab.

import { json, runPath } from "./api.js";
import { LINGER, keep } from "./presence.js";

/** Start a run in the session of `record`, or in a new one, and return its id. */
export function start(message, record, unattended) {
  const session = record && { session: record.session_id, user: record.user };
  return launch("runs", { message, ...session }, unattended);
}

export const resume = (id, answers, unattended) => launch(runPath(id, "/resume"), { answers }, unattended);

export const stop = (id, reason, message) => json(runPath(id, "/stop"), { body: { reason, message } });

async function launch(path, body, unattended) {
  const leaving = !unattended && { on_disconnect: "detach", linger: LINGER };
  const { id } = await json(path, { body: { ...body, ...leaving, stream: false } });
  if (leaving) keep(id);
  return id;
}
