// Drawing a model's Markdown. markdown-it only parses it: the elements are made here, from a short
// list of tags and with no attribute of the model's but a link's checked address and an item's number.

import { h, lazy, showAfter } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

const parser = new MarkdownIt({ html: false, breaks: true, linkify: true });
// The page's own headings go down to h3.
const TAGS = {
  h1: "h4", h2: "h4", h3: "h5", h4: "h6", h5: "h6", h6: "h6",
  ...Object.fromEntries("p ul ol li blockquote table thead tbody tr th td em strong s".split(" ").map((tag) => [tag, tag])),
};

// For each element whose text is still coming: the text of the blocks that are whole, and their count.
const settled = new WeakMap();

export const markdown = (text) =>
  lazy(h("div.text.markdown", {}), text, (element) => showAfter(element, 0, nodesOf(parser.parse(text, {}))));

/** As `markdown`, for a text that grows. Only its last blocks are parsed and drawn again. */
export const growingMarkdown = (text) =>
  lazy(h("div.text.markdown", {}), text, (element) => {
    let done = settled.get(element);
    if (!done || !text.startsWith(done.text)) done = { text: "", blocks: 0 };
    const rest = text.slice(done.text.length);
    const tokens = parser.parse(rest, {});
    showAfter(element, done.blocks, nodesOf(tokens));
    // The last block may yet turn out to continue the one before it, as the next item of a list does.
    const starts = tokens.filter(({ level, nesting }) => level === 0 && nesting >= 0);
    const blocks = Math.max(0, starts.length - 2);
    const lines = blocks ? rest.match(/[^\r\n]*(?:\r\n?|\n)/g).slice(0, starts[blocks].map[0]) : [];
    settled.set(element, { text: done.text + lines.join(""), blocks: done.blocks + blocks });
  });

/** A model can name any URL, and one of another scheme could run a script or open a program. */
export function webAddress(url) {
  try {
    const address = new URL(url);
    return ["http:", "https:"].includes(address.protocol) ? address : null;
  } catch {
    return null;
  }
}

export const linkTo = (address, ...children) =>
  h("a", { href: address.href, target: "_blank", rel: "noopener noreferrer" }, children);

function nodesOf(tokens) {
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (token.nesting > 0) {
      open.push({ token, children: [] });
    } else {
      const closed = token.nesting < 0 && open.pop();
      const { children } = open.at(-1);
      children.push(closed ? wrap(closed.token, closed.children.flat(), children.at(-1)) : leafOf(token));
    }
  }
  return open[0].children.flat();
}

/** `before` is the node or the text that comes before this one. */
function wrap(token, children, before) {
  if (token.hidden) return children;
  // Without its stars, 2*3*4 would read as 234.
  const isProduct = ["em", "strong"].includes(token.tag) && typeof before === "string" && /\d/.test(before.at(-1));
  if (isProduct && /^\d/.test(children.find(Boolean))) return [token.markup, ...children, token.markup];
  if (token.tag === "li" && token.info) return numberedItem(token.info + token.markup, children);
  if (token.tag === "a") return link(token.attrGet("href"), children);
  const align = token.attrGet("style")?.match(/center|right/)?.[0];
  const element = h(TAGS[token.tag] ?? "span", { "data-align": align, dir: token.level === 0 && "auto" }, children);
  return token.tag === "table" ? h("div.table", { tabindex: 0 }, element) : element;
}

/** A browser would count on from the first item, though each number may be an order's or a year. */
function numberedItem(marker, children) {
  // The parser lets a marker be only digits and a dot or a bracket.
  const style = `list-style-type: "${marker} "; margin-inline-start: ${Math.max(0, marker.length - 3)}ch`;
  return h("li", { style }, children);
}

function leafOf(token) {
  switch (token.type) {
    case "inline":
      return nodesOf(token.children);
    case "softbreak":
    case "hardbreak":
      return h("br", {});
    case "hr":
      return h("hr", {});
    case "code_inline":
      return h("code", {}, token.content);
    case "fence":
    case "code_block":
      return h("pre", { tabindex: 0 }, h("code", {}, token.content));
    case "image":
      // To fetch a picture would tell its server whatever the model has put in its address.
      return link(token.attrGet("src"), [`[picture${token.content && `: ${token.content}`}]`]);
    default:
      return token.content;
  }
}

/** The words of a link are the model's too, so the host that it leads to is shown beside them. */
function link(url, children) {
  const address = webAddress(url);
  if (!address) return h("span", {}, children);
  const element = linkTo(address, children);
  const saysWhere = element.textContent.startsWith(`${address.origin}/`) || element.textContent === address.origin;
  return h("span", {}, element, !saysWhere && h("small", {}, ` (${address.host})`));
}
