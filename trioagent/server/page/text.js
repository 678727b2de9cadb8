// How values are put into words.

import { h } from "./dom.js";

const LONGEST_VALUE = 20_000;

export const clip = (text, size) => (text.length > size ? `${text.slice(0, size)}…` : text);

export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const pretty = (value) =>
  clip(typeof value === "string" ? value : JSON.stringify(value ?? null, null, 2), LONGEST_VALUE);

export const why = ({ type, message }) => (message ? `${type}: ${message}` : type);

export const badge = (status) => h("span.badge", { "data-status": status }, status.replace("_", " "));

/** A run that waits for no person is told apart from one that does. */
export function statusOf({ status, questions, wakes_at }) {
  if (status !== "waiting" || questions.length) return status;
  return wakes_at ? "asleep" : "waking";
}

/** Takes an ISO time or a Unix time. */
export const timeOf = (time) => new Date(typeof time === "number" ? time * 1000 : time).toLocaleString();

export const argumentsOf = (args) =>
  clip(Object.entries(args).map(([name, value]) => `${name}=${JSON.stringify(value)}`).join(", "), 200);

export const hint = (text) => h("p.hint", { "data-key": "hint" }, text);

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Number((seconds / size).toFixed(1))} ${unit}`;
}

/** Make a list of names and values, without the pairs whose value is undefined. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value !== undefined);
  return h("dl", {}, known.flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, pretty(value))]));
}
