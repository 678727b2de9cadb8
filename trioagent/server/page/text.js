// How values are put into words.

import { h } from "./dom.js";
import { literal } from "./literal.js";

const LONGEST_VALUE = 20_000;
const CLOCK = new Intl.DateTimeFormat([], { timeStyle: "short" });
const DAY = new Intl.DateTimeFormat([], { month: "short", day: "numeric" });

export const clip = (text, size) => (text.length > size ? `${text.slice(0, size)}…` : text);

export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const inFull = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null, null, 2));

export const pretty = (value) => clip(inFull(value), LONGEST_VALUE);

export const why = ({ type, message }) => (message ? `${type}: ${message}` : type);

export const badge = (status) => h("span.badge", { "data-status": status }, status.replace("_", " "));

/** Takes an ISO time or a Unix time. */
export const timeOf = (time) => new Date(typeof time === "string" ? time : time * 1000).toLocaleString();

/** The hour of a time that is today, and otherwise its day. */
export function shortTime(iso) {
  const date = new Date(iso);
  const isToday = date.toDateString() === new Date().toDateString();
  return h("time", { datetime: iso }, (isToday ? CLOCK : DAY).format(date));
}

export const argumentsOf = (args) =>
  clip(Object.entries(args).map(([name, value]) => `${name}=${JSON.stringify(value)}`).join(", "), 200);

export const signature = (name, args) => h("code", {}, h("b", {}, literal(name)), literal(`(${args})`));

export const hint = (text) => h("p.hint", {}, text);

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Number((seconds / size).toFixed(1))} ${unit}`;
}

/** Make a list of names and values, without the pairs whose value is undefined. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value !== undefined);
  return h("dl", {}, known.map(([name, value]) => [h("dt", {}, name), h("dd", {}, literal(pretty(value)))]));
}
