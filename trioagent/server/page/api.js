// Requests to the server. Streams are read with fetch, as EventSource cannot send a token.

import { byId } from "./dom.js";
import { parse } from "./json.js";

export const ROOT = new URL("..", import.meta.url);
const TOKEN = `trioagent token ${ROOT.pathname}`;

// A request that a dead connection has swallowed would otherwise never end.
const PATIENCE = 30_000;

let asking = null;
let skew = 0;

/** Unix time on the server's clock, which the events are stamped by. */
export const now = () => Date.now() / 1000 + skew;

export const runPath = (id, rest = "") => `runs/${encodeURIComponent(id)}${rest}`;

/** With `slow`, wait for however long the server takes, as it may to stop a run or to try an undo. */
export async function json(path, { slow = false, ...options } = {}) {
  const response = await request(path, { ...options, patience: slow ? null : PATIENCE });
  return parse(await response.text().catch((error) => lose(error, options.signal)));
}

/**
 * Return a good response, asking for a token until there is one. An error has its `status` and `type`,
 * and `isLost` if the server may have acted on the request all the same.
 */
export async function request(path, { body, headers, signal, patience } = {}) {
  for (;;) {
    await asking;
    const token = sessionStorage.getItem(TOKEN);
    const response = await fetch(new URL(path, ROOT), {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      headers: {
        ...headers,
        ...(body && { "Content-Type": "application/json" }),
        ...(token && { Authorization: `Bearer ${token}` }),
      },
      cache: "no-store",
      signal: AbortSignal.any([signal, patience && AbortSignal.timeout(patience)].filter(Boolean)),
    }).catch((error) => lose(error, signal));
    noteClock(response);
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({}));
    if (response.status !== 401) {
      const message = error?.message ?? `The server answered with status ${response.status}.`;
      const { status } = response;
      throw Object.assign(new Error(message), { status, type: error?.type, isLost: status >= 500 && !error?.type });
    }
    if (token === sessionStorage.getItem(TOKEN)) asking ??= askForToken(token !== null);
  }
}

function lose(error, signal) {
  if (signal?.aborted) throw error;
  throw Object.assign(new Error("The server cannot be reached."), { isLost: true });
}

/** For `catch`: give null in place of a 404. */
export function orNull(error) {
  if (error.status === 404) return null;
  throw error;
}

export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) return;
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield parse(line.slice(5));
  }
}

async function askForToken(refused) {
  const [dialog, input] = [byId("login"), byId("token")];
  byId("login-note").textContent = refused
    ? "That token was refused. Try another."
    : "It is kept in this tab only, until the tab is closed.";
  // Escape closes a dialog, and the page can do nothing without a token.
  while (!input.value || !input.validity.valid) {
    dialog.showModal();
    await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  }
  sessionStorage.setItem(TOKEN, input.value.trim());
  input.value = "";
  asking = null;
}

function noteClock(response) {
  // The header has whole seconds, so it only tells a clock that is clearly wrong.
  const ahead = (Date.parse(response.headers.get("Date")) + 500 - Date.now()) / 1000;
  if (Math.abs(ahead - skew) > 2) skew = Math.abs(ahead) > 2 ? ahead : 0;
}
