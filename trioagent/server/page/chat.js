// Drawing a session's conversation: its turns, the replies that are coming, and what it is doing now.

import { addressOf } from "./address.js";
import { h, lazy, show } from "./dom.js";
import { literal } from "./literal.js";
import { growingMarkdown, markdown } from "./markdown.js";
import { mediaOf, picturesShown } from "./media.js";
import { cutOf, flawOf, sourcesOf, tokensOf } from "./replies.js";
import { isLive, isMoving, statusOf } from "./status.js";
import { argumentsOf, badge, clip, facts, hint, pretty, shortTime, signature, timeOf, why } from "./text.js";

const ENDS = { INVOCATION_ABORTED: "aborted", DECLINED: "declined", TOOL_STOPPED: "cancelled", EXPIRED: "expired" };
const TURNS_AT_A_TIME = 50;
const LONGEST_NEWS = 200;

export function messagesOf(session, pages) {
  if (!session) {
    return h("div.welcome", {}, h("img", { src: "page/icon.svg", alt: "", width: 40, height: 40 }),
      h("p", {}, "Send a message to start a conversation, or pick one from the list."));
  }
  const { turns, chosen, chosenId } = session;
  if (!turns.length) return hint(session.isLoaded ? "This conversation has no messages." : "");
  const first = Math.max(0, Math.min(turns.length - pages * TURNS_AT_A_TIME, turns.indexOf(chosen)));
  return [
    first > 0 && h("button.earlier", { id: "earlier" }, "Show earlier messages"),
    turns.slice(first).map((turn) => {
      const { record, events, owesUndo } = turn;
      const element = h("div.turn", { "data-key": record.id, "aria-current": record.id === chosenId && "true" });
      // A turn that is over is not drawn again, so a long conversation costs no more than a short one.
      const version = isLive(record) ? {} : [events.length, statusOf(record), record.updated_at, owesUndo, picturesShown()].join();
      return lazy(element, version, (shown) => show(shown, turnOf(turn, session)));
    }),
  ];
}

