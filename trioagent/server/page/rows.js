// What a tree of runs did, and when: the timeline's rows, worked out from records and events.
// A row has a `kind` (run, model, tool, wait, effect or stop) and `bars`, each with `from`, `to` and `state`.

import { cutOf, flawOf, inAndOut, tokensOf } from "./replies.js";
import { effectRows, waitRows } from "./side-rows.js";
import { isLive, isMoving, statusOf } from "./status.js";
import { count, timeOf, why } from "./text.js";

// A shorter silence before a stop is taken for the runtime's own work, and not a model's.
const SILENCE = 0.05;
// What `Date` loses of a time.
const CLOCK_STEP = 0.001;
const BEFORE_A_MODEL_CALL = new Set([
  "UserMessage", "ToolResult", "ToolReport", "Correction", "Summary", "AgentStarted", "Answer",
  "EffectNotice",
]);

// The tool or the workflow goes on by itself after such a question, and after its answer.
const isAwaited = ({ id, call_id }) => id !== undefined && id !== call_id;

const unix = (iso) => Date.parse(iso) / 1000;

export function rowsOf(tree, id, now) {
  const root = tree.find((run) => run.record.id === id);
  return root ? runRows(root, { tree, now, depth: 0, stops: [] }) : [];
}

function runRows({ record, events }, outer) {
  const blocks = blocksOf(record, events, outer);
  const stops = stopsOf(record, events);
  // A stop that came down the tree is told once, where it landed.
  const own = stops.filter((stop) => !outer.stops.some((above) => above.text === stop.text));
  const inner = { ...outer, depth: outer.depth + 1, stops: outer.stops.concat(own) };
  const children = outer.tree.filter((run) => run.record.parent_id === record.id);
  const groups = [];
  const add = (at, row, nested = []) => {
    const key = `${record.id} ${row.key}`;
    groups.push({ at, rows: [{ ...row, key, depth: inner.depth, stops: inner.stops }, ...nested] });
  };

  // Each wait and effect goes under the call that made it. Those of a workflow's own code are left over.
  const sideRows = [...waitRows(record, events, outer.now), ...effectRows(record)];
  const byMaker = Map.groupBy(sideRows, (row) => row.maker);

  for (const row of modelRows(record, events, blocks)) add(row.bars[0].from, row);
  for (const message of events.filter((event) => event.type === "ModelMessage")) {
    for (const call of message.parts.filter((part) => part.type === "ToolCall")) {
      const nested = children
        .filter((run) => run.record.parent_call_id === call.id)
        .flatMap((run) => runRows(run, { ...inner, depth: inner.depth + 1 }));
      const made = (byMaker.get(call.id) ?? []).map((row) =>
        ({ ...row, key: `${record.id} ${row.key}`, depth: inner.depth + 1, stops: inner.stops }));
      byMaker.delete(call.id);
      add(message.timestamp, toolRow(call, message, record, events, blocks), [...made, ...nested]);
    }
  }
  for (const row of [...byMaker.values()].flat()) add(row.bars[0]?.from ?? Number.MAX_VALUE, row);
  for (const stop of own) {
    const facts = [["Reason", stop.text], ["Landed", new Date(stop.at * 1000).toLocaleString()]];
    const { key, name, status } = stop;
    add(stop.at, { key, kind: "stop", name, status, stop, bars: [], facts });
  }
  groups.sort((one, other) => one.at - other.at);

  const run = {
    key: record.id, kind: "run", name: record.agent, status: statusOf(record),
    depth: outer.depth, stops: inner.stops, marks: stops, bars: blocks,
    facts: [
      ["Run", record.id],
      ["Reason", record.reason ? why(record.reason) : undefined],
      ["Error", record.error ?? undefined],
      ["Wakes", record.wakes_at ? timeOf(record.wakes_at) : undefined],
      ["Abort handler", record.abort_handler ?? undefined],
      ["Text", record.text || undefined],
    ],
  };
  return [run, ...groups.flatMap((group) => group.rows)];
}

