// Starting, resuming, answering and stopping runs. One that is `unattended` outlives the tab.
// The response to any of these may be lost, so each is safe to repeat.

import { json, orNull, runPath } from "./api.js";
import { LINGER, keep } from "./presence.js";
import { isLive } from "./status.js";

export function newRunId() {
  const bytes = crypto.getRandomValues(new Uint8Array(10));
  return `run_${[...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

/** Start the run `run_id`, and return its record. However often this is called, the id has one run. */
export async function start(fields, unattended) {
  return (await launch("runs", fields, unattended).catch(unlessBusy)) ?? findStarted(fields.run_id);
}

/** Return the record of a run that this tab may have started, or null if the request never arrived. */
export async function findStarted(id) {
  const record = await json(runPath(id)).catch(orNull);
  if (record?.linger) keep(record.id);
  return record;
}

/** Resume the run as `record` shows it, and not one that has been resumed since and has stopped again. */
export async function resume(record, unattended) {
  const fresh = await json(runPath(record.id));
  if (isLive(fresh)) return;
  if (fresh.started_at !== record.started_at) throw new Error("It has been resumed since. See what it did first.");
  await launch(runPath(record.id, "/resume"), {}, unattended, record.id).catch(unlessBusy);
}

/** `given` has `answers` or `declines`, and the `attempts` that they are for. A run at rest is resumed. */
export async function answer(record, given, unattended) {
  const path = runPath(record.id, "/resume");
  // A worker may have woken it since the page last looked.
  const resumed = !isLive(record) && (await launch(path, given, unattended, record.id).catch(unlessBusy));
  if (!resumed) await json(runPath(record.id, "/answer"), { body: given });
}

export const tryUndos = (id) => json(runPath(id, "/try-undos"), { body: {}, slow: true });

export const dismissUndo = (id, key) => json(runPath(id, "/dismiss-undo"), { body: { key } });

export const stop = (id, reason, message) => json(runPath(id, "/stop"), { body: { reason, message }, slow: true });

async function launch(path, body, unattended, id = null) {
  const leaving = !unattended && { on_disconnect: "detach", linger: LINGER };
  try {
    const record = await json(path, { body: { ...body, ...leaving, stream: false } });
    id = record.id;
    return record;
  } finally {
    // The run may be going even if no response has said so.
    if (leaving && id) keep(id);
  }
}

function unlessBusy(error) {
  if (error.type !== "RunBusy") throw error;
}