function turnOf(turn, session) {
  const { record, events, owesUndo } = turn;
  const ends = new Map(events.filter(endsCall).map((event) => [event.call_id, event]));
  const lastEnd = events.findLast(({ type }) => type === "RunEnded");
  // A reply needs no heading if it follows another of the same agent and model.
  const said = events.filter(({ type }) => ["UserMessage", "ModelMessage", "RunEnded"].includes(type));
  const speaker = (event) => event && `${event.type} ${event.author} ${event.model}`;
  const continuing = new Set(said.filter((event, place) => speaker(event) === speaker(said[place - 1])));
  const context = { ...turn, ends, lastEnd, continuing, updates: session.updates };
  const link = addressOf(record, record.id);
  return [
    events.map((event) => itemOf(event, context)),
    record.agent === "user" && h("p.note", {}, "The session's state was set."),
    // Such a run is no part of the session, so its events are read only once it is chosen.
    !events.length && h("p.note", {}, badge(statusOf(record)), record.error && ` ${record.error}`),
    owesUndo && h("p.note.due", {}, badge("undo_due"), " Something that this turn did is still to be undone. ",
      h("a", { href: link, "data-inspect": true }, "See its effects")),
    h("footer", {}, shortTime(record.created_at), h("span", {}, tokensOf(record.total_usage)?.replace(/ \(.*/, "")),
      h("a", { href: link, "data-inspect": true }, "Timeline")),
  ];
}

export function draftsOf(session) {
  const own = [...(session?.drafts.values() ?? [])].filter(({ run_id }) => run_id === session.current?.record.id);
  return own.map(({ branch, author, text, reasoning, calls }) =>
    h("article.said.draft", { "data-key": branch },
      h("h3", {}, author),
      reasoning && h("p.thought", {}, reasoning),
      text && growingMarkdown(text),
      [...calls].map(([id, call]) =>
        h("div.call", { "data-key": id },
          h("div.summary", {}, signature(call.name, tail(call.text, 60)), badge("writing"))))));
}

/** Say what a run is doing, so that silence does not look like a hang. */
export function activityOf(turn, drafts, now) {
  const doing = turn && doingOf(turn, drafts);
  if (!doing) return null;
  const since = Math.max(turn.events.at(-1)?.timestamp ?? 0, Date.parse(turn.record.started_at) / 1000);
  const seconds = Math.floor(now - since);
  const time = seconds < 120 ? `${seconds} s` : `${Math.floor(seconds / 60)} min`;
  return [h("i.spinner", {}), h("span", {}, doing), seconds > 1 && h("small", { "aria-hidden": "true" }, time)];
}

function doingOf({ record }, drafts) {
  const status = statusOf(record);
  if (status !== "running") {
    return {
      moving: "Moving to another server. The run goes on there by itself.",
      queued: "Waiting for its turn",
      stopping: "Stopping",
      waking: "Waking up",
    }[status];
  }
  const tools = new Set(record.receipts.filter(({ status }) => status === "running").map(({ tool }) => tool));
  if (tools.size) return `Running ${clip([...tools].join(", "), 100)}`;
  return [...drafts.values()].some(({ text, calls }) => text || calls.size) ? "Writing" : "Thinking";
}

const tail = (text, size) => (text.length > size ? `…${text.slice(-size)}` : text);

const endsCall = ({ type, status }) => type === "ToolResult" || (type === "ToolReport" && status !== "running");

function itemOf(event, turn) {
  const key = { "data-key": event.seq };
  switch (event.type) {
    case "UserMessage": {
      const files = event.parts.filter((part) => part.type !== "Text");
      return h("article.said.user", key, h("h3.unseen", {}, event.author), h("p.text", { dir: "auto" }, event.text),
        files.map((part) => h("small", {}, `[${part.name ?? part.media_type}] `)));
    }
    case "ModelMessage": {
      const thought = event.parts.filter((part) => part.type === "Reasoning").map((part) => part.text).join("");
      const flaw = flawOf(event), cut = cutOf(event);
      // One that only tells of a request that has led to nothing is left to the timeline.
      if (event.interrupted && !event.parts.length && !cut) return null;
      return h("article.said", { ...key, "data-flaw": flaw },
        h(turn.continuing.has(event) && !flaw ? "h3.unseen" : "h3", {}, event.author, event.model && h("small.model", {}, event.model), flaw && badge(flaw)),
        thought && h("details", {}, h("summary", {}, "Reasoning"), h("p.thought", {}, thought)),
        event.text && markdown(event.text),
        cut && h("p.warning", {}, cut),
        sourcesOf(event),
        event.parts.filter((part) => part.type === "ToolCall").map((call) => callOf(call, turn)));
    }
    case "Correction":
      return h("p.note", key, `Asked again: ${event.text}`);
    case "EffectNotice":
      return h("p.note", key, `The model was told: ${event.text}`);
    case "Sleep":
      return h("p.note", key, `Sleeps until ${timeOf(event.deadline)}.`);
    case "Summary":
      return h("p.note", key, "Earlier messages were summarised for the model.");
    case "RunEnded":
      return endOf(event, turn, key);
    default:
      return null;
  }
}

function endOf(event, { record, events, lastEnd }, key) {
  const { status, reason } = event;
  if (status === "failed") {
    // A failure that the first release stored has its cause only in the record, until it is resumed.
    const isLatest = event === events.findLast((each) => each.type === "RunEnded" && each.status === "failed");
    return h("p.note.failure", key, badge(status), " ", event.error ?? (isLatest && record.error));
  }
  if (isMoving(event)) {
    const cause = reason.type === "LeaseLost" ? "Its server stopped responding" : "Its server was shut down";
    const isUnderWay = event === lastEnd && isMoving(record);
    return h("p.note", key, badge(isUnderWay ? "moving" : "moved"), ` ${cause}, so the run was passed on.`);
  }
  if (!reason) return null;
  return h("p.note", key, badge(status), " ", ["Abort", "Detach"].includes(reason.type) ? reason.message : why(reason));
}

function callOf(call, turn) {
  const end = turn.ends.get(call.id);
  const receipt = turn.record.receipts.find((receipt) => receipt.call_id === call.id);
  const code = end?.error_code;
  const isAsked = turn.record.questions.some(({ call_id, under }) => [call_id, under].includes(call.id));
  const open = isAsked ? "waiting" : receipt?.status;
  const status = code ? (ENDS[code] ?? "failed") : end && call.kind !== "background" ? "completed" : open;
  const news = status === "running" ? newsOf(call, turn) : status === "failed" && clip(pretty(end.value), LONGEST_NEWS);
  return h("details.call", { "data-key": call.id },
    h("summary", {},
      signature(call.name, argumentsOf(call.args)),
      badge(status ?? (end ? "completed" : "open")),
      news && h("small", {}, news)),
    lazy(h("div", {}), `${end?.seq} ${picturesShown()}`, (body) =>
      show(body, facts([["Arguments", call.args], [code ?? "Result", end?.value]]), mediaOf(end))));
}

/** The latest that a running call has to tell, or a run that is nested under it at any depth. */
function newsOf(call, { tree, updates }) {
  const nested = new Set();
  for (const { record } of tree) {
    if (record.parent_call_id === call.id || nested.has(record.parent_id)) nested.add(record.id);
  }
  const latest = updates.get([...updates.keys()].findLast((id) => nested.has(id)));
  if (latest) return [literal(`${latest.author}: `), tail(pretty(latest.value), 80)];
  return updates.has(call.id) && clip(pretty(updates.get(call.id)), LONGEST_NEWS);
}
