// The open conversation: its chat, and beside it the graph, the assignments, the envelopes and the tokens.

import { api, conversationLink, conversationPath, follow } from "./api.js";
import { pauseDecisions } from "./approval.js";
import { AssignmentPanel } from "./assignments.js";
import { setUpComposer } from "./composer.js";
import { byId, confirmFirst, el, guarded, toast } from "./dom.js";
import { agentName, badge, counted, dollars, number, table } from "./format.js";
import { drawGraph } from "./graph.js";
import { showMessages } from "./messages.js";
import { openModelCalls } from "./model-calls.js";
import { ConversationState } from "./conversation-state.js";
import { showTimeline } from "./timeline.js";

const NEAR_THE_END = 80;

export class ConversationView {
  id = undefined;
  #following = new AbortController();
  #frame = 0;
  /** Whether scrolling to the end was put off, to keep a card under the pointer. */
  #scrollOwed = false;

  /** `onChange` is called when the list of conversations is likely to be out of date. */
  constructor(team, suggestions, onChange) {
    this.team = team;
    this.onChange = onChange;
    this.highlight = drawGraph(byId("graph"), team.agents);
    setUpComposer((text, attachments) => this.#send(text, attachments));
    const suggestion = (text) => el("button", { onclick: guarded(() => this.#send(text, [])) }, text);
    const members = [...Map.groupBy(team.agents, (agent) => agent.kind)].map(([kind, all]) => counted(all.length, kind));
    byId("welcome").append(
      el("h2", null, `Talk to ${team.name}`),
      el("p", { class: "muted" }, `A team of ${members.join(" and ")}. `, agentName(team.agents[0].name), " answers first."),
      ...suggestions.map(suggestion),
    );
    this.#wireActions();
    byId("scroller").addEventListener("pointerout", () => this.#scrollOwed && this.#drawSoon());
    byId("scroller").addEventListener("wheel", () => (this.#scrollOwed = false), { passive: true });
  }

  #wireActions() {
    const post = (action) => api(`${conversationPath(this.id)}/${action}`, "POST");
    const erase = async () => {
      await api(conversationPath(this.id), "DELETE");
      location.hash = "#/";
    };
    const actions = {
      "model-calls": () => openModelCalls(this.id),
      stop: () => post("cancel"),
      fork: async () => (location.hash = conversationLink((await post("fork")).id)),
      close: () => confirmFirst("Close this case?", "It will take no more messages.", "Close the case", () => post("close")),
      delete: () => confirmFirst("Delete this conversation?", "It is erased from the store for good.", "Delete it", erase),
    };
    for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", guarded(action));
    const onclick = async ({ target }) => {
      if (target.matches("[data-retry]")) await api(`${conversationPath(this.id)}/retry`, "POST", { wait: false });
      if (target.matches("[data-unfold]")) this.state.unfolded.add(target.dataset.unfold), this.#drawSoon();
    };
    byId("conversation-view").addEventListener("click", guarded(onclick));
  }

  /** With null, a new conversation, which gets its id with its first message. */
  open(id) {
    if (id === this.id) return;
    this.#following.abort();
    const { signal } = (this.#following = new AbortController());
    const state = (this.state = new ConversationState(this.team.agents[0].name));
    this.id = id;
    const panel = (this.panel = new AssignmentPanel(id, state, signal, () => this.#drawSoon()));
    byId("messages").replaceChildren();
    this.#draw();
    if (!id) return;
    const take = (events) => {
      const before = state.status;
      events.forEach((event) => state.take(event));
      const first = events.find((event) => event.seq === 1);
      if (first?.entry?.position > 1) this.#loadEarlier(state, first.entry.position - 1);
      if (events.some((event) => event.seq && (event.assignment || state.workers.size))) panel.refresh();
      if (events.some((event) => ["done", "failed"].includes(event.type))) this.#loadSpent(state, id);
      if (state.status !== before) this.onChange();
      this.#drawSoon();
    };
    follow(id, signal, () => state.drafts.clear(), take).catch((error) => toast(error.message));
  }

  /** Unlike the turns' sum, this has background work, and not what a fork's source spent. */
  async #loadSpent(state, id) {
    const usage = (await api(conversationPath(id)).catch(() => null))?.usage;
    if (!usage) return;
    const cost = usage.cost == null ? "at an unknown price" : `for ${dollars(usage.cost)}`;
    state.spent = `This conversation has made ${counted(usage.model_calls, "model call")}, ${cost}.`;
    this.#drawSoon();
  }

  async #loadEarlier(state, count) {
    state.begin((await api(`${conversationPath(this.id)}/transcript?html=true`)).slice(0, count));
    this.#drawSoon();
  }

  async #send(text, attachments) {
    const id = this.id ?? (await api("conversations", "POST")).id;
    await api(`${conversationPath(id)}/messages`, "POST", { text, attachments, wait: false });
    location.hash = conversationLink(id);
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
  }

  #drawSoon() {
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => this.#draw());
  }

  #drawStatus() {
    const { state } = this;
    const [closed, busy] = [state.status === "closed", ["running", "waiting"].includes(state.status)];
    const hidden = { welcome: state.status !== "new", actions: state.status === "new", closed: !closed };
    for (const [id, value] of Object.entries({ ...hidden, composer: closed, close: closed, stop: !busy })) {
      byId(id).hidden = value;
    }
    byId("title").textContent = state.title.slice(0, 200) || "New conversation";
    const line = byId("state");
    // Rewritten only on a change, since a screen reader reads it out each time.
    if (line.shown !== (line.shown = `${state.status} ${state.control}`)) {
      line.replaceChildren(badge(state.status), ...(closed ? [] : [agentName(state.control), " is in control"]));
    }
    showTimeline(byId("timeline"), this.id, state);
    this.panel.draw();
    this.highlight(state);
    const usage = [...state.usage].map(([agent, figures]) => [agentName(agent), ...figures.slice(0, 3).map(number), dollars(figures[3])]);
    byId("usage").replaceChildren(...(usage.length ? [table(["Agent", "Calls", "In", "Out", "Cost"], usage)] : []));
    byId("spent").textContent = state.spent ?? "";
    byId("model-calls").hidden = !this.id;
  }

  /** Follows the end of the chat, except that an approval under the pointer stays where it is. */
  #draw() {
    const scroller = byId("scroller");
    const atEnd = this.#scrollOwed || scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
    const topOf = (card) => card.getBoundingClientRect().top;
    const tops = new Map([...scroller.querySelectorAll(".approval")].map((card) => [card, topOf(card)]));
    const pointedAt = scroller.querySelector(".approval:hover");
    this.#drawStatus();
    showMessages(byId("messages"), this.state.items, this.state);
    this.#scrollOwed = atEnd && pointedAt !== null;
    if (pointedAt) scroller.scrollTop += topOf(pointedAt) - tops.get(pointedAt);
    else if (atEnd) scroller.scrollTop = scroller.scrollHeight;
    for (const [card, top] of tops) if (Math.abs(topOf(card) - top) > 1) pauseDecisions(card);
  }
}
