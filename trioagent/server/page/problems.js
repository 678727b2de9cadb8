// Telling a person what has gone wrong. The server's own messages are written for programmers.

import { byId, h, show } from "./dom.js";
import { checkGuards } from "./guard.js";

const WORDS = {
  RunNotFound: "This server has no such run. It may have been deleted, or kept in another store.",
  SessionNotFound: "This server has no such conversation. It may have been deleted, or kept in another store.",
  SessionBusy: "This conversation has a run that is not finished. Wait for it, answer it or stop it first.",
  RunBusy: "The run is already going.",
  BadAnswer: "The answer was not taken. The question may have been answered, changed or withdrawn meanwhile.",
  RunIncompatible: "The agent's code has changed so that it cannot continue this run. Stop the run, or bring the old code back.",
  RunnerClosed: "The server is restarting. Try again in a moment.",
  NotStarted: "The server is starting. Try again in a moment.",
  StoreError: "The server cannot reach its database. Try again in a moment.",
  TooManyRuns: "The server is running all that it can. Try again in a moment.",
  TooLarge: "That is more than the server takes at once. Send less.",
  InternalError: "Something went wrong on the server. Its log has the cause.",
};
// For these, the server's message has particulars that are worth a look.
const DETAILED = ["BadAnswer", "RunIncompatible"];

// What a person did stays until they dismiss it or act again, and what a poll found until that works.
const problems = new Map();

/** Show an error, or with null take back the one from that source. `failed` says what did not happen. */
export function report(source, error, failed = "") {
  const then = !error?.isLost ? "" : source === "action" ? "It is safe to try again." : "The page keeps trying.";
  if (error) problems.set(source, { text: `${failed} ${wordsFor(error)} ${then}`.trim(), error });
  else if (!problems.delete(source)) return;
  const byText = new Map([...problems].map(([source, problem]) => [problem.text, { source, ...problem }]));
  show(byId("problem"), [...byText.values()].map(({ source, text, error }) =>
    h("div", { "data-key": source },
      h("p", {}, text, DETAILED.includes(error.type) && h("small", {}, error.message)),
      source === "action" && h("button.quiet", {}, "Close"))));
  checkGuards();
}

const wordsFor = ({ type, message }) =>
  WORDS[type] ?? message.replace(/^./, (first) => first.toUpperCase()).replace(/[^.]$/, "$&.");

byId("problem").onclick = ({ target }) => {
  if (target.matches("button")) report("action", null);
};
