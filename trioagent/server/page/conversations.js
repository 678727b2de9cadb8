// The list of conversations, with its search and its filter. The server puts first those that need a person.

import { addressOf } from "./address.js";
import { json } from "./api.js";
import { byId, h, show } from "./dom.js";
import { report } from "./problems.js";
import { statusOf } from "./status.js";
import { badge, clip, hint, shortTime } from "./text.js";

const PAGE = 50;
const LARGEST_PAGE = 1000;
const POLL = 3000;
const TYPING_PAUSE = 200;

let listed = null;
let wanted = PAGE;
let loading = null;
let typing = null;
let session = null;
// What the list was last drawn for, so that it is not drawn with each event of the session on show.
let drawn = null;

export async function loadConversations() {
  loading?.abort();
  const { signal } = (loading = new AbortController());
  const filters = Object.entries({ search: byId("search").value.trim(), status: byId("filter").value }).filter(([, value]) => value);
  const found = new Map();
  let after = null;
  try {
    do {
      const query = new URLSearchParams([...filters, ["limit", Math.min(wanted - found.size, LARGEST_PAGE)]]);
      if (after) query.set("after", after);
      const { conversations, next } = await json(`conversations?${query}`, { signal });
      for (const each of conversations) found.set(addressOf(each), each);
      after = next;
    } while (after && found.size < wanted);
  } catch (error) {
    if (!signal.aborted) report("list", error);
    return;
  }
  report("list", null);
  listed = { conversations: [...found.values()], isFiltered: filters.length > 0 };
  byId("older").hidden = !after;
  drawn = null;
  showConversations(session);
}

/** `shown` is the session on show, whose status is fresher than the list's. */
export function showConversations(shown) {
  session = shown;
  const record = shown?.current?.record;
  const version = record ? `${addressOf(record)} ${statusOf(record)}` : "";
  if (!listed || version === drawn) return;
  drawn = version;
  const { conversations, isFiltered } = listed;
  const [urgent, others] = [true, false].map((needs) => conversations.filter((each) => Boolean(each.needs_person) === needs));
  const focused = document.activeElement;
  show(byId("conversations"),
    urgent.length > 0 && h("h3", { "data-key": "urgent" }, "Needs a person"),
    urgent.map((each) => rowOf(each, record)),
    urgent.length > 0 && others.length > 0 && h("h3", { "data-key": "others" }, "Others"),
    others.map((each) => rowOf(each, record)),
    !conversations.length && hint(isFiltered ? "No conversation matches." : "No conversations yet."));
  // A row loses the focus when it moves.
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

function rowOf(conversation, record) {
  const { first_message, session_id, user, needs_person, updated_at } = conversation;
  const href = addressOf(conversation);
  const isShown = Boolean(record) && href === addressOf(record);
  const isAsleep = conversation.status === "waiting" && !needs_person;
  const status = isShown ? statusOf(record) : isAsleep ? "asleep" : conversation.status;
  const owesUndo = needs_person && ["completed", "aborted", "rolled_back"].includes(conversation.status) && status === conversation.status;
  return h("a", { href, "data-key": href, "aria-current": isShown && "true" },
    h("span.gist", { dir: "auto" }, clip(first_message || session_id, 200)),
    h("span.about", {}, h("bdi.who", {}, user), shortTime(updated_at), badge(owesUndo ? "undo_due" : status)));
}

export async function pollConversations() {
  const began = performance.now();
  if (!document.hidden || !listed) await loadConversations();
  setTimeout(pollConversations, Math.max(POLL, Math.min(10 * (performance.now() - began), 10 * POLL)));
}

function filterAnew() {
  wanted = PAGE;
  loadConversations();
}

byId("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(filterAnew, TYPING_PAUSE);
};
byId("filter").onchange = filterAnew;
byId("older").onclick = () => {
  wanted += PAGE;
  loadConversations();
};
