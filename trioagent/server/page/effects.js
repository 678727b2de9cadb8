// Drawing what a run and those nested in it have changed in the world outside.

import { h } from "./dom.js";
import { argumentsOf, badge, count, facts, hint, timeOf } from "./text.js";
import { isLive } from "./watch.js";

const MOST_EFFECTS = 300;

export const isDue = (effect) => effect.status === "undo_due";

export function effectsOf(tree) {
  const all = tree.flatMap(({ record }) => record.effects.map((effect) => ({ effect, record })));
  const shown = all.filter(({ effect }, place) => isDue(effect) || place >= all.length - MOST_EFFECTS);
  const hidden = all.length - shown.length;
  return [hidden > 0 && hint(`Not shown: ${count(hidden, "earlier effect")}.`), ...shown.map(effectOf)];
}

function effectOf({ effect, record }) {
  const { name, label, key, args, result, error, attempts, kept, dismissed, undo_tries, undo_error, undo_at } = effect;
  // An effect stays "running" in the store until its run goes on, and can ask its check.
  const status = effect.status === "running" && !isLive(record) ? "cut_off" : effect.status;
  const note = isDue(effect) ? undo_error : (dismissed && "Its undo was dismissed.") || (kept && "It is kept.");
  return h("details.call", { "data-key": key, "data-name": name },
    h("summary", {},
      h("code", {}, h("b", {}, name), label && `[${label}]`, `(${argumentsOf(args)})`),
      badge(status),
      note && h("small", {}, note)),
    facts([
      ["Key", key], ["Run", record.id], ["Arguments", args], ["Result", result ?? undefined],
      ["Error", error ?? undefined], ["Attempts", attempts], ["Tries of its undo", undo_tries || undefined],
      ["Next try", isDue(effect) && undo_at ? timeOf(undo_at) : undefined],
    ]),
    isDue(effect) && h("div.buttons", {},
      h("button.danger", { value: key, title: "Stop trying, and leave the effect as it is" }, "Dismiss the undo")));
}
