// The tree of a conversation's assignments, where staff can cancel one.

import { api, conversationPath } from "./api.js";
import { byId, confirmFirst, el, showList, toast } from "./dom.js";
import { agentName, badge, counted, dollars, number } from "./format.js";

const PAGE = 25;
const REFRESH_MILLISECONDS = 1000;
const STATUSES = ["running", "waiting", "queued", "failed", "cancelled", "done"];

const isOpen = (assignment) => assignment.ended_at === null;

/** Each with its depth, below its parent. With a `status`, only those that have it, and those above them. */
function treeOf(assignments, status) {
  const children = Map.groupBy(assignments, (one) => one.parent);
  const below = (parent, depth) =>
    (children.get(parent) ?? []).flatMap((one) => {
      const rows = below(one.id, depth + 1);
      return !status || one.status === status || rows.length ? [{ ...one, depth }, ...rows] : [];
    });
  return below(null, 0);
}

function figures({ attempts, started_at, ended_at, usage }) {
  if (started_at === null) return "Not started";
  const seconds = Math.max((ended_at ?? Date.now() / 1000) - started_at, 0);
  const time = seconds < 120 ? `${seconds.toFixed(1)} s` : `${number(Math.round(seconds / 60))} min`;
  const tokens = counted(usage.input_tokens + usage.output_tokens, "token");
  return [counted(attempts, "attempt"), time, tokens, usage.cost && dollars(usage.cost)].filter(Boolean).join(" · ");
}

export class AssignmentPanel {
  #status = null;
  #limit = PAGE;
  /** Whether events have come since the list was asked for. */
  #stale = false;
  #loading = false;

  /** One panel serves one conversation, until `signal` aborts. */
  constructor(conversation, state, signal, onChange) {
    Object.assign(this, { conversation, state, signal, onChange });
    byId("more-assignments").onclick = () => ((this.#limit *= 4), this.draw());
  }

  async refresh() {
    this.#stale = true;
    if (this.#loading) return;
    this.#loading = true;
    // A model call that ends in no event still spends tokens, so a running turn is asked about regardless.
    while (!this.signal.aborted && (this.#stale || (this.state.workers.size && this.state.status === "running"))) {
      this.#stale = false;
      try {
        if (document.hidden) this.#stale = true;
        else this.state.list(await api(`${conversationPath(this.conversation)}/assignments?longest=300`));
      } catch (error) {
        if (error.status < 500 && error.status !== 429) return toast(error.message);
        this.#stale = true;
      }
      this.onChange();
      await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
    }
    this.#loading = false;
  }

  draw() {
    const { assignments } = this.state;
    const groups = Map.groupBy(assignments, (one) => one.status);
    if (!groups.has(this.#status)) this.#status = null;
    byId("assignments").hidden = !assignments.length;

    const statuses = STATUSES.filter((status) => groups.has(status));
    const filters = byId("assignment-filters");
    showList(filters, statuses, (status) => `${this.conversation}:${status}`, (status) => this.#filter(status));
    statuses.forEach((status, n) => {
      filters.children[n].textContent = `${number(groups.get(status).length)} ${status}`;
      filters.children[n].ariaPressed = status === this.#status;
    });

    const rows = treeOf(assignments, this.#status);
    const [tree, shown] = [byId("assignment-tree"), rows.slice(0, this.#limit)];
    showList(tree, shown, (one) => `${this.conversation}:${one.id}:${one.status}`, (one) => this.#row(one));
    shown.forEach((one, n) => (tree.children[n].querySelector(".figures").textContent = figures(one)));
    byId("more-assignments").hidden = shown.length === rows.length;
  }

  #filter(status) {
    const onclick = () => ((this.#status = this.#status === status ? null : status), this.draw());
    return el("button", { class: "badge", "data-state": status, onclick });
  }

  #row(one) {
    const path = `${conversationPath(this.conversation)}/assignments/${encodeURIComponent(one.id)}/cancel`;
    const consequence = `${one.worker} stops work on “${one.task}”, as do its own workers. ${one.assigner} is told.`;
    const onclick = () => confirmFirst("Cancel this assignment?", consequence, "Cancel it", () => api(path, "POST"));
    const row = el(
      "li",
      { "aria-level": one.depth + 1 },
      el("p", null, agentName(one.worker), el("bdi", { class: "task", title: one.task }, one.task), badge(one.status)),
      el("p", null, el("span", { class: "figures" }), isOpen(one) && el("button", { class: "quiet", onclick }, "Cancel")),
      one.status === "failed" && el("p", { class: "bad" }, one.result),
    );
    row.style.setProperty("--depth", one.depth);
    return row;
  }
}
