// A conversation as the console shows it. It is made from what is stored, so a reload changes nothing.

import { awaitedOf } from "./call-state.js";

const ENVELOPES = ["input", "note", "handoff", "assignment", "correction", "return", "decision"];

export class ConversationState {
  /** What the chat shows, in order. An item's `version` rises when it changes. */
  items = [];
  envelopes = [];
  calls = [];
  /** Running assignments, by id. Each is an item, with items of its own. */
  workers = new Map();
  /** Unfinished text, by assignment. The agent in control has the key "". */
  drafts = new Map();
  /** What each agent has spent, by turn. A turn that waits has its figures so far. */
  usage = new Map();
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

  constructor(firstAgent) {
    this.control = firstAgent;
  }

  /** The id of the turn that runs or waits, if any. */
  get openTurn() {
    return ["running", "waiting"].includes(this.status) ? this.#turn : null;
  }

  /** Messages from before the first turn, which have no events. */
  begin(entries) {
    const items = entries.map((entry) => ({ kind: "message", key: entry.id, version: 0, entry, html: entry.html }));
    this.items.unshift(...items);
    this.title = entries[0]?.text ?? this.title;
  }

  list(assignments) {
    this.assignments = assignments;
    for (const { id, status } of assignments) {
      if (this.workers.has(id) && this.workers.get(id).status !== status) this.#change(id, { status });
    }
  }

  take(event) {
    const speaker = event.assignment ?? "";
    if (event.type === "text") {
      const text = (this.drafts.get(speaker)?.text ?? "") + event.delta;
      return void this.drafts.set(speaker, { author: event.agent, role: "assistant", text });
    }
    if (event.type === "text_reset" || event.type === "message") this.drafts.delete(speaker);
    if (ENVELOPES.includes(event.type)) this.envelopes.push(event);
    this.#apply(event, this.workers.get(event.assignment)?.items ?? this.items);
  }

  #apply(event, within) {
    const said = { kind: event.entry?.role === "note" ? "note" : "message", entry: event.entry, html: event.html, at: event.at };
    switch (event.type) {
      case "scheduled":
        return this.#addWaiting(event, { ...said, kind: "note", entry: { text: event.text }, at: event.due_at, mark: "scheduled" });
      case "queued":
        return this.#addWaiting(event, { ...said, mark: "queued" });
      case "input":
      case "note":
        this.title ||= event.text;
        this.newestEntry = event.entry?.id ?? this.newestEntry;
        this.#beginTurn(event);
        this.#add(within, event.seq, said);
        return this.#moveAnswersToTheEnd();
      case "message":
        if (event.outcome === "progress") return this.#add(this.items, event.seq, { kind: "progress", event });
        return this.#add(within, event.seq, said);
      case "retry":
        if (event.assignment) return this.#warn(within, event, `${event.agent} failed, and will try again: ${event.text}`);
        this.#beginTurn(event);
        return this.#add(within, event.seq, { kind: "notice", text: "The turn goes on from where it failed." });
      case "warning":
        return this.#warn(within, event, event.text);
      case "compaction":
        return this.#add(within, event.seq, { kind: "notice", text: event.text });
      case "correction":
        return this.#add(within, event.seq, { kind: "note", entry: { author: event.by ?? event.sender, text: event.text }, at: event.at });
      case "tool_call":
        this.calls.push(event);
        return this.#add(within, event.call, { kind: "tool", call: event });
      case "tool_result":
        this.#byKey.get(`card ${event.call}`)?.events.push(event);
        return this.#change(event.call, { result: event });
      case "handoff":
        this.control = event.target;
        return this.#add(within, event.seq, { kind: "handoff", event });
      case "assignment":
        return this.workers.set(event.envelope, this.#add(within, event.envelope, { kind: "worker", event, items: [] }));
      case "return":
        this.workers.delete(event.assignment);
        if (event.turn === this.#turn) this.status = "running";
        return this.#change(event.assignment, { result: event });
      case "decision":
      case "resolution":
        if (event.turn === this.#turn) this.status = "running";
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
    const isOwed = (item) => item.kind === "card" && item.events.length === 1 && item.events[0].pending && !item.events[0].pending.tool && !item.events[0].assignment;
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
    [this.#turn, this.#failure] = [event.turn, null];
  }

  #endTurn(event) {
    const status = event.reply?.status ?? "failed";
    this.status = status === "waiting" ? "waiting" : "idle";
    this.usage.set(event.turn, event.reply?.usage_by_agent ?? event.usage_by_agent ?? {});
    if (status === "cancelled" && event.text) {
      const entry = { role: "assistant", author: event.agent, text: event.text };
      this.#add(this.items, `stopped ${event.seq}`, { kind: "message", entry, at: event.at, mark: "stopped" });
    }
    if (status === "failed") {
      this.#add(this.items, (this.#failure = `failure ${event.seq}`), { kind: "failure", text: event.text, seq: event.seq, canRetry: true });
    }
    this.#remove((item) => item.kind === "ending" && item.event.turn === event.turn);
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
