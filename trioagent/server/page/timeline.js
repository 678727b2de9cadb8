// Drawing the timeline of a run's tree.

import { h, show } from "./dom.js";
import { scaleOf } from "./scale.js";
import { badge, count, duration, facts, hint } from "./text.js";

const MOST_ROWS = 300;
const KEYS = { run: "Run", model: "Model call", tool: "Tool attempt", cut: "Cut short", rest: "At rest, not to scale" };

export function showTimeline(element, rows) {
  const spans = rows.flatMap(({ bars, stop }) => (stop ? { from: stop.at, to: stop.at } : bars));
  if (!spans.length) {
    show(element, hint("Each model call, tool and nested run gets a bar here, as it happens."));
    return;
  }
  const scale = scaleOf(spans);
  const [root, ...others] = rows;
  const hidden = others.length - MOST_ROWS;
  show(
    element,
    axis(scale),
    row(root, scale),
    hidden > 0 && hint(`Not shown: ${count(hidden, "earlier row")}.`),
    others.slice(-MOST_ROWS).map((one) => row(one, scale)),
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

function row({ key, kind, name, note, status, depth, bars, stops, marks = [], stop, facts: pairs }, scale) {
  const { place } = scale;
  const took = bars.map(({ from, to }) => duration(to - from)).join(" + ");
  const total = bars.reduce((sum, { from, to }) => sum + to - from, 0);
  const track = h("span.track", {},
    scale.rests.map(({ left, width }) => h("span.rest", { style: at(left, width) })),
    bars.map(({ from, to, state }) =>
      h("span.bar", {
        style: at(place(from), place(to) - place(from)), "data-state": state, title: duration(to - from),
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
      h("span.receipt", {}, status && !stop && badge(status)),
    ),
    facts([["Took", took || undefined], ...pairs]),
  );
}

function flag({ name, message, status }, left) {
  const style = left > 50 ? `right: ${100 - left}%; max-width: ${left}%` : `left: ${left}%; max-width: ${100 - left}%`;
  return h("span.flag", { style, "data-status": status }, message || name);
}
