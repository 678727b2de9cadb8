// Keeping up with one session, whoever adds to it.
//
// A session is a list of turns, each with a run's `record` and `events`. The newest records are
// polled, which finds the runs that others start. The current turn is streamed as well, and it and
// the chosen turn have the `tree` of their nested runs.

import { eventsOf, json, orNull, request, runPath } from "./api.js";
import { currentOf, isDue, isLive, isMoving, isUnderWay } from "./status.js";

const LIVE_POLL = 400;
const RESTING_POLL = 1500;
const NEWEST = 10;
// An older run changes only if it is rolled back or its undo is settled, so it is read less often.
const POLLS_BETWEEN_WHOLE_READS = 10;

export class Session {
  turns = [];
  state = {};
  isLoaded = false;
  /** The replies that are still coming, by run and branch. */
  drafts = new Map();
  /** The latest update of each running tool by call id, and the latest news of each nested run by its id. */
  updates = new Map();

  #ended = new AbortController();
  #stream = null;
  // The ids and statuses of the newest runs. The whole session is read when they or its state change.
  #outline = null;
  #stateHasChanged = false;
  #roots = new Map();
  #polls = 0;
  #stale = true;
  #wake = () => {};

  /** `changed` is told whether more than a draft has; `failed` gets an error, or null for none. */
  constructor({ session, user, run }, changed, failed) {
    Object.assign(this, { id: session, user, chosenId: run, changed, failed });
    this.#poll();
  }

  /** The turn that Stop, Resume and the questions are about. */
  get current() {
    const record = currentOf(this.turns.map(({ record }) => record));
    return this.turns.find((turn) => turn.record === record);
  }

  /** The turn that the timeline shows. */
  get chosen() {
    return this.turns.find(({ record }) => record.id === this.chosenId) ?? this.current;
  }

  choose(id) {
    this.chosenId = id;
    this.refresh();
  }

  close() {
    this.#ended.abort();
    this.#closeStream();
    this.#wake();
  }

  refresh() {
    this.#stale = true;
    this.#wake();
  }

