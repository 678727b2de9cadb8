// Showing data so that it reads as what it is. A character that has no shape of its own is spelt
// out, and right-to-left letters cannot move the digits or the punctuation around them.

import { h } from "./dom.js";

const UNSEEN = String.raw`(?![\n\t ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]`;
// A tall pile of accents would cover the lines above and below it.
const PILED = String.raw`(?<=\p{M}{3})\p{M}`;
const SCRIPTS = ["Hebrew", "Arabic", "Syriac", "Thaana", "Nko", "Adlam"].map((name) => `\\p{scx=${name}}`).join("");
const LETTER = String.raw`(?=\p{L})[${SCRIPTS}](?:(?!${UNSEEN})\p{M}){0,3}`;
const SPECIAL = new RegExp(`(${UNSEEN}|${PILED})|${LETTER}(?: ?${LETTER}){0,1000}`, "gu");
const HIDDEN = new RegExp(`${UNSEEN}|${PILED}`, "u");

export const hasHidden = (text) => HIDDEN.test(text);

/** The style sheet lays a `.literal` out strictly from the left, but for the phrases in `bdi`. */
export function literal(text) {
  const pieces = [];
  let end = 0;
  for (const { 0: found, 1: unseen, index } of /[^\n -~]/.test(text) ? text.matchAll(SPECIAL) : []) {
    pieces.push(text.slice(end, index), unseen ? h("mark", {}, escape(found)) : h("bdi", {}, found));
    end = index + found.length;
  }
  return h("span.literal", {}, pieces, text.slice(end));
}

const escape = (character) =>
  character.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join("");
