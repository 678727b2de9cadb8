// Which panes are on show. A wide window has all three, and a narrow one has room for one at a time.

import { byId } from "./dom.js";

const CLOSED = "trioagent timeline closed";

const wide = matchMedia("(min-width: 1100px)");
const { dataset, classList } = document.body;

/** Bring "list", "chat" or "inspector" into view. */
export function showPane(name) {
  dataset.pane = name;
  if (name === "inspector") classList.remove("no-inspector");
  changed();
}

function changed() {
  byId("toggle-inspector").ariaExpanded = byId("inspector").checkVisibility();
  byId("widen").ariaPressed = classList.contains("wide-inspector");
  dispatchEvent(new Event("panes"));
}

byId("toggle-inspector").onclick = () => {
  if (!wide.matches) return showPane(dataset.pane === "inspector" ? "chat" : "inspector");
  localStorage.setItem(CLOSED, classList.toggle("no-inspector"));
  changed();
};
byId("widen").onclick = () => {
  classList.toggle("wide-inspector");
  changed();
};
byId("toggle-list").onclick = () => {
  showPane("list");
  byId("close-list").focus();
};
byId("close-list").onclick = () => {
  showPane("chat");
  byId("toggle-list").focus();
};
byId("conversations").onclick = ({ target }) => target.closest("a") && showPane("chat");
wide.onchange = changed;

classList.toggle("no-inspector", localStorage.getItem(CLOSED) === "true");
changed();
