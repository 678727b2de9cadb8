// Telling the server that this tab is still open, by reading each live run that depends on it.

import { ROOT, json, runPath } from "./api.js";
import { isUnderWay } from "./status.js";

/** Seconds without a sign of the tab before a run is detached. A reload must fit in them. */
export const LINGER = 5;

const KEPT = `trioagent runs ${ROOT.pathname}`;

const kept = new Map(JSON.parse(sessionStorage.getItem(KEPT) ?? "[]").map((id) => [id, {}]));

export function keep(id) {
  kept.set(id, {});
  save();
}

function save() {
  sessionStorage.setItem(KEPT, JSON.stringify([...kept.keys()]));
}

async function visit(entry, id) {
  if (entry.busy) return;
  entry.busy = true;
  const live = await json(runPath(id)).then(isUnderWay, (error) => error.status !== 404);
  entry.busy = false;
  // It has another entry if it was resumed meanwhile.
  if (live || kept.get(id) !== entry) return;
  kept.delete(id);
  save();
}

kept.forEach(visit);
new Worker(new URL("ticker.js", import.meta.url)).onmessage = () => kept.forEach(visit);
