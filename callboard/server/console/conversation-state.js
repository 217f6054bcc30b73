// A conversation as the console shows it. It is made from what is stored, so a reload changes nothing.

import { awaitedOf, isEdit } from "./call-state.js";

const ENVELOPES = ["input", "note", "handoff", "assignment", "correction", "return", "decision"];

/** The words by which a message is known: its text, or else what was attached. */
const gistOf = ({ text, attachments = [] }) => (text.trim() ? text : attachments.map((one) => one.filename ?? `(${one.kind})`).join(", "));

/** Whether a card asks the person in control for an answer. */
const isOwed = (item) => item.kind === "card" && item.events.length === 1 && item.events[0].pending && !item.events[0].pending.tool && !item.events[0].assignment;

export class ConversationState {
  /** What the chat shows, in order. An item's `version` rises when it changes. */
  items = [];
  envelopes = [];
  calls = [];
  /** Running assignments, by id. Each is an item, with items of its own. */
  workers = new Map();
  /** Unfinished text, by assignment. The agent in control has the key "". */
  drafts = new Map();
  /** What began each turn. */
  requests = new Map();
  /** As the server lists them. No event tells when one leaves the queue, or what it has spent. */
  assignments = [];
  /** The keys of the long lists that the person has asked to see whole. */
  unfolded = new Set();
  status = "new";
  title = "";
  /** The id of the newest message or note that a turn has taken. */
  newestEntry = undefined;
  #byKey = new Map();
  #turn = null;
  #failure = null;
  /** The event that began the newest turn, if staff did. */
  #takeover = null;
  /** Who gave the answer that a person is about to say. */
  #answeredBy = null;

  constructor(id, firstAgent) {
    Object.assign(this, { id, control: firstAgent });
  }

  get hasFailed() {
    return this.status === "idle" && this.#failure !== null;
  }

  /** The pending answer of the person in control, if any. */
  get owed() {
    return this.openTurn && this.items.findLast(isOwed)?.events[0].pending;
  }

  /** The item of an assignment, running or ended. */
  worker(id) {
    return this.#byKey.get(id);
  }

  /** An assignment with those that it follows and those that follow it, oldest first. */
  threadOf(id) {
    const thread = [this.worker(id)];
    while (this.worker(thread[0].event.follows)) thread.unshift(this.worker(thread[0].event.follows));
    while (thread.at(-1).next) thread.push(thread.at(-1).next);
    return thread;
  }

  /** The id of the turn that runs or waits, if any. */
  get openTurn() {
    return ["running", "waiting"].includes(this.status) ? this.#turn : null;
  }

  /** Messages from before the first turn, which have no events. */
  begin(entries) {
    const items = entries.map((entry) => ({ kind: "message", key: entry.id, version: 0, entry, html: entry.html }));
    this.items.unshift(...items);
    if (entries.length) this.title = gistOf(entries[0]);
  }

  list(assignments) {
    this.assignments = assignments;
    for (const { id, status } of assignments) {
      if (this.workers.has(id) && this.workers.get(id).status !== status) this.#change(id, { status });
    }
  }

  /** No event tells when a schedule is next due. */
  listTimers(timers) {
    for (const { id, due_at } of timers) this.#change(this.items.findLast((item) => item.awaits === id)?.key, { at: due_at });
  }

  take(event) {
    const speaker = event.assignment ?? "";
    if (event.type === "text") {
      const text = (this.drafts.get(speaker)?.text ?? "") + event.delta;
      return void this.drafts.set(speaker, { author: event.agent, role: "assistant", text });
    }
    if (event.type === "text_reset" || event.type === "message") this.drafts.delete(speaker);
    if (ENVELOPES.includes(event.type)) this.envelopes.push(event);
    this.#noteActivity(event);
    this.#apply(event, this.workers.get(event.assignment)?.items ?? this.items);
  }

