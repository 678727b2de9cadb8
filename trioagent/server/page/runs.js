// The list of runs, newest first. Nested runs are left to their root's timeline.

import { json } from "./api.js";
import { byId, h, show } from "./dom.js";
import { isDue } from "./effects.js";
import { badge, clip, hint, statusOf, timeOf, why } from "./text.js";

let records = [];
let pages = 1;
let loads = 0;

export const linkTo = (id) => `#${new URLSearchParams({ run: id })}`;

export async function loadRuns({ older = false } = {}) {
  if (older) pages += 1;
  const load = ++loads;
  const found = [];
  let after = null;
  // A page may hold nothing but nested runs.
  for (let page = 0; page < pages || !found.length; page++) {
    const query = new URLSearchParams({ newest_first: true, limit: 50, ...(after && { after }) });
    const { runs, next } = await json(`runs?${query}`);
    found.push(...runs.filter((record) => record.parent_id === null));
    if (!(after = next)) break;
  }
  if (load !== loads) return;
  records = found;
  byId("older").hidden = !after;
}

/** `current` is the record on show, which is fresher than the list. */
export function showRuns(current) {
  const links = records.map((listed) => {
    const record = listed.id === current?.id ? current : listed;
    const wakes = statusOf(record) === "asleep" && `Until ${timeOf(record.wakes_at)}`;
    const gist = wakes || record.error || record.text || (record.reason ? why(record.reason) : record.agent);
    return h("a", { href: linkTo(record.id), "data-key": record.id, "aria-current": record === current && "true" },
      h("time", { datetime: record.created_at }, when(new Date(record.created_at))),
      badge(statusOf(record)),
      h("span.gist", {}, record.effects.some(isDue) && [badge("undo_due"), " "], clip(gist, 120)));
  });
  show(byId("runs"), links.length ? links : hint("No runs yet."));
}

function when(date) {
  if (date.toDateString() === new Date().toDateString()) return date.toLocaleTimeString();
  return date.toLocaleString([], { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
}
