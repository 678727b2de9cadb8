// The pictures and files of a tool's result. Events only describe them, and a click fetches one.

import { request } from "./api.js";
import { h } from "./dom.js";

const PICTURE = /^image\/(png|jpeg|gif|webp)$/;
const shown = new Map();

/** It grows with each picture that is fetched, so that what has its button is drawn again. */
export const picturesShown = () => shown.size;

export function mediaOf(event) {
  const items = (event?.parts ?? []).map((part, index) => {
    if (part.size == null) return null; // The value has its URL, which the page does not fetch.
    const path = `media/${encodeURIComponent(event.run_id)}?seq=${event.seq}&part=${index}`;
    if (shown.has(path)) return h("img", { src: shown.get(path), alt: `A picture from ${event.name}` });
    const name = part.name ?? part.media_type;
    return h("button", { type: "button", "data-media": path, "data-name": part.name ?? "picture" },
      `${PICTURE.test(part.media_type) ? "Show" : "Save"} ${name}`);
  });
  return items.some(Boolean) && h("div.media", {}, items);
}

/** Fetch what a button stands for. A picture is then drawn in its place, and all else is saved. */
export async function fetchMedia({ dataset: { media: path, name } }) {
  const blob = await (await request(path)).blob();
  const url = URL.createObjectURL(blob);
  if (PICTURE.test(blob.type)) return void shown.set(path, url);
  h("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

export function forgetMedia() {
  for (const url of shown.values()) URL.revokeObjectURL(url);
  shown.clear();
}
