// The open conversation: its chat, and beside it the graph, the assignments, the envelopes and the tokens.

import { api, conversationLink, conversationPath } from "./api.js";
import { AssignmentPanel } from "./assignments.js";
import { pausingMovedCards } from "./card.js";
import { Composer } from "./composer.js";
import { ConversationState } from "./conversation-state.js";
import { confirmFirst } from "./dialog.js";
import { byId, el, guarded, onRedraw, redraw, render, toast } from "./dom.js";
import { erased, holdsConversations, summaryOf } from "./erasures.js";
import { follow } from "./following.js";
import { agentName, badge, clock, counted, muted } from "./format.js";
import { graphOf } from "./graph.js";
import { messages } from "./messages.js";
import { openModelCalls } from "./model-calls.js";
import { offerStop } from "./stop-button.js";
import { timeline } from "./timeline.js";
import { spentText, usageTable } from "./usage.js";

const NEAR_THE_END = 80;

const post = (id, action, body) => api(`${conversationPath(id)}/${action}`, "POST", body);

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
    this.composer = new Composer(team, (from, id) => {
      if (from === this.id) [location.hash, this.#scrollOwed] = [conversationLink(id), true];
    });
    this.#wireActions();
    byId("scroller").addEventListener("pointerout", () => this.#scrollOwed && redraw());
    byId("scroller").addEventListener("wheel", () => (this.#scrollOwed = false), { passive: true });
    onRedraw(() => (byId("conversation-view").hidden ? this.#missing && this.#drawAround() : this.#draw()));
    holdsConversations(() => [], (id) => id === this.id && this.#drop());
  }

  get #title() {
    return (this.state.title || this.#summary?.title || this.id || "New conversation").slice(0, 200);
  }

  /** Each action keeps the conversation that was open at its click, whatever is opened afterwards. */
  #wireActions() {
    const goOnTo = (from, link) => from === this.id && (location.hash = link);
    const erase = async (id) => {
      await api(conversationPath(id), "DELETE");
      erased(id);
      goOnTo(id, "#/");
    };
    const named = () => ["“", el("bdi", null, this.#title), "”", this.#summary?.owner && [" of ", el("bdi", null, this.#summary.owner)]];
    const actions = {
      "model-calls": openModelCalls,
      fork: async (id) => goOnTo(id, conversationLink((await post(id, "fork")).id)),
      close: (id) => confirmFirst(id, "Close this case?", [named(), " will take no more messages."], "Close the case", () => post(id, "close")),
      delete: (id) => confirmFirst(id, "Delete this conversation?", [named(), " is erased from the store for good."], "Delete it", () => erase(id)),
    };
    for (const [name, action] of Object.entries(actions)) byId(name).onclick = guarded(({ detail }) => detail > 1 || action(this.id));
  }

  /** With null, a new conversation, which gets its id with its first message. */
  open(id) {
    if (id === this.id) return;
    [this.id, this.#summary, this.#missing] = [id, null, null];
    this.composer.open(id);
    this.#start();
    this.#drawAround(); // At once, so that no button is left that belongs to the one before.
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

  async refresh() {
    const { id } = this;
    const summary = id && (await summaryOf(id));
    if (!summary || id !== this.id) return;
    const wasMissing = this.#missing;
    [this.#summary, this.#missing] = [summary, null];
    if (wasMissing) this.#start();
  }

  #drop() {
    if (this.#missing) return;
    [this.#missing, this.#summary] = [this.#summary ? "This conversation was deleted." : "There is no such conversation.", null];
    this.#start();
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
      "model-calls": id && !missing,
    };
    for (const [part, isShown] of Object.entries(shown)) byId(part).hidden = !isShown;
    const owner = summary?.owner && el("bdi", { class: "chip" }, summary.owner);
    const closing = state.closing && `Closed${state.closing.by ? ` by ${state.closing.by}` : ""} at ${clock(state.closing.at)}. `;
    render(byId("title"), this.#title);
    render(byId("state"), !missing && [badge(status), owner, !closed && [agentName(state.control), " is in control"]]);
    render(byId("welcome"), this.#welcome());
    render(byId("why-missing"), missing);
    render(byId("closing"), closing, "It can still be read, but takes no more messages.");
    render(byId("graph"), this.graph(state));
    render(byId("assignments"), this.panel.view());
    render(byId("envelopes"), timeline(id, state));
    render(byId("usage"), usageTable(state.usage.values()));
    render(byId("spent"), summary && spentText(summary.usage));
    offerStop(id, state.openTurn);
    this.composer.draw(state.status === "new" ? (summary ?? {}) : { agent: state.control, pending: summary?.pending });
  }

  /** Follows the end of the chat, except that a card under the pointer stays where it is. */
  #draw() {
    const [{ id, state }, scroller] = [this, byId("scroller")];
    // Named after its failure, so that a second click starts nothing.
    const retry = (seq) => post(id, "retry", { id: `retry_after_${seq}`, wait: false });
    const atEnd = this.#scrollOwed || scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
    const held = scroller.querySelector(".approval:hover") ?? scroller.querySelector(".approval:has(:is(input, textarea):focus)");
    const top = held?.getBoundingClientRect().top;
    pausingMovedCards(scroller, () => {
      this.#drawAround();
      render(byId("messages"), messages(state.items, { state, retry }));
      this.#scrollOwed = atEnd && held !== null;
      if (held) scroller.scrollTop += held.getBoundingClientRect().top - top;
      else if (atEnd) scroller.scrollTop = scroller.scrollHeight;
    });
  }
}
