// Making elements. Strings only ever become text nodes, so no data can be read as markup.

// The user or the page's own guard sets these, so a redraw leaves them alone.
const NOT_DRAWN = ["open", "aria-disabled"];

const fillers = new WeakMap();

export const byId = (id) => document.getElementById(id);

/** Make an element. `name` is a tag with its classes, as in "span.badge". */
export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    if (value !== false && value != null) setAttribute(element, key, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

/** Put off making an element's content: `fill(element)` is called only when `version` is new to the page. */
export function lazy(element, version, fill) {
  element.dataset.lazy = "";
  fillers.set(element, { version, fill });
  return element;
}

/** Give `parent` these children, keeping the nodes that it has: they hold focus and typed text. */
export function show(parent, ...children) {
  patch(parent, h("div", {}, ...children).childNodes);
}

/** As `show`, but the first `kept` children of `parent` stay as they are. */
export function showAfter(parent, kept, children) {
  patch(parent, children, kept);
}

function patch(parent, nodes, kept = 0) {
  const existing = [...parent.childNodes].slice(kept);
  const byKey = Map.groupBy(existing.toReversed(), keyOf);
  const pairs = [...nodes].map((node) => [byKey.get(keyOf(node))?.pop(), node]);
  for (const unwanted of byKey.values()) for (const node of unwanted) node.remove();
  let next = parent.childNodes[kept] ?? null;
  for (const [old, node] of pairs) {
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? node, next);
    if (old) update(old, node);
    else if (node instanceof Element) fillNew(node);
  }
}

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? node.className}`;

function fillNew(node) {
  for (const element of [node, ...node.querySelectorAll("[data-lazy]")]) fillers.get(element)?.fill(element);
}

function update(old, node) {
  if (old instanceof Text) {
    if (node.data === old.data) return;
    // Appending keeps what the user has selected in a reply that is still coming.
    if (node.data.startsWith(old.data)) old.appendData(node.data.slice(old.length));
    else old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!NOT_DRAWN.includes(name) && !node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  const filler = fillers.get(node);
  if (!filler) {
    patch(old, node.childNodes);
  } else if (filler.version !== fillers.get(old)?.version) {
    fillers.set(old, filler);
    filler.fill(old);
  }
}

function setAttribute(element, name, value) {
  // The content security policy refuses the style attribute, and allows the property.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}
