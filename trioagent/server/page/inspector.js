// The pane beside the chat: the chosen turn's timeline and effects, and the session's state.

import { now } from "./api.js";
import { byId, show } from "./dom.js";
import { effectsOf } from "./effects.js";
import { tokensOf } from "./replies.js";
import { rowsOf } from "./rows.js";
import { isDue } from "./status.js";
import { count, facts, hint } from "./text.js";
import { showTimeline } from "./timeline.js";

export function showInspector(session) {
  const turn = session?.chosen;
  const tree = turn?.tree ?? [];
  const effects = tree.flatMap(({ record }) => record.effects);
  const due = effects.filter(isDue);
  byId("effects-section").hidden = !effects.length;
  byId("try-undos").hidden = !due.length;
  byId("try-undos").dataset.guard = due.map(({ key }) => key).join();
  show(byId("effects"), effectsOf(tree));

  const state = Object.entries(session?.state ?? {});
  show(byId("state"), state.length ? facts(state) : hint("Nothing is stored."));
  const turns = session?.turns ?? [];
  show(byId("turn"), turns.length > 1 && `Turn ${turns.indexOf(turn) + 1} of ${turns.length}`);
  byId("latest").hidden = turn === session?.current;
  show(byId("facts"), tree.length > 0 && usageOf(turn));
  showTimelineOf(turn);
}

export function showTimelineOf(turn) {
  if (!byId("timeline").checkVisibility()) return;
  showTimeline(byId("timeline"), turn ? rowsOf(turn.tree, turn.record.id, now()) : []);
}

const usageOf = ({ tree, record: { total_usage: total } }) =>
  [count(tree.length, "run"), count(total.model_calls, "model call"), tokensOf(total)].filter(Boolean).join(" · ");
