// What a run's record means to a person, and what can be done with the run.

const MOVES = ["Handover", "LeaseLost"];

export const isLive = (record) => ["queued", "running", "stopping"].includes(record?.status);

export const isResting = (record) => ["waiting", "detached", "failed"].includes(record?.status);

/** Whether a record, or a `RunEnded`, is that of a run which has left its server for another. */
export const isMoving = (record) => record?.status === "detached" && MOVES.includes(record.reason?.type);

/** Whether the run is at work, or is about to be with nobody's help. */
export const isUnderWay = (record) => isLive(record) || ["moving", "waking"].includes(record && statusOf(record));

/** Whether the run keeps its session from taking another message. */
export const isBusy = (record) => isUnderWay(record) || record?.status === "waiting";

export const isDue = (effect) => effect.status === "undo_due";

/** A run that waits for no person is told apart from one that does, and a move from a pause. */
export function statusOf(record) {
  const { status, questions, wakes_at } = record;
  if (isMoving(record)) return "moving";
  if (status !== "waiting" || questions.length) return status;
  return wakes_at ? "asleep" : "waking";
}

/** Of a session's records, oldest first: the one that the session is at. Others may be queued behind it. */
export const currentOf = (records) =>
  records.find((record) => isBusy(record) && record.status !== "queued") ??
  records.find(isBusy) ??
  records.findLast(isResting) ??
  records.at(-1);
