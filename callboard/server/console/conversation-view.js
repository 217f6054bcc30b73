// The open conversation: its chat, and beside it the graph, the workers, the timers, the files, the envelopes and the tokens.

import { api, conversationLink, conversationPath } from "./api.js";
import { AssignmentPanel } from "./assignments.js";
import { pausingMovedCards } from "./card.js";
import { Composer } from "./composer.js";
import { setFilters } from "./conversation-list.js";
import { ConversationState } from "./conversation-state.js";
import { confirmFirst } from "./dialog.js";
import { byId, el, guarded, onRedraw, redraw, render, toast } from "./dom.js";
import { eraseOwner } from "./erase-owner.js";
import { erased, holdsConversations, summaryOf } from "./erasures.js";
import { filePanels, loadWorkspaces } from "./files.js";
import { follow } from "./following.js";
import { agentName, badge, clock, counted, muted, shortened, standingOfSummary } from "./format.js";
import { graphOf } from "./graph.js";
import { messages } from "./messages.js";
import { openModelCalls } from "./model-calls.js";
import { offerStop } from "./stop-button.js";
import { drawReplyBox, offerTakeover, peopleOf } from "./takeover.js";
import { timeline } from "./timeline.js";
import { timerPanel } from "./timers.js";
import { usagePanel } from "./usage.js";

const NEAR_THE_END = 80;

const isNearTheEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_THE_END;

/** What moves the end of the chat without the reader's doing: the size of its box, and of its pictures. */
const sizesOf = (box) => [box.clientWidth, box.clientHeight, ...[...box.querySelectorAll("img")].map((picture) => picture.height)].join();

const post = (id, action, body) => api(`${conversationPath(id)}/${action}`, "POST", body);

export class ConversationView {
  id = undefined;
  #following = new AbortController();
  #summary = null;
  /** What no event tells: `usage`, `workspaces` and `timers`, as of the summary in `of`. */
  #details = null;
  /** Why there is nothing to show, if the store lacks the conversation. */
  #missing = null;
  /** Whether scrolling to the end was put off, to keep a card under the pointer. */
  #scrollOwed = false;
  /** As of the last draw. A draw compares them itself, since it may come before the event that tells of a change. */
  #sizes = "";
  /** Whether the chat was at its end while it had those sizes. */
  #wasAtEnd = true;