/** The stretches in which the run had an owner. */
function blocksOf(record, events, { tree, now }) {
  // A dead owner's end is stored only when it is noticed, so its block ends at its last event.
  const lastSeen = (from, noticed) =>
    tree.flatMap((run) => run.events).reduce(
      (last, { timestamp }) => (timestamp < noticed - SILENCE ? Math.max(last, timestamp) : last),
      from);
  const ends = events.filter((event) => event.type === "RunEnded" && event.started_at);
  // An Abort at rest that had a handler or undos to run may be stored with the start of the last block.
  const blocks = ends.filter((end, place) => +end.started_at !== +ends[place - 1]?.started_at).map((end) => {
    const { seq, started_at: from, stopped_at, timestamp, reason } = end;
    const died = reason?.type === "LeaseLost" && stopped_at === null;
    return { seq, from, to: died ? lastSeen(from, timestamp) : timestamp, state: stateOf(end) };
  });
  const from = unix(record.started_at);
  if (record.status === "queued" || from < blocks.at(-1)?.from + CLOCK_STEP) return blocks;
  if (!isLive(record)) return [...blocks, { from, to: lastSeen(from, Infinity), state: "cut" }];
  return [...blocks, { from, to: Math.max(now, from, events.at(-1)?.timestamp ?? 0), state: "live" }];
}

const stateOf = ({ status, reason }) => (status === "failed" ? "failed" : reason ? "cut" : "done");

function stopsOf(record, events) {
  const ends = events.filter((event) => event.type === "RunEnded" && event.reason);
  // A stop that is still unwinding, and a lost lease, are only in the record.
  if (record.reason && ends.at(-1)?.reason.type !== record.reason.type) {
    ends.push({ ...record, seq: "record", timestamp: unix(record.updated_at) });
  }
  return ends.map(({ seq, reason, status, stopped_at, timestamp }) => ({
    key: `stop ${seq}`, at: stopped_at ?? timestamp, status: isMoving({ status, reason }) ? "moved" : status,
    name: reason.type, message: reason.message, text: why(reason),
  }));
}

function modelRows(record, events, blocks) {
  const rows = [];
  const asked = new Map();
  const add = ({ author, branch, usage }, bar, status, facts = []) => {
    asked.set(branch, (asked.get(branch) ?? 0) + 1);
    const key = `model ${branch} ${asked.get(branch)}`;
    rows.push({ key, kind: "model", name: "model", note: author, tokens: usage && inAndOut(usage), status, bars: [bar], facts });
  };
  // A call that has said nothing has no event. It shows in what its branch is waiting for.
  const lanes = new Map();
  const addSilent = (block, status) => {
    const { state } = block;
    for (const lane of lanes.values()) {
      const from = Math.max(lane.since, block.from);
      const forked = [...lanes.values()].some((other) => other.steps && isUnder(other, lane));
      if (!lane.due || lane.calls.size || forked) continue;
      if (state === "live" || block.to - from > SILENCE) {
        add(lane, { from, to: Math.max(from, block.to), state }, status);
      }
    }
  };

  for (const event of events) {
    const { type, branch, timestamp } = event;
    if (type === "RunEnded") {
      const block = blocks.find(({ seq, state }) => seq === event.seq && state !== "done");
      const status = block?.state === "cut" ? "interrupted" : "failed";
      if (block) addSilent({ ...block, to: event.stopped_at ?? block.to }, status);
      continue;
    }
    if (event.host !== undefined) {
      // A guest stores a note for each reply. Its messages may be a node's, and are no replies.
      const outer = lanes.get(branch.split("//")[0]);
      if (outer) outer.due = false;
      if (type === "Note" && event.usage) {
        const from = event.asked_at ?? timestamp;
        add(event, { from, to: timestamp, state: "done" }, null, [["Usage", tokensOf(event.usage)]]);
      }
      continue;
    }
    const lane = lanes.get(branch) ?? { branch, author: record.agent, calls: new Set(), steps: 0 };
    lanes.set(branch, lane);
    if (type === "ModelMessage") {
      const { interrupted, text, usage, model, finish } = event;
      const from = event.asked_at ?? lane.since ?? timestamp;
      add(event, { from, to: timestamp, state: interrupted || cutOf(event) ? "cut" : "done" },
        flawOf(event),
        [["Text", text || undefined], ["Model", model ?? undefined], ["Finish", finish ?? undefined], ["Usage", tokensOf(usage)]]);
      for (const part of event.parts) if (part.type === "ToolCall") lane.calls.add(part.id);
    }
    if (type === "Summary") {
      add(event, { from: lane.since ?? timestamp, to: timestamp, state: "done" }, "summary",
        [["Model", event.model ?? undefined], ["Usage", tokensOf(event.usage)]]);
    }
    if (type === "ToolResult") lane.calls.delete(event.call_id);
    if (type === "AgentStarted") Object.assign(lane, { author: event.author, steps: lane.steps + 1 });
    if (type === "AgentEnded") lane.steps -= 1;
    Object.assign(lane, { since: timestamp, due: (BEFORE_A_MODEL_CALL.has(type) && !isAwaited(event)) || event.interrupted });
  }
  const block = blocks.at(-1);
  if (record.status === "running" && block?.state === "live") addSilent(block, "running");
  return rows;
}

