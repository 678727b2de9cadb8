// Making elements. Strings only ever become text nodes, so no data can be read as markup.

export const byId = (id) => document.getElementById(id);

/** Make an element. `name` is a tag with its classes, as in "span.badge". */
export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    if (value !== false && value != null) setAttribute(element, key, value === true ? "" : value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** Give `parent` these children, keeping the nodes that it has: they hold focus and typed text. */
export function show(parent, ...children) {
  patch(parent, h("div", {}, ...children));
}

function patch(parent, model) {
  const wanted = [...model.childNodes];
  const keys = new Set(wanted.map(keyOf));
  for (const node of [...parent.childNodes]) if (!keys.has(keyOf(node))) node.remove();
  let old = parent.firstChild;
  for (const node of wanted) {
    if (old && keyOf(old) === keyOf(node)) {
      if (!old.isEqualNode(node)) update(old, node);
      old = old.nextSibling;
    } else {
      parent.insertBefore(node, old);
    }
  }
  while (old) {
    const extra = old;
    old = old.nextSibling;
    extra.remove();
  }
}

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function update(old, node) {
  if (old instanceof Text) {
    // Appending keeps what the user has selected in a reply that is still coming.
    if (node.data.startsWith(old.data)) old.appendData(node.data.slice(old.length));
    else old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  patch(old, node);
}

function setAttribute(element, name, value) {
  // The content security policy refuses the style attribute, and allows the property.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}