  /** `onChange` is called when what the server lists is likely to be out of date. */
  constructor(team, suggestions, onChange) {
    Object.assign(this, { team, suggestions, onChange, graph: graphOf(team.agents) });
    this.composer = new Composer(team, (from, id) => {
      if (from === this.id) [location.hash, this.#scrollOwed] = [conversationLink(id), true];
    });
    this.#wireActions();
    const scroller = byId("scroller");
    scroller.addEventListener("pointerout", () => this.#scrollOwed && redraw());
    scroller.addEventListener("wheel", () => (this.#scrollOwed = false), { passive: true });
    scroller.addEventListener("scroll", () => {
      // When a size changes, the browser scrolls by itself.
      if (sizesOf(scroller) === this.#sizes) this.#wasAtEnd = isNearTheEnd(scroller);
    });
    scroller.addEventListener("load", redraw, { capture: true });
    new ResizeObserver(redraw).observe(scroller);
    onRedraw(() => (byId("conversation-view").hidden ? this.#missing && this.#drawAround() : this.#draw()));
    holdsConversations(() => [], (id) => id === this.id && this.#drop());
  }

  get #title() {
    return shortened(this.state.title || this.#summary?.title || this.id || "New conversation", 200);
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
    const closing = () => {
      const { background = 0, timers = 0 } = this.#summary ?? {};
      const open = [this.state.openTurn && "an open turn", background && counted(background, "background task"), timers && counted(timers, "timer")].filter(Boolean);
      const now = open.length > 0 && ` It has ${new Intl.ListFormat("en").format(open)} now.`;
      return [el("p", null, named(), " will take no more messages."), el("p", null, "Closing also ends its timers, schedules and background work.", now)];
    };
    const actions = {
      "model-calls": () => openModelCalls(this.state),
      "take-over": () => offerTakeover(this.team, this.state),
      erase: (id) => eraseOwner(this.#summary, this.#details?.workspaces ?? [], () => (goOnTo(id, "#/"), setFilters())),
      fork: async (id) => goOnTo(id, conversationLink((await post(id, "fork")).id)),
      close: (id) => confirmFirst(id, "Close this case?", closing(), "Close the case", () => post(id, "close")),
      delete: (id) => confirmFirst(id, "Delete this conversation?", el("p", null, named(), " is erased from the store for good."), "Delete it", () => erase(id)),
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
    const state = (this.state = new ConversationState(this.id, this.team.agents[0].name));
    const panel = (this.panel = new AssignmentPanel(this.id, state, signal));
    byId("messages").replaceChildren();
    [this.#details, this.#wasAtEnd] = [null, true];
    if (!this.id || this.#missing) return;
    const take = (events) => {
      const before = state.status;
      events.forEach((event) => state.take(event));
      const first = events.find((event) => event.seq === 1);
      if (first?.entry?.position > 1) guarded(() => this.#loadEarlier(state, first.entry.position - 1))();
      if (events.some((event) => event.seq && (event.assignment || state.workers.size))) panel.refresh();
      if (state.status !== before || events.some((event) => ["done", "scheduled"].includes(event.type))) this.onChange();
      redraw();
    };
    follow(this.id, signal, () => state.drafts.clear(), take).catch((error) => error.status === 404 || toast(error.message));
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
    await this.#loadDetails(summary).catch((error) => error.status === 404 || Promise.reject(error));
  }

  async #loadDetails(summary) {
    const [{ id, state, team }, of] = [this, JSON.stringify(summary)];
    if (of === this.#details?.of) return;
    const hasFiles = team.agents.some((agent) => agent.workspaces.length);
    const path = conversationPath(id);
    const [usage, workspaces, timers] = await Promise.all([api(`${path}/usage`), hasFiles ? loadWorkspaces(id) : [], summary.timers ? api(`${path}/timers`) : []]);
    if (state !== this.state || summary.updated_at < this.#details?.at) return;
    this.#details = { of, at: summary.updated_at, usage, workspaces, timers };
    state.listTimers(timers);
  }

  #drop() {
    if (this.#missing) return;
    [this.#missing, this.#summary] = [this.#summary ? "This conversation was deleted." : "There is no such conversation.", null];
    this.#start();
  }

  #welcome() {
    const { team, composer } = this;
    const members = [...Map.groupBy(team.agents, (agent) => agent.kind)].map(([kind, all]) => counted(all.length, kind === "remote" ? "remote agent" : kind));
    return [
      el("h2", null, `Talk to ${team.name}`),
      muted(`A team of ${members.join(" and ")}. `, agentName(team.agents[0].name), " answers first."),
      this.suggestions.map((text) => el("button", { onclick: () => composer.isSending || composer.send(text) }, text)),
    ];
  }

  #drawAround() {
    const { id, state } = this;
    const [missing, summary] = [this.#missing, this.#summary];
    const status = state.status === "new" && summary ? standingOfSummary(summary) : state.hasFailed ? "failed" : state.status;
    const people = peopleOf(this.team);
    const closed = status === "closed";
    const shown = {
      welcome: !id,
      missing,
      closed,
      actions: id && !missing,
      composer: !closed && !missing,
      close: !closed,
      "take-over": !closed && people.length > 0 && !people.some((one) => one.name === state.control),
      erase: summary?.owner,
      "model-calls": id && !missing,
    };
    for (const [part, isShown] of Object.entries(shown)) byId(part).hidden = !isShown;
    const owner = ["tenant", "owner"].map((part) => summary?.[part] && el("bdi", { class: "chip", title: `The ${part}` }, summary[part]));
    const closing = state.closing && `Closed${state.closing.by ? ` by ${state.closing.by}` : ""} at ${clock(state.closing.at)}. `;
    render(byId("title"), this.#title);
    render(byId("state"), !missing && [badge(status), owner, !closed && [agentName(state.control), " is in control"]]);
    render(byId("welcome"), this.#welcome());
    render(byId("why-missing"), missing);
    render(byId("closing"), closing, "It can still be read, but takes no more messages.");
    render(byId("graph"), this.graph(state));
    render(byId("assignments"), this.panel.view());
    render(byId("envelopes"), timeline(state));
    const spent = this.#details && usagePanel(this.#details.usage);
    render(byId("timers"), timerPanel(id, this.#details?.timers ?? [], this.onChange));
    render(byId("workspaces"), filePanels(id, this.#details?.workspaces ?? []));
    render(byId("usage"), spent?.table);
    render(byId("spent"), spent?.line);
    offerStop(id, state.openTurn);
    const standing = state.status === "new" ? (summary ?? {}) : { agent: state.control, pending: summary?.pending };
    this.composer.draw(standing, (isWanted) => drawReplyBox(this.team, state, isWanted));
  }

  /** Follows the end of the chat, except that a card under the pointer stays where it is. */
  #draw() {
    const [{ id, state }, scroller] = [this, byId("scroller")];
    // Named after its failure, so that a second click starts nothing.
    const retry = (seq) => post(id, "retry", { id: `retry_after_${seq}`, wait: false });
    const atEnd = this.#scrollOwed || isNearTheEnd(scroller) || (this.#wasAtEnd && sizesOf(scroller) !== this.#sizes);
    const held = scroller.querySelector(".approval:hover") ?? scroller.querySelector(".approval:has(:is(input, textarea):focus)");
    const top = held?.getBoundingClientRect().top;
    pausingMovedCards(scroller, () => {
      this.#drawAround();
      render(byId("messages"), messages(state.items, { state, retry }));
      this.#scrollOwed = atEnd && held !== null;
      if (held) scroller.scrollTop += held.getBoundingClientRect().top - top;
      else if (atEnd) scroller.scrollTop = scroller.scrollHeight;
      this.#sizes = sizesOf(scroller);
      if (scroller.clientHeight) this.#wasAtEnd = atEnd;
    });
  }
}
