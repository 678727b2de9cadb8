// Drawing a session's conversation, and the questions that a run waits on.

import { h } from "./dom.js";
import { mediaOf } from "./media.js";
import { cutOf, flawOf, sourcesOf } from "./replies.js";
import { argumentsOf, badge, clip, facts, hint, pretty, timeOf, why } from "./text.js";

const ENDS = { INVOCATION_ABORTED: "aborted", DECLINED: "declined", TOOL_STOPPED: "cancelled", EXPIRED: "expired" };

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

export function questionsOf(watch) {
  // A nested run's question comes up to its parent only once it rests, and is then in both.
  const all = (watch?.tree ?? []).flatMap(({ record }) => record.questions);
  const disabled = watch?.record?.status === "stopping";
  return [...new Map(all.map((each) => [each.id, each])).values()].map((question) => {
    const { id, kind, attempt, deadline } = question;
    const { tool, title, details, args, type } = adkRequestOf(question) ?? requestOf(question);
    const input = (name, label, placeholder, required) =>
      h("input", { name, type, "aria-label": label, placeholder, autocomplete: "off", required });
    const decline = h("button", { name: "decline", formnovalidate: true, disabled }, "Decline");
    const controls = kind === "confirm"
      ? [h("button.primary", { disabled }, "Approve"), decline,
         input("reason", `Reason to decline ${tool}`, "Why not? (optional)", false)]
      : [input("answer", `Answer for ${tool}`, "JSON or text, or a reason to decline", true),
         h("button.primary", { disabled }, "Answer"), decline];
    return h("form.question", { "data-key": `${id} ${kind} ${attempt}`, "data-id": id },
      h("h3", {}, title),
      // Nothing is clipped here, as the user must see all that they approve.
      details != null && h("p.text", {}, typeof details === "string" ? details : JSON.stringify(details, null, 2)),
      Object.keys(args).length > 0 && h("pre", {}, JSON.stringify(args, null, 2)),
      deadline && h("small", {}, `It expires at ${timeOf(deadline)}.`),
      h("div.buttons", {}, controls));
  });
}

function requestOf({ kind, tool, details, args, full_args }) {
  const title = { confirm: `Run ${tool}?`, result: `${tool} waits for its result` }[kind];
  // A confirmation holds for the tool's defaults too.
  return { tool, title: title ?? `${tool} asks for input`, details, args: full_args ?? args };
}

/** ADK asks a person by calling one of two functions, which are no tools. */
function adkRequestOf({ author, tool, details, args }) {
  if (tool === "adk_request_credential") {
    const how = [args.message, details?.exchangedAuthCredential?.oauth2?.authUri].filter(Boolean).join("\n");
    return { tool: author, title: `${author} asks you to sign in`, details: how || details, args: {}, type: "password" };
  }
  if (tool !== "adk_request_input") return null;
  const { message, ...rest } = details ?? {};
  const given = Object.entries(rest).filter(([, value]) => value !== null);
  return { tool: author, title: `${author} asks for input`, details: message, args: Object.fromEntries(given) };
}

const endsCall = ({ type, status }) => type === "ToolResult" || (type === "ToolReport" && status !== "running");

function itemOf(event, ends, watch) {
  const key = { "data-key": event.seq };
  switch (event.type) {
    case "UserMessage": {
      const files = event.parts.filter((part) => part.type !== "Text");
      return h("article.said.user", key, h("h3", {}, event.author), h("p.text", {}, event.text),
        files.map((part) => h("small", {}, `[${part.name ?? part.media_type}] `)));
    }
    case "ModelMessage": {
      const thought = event.parts.filter((part) => part.type === "Reasoning").map((part) => part.text).join("");
      const flaw = flawOf(event), cut = cutOf(event);
      // One that only tells of a request that has led to nothing is left to the timeline.
      if (event.interrupted && !event.parts.length && !cut) return null;
      return h("article.said", key,
        h("h3", {}, event.author, event.model && h("small.model", {}, event.model), flaw && badge(flaw)),
        thought && h("details", {}, h("summary", {}, "Reasoning"), h("p.thought", {}, thought)),
        event.text && h("p.text", {}, event.text),
        cut && h("p.cut-off", {}, cut),
        sourcesOf(event),
        event.parts.filter((part) => part.type === "ToolCall").map((call) => callOf(call, ends.get(call.id), watch)));
    }
    case "Correction":
      return h("p.note", key, `Asked again: ${event.text}`);
    case "EffectNotice":
      return h("p.note", key, `The model was told: ${event.text}`);
    case "Sleep":
      return h("p.note", key, `Sleeps until ${timeOf(event.deadline)}.`);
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
  return h("details.call", { "data-key": call.id },
    h("summary", {},
      h("code", {}, h("b", {}, call.name), `(${argumentsOf(call.args)})`),
      badge(status ?? (end ? "completed" : "open")),
      update && h("small", {}, update)),
    facts([["Arguments", call.args], [code ?? "Result", end?.value]]),
    mediaOf(end));
}
