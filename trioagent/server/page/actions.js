// Starting, resuming and stopping runs.

import { eventsOf, json, request, runPath } from "./api.js";

// A browser has six connections to a server, and the page needs some for itself.
const MOST_TIED = 3;

let tied = 0;

/** Start a run in the session of `record`, or in a new one, and return its id. */
export function start(message, record, leaving) {
  const session = record && { session: record.session_id, user: record.user };
  return launch("runs", { message, ...session }, leaving);
}

export const resume = (id, answers, leaving) => launch(runPath(id, "/resume"), { answers }, leaving);

export const stop = (id, reason, message) => json(runPath(id, "/stop"), { body: { reason, message } });

async function launch(path, body, leaving) {
  if (leaving === "continue") return (await json(path, { body: { ...body, stream: false } })).id;
  if (tied >= MOST_TIED) {
    throw new Error(`${MOST_TIED} runs already depend on this tab: stop one, or choose "Keep running".`);
  }
  // The server acts when this response is dropped, so it is held whichever run is on show.
  const events = eventsOf(await request(path, { body: { ...body, on_disconnect: leaving } }));
  const first = events.next();
  hold(first, events);
  return path === "runs" ? (await first).value.run_id : null;
}

async function hold(first, events) {
  tied += 1;
  try {
    await first;
    while (!(await events.next()).done);
  } catch {
    // The run's record tells what became of it.
  }
  tied -= 1;
}
