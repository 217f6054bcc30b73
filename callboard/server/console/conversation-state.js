// A conversation as the console shows it. It is made from what is stored, so a reload changes nothing.

export class ConversationState {
  /** What the chat shows, in order. An item's `version` rises when it changes. */
  items = [];
  envelopes = [];
  calls = [];
  /** Running assignments, by id. Each is an item, with items of its own. */
  workers = new Map();
  /** Unfinished text, by assignment. The agent in control has the key "". */
  drafts = new Map();
  usage = new Map();
  /** As the server lists them. No event tells when one leaves the queue, or what it has spent. */
  assignments = [];
  /** The keys of the long lists that the person has asked to see whole. */
  unfolded = new Set();
  status = "new";
  title = "";
  #byKey = new Map();
  #turn = null;
  #failure = null;

  constructor(firstAgent) {
    this.control = firstAgent;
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
    if (["input", "handoff", "assignment", "return", "decision"].includes(event.type)) this.envelopes.push(event);
    this.#apply(event);
  }

  #apply(event) {
    const within = this.workers.get(event.assignment)?.items ?? this.items;
    switch (event.type) {
      case "queued":
        return this.#addWaiting(event, event.entry.role === "user" ? { kind: "message", mark: "queued" } : { kind: "note", label: "Queued note" });
      case "scheduled": {
        const entry = { author: event.agent, text: event.text };
        return this.#addWaiting({ ...event, entry }, { kind: "note", label: `Due ${new Date(event.due_at * 1000).toLocaleString()}: a note` });
      }
      case "note":
        this.#beginTurn(event);
        return this.#add(this.items, event.seq, { kind: "note", label: "Note", entry: event.entry });
      case "input":
        this.title ||= event.text;
        this.#beginTurn(event);
      // Falls through: it is a message too.
      case "message":
        if (event.outcome === "progress") return this.#add(this.items, event.seq, { kind: "progress", event });
        return this.#add(within, event.seq, { kind: "message", entry: event.entry, html: event.html });
      case "retry":
        if (event.assignment) return this.#warn(within, event, `${event.agent} failed, and will try again: ${event.text}`);
        this.#beginTurn(event);
        return this.#add(within, event.seq, { kind: "notice", text: "The turn goes on from where it failed." });
      case "warning":
        return this.#warn(within, event, event.text);
      case "tool_call":
        this.calls.push(event);
        return this.#add(within, event.call, { kind: "tool", call: event });
      case "tool_result":
        return this.#change(event.call, { result: event });
      case "handoff":
        this.control = event.target;
        return this.#add(within, event.seq, { kind: "handoff", event });
      case "assignment":
        return this.workers.set(event.envelope, this.#add(within, event.envelope, { kind: "worker", event, items: [] }));
      case "return":
        this.workers.delete(event.assignment);
        return this.#change(event.assignment, { result: event });
      case "approval": // At the top, where a folded worker cannot hide it.
        return this.#add(this.items, event.approval.id, { kind: "approval", approval: event.approval });
      case "pending":
        return this.#add(this.items, event.pending.id, { kind: "pending", pending: event.pending });
      case "decision":
      case "resolution":
        if (event.turn === this.#turn) this.status = "running";
        // The version stays, since a card shows its decision in place.
        return Object.assign(this.#byKey.get((event.approval ?? event.pending).id) ?? {}, { decision: event });
      case "closed":
        this.#change(this.#failure, { canRetry: false });
        return (this.status = "closed");
      case "done":
      case "failed":
        return this.#end(event);
    }
  }

  /** A message or a note that has yet to be taken. */
  #addWaiting(event, fields) {
    this.#dropWaiting((item) => item.turn === event.turn);
    this.#add(this.items, event.seq, { ...fields, entry: event.entry, turn: event.turn });
  }

  #dropWaiting(test) {
    const at = this.items.findIndex((item) => item.turn && test(item));
    if (at >= 0) this.items.splice(at, 1);
  }

  #beginTurn(event) {
    this.#dropWaiting((item) => item.turn === event.turn || (event.entry && item.entry.id === event.entry.id));
    Object.assign(this, { status: "running", control: event.agent });
    this.#change(this.#failure, { canRetry: false });
    [this.#turn, this.#failure] = [event.turn, null];
  }

  #warn(items, event, text) {
    this.#add(items, event.seq, { kind: "warning", text });
  }

  #end(event) {
    const status = event.reply?.status ?? "failed";
    if (event.turn === this.#turn) this.status = status === "waiting" ? "waiting" : "idle";
    if (status === "waiting") return;
    if (event.turn !== this.#turn) {
      const withdrawn = this.items.find((item) => item.turn === event.turn);
      if (withdrawn) this.#change(withdrawn.key, { mark: "withdrawn", label: "Withdrawn note" });
      if (status !== "failed") return;
    }
    const byAgent = event.reply?.usage_by_agent ?? { "(failed turns)": event.usage };
    for (const [agent, usage] of Object.entries(byAgent)) {
      const [calls, input, output, cost] = this.usage.get(agent) ?? [0, 0, 0, 0];
      const sum = cost === null || usage.cost == null ? null : cost + usage.cost;
      this.usage.set(agent, [calls + usage.model_calls, input + usage.input_tokens, output + usage.output_tokens, sum]);
    }
    if (status === "cancelled") this.#add(this.items, event.seq, { kind: "notice", text: "The turn was cancelled." });
    if (status !== "failed") return;
    const canRetry = event.turn === this.#turn;
    this.#add(this.items, event.seq, { kind: "failure", text: event.text, canRetry });
    if (canRetry) this.#failure = event.seq;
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
}
