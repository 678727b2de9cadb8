// Drawing a session's conversation, and the questions that a run waits on.

import { h } from "./dom.js";
import { badge, clip, facts, hint, pretty, why } from "./text.js";
import { canResume } from "./watch.js";

const ENDS = { INVOCATION_ABORTED: "aborted", DECLINED: "declined", TOOL_STOPPED: "cancelled" };

export function messagesOf(watch) {
  if (!watch?.record) return hint("Send a message to start a run, or pick one from the list.");
  const runs = new Map();
  for (const event of watch.session?.events ?? []) {
    if (!runs.has(event.run_id)) runs.set(event.run_id, []);
    runs.get(event.run_id).push(event);
  }
  runs.set(watch.id, watch.events);
  return [...runs].map(([id, events]) => {
    const ends = new Map(events.filter(endsCall).map((event) => [event.call_id, event]));
    const items = events.map((event) => itemOf(event, ends, watch));
    return h("div.turn", { "data-key": id }, items);
  });
}

export function draftsOf(watch) {
  return [...(watch?.drafts.values() ?? [])].map(({ branch, author, text, reasoning }) =>
    h("article.said.draft", { "data-key": branch },
      h("h3", {}, author), reasoning && h("p.thought", {}, reasoning), text && h("p.text", {}, text)));
}

export function questionsOf(record) {
  const disabled = !canResume(record);
  return (record?.questions ?? []).map(({ call_id, kind, attempt, tool, args, details }) => {
    const title = { confirm: `Run ${tool}?`, result: `${tool} waits for its result` }[kind];
    const controls = kind === "confirm"
      ? [h("button.primary", { value: "true", disabled }, "Approve"), h("button", { value: "false", disabled }, "Decline")]
      : [h("input", { name: "answer", "aria-label": `Answer for ${tool}`, placeholder: "JSON or text", autocomplete: "off", required: true }),
         h("button.primary", { disabled }, "Answer")];
    return h("form.question", { "data-key": `${call_id} ${kind} ${attempt}`, "data-call": call_id },
      h("h3", {}, title ?? `${tool} asks for input`),
      // Nothing is clipped here, as the user must see all that they approve.
      details != null && h("p.text", {}, typeof details === "string" ? details : JSON.stringify(details, null, 2)),
      Object.keys(args).length > 0 && h("pre", {}, JSON.stringify(args, null, 2)),
      h("div.buttons", {}, controls));
  });
}

const endsCall = ({ type, status }) => type === "ToolResult" || (type === "ToolReport" && status !== "running");

function itemOf(event, ends, watch) {
  const key = { "data-key": event.seq };
  switch (event.type) {
    case "UserMessage": {
      const files = event.parts.filter((part) => part.type !== "Text");
      return h("article.said.user", key, h("h3", {}, "user"), h("p.text", {}, event.text),
        files.map((part) => h("small", {}, `[${part.name ?? part.media_type}] `)));
    }
    case "ModelMessage": {
      const thought = event.parts.filter((part) => part.type === "Reasoning").map((part) => part.text).join("");
      return h("article.said", key,
        h("h3", {}, event.author, event.interrupted && badge("interrupted")),
        thought && h("details", {}, h("summary", {}, "Reasoning"), h("p.thought", {}, thought)),
        event.text && h("p.text", {}, event.text),
        event.parts.filter((part) => part.type === "ToolCall").map((call) => callOf(call, ends.get(call.id), watch)));
    }
    case "Correction":
      return h("p.note", key, `Asked again: ${event.text}`);
    case "Summary":
      return h("p.note", key, "Earlier messages were summarised for the model.");
    case "RunEnded": {
      if (!event.reason && event.status !== "failed") return null;
      const error = event.run_id === watch.id && event === watch.events.at(-1) && watch.record.error;
      const plain = ["Abort", "Detach"].includes(event.reason?.type);
      const text = error || (plain ? event.reason.message : event.reason && why(event.reason));
      return h("p.note", key, badge(event.status), text && ` ${text}`);
    }
    default:
      return null;
  }
}

function callOf(call, end, { record, updates }) {
  const receipt = record.receipts.find((receipt) => receipt.call_id === call.id);
  const code = end?.error_code;
  const status = code ? (ENDS[code] ?? "failed") : end && call.kind !== "background" ? "completed" : receipt?.status;
  const update = status === "running" && updates.has(call.id) && clip(pretty(updates.get(call.id)), 200);
  const args = Object.entries(call.args).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  return h("details.call", { "data-key": call.id },
    h("summary", {},
      h("code", {}, h("b", {}, call.name), `(${clip(args.join(", "), 200)})`),
      badge(status ?? (end ? "completed" : "open")),
      update && h("small", {}, update)),
    facts([["Arguments", call.args], [code ?? "Result", end?.value]]));
}
