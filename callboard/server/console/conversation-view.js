// The open conversation: its chat, and beside it the graph, the assignments, the envelopes and the tokens.

import { api, conversationLink, conversationPath } from "./api.js";
import { AssignmentPanel } from "./assignments.js";
import { pausingMovedCards } from "./card.js";
import { Composer } from "./composer.js";
import { forget } from "./conversation-list.js";
import { ConversationState } from "./conversation-state.js";
import { confirmFirst } from "./dialog.js";
import { byId, el, guarded, onRedraw, redraw, render, toast } from "./dom.js";
import { follow } from "./following.js";
import { agentName, badge, clock, counted, muted } from "./format.js";
import { graphOf } from "./graph.js";
import { messages } from "./messages.js";
import { openModelCalls } from "./model-calls.js";
import { timeline } from "./timeline.js";
import { spentText, usageTable } from "./usage.js";

const NEAR_THE_END = 80;

export class ConversationView {
  id = undefined;
  #following = new AbortController();
  #summary = null;
  /** Why there is nothing to show, if the store lacks the conversation. */
  #missing = null;
  /** Whether scrolling to the end was put off, to keep a card under the pointer. */
  #scrollOwed = false;

  /** `onChange` is called when what the server lists is likely to be out of date. */
  constructor(team, suggestions, onChange) {
    Object.assign(this, { team, suggestions, onChange, graph: graphOf(team.agents) });
    this.composer = new Composer((from, id) => {
      if (from === this.id) [location.hash, this.#scrollOwed] = [conversationLink(id), true];
    });
    this.#wireActions();
    byId("scroller").addEventListener("pointerout", () => this.#scrollOwed && redraw());
    byId("scroller").addEventListener("wheel", () => (this.#scrollOwed = false), { passive: true });
    onRedraw(() => byId("conversation-view").hidden || this.#draw());
  }

  #post(action, body) {
    return api(`${conversationPath(this.id)}/${action}`, "POST", body);
  }

  #wireActions() {
    const erase = async () => {
      await api(conversationPath(this.id), "DELETE");
      forget(this.id);
      location.hash = "#/";
    };
    const actions = {
      stop: () => this.#post("cancel"),
      "model-calls": () => openModelCalls(this.id),
      fork: async () => (location.hash = conversationLink((await this.#post("fork")).id)),
      close: () => confirmFirst("Close this case?", "It will take no more messages.", "Close the case", () => this.#post("close")),
      delete: () => confirmFirst("Delete this conversation?", "It is erased from the store for good.", "Delete it", erase),
    };
    for (const [id, action] of Object.entries(actions)) byId(id).onclick = guarded(action);
  }

  /** With null, a new conversation, which gets its id with its first message. */
  open(id) {
    if (id === this.id) return;
    [this.id, this.#summary, this.#missing] = [id, null, null];
    this.composer.open(id);
    this.#start();
  }

  #start() {
    this.#following.abort();
    const { signal } = (this.#following = new AbortController());
    const state = (this.state = new ConversationState(this.team.agents[0].name));
    const panel = (this.panel = new AssignmentPanel(this.id, state, signal));
    byId("messages").replaceChildren();
    if (!this.id || this.#missing) return;
    const take = (events) => {
      const before = state.status;
      events.forEach((event) => state.take(event));
      const first = events.find((event) => event.seq === 1);
      if (first?.entry?.position > 1) guarded(() => this.#loadEarlier(state, first.entry.position - 1))();
      if (events.some((event) => event.seq && (event.assignment || state.workers.size))) panel.refresh();
      if (state.status !== before || events.some((event) => event.type === "done")) this.onChange();
      redraw();
    };
    follow(this.id, signal, () => state.drafts.clear(), take).catch((error) => toast(error.message));
  }

  async #loadEarlier(state, count) {
    state.begin((await api(`${conversationPath(this.id)}/transcript?html=true`)).slice(0, count));
  }

  /** No event says that a conversation is gone, or that it never was. */
  async refresh() {
    const { id } = this;
    if (!id) return;
    const summary = await api(conversationPath(id)).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
    if (id !== this.id) return;
    const isAnother = summary ? this.#missing || (this.#summary && summary.created_at !== this.#summary.created_at) : !this.#missing;
    this.#missing = summary ? null : (this.#missing ?? (this.#summary ? "This conversation was deleted." : "There is no such conversation."));
    this.#summary = summary;
    if (!summary) forget(id);
    if (isAnother) this.#start();
  }

  #welcome() {
    const { team, composer } = this;
    const members = [...Map.groupBy(team.agents, (agent) => agent.kind)].map(([kind, all]) => counted(all.length, kind));
    return [
      el("h2", null, `Talk to ${team.name}`),
      muted(`A team of ${members.join(" and ")}. `, agentName(team.agents[0].name), " answers first."),
      this.suggestions.map((text) => el("button", { onclick: () => composer.isSending || composer.send(text) }, text)),
    ];
  }

  #drawAround() {
    const { id, state } = this;
    const [missing, summary] = [this.#missing, this.#summary];
    const status = state.status === "new" && summary ? summary.status : state.status;
    const closed = status === "closed";
    const shown = {
      welcome: !id,
      missing,
      closed,
      actions: id && !missing,
      composer: !closed && !missing,
      close: !closed,
      stop: status === "running" || status === "waiting",
      "model-calls": id && !missing,
    };
    for (const [part, isShown] of Object.entries(shown)) byId(part).hidden = !isShown;
    const owner = summary?.owner && el("bdi", { class: "chip" }, summary.owner);
    const closing = state.closing && `Closed${state.closing.by ? ` by ${state.closing.by}` : ""} at ${clock(state.closing.at)}. `;
    render(byId("title"), (state.title || summary?.title || id || "New conversation").slice(0, 200));
    render(byId("state"), !missing && [badge(status), owner, !closed && [agentName(state.control), " is in control"]]);
    render(byId("welcome"), this.#welcome());
    render(byId("why-missing"), missing);
    render(byId("closing"), closing, "It can still be read, but takes no more messages.");
    render(byId("graph"), this.graph(state));
    render(byId("assignments"), this.panel.view());
    render(byId("envelopes"), timeline(id, state));
    render(byId("usage"), usageTable(state.usage.values()));
    render(byId("spent"), summary && spentText(summary.usage));
    this.composer.draw();
  }

  /** Follows the end of the chat, except that a card under the pointer stays where it is. */
  #draw() {
    const scroller = byId("scroller");
    const atEnd = this.#scrollOwed || scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
    const held = scroller.querySelector(".approval:hover") ?? scroller.querySelector(".approval:has(:is(input, textarea):focus)");
    const top = held?.getBoundingClientRect().top;
    pausingMovedCards(scroller, () => {
      this.#drawAround();
      render(byId("messages"), messages(this.state.items, { state: this.state, retry: () => this.#post("retry", { wait: false }) }));
      this.#scrollOwed = atEnd && held !== null;
      if (held) scroller.scrollTop += held.getBoundingClientRect().top - top;
      else if (atEnd) scroller.scrollTop = scroller.scrollHeight;
    });
  }
}
