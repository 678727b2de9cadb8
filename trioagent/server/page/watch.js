// Keeping up with one run. Its own events are streamed, and its tree is polled, since the events
// of nested runs are not in its stream.

import { eventsOf, json, request, runPath } from "./api.js";

const LIVE_POLL = 400;
const RESTING_POLL = 2000;

export const isLive = (record) => ["queued", "running", "stopping"].includes(record?.status);

export const canResume = (record) => ["waiting", "detached", "failed"].includes(record?.status);

export class Watch {
  record = null;
  tree = [];
  session = null;
  events = [];
  /** The replies that are still coming, by branch. */
  drafts = new Map();
  /** The latest update of each running tool, by call id. */
  updates = new Map();

  #ended = new AbortController();
  #following = false;
  #stale = true;
  #wake = () => {};

  /** `changed` is told whether more than a draft has; `failed` gets an error, or null for none. */
  constructor(id, changed, failed) {
    Object.assign(this, { id, changed, failed });
    this.#poll();
  }

  close() {
    this.#ended.abort();
    this.#wake();
  }

  refresh() {
    this.#stale = true;
    this.#wake();
  }

  async #poll() {
    const { signal } = this.#ended;
    while (!signal.aborted) {
      const began = performance.now();
      try {
        await this.#load(signal);
        this.failed(null);
      } catch (error) {
        if (signal.aborted) return;
        this.failed(error);
        if (error.status === 404) return;
      }
      // The pause grows with the cost of a load, so that a large tree does not busy the server.
      await new Promise((resolve) => setTimeout(resolve, Math.min(performance.now() - began, 2000)));
      if (this.#stale && this.record) continue;
      await new Promise((resolve) => {
        this.#wake = resolve;
        setTimeout(resolve, isLive(this.record) && !document.hidden ? LIVE_POLL : RESTING_POLL);
      });
    }
  }

  async #load(signal) {
    const stale = this.#stale;
    this.#stale = false;
    // An undo may be tried at any time, and changes nothing else in the record of the root.
    const hasUndos = this.tree.some(({ record }) => record.effects.some(({ status }) => status === "undo_due"));
    if (!stale && !hasUndos && !isLive(this.record)) {
      if (same(await json(runPath(this.id), { signal }), this.record)) return;
    }
    const { runs } = await json(runPath(this.id, "/tree"), { signal });
    const { record, events } = runs.find((run) => run.record.id === this.id);
    if (!same(record, this.record)) this.session = await sessionOf(record, signal);
    Object.assign(this, { record, tree: runs });
    // While there is a stream, only it knows which deltas a message replaces.
    if (!this.#following) {
      if (events.length > this.events.length) this.events = [...events];
      this.drafts.clear();
      if (isLive(record)) this.#follow(signal);
    }
    this.changed(true);
  }

  async #follow(signal) {
    this.#following = true;
    try {
      const headers = { "Last-Event-ID": this.events.at(-1)?.seq ?? 0 };
      const response = await request(runPath(this.id, "/events"), { headers, signal });
      for await (const event of eventsOf(response)) this.#take(event);
    } catch {
      // The next poll follows again, or reports why it cannot.
    }
    this.#following = false;
    this.updates.clear();
    if (!isLive(this.record)) this.refresh();
  }

  #take(event) {
    const { type, branch, author } = event;
    if (type === "TextDelta" || type === "ReasoningDelta") {
      const draft = this.drafts.get(branch) ?? { author, branch, text: "", reasoning: "" };
      draft[type === "TextDelta" ? "text" : "reasoning"] += event.text;
      this.drafts.set(branch, draft);
      this.changed(false);
      return;
    }
    if (type === "ToolUpdate") this.updates.set(event.call_id, event.value);
    if (type === "ModelMessage") this.drafts.delete(branch);
    if (type === "RunEnded") this.drafts.clear();
    if (event.seq > (this.events.at(-1)?.seq ?? 0)) {
      this.events.push(event);
      this.refresh();
    }
    this.changed(true);
  }
}

const same = (one, other) =>
  one.status === other?.status && one.updated_at === other.updated_at && one.questions.length === other.questions.length;

async function sessionOf({ session_id, user }, signal) {
  const path = `sessions/${encodeURIComponent(session_id)}?${new URLSearchParams({ user })}`;
  try {
    return await json(path, { signal });
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}
