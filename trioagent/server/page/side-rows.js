// The timeline's rows for what a call or a workflow does on the side: its waits, and its effects with
// their undos. Each names its `maker`, which is the id of a call or the path of a step.

import { factsOfEffect, factsOfUndo, nameOfEffect, statusOfEffect } from "./effects.js";
import { timeOf } from "./text.js";

export function waitRows(record, events, now) {
  // A wait that has come up from a nested run has its row there.
  const waits = events.filter(({ type, under }) => ["Question", "Sleep"].includes(type) && !under);
  return waits.map((wait) => {
    const end = events.find((event) => event.seq > wait.seq && ends(event, wait));
    const isSleep = wait.type === "Sleep";
    return {
      key: `wait ${wait.seq}`, maker: wait.call_id,
      kind: "wait", name: isSleep ? "sleep" : wait.kind === "confirm" ? "approval" : "question", status: outcomeOf(wait, end),
      bars: [{ from: wait.timestamp, to: end?.timestamp ?? Math.max(now, wait.timestamp), state: end ? "done" : "open" }],
      facts: [
        ["Asked", wait.details ?? undefined],
        ["Arguments", wait.kind === "confirm" ? (wait.full_args ?? wait.args) : undefined],
        [isSleep ? "Until" : "Expires", wait.deadline ? timeOf(wait.deadline) : undefined],
        ["Answer", end?.type === "Answer" && end.declined === null ? (end.value ?? undefined) : undefined],
        ["Reason", end?.declined || undefined],
      ],
    };
  });
}

function ends({ type, id, call_id, status }, wait) {
  if (["Answer", "TimeUp", "Withdrawn"].includes(type)) return id === wait.id;
  if (type === "ToolResult") return call_id === wait.call_id;
  return type === "RunEnded" && ["completed", "aborted", "rolled_back"].includes(status);
}

function outcomeOf(wait, end) {
  if (!end) return wait.type === "Sleep" ? "asleep" : "waiting";
  if (end.type === "TimeUp") return wait.type === "Sleep" ? "done" : "expired";
  if (end.type !== "Answer") return "withdrawn";
  if (end.declined !== null || (wait.kind === "confirm" && !end.value)) return "declined";
  return wait.kind === "confirm" ? "approved" : "answered";
}

/** The store keeps no times for an effect, so its rows have no bars. */
export function effectRows(record) {
  return record.effects.flatMap((effect) => {
    const { key, call_id, step, dismissed, kept } = effect;
    const status = statusOfEffect(effect, record);
    const undo = dismissed ? "dismissed" : { undo_due: effect.undo_error ? "failed" : "pending", undone: "done" }[status];
    const row = { kind: "effect", maker: call_id ?? step, bars: [] };
    const name = nameOfEffect(effect);
    return [
      { ...row, key, name, status, note: kept && "kept", facts: factsOfEffect(effect, record) },
      undo && { ...row, key: `undo ${key}`, name: `undo ${name}`, status: undo, facts: factsOfUndo(effect) },
    ].filter(Boolean);
  });
}