const isUnder = (lane, other) => lane !== other && lane.branch.startsWith(other.branch);

function toolRow(call, message, record, events, blocks) {
  const receipt = record.receipts.find((receipt) => receipt.call_id === call.id);
  const own = events.filter((event) => event.call_id === call.id || event.under === call.id);
  const result = own.find((event) =>
    call.kind === "background"
      ? event.error_code || (event.type === "ToolReport" && event.status !== "running")
      : event.type === "ToolResult");
  // The questions of a call's guest hold it up as those of a nested run do.
  const ofGuest = events.filter(({ host }) => host === call.id).map((event) => ({ ...event, under: call.id }));
  const questions = [...own, ...ofGuest].filter((event) => event.type === "Question" && !isAwaited(event));
  const rests = own.filter((event) => event.type === "Resting");

  let bars = [];
  for (const block of blocks) {
    const from = Math.max(block.from, message.timestamp);
    const within = (event) => event.timestamp >= from && event.timestamp <= block.to;
    if (from > block.to || result?.timestamp < from) continue;
    if (questions.some((question) => question.timestamp < from && holds(question, block, events))) continue;
    if (rests.some((rest) => rest.timestamp < from && !hasEnded(rest, block, events))) continue;
    const question = questions.find(within);
    const rest = rests.findLast(within);
    if (question?.kind === "confirm" && !question.under) continue;
    if (question) bars.push({ from, to: question.timestamp, state: "done" });
    else if (result && within(result)) bars.push({ from, to: result.timestamp, state: endOf(result) });
    else if (rest && !hasEnded(rest, block, events)) bars.push({ from, to: rest.timestamp, state: "done" });
    else bars.push({ from, to: block.to, state: block.state === "live" ? "live" : "cut" });
  }
  // The receipt knows how often the tool was entered. In the other blocks the call was only open.
  const entered = bars.toSorted((one, other) => other.to - other.from - (one.to - one.from));
  bars = bars.filter((bar) => entered.indexOf(bar) < (receipt?.attempts ?? 0));

  const notes = [
    receipt?.attempts > 1 && `×${receipt.attempts}`,
    result?.parts.length > 0 && count(result.parts.length, "attachment"),
    result && endOf(result) === "failed" && (result.error_code === "DECLINED" ? "declined" : "failed"),
  ];
  return {
    key: call.id, kind: "tool", name: call.name, status: receipt?.status, bars, result,
    note: notes.filter(Boolean).join(" "),
    facts: [
      ["Call", call.id],
      ["Attempts", receipt?.attempts],
      ["Arguments", call.args],
      [result?.error_code ?? "Result", result?.value],
    ],
  };
}

/** Whether a question of an earlier block keeps its tool from running in this one. */
function holds(question, block, events) {
  if (question.kind === "result" && !question.under) return true;
  return !events.some((event) => endsWait(event, block) && event.id === question.id && event.seq > question.seq);
}

/** Whether one of the waits that a call rests on has ended by the end of this block. */
const hasEnded = (rest, block, events) => events.some((event) => endsWait(event, block) && rest.waits.includes(event.id));

const endsWait = ({ type, timestamp }, block) => ["Answer", "TimeUp", "Withdrawn"].includes(type) && timestamp <= block.to;

function endOf({ error_code }) {
  if (["INVOCATION_ABORTED", "TOOL_STOPPED", "TOOL_TIMEOUT"].includes(error_code)) return "cut";
  return error_code ? "failed" : "done";
}
