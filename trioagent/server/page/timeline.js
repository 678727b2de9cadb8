// Drawing the timeline of a run's tree.

import { h, show } from "./dom.js";
import { mediaOf } from "./media.js";
import { scaleOf } from "./scale.js";
import { badge, count, duration, facts, hint } from "./text.js";

const MOST_ROWS = 300;
const KEYS = {
  run: "Run", model: "Model call", tool: "Tool attempt", wait: "Wait", effect: "Effect", cut: "Cut short", rest: "At rest, not to scale",
};

export function showTimeline(element, rows) {
  // A wait takes no running time, so it may lie across a rest.
  const spans = rows.flatMap(({ kind, bars, stop }) => (stop ? { from: stop.at, to: stop.at } : kind === "wait" ? [] : bars));
  if (!spans.length) {
    show(element, hint("Each model call, tool and nested run gets a bar here, as it happens."));
    return;
  }
  const scale = scaleOf(spans);
  const [root, ...others] = rows;
  const opened = new Set([...element.querySelectorAll(".row[open]")].map(({ dataset }) => dataset.key));
  const hidden = others.length - MOST_ROWS;
  show(
    element,
    axis(scale),
    row(root, scale, opened.has(root.key)),
    hidden > 0 && hint(`Not shown: ${count(hidden, "earlier row")}.`),
    others.slice(-MOST_ROWS).map((one) => row(one, scale, opened.has(one.key))),
    h("ul.legend", {}, Object.entries(KEYS).map(([kind, text]) => h(`li.${kind}`, {}, h("i", {}), text))),
  );
}

const at = (left, width) => `left: ${left.toFixed(2)}%;${width == null ? "" : ` width: ${width.toFixed(2)}%;`}`;

function axis({ ticks, rests }) {
  const clear = ({ left }) =>
    left < 92 && rests.every((rest) => left < rest.left - 14 || left > rest.left + rest.width + 5);
  return h("div.axis", { "aria-hidden": "true" }, h("div.track", {},
    ticks.filter(clear).map(({ left, seconds }) =>
      h("span.tick", { style: at(left) }, seconds ? duration(seconds) : "0")),
    rests.map(({ left, width, seconds }) =>
      h("span.pause", { style: at(left + width / 2) }, width > 6 && `+${duration(seconds)}`)),
  ));
}

function row({ key, kind, name, note, tokens, status, depth, bars, stops, marks = [], stop, result, facts: pairs }, scale, isOpen) {
  const { place, placeEnd } = scale;
  const took = bars.map(({ from, to }) => duration(to - from)).join(" + ");
  const total = bars.reduce((sum, { from, to }) => sum + to - from, 0);
  const track = h("span.track", {},
    scale.rests.map(({ left, width }) => h("span.rest", { style: at(left, width) })),
    bars.map(({ from, to, state }) =>
      h("span.bar", {
        style: at(place(from), placeEnd(to) - place(from)), "data-state": state, title: duration(to - from),
      })),
    stops.map((one) => h("span.line", { style: at(place(one.at)), "data-status": one.status })),
    (stop ? [stop] : marks).map((one) =>
      h("span.mark", { style: at(place(one.at)), "data-status": one.status, title: one.text })),
    stop && flag(stop, place(stop.at)),
  );
  return h(`details.row.${kind}`, { "data-key": key, "data-name": name },
    h("summary", {},
      h("span.name", { style: `--depth: ${Math.min(depth, 8)}`, title: name },
        h("i", { "data-status": stop?.status }), h("b", {}, name), note && h("small", {}, ` ${note}`)),
      track,
      h("span.took", {}, took && duration(total)),
      h("span.receipt", {}, tokens && h("small.tokens", { title: "Tokens" }, tokens), status && !stop && badge(status)),
    ),
    // Details can be large, so they are drawn only while their row is open.
    isOpen && [facts([["Took", took || undefined], ...pairs]), mediaOf(result)],
  );
}

function flag({ name, message, status }, left) {
  const style = left > 50 ? `right: ${100 - left}%; max-width: ${left}%` : `left: ${left}%; max-width: ${100 - left}%`;
  return h("span.flag", { style, "data-status": status }, message || name);
}