  /** What a worker was last seen to do. A tool's progress is not stored, so a reload loses it until the next. */
  #noteActivity({ type, assignment, call, tool, text }) {
    if (type === "progress") this.#change(call, { progress: text });
    const activity = { progress: tool ? `${tool}: ${text}` : text, tool_call: `in ${tool}`, tool_result: `after ${tool}`, message: text }[type];
    if (activity && this.workers.has(assignment)) this.#change(assignment, { activity });
  }

  #apply(event, within) {
    const said = { kind: event.entry?.role === "note" ? "note" : "message", entry: event.entry, html: event.html, at: event.at, event };
    switch (event.type) {
      case "scheduled":
        return this.#addWaiting(event, { ...said, kind: "note", entry: { text: event.text }, at: event.due_at, mark: "scheduled" });
      case "queued":
        return this.#addWaiting(event, { ...said, mark: "queued" });
      case "input":
      case "note":
        this.title ||= gistOf(event.entry);
        if (!this.requests.has(event.turn)) this.requests.set(event.turn, this.worker(event.turn)?.event?.text ?? gistOf(event.entry));
        this.newestEntry = event.entry?.id ?? this.newestEntry;
        this.#beginTurn(event);
        this.#add(within, event.seq, said);
        return this.#moveAnswersToTheEnd();
      case "message":
        if (event.outcome === "progress") return this.#add(this.items, event.seq, { kind: "progress", event });
        return this.#add(within, event.seq, { ...said, by: this.#answeredBy?.agent === event.agent ? this.#answeredBy.by : null });
      case "takeover":
        this.#beginTurn(event);
        [this.#takeover, this.#answeredBy] = [event, { agent: event.target, by: event.by }];
        return;
      case "retry":
        if (event.assignment) return this.#warn(within, event, `${event.agent} failed, and will try again: ${event.text}`);
        this.#beginTurn(event);
        return this.#add(within, event.seq, { kind: "notice", text: "The turn goes on from where it failed." });
      case "warning":
        return this.#warn(within, event, event.text);
      case "compaction":
        return this.#add(within, event.seq, { kind: "notice", text: event.text, event });
      case "correction":
        return this.#add(within, event.seq, { kind: "note", entry: { author: event.by ?? event.sender, text: event.text }, at: event.at, event });
      case "tool_call":
        this.calls.push(event);
        return this.#add(within, event.call, { kind: "tool", call: event });
      case "tool_result":
        this.#byKey.get(`card ${event.call}`)?.events.push(event);
        return this.#change(event.call, { result: event });
      case "handoff":
        this.control = event.target;
        return this.#add(within, event.seq, { kind: "handoff", event, takeover: this.#takeover?.target === event.target && this.#takeover });
      case "assignment":
        this.workers.set(event.envelope, this.#add(within, event.envelope, { kind: "worker", event, items: [] }));
        return this.#change(event.follows, { next: this.worker(event.envelope) });
      case "return":
        this.workers.delete(event.assignment);
        if (event.turn === this.#turn) this.status = "running";
        return this.#change(event.assignment, { result: event });
      case "decision":
      case "resolution":
        if (event.turn === this.#turn) this.status = "running";
        if (event.pending && !event.pending.tool) this.#answeredBy = event;
        if (event.outcome === "approved") this.#change(event.approval.call, { ran: event, isEdited: isEdit(event) });
      // Falls through.
      case "approval":
      case "pending": {
        const key = `card ${awaitedOf(event).call}`; // At the top, where a folded worker cannot hide it.
        return (this.#byKey.get(key) ?? this.#add(this.items, key, { kind: "card", events: [] })).events.push(event);
      }
      case "closed":
        this.#change(this.#failure, { canRetry: false });
        return Object.assign(this, { status: "closed", closing: event });
      case "done":
      case "failed":
        return event.turn === this.#turn ? this.#endTurn(event) : this.#withdraw(event);
    }
  }

  /** A message or a note that has yet to be taken. A timer's comes here again when it joins the queue. */
  #addWaiting(event, fields) {
    this.#remove((item) => item.awaits === event.turn);
    this.#add(this.items, event.seq, { ...fields, awaits: event.turn });
  }

  /** A person answers all that is above their card. */
  #moveAnswersToTheEnd() {
    const at = this.items.findLastIndex(isOwed);
    if (at >= 0) this.items.push(...this.items.splice(at, 1));
  }

  #withdraw(event) {
    const item = this.items.findLast((item) => item.awaits === event.turn);
    if (event.reply?.status === "waiting") return;
    if (item) this.#change(item.key, { mark: "withdrawn", by: event.by });
    else if (event.error) this.#warn(this.items, event, event.text);
  }

  #beginTurn(event) {
    // A message that joins a turn had another turn's id while it waited.
    this.#remove((item) => item.awaits && (item.awaits === event.turn || (event.entry && item.entry.id === event.entry.id)));
    this.#change(this.#failure, { canRetry: false });
    Object.assign(this, { status: "running", control: event.agent });
    [this.#turn, this.#failure, this.#takeover] = [event.turn, null, null];
  }

  #endTurn(event) {
    const status = event.reply?.status ?? "failed";
    this.status = status === "waiting" ? "waiting" : "idle";
    if (status === "cancelled" && event.text) {
      const entry = { role: "assistant", author: event.agent, text: event.text };
      this.#add(this.items, `stopped ${event.seq}`, { kind: "message", entry, at: event.at, mark: "stopped" });
    }
    if (status === "failed") {
      this.#add(this.items, (this.#failure = `failure ${event.seq}`), { kind: "failure", text: event.text, seq: event.seq, canRetry: event.error.kind !== "Blocked" });
    }
    this.#remove((item) => item.kind === "ending" && item.event.turn === event.turn);
    if (this.#takeover && status === "done" && !event.usage.model_calls) return;
    this.#add(this.items, event.seq, { kind: "ending", event, status });
  }

  #warn(items, event, text) {
    this.#add(items, event.seq, { kind: "warning", text });
  }

  #add(items, key, fields) {
    const item = { key, version: 0, ...fields };
    items.push(item);
    this.#byKey.set(key, item);
    return item;
  }

  #change(key, fields) {
    const item = this.#byKey.get(key);
    if (item) Object.assign(item, fields, { version: item.version + 1 });
  }

  #remove(test) {
    const at = this.items.findLastIndex(test);
    if (at >= 0) this.items.splice(at, 1);
  }
}
