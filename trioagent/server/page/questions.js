// The cards of the questions that a run waits on, and what their buttons mean.

import { h, lazy, show } from "./dom.js";
import { kindOf, valueOfTyped } from "./json.js";
import { hasHidden, literal } from "./literal.js";
import { inFull, timeOf } from "./text.js";

// By then a poll has taken an answered card away, and the same question could only be a new one.
const UNTIL_GONE = 10_000;

// A question that is asked again keeps its id. It gets a new card, with nothing typed in it.
const keyOf = ({ id, kind, attempt, full_args, args, details }) => JSON.stringify([id, kind, attempt, full_args ?? args, details]);

// What each card was drawn from. An answer is for that, whatever has been polled since.
const drawnFrom = new WeakMap();
// The keys of the cards whose answer is on its way, or has been taken.
const answered = new Set();

export function questionsOf(turn) {
  // A nested run's question comes up to its parent only once it rests, and is then in both.
  const all = (turn?.tree ?? []).flatMap(({ record }) => record.questions);
  const cards = [...new Map(all.map((each) => [each.id, each])).values()].map((question) => {
    const key = `${turn.record.id} ${keyOf(question)}`;
    const disabled = turn.record.status === "stopping" || answered.has(key);
    return lazy(h("form.question", { "data-key": key, tabindex: -1 }), disabled, (card) => {
      drawnFrom.set(card, { question, turn });
      show(card, contentOf(question, disabled));
    });
  });
  return [cards.length > 1 && h("p.tally", {}, `${cards.length} questions wait for an answer.`), cards];
}

/** Give `send` the turn of a card and the body of its answer. The card takes no other meanwhile. */
export async function answerCard(card, button, send) {
  const { question, turn } = drawnFrom.get(card);
  const { id, attempt, kind } = question;
  const { value } = card.elements.answer ?? card.elements.reason;
  const given = button.name === "decline"
    ? { declines: { [id]: value } }
    : { answers: { [id]: kind === "confirm" ? true : valueOfTyped(value) } };
  if (answered.has(card.dataset.key)) return;
  answered.add(card.dataset.key);
  try {
    await send(turn, { ...given, attempts: { [id]: attempt } });
    setTimeout(() => answered.delete(card.dataset.key), UNTIL_GONE);
  } catch (error) {
    answered.delete(card.dataset.key);
    throw error;
  }
}

/** Say under an answer how it will be read, since `12` is a number and `012` is text. */
export function explainTyped({ name, value, form }) {
  if (name !== "answer") return;
  show(form.querySelector("output"), value && `Answer sends this as ${kindOf(valueOfTyped(value))}.`);
}

function contentOf(question, disabled) {
  const { kind, attempt, deadline } = question;
  const { tool, title, details, args, type } = adkRequestOf(question) ?? requestOf(question);
  // Nothing is clipped here, as the user must see all that they approve.
  const [about, given] = [details == null ? "" : inFull(details), Object.keys(args).length ? inFull(args) : ""];
  const input = (name, label, placeholder, required) =>
    h("input", { name, type, "aria-label": label, placeholder, autocomplete: "off", required });
  const button = (name, text) =>
    h(name === "decline" ? "button" : "button.primary",
      { name, formnovalidate: name === "decline", disabled, "data-guard": true }, text);
  // A form that is submitted from its field presses its first button. That must not approve what the
  // person is giving a reason against, and a phone's keyboard can do it with no Enter to be stopped.
  const noDefault = h("button", { hidden: true, disabled: true });
  const controls = kind === "confirm"
    ? [noDefault, button("approve", "Approve"), button("decline", "Decline"),
       input("reason", `Reason to decline ${tool}`, "Why not? (optional)", false)]
    : [input("answer", `Answer for ${tool}`, "An answer, or a reason to decline", true),
       button("send", "Answer"), button("decline", "Decline")];
  return [
    h("h3", {}, literal(title)),
    kind === "confirm" && attempt > 0 && h("p.warning", {}, "This is asked again, because its arguments have changed."),
    about && h("p.text", {}, literal(about)),
    given && h("pre", {}, literal(given)),
    hasHidden(title + about + given) && h("p.warning", {}, "This has invisible characters, which are spelt out and marked."),
    deadline && h("small", {}, `It expires at ${timeOf(deadline)}.`),
    h("div.buttons", {}, controls),
    kind !== "confirm" && h("output", {}),
  ];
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
