// Requests to the server. Streams are read with fetch, as EventSource cannot send a token.

import { byId } from "./dom.js";

export const ROOT = new URL("..", import.meta.url);
const TOKEN = `trioagent token ${ROOT.pathname}`;

let asking = null;
let skew = 0;

/** Unix time on the server's clock, which the events are stamped by. */
export const now = () => Date.now() / 1000 + skew;

export const runPath = (id, rest = "") => `runs/${encodeURIComponent(id)}${rest}`;

export const json = async (path, options) => (await request(path, options)).json();

/** Return a good response, asking for a token until there is one. An error has its `status` and `type`. */
export async function request(path, { body, headers, signal } = {}) {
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
      signal,
    }).catch((error) => {
      throw signal?.aborted ? error : new Error("The server cannot be reached.");
    });
    noteClock(response);
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({}));
    if (response.status !== 401) {
      const message = error?.message ?? `The server answered with status ${response.status}.`;
      throw Object.assign(new Error(message), { status: response.status, type: error?.type });
    }
    if (token === sessionStorage.getItem(TOKEN)) asking ??= askForToken(token !== null);
  }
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
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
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
