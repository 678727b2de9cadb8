// Drawing what a run and those nested in it have changed in the world outside.

import { h } from "./dom.js";
import { isDue, isLive } from "./status.js";
import { argumentsOf, badge, count, facts, hint, signature, timeOf } from "./text.js";

const MOST_EFFECTS = 300;

export function effectsOf(tree) {
  const all = tree.flatMap(({ record }) => record.effects.map((effect) => ({ effect, record })));
  const shown = all.filter(({ effect }, place) => isDue(effect) || place >= all.length - MOST_EFFECTS);
  const hidden = all.length - shown.length;
  return [hidden > 0 && hint(`Not shown: ${count(hidden, "earlier effect")}.`), ...shown.map(effectOf)];
}

// An effect stays "running" in the store until its run goes on, and can ask its check.
export const statusOfEffect = ({ status }, record) => (status === "running" && !isLive(record) ? "cut_off" : status);

export const nameOfEffect = ({ name, label }) => (label ? `${name}[${label}]` : name);

export const factsOfEffect = ({ key, args, result, error, attempts }, record) => [
  ["Key", key], ["Run", record.id], ["Arguments", args], ["Result", result ?? undefined],
  ["Error", error ?? undefined], ["Attempts", attempts],
];

export const factsOfUndo = (effect) => [
  ["Tries of its undo", effect.undo_tries || undefined],
  ["Why it is due", (isDue(effect) && effect.undo_error) || undefined],
  ["Next try", isDue(effect) && effect.undo_at ? timeOf(effect.undo_at) : undefined],
];

function effectOf({ effect, record }) {
  const { name, key, args, kept, dismissed, undo_error } = effect;
  const note = isDue(effect) ? undo_error : (dismissed && "Its undo was dismissed.") || (kept && "It is kept.");
  return h("details.call", { "data-key": key, "data-name": name },
    h("summary", {},
      signature(nameOfEffect(effect), argumentsOf(args)),
      badge(statusOfEffect(effect, record)),
      note && h("small", {}, note)),
    facts([...factsOfEffect(effect, record), ...factsOfUndo(effect)]),
    isDue(effect) && h("div.buttons", {},
      h("button.danger", { value: key, "data-guard": key, title: "Stop trying, and leave the effect as it is" },
        "Dismiss the undo")));
}
