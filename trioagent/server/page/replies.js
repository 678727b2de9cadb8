// How a model's reply has ended, what it cites and what it has cost.

import { h } from "./dom.js";
import { linkTo, webAddress } from "./markdown.js";
import { clip, count } from "./text.js";

const CUTS = {
  length: "Cut off at the token limit.",
  content_filter: "Cut off by a content filter.",
  context_overflow: "Cut off at the end of the model's context.",
  error: "Cut off by an error.",
};
const PARTS = { cache_read_tokens: "read from a cache", cache_write_tokens: "written to a cache", reasoning_tokens: "reasoning" };

export const cutOf = ({ finish }) => CUTS[finish];

/** The badge of a message that is not a whole answer. */
export function flawOf(message) {
  if (cutOf(message)) return "cut_off";
  if (message.interrupted) return "interrupted";
  return message.finish === "refusal" ? "refused" : null;
}

export function tokensOf(usage) {
  const tokens = (usage.input_tokens ?? 0) + (usage.output_tokens ?? 0);
  const parts = Object.entries(PARTS)
    .filter(([field]) => usage[field])
    .map(([field, what]) => `${usage[field].toLocaleString("en")} ${what}`);
  return tokens ? count(tokens, "token") + (parts.length ? ` (${parts.join(", ")})` : "") : undefined;
}

/** What one model call has read and written, in few enough words for its row. */
export function inAndOut({ input_tokens, output_tokens }) {
  const known = [[input_tokens, "in"], [output_tokens, "out"]].filter(([tokens]) => tokens != null);
  return known.map(([tokens, way]) => `${tokens.toLocaleString("en")} ${way}`).join(" · ");
}

/** List each source once, however many sentences it backs. */
export function sourcesOf({ citations = [] }) {
  const sources = new Map(citations.map((each) => [each.url || each.title || each.quote, each]));
  return sources.size > 0 && h("ol.sources", { "aria-label": "Sources" }, [...sources.values()].map(sourceOf));
}

function sourceOf({ url, title, quote }) {
  const address = webAddress(url);
  const name = clip(title || url || quote || "A source", 200);
  // The title is the model's text too, so the host that a link leads to is shown beside it.
  const where = address ? address.host : url && clip(url, 200);
  return h("li", { title: quote && clip(quote, 1000) },
    address ? linkTo(address, name) : name,
    title && where && h("small", {}, ` ${where}`));
}