  /** Ask the server for the record of the current run, if there is one. It works after `close` too. */
  async look() {
    if (!this.id && !(await this.#find().then(() => true, orNull))) return null;
    return currentOf((await this.#records(NEWEST, null, json)).records);
  }

  async #poll() {
    const { signal } = this.#ended;
    while (!signal.aborted) {
      const began = performance.now();
      try {
        await this.#load();
        if (!signal.aborted) this.failed(null);
      } catch (error) {
        if (signal.aborted) return;
        this.failed(error);
      }
      // The pause grows with the cost of a load, so that a large tree does not busy the server.
      await new Promise((resolve) => setTimeout(resolve, Math.min(performance.now() - began, 2000)));
      if (this.#stale) continue;
      await new Promise((resolve) => {
        this.#wake = resolve;
        setTimeout(resolve, isUnderWay(this.current?.record) && !document.hidden ? LIVE_POLL : RESTING_POLL);
      });
    }
  }

  #get(path) {
    return json(path, { signal: this.#ended.signal });
  }

  /** Find the session of an address that names only a run. A nested run is shown in its root's. */
  async #find() {
    const record = await rootOf(await json(runPath(this.chosenId)));
    Object.assign(this, { id: record.session_id, user: record.user, chosenId: record.id });
  }

  /** Return up to `limit` of the newest records, oldest first, and the cursor of those before them. */
  async #records(limit, after, get = (path) => this.#get(path)) {
    const query = { session: this.id, user: this.user, newest_first: true, limit, ...(after && { after }) };
    const { runs, next } = await get(`runs?${new URLSearchParams(query)}`);
    return { records: runs.reverse(), next };
  }

  async #load() {
    const stale = this.#stale;
    this.#stale = false;
    if (!this.id) await this.#find();
    let { records, next } = await this.#records(NEWEST);
    const outline = records.map(({ id, status, started_at }) => `${id} ${status} ${started_at}`).join();
    const hasNews = outline !== this.#outline || this.#stateHasChanged;
    [this.#outline, this.#stateHasChanged] = [hasNews ? null : outline, false];
    const readsAll = hasNews || ++this.#polls % POLLS_BETWEEN_WHOLE_READS === 0;
    if (next && !readsAll) {
      const known = this.turns.map(({ record }) => record);
      records = [...known.slice(0, -records.length), ...records];
    }
    while (next && readsAll) {
      const older = await this.#records(1000, next);
      [records, next] = [[...older.records, ...records], older.next];
    }
    if (!records.length && this.turns.length) {
      this.turns = [];
      this.changed(true);
    }
    const path = `sessions/${encodeURIComponent(this.id)}?${new URLSearchParams({ user: this.user })}`;
    const whole = (hasNews || !records.length) && (await this.#get(path));
    const owing = readsAll && (await this.#rootsWithUndos());

    const before = new Map(this.turns.map((turn) => [turn.record.id, turn]));
    const trees = new Map();
    for (const record of new Set([currentOf(records), records.find(({ id }) => id === this.chosenId)])) {
      if (record && (stale || needsTree(before.get(record.id), record))) {
        trees.set(record.id, (await this.#get(runPath(record.id, "/tree"))).runs);
      }
    }
    if (!readsAll && !trees.size) return;

    this.#ended.signal.throwIfAborted();
    // Nothing is awaited from here on, so that the page never draws half of a load.
    const stored = Map.groupBy(whole?.events ?? [], (event) => event.run_id);
    this.turns = records.map((listed) => {
      const turn = before.get(listed.id) ?? { events: [], tree: [] };
      const own = trees.get(listed.id)?.find(({ record }) => record.id === listed.id);
      const events = own?.events ?? stored.get(listed.id) ?? [];
      // A run that has come to rest has no more use for its stream, which may lag or have died unnoticed.
      if (own && !isUnderWay(own.record) && this.#stream?.turn === turn) this.#closeStream();
      // While there is a stream, only it knows which deltas a message replaces.
      if (this.#stream?.turn !== turn && events.length > turn.events.length) turn.events = [...events];
      if (owing) turn.owesUndo = owing.has(listed.id);
      if (own) {
        Object.assign(turn, { tree: trees.get(listed.id), treeOf: versionOf(own.record) });
        turn.owesUndo = turn.tree.some(({ record }) => record.effects.some(isDue));
      }
      return Object.assign(turn, { record: own?.record ?? listed });
    });
    if (whole) this.state = whole.state;
    [this.#outline, this.isLoaded] = [outline, true];
    this.#keepStreaming();
    this.changed(true);
  }

  /** The ids of the roots with an undo due, which may be in a nested run, and so not in their records. */
  async #rootsWithUndos() {
    const { runs } = await this.#get(`runs?${new URLSearchParams({ undo_due: true, user: this.user })}`);
    for (const record of runs) if (!this.#roots.has(record.id)) this.#roots.set(record.id, (await rootOf(record)).id);
    return new Set(runs.map(({ id }) => this.#roots.get(id)));
  }

  #keepStreaming() {
    const turn = this.current;
    if (this.#stream && this.#stream.turn === turn) return;
    if (this.#stream) {
      // The turn before may have stored events that its stream had not brought yet.
      this.#closeStream();
      this.#outline = null;
      this.refresh();
    }
    // A new stream gives the message in progress from its beginning.
    this.drafts.clear();
    this.updates.clear();
    if (isLive(turn?.record) || isMoving(turn?.record)) this.#follow(turn);
  }

  #closeStream() {
    this.#stream?.closer.abort();
    this.#stream = null;
  }

  async #follow(turn) {
    const stream = (this.#stream = { turn, closer: new AbortController() });
    try {
      const headers = { "Last-Event-ID": turn.events.at(-1)?.seq ?? 0 };
      const path = runPath(turn.record.id, "/events?nested=true&arguments=true");
      for await (const event of eventsOf(await request(path, { headers, signal: stream.closer.signal }))) {
        if (this.#stream !== stream) return;
        if (event.run_id === turn.record.id) this.#takeOwn(event, turn);
        else if (event.run_id) this.#takeNested(event);
      }
    } catch {
      // The next poll follows again, or reports why it cannot.
    }
    if (this.#stream !== stream) return;
    this.#stream = null;
    if (!isUnderWay(turn.record)) this.refresh();
  }

  #takeOwn(event, turn) {
    if (this.#addToDraft(event)) return this.changed(false);
    if (event.type === "ToolUpdate") this.updates.set(event.call_id, event.value);
    if (event.seq > (turn.events.at(-1)?.seq ?? 0)) {
      turn.events.push(event);
      // The server that has handed the run over may be gone before the next poll.
      if (isMoving(event)) turn.record = { ...turn.record, status: event.status, reason: event.reason };
      this.#stateHasChanged ||= Object.keys(event.state_delta ?? {}).length > 0 || event.removed_keys?.length > 0;
      this.refresh();
    }
    this.changed(true);
  }

  #takeNested(event) {
    const draft = this.#addToDraft(event);
    const news = event.type === "ToolUpdate" ? event.value : draft?.text;
    if (!news) return;
    // The latest news goes to the end.
    this.updates.delete(event.run_id);
    this.updates.set(event.run_id, { author: event.type === "ToolUpdate" ? event.name : event.author, value: news });
    this.changed(true);
  }

  /** Add a delta to its draft, and return that. Any other event only ends the drafts that it replaces. */
  #addToDraft(event) {
    const { type, run_id, branch, author, text } = event;
    const key = `${run_id} ${branch}`;
    if (type === "ModelMessage") this.drafts.delete(key);
    if (type === "RunEnded") this.drafts.forEach((draft, key) => draft.run_id === run_id && this.drafts.delete(key));
    if (!["TextDelta", "ReasoningDelta", "ArgumentsDelta"].includes(type)) return null;
    const draft = this.drafts.get(key) ?? { run_id, author, branch, text: "", reasoning: "", calls: new Map() };
    this.drafts.set(key, draft);
    if (type === "ArgumentsDelta") {
      draft.calls.set(event.call_id, { name: event.name, text: (draft.calls.get(event.call_id)?.text ?? "") + text });
    } else {
      draft[type === "TextDelta" ? "text" : "reasoning"] += text;
    }
    return draft;
  }
}

async function rootOf(record) {
  const parent = record.parent_id && (await json(runPath(record.parent_id)).catch(orNull));
  return parent ? rootOf(parent) : record;
}

const versionOf = ({ status, updated_at, questions }) => `${status} ${updated_at} ${questions.length}`;

// An undo may be tried at any time, and changes nothing in the record of the root.
const needsTree = (turn, record) => turn?.treeOf !== versionOf(record) || isUnderWay(record) || turn.owesUndo;
