// The tree of a conversation's workers: how far each has come, and the ways to its thread and to cancelling it.

import { api, conversationPath, pause } from "./api.js";
import { confirmFirst } from "./dialog.js";
import { el, redraw, toast } from "./dom.js";
import { badge, counted, dollars, duration, isRemote, number, time, tokensOf, workerName } from "./format.js";
import { openThread } from "./thread.js";

const PAGE = 25;
const REFRESH_MILLISECONDS = 1000;
const STATUSES = ["running", "waiting", "asked", "queued", "failed", "cancelled", "done"];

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

function figures({ attempts, started_at, ended_at, usage, tool, worker }) {
  if (started_at === null) return "Not started";
  const seconds = duration(Math.max((ended_at ?? Date.now() / 1000) - started_at, 0));
  if (tool) return seconds;
  if (isRemote(worker)) return [attempts > 1 && counted(attempts, "attempt"), seconds, "runs elsewhere"].filter(Boolean).join(" · ");
  const parts = [counted(usage.model_calls, "step"), attempts > 1 && counted(attempts, "attempt"), seconds, counted(tokensOf(usage), "token"), usage.cost && dollars(usage.cost)];
  return parts.filter(Boolean).join(" · ");
}

/** How often room was made in its model's window. */
function roomMade(items) {
  const times = Map.groupBy(items.filter((item) => item.event?.type === "compaction"), (item) => item.event.outcome);
  return [...times].map(([how, all]) => badge(how, all.length > 1 ? `${how} ${all.length} times` : how));
}

export class AssignmentPanel {
  #status = null;
  #limit = PAGE;
  /** Whether events have come since the list was asked for. */
  #stale = false;
  #loading = false;

  /** One panel serves one conversation, until `signal` aborts. */
  constructor(conversation, state, signal) {
    Object.assign(this, { conversation, state, signal });
  }

  async refresh() {
    this.#stale = true;
    if (this.#loading) return;
    this.#loading = true;
    // A model call that ends in no event still spends tokens, so running work is asked about regardless.
    while (!this.signal.aborted && (this.#stale || this.state.assignments.some((one) => one.status === "running"))) {
      this.#stale = false;
      try {
        if (document.hidden) this.#stale = true;
        else this.state.list(await api(`${conversationPath(this.conversation)}/assignments?longest=300`));
      } catch (error) {
        if (error.status < 500 && error.status !== 429) return toast(error.message);
        this.#stale = true;
      }
      redraw();
      await pause(REFRESH_MILLISECONDS);
    }
    this.#loading = false;
  }

  view() {
    const { assignments } = this.state;
    const groups = Map.groupBy(assignments, (one) => one.status);
    if (!groups.has(this.#status)) this.#status = null;
    const filter = (status) => {
      const onclick = () => (this.#status = this.#status === status ? null : status);
      const props = { key: status, class: "badge", "data-state": status, "aria-pressed": `${status === this.#status}`, onclick };
      return groups.has(status) && el("button", props, `${number(groups.get(status).length)} ${status}`);
    };
    const rows = treeOf(assignments, this.#status);
    return (
      assignments.length > 0 && [
        el("h2", null, "Workers"),
        el("div", { id: "assignment-filters", role: "group", "aria-label": "Show only" }, STATUSES.map(filter)),
        el("ol", { id: "assignment-tree", tabindex: 0 }, rows.slice(0, this.#limit).map((one) => this.#row(one))),
        rows.length > this.#limit && el("button", { class: "quiet fold", onclick: () => (this.#limit *= 4) }, "Show more"),
      ]
    );
  }

  #row(one) {
    const path = `${conversationPath(this.conversation)}/assignments/${encodeURIComponent(one.id)}/cancel`;
    const { task } = one;
    const item = this.state.worker(one.id);
    const consequence = `${one.tool ?? one.handle ?? one.worker} stops work on “${task}”, as do its own workers. The team is told.`;
    const onclick = () => confirmFirst(this.conversation, "Cancel this assignment?", consequence, "Cancel it", () => api(path, "POST"));
    return el(
      "li",
      { key: one.id, "aria-level": one.depth + 1, style: { "--depth": one.depth } },
      el("p", null, workerName({ ...one, target: one.worker }), el("bdi", { class: "task", title: task }, task), badge(one.status)),
      isOpen(one) && item?.activity && el("p", null, el("bdi", { class: "task activity" }, item.activity)),
      one.status === "failed" && el("p", { class: "bad" }, one.result),
      one.status === "asked" && el("p", null, el("bdi", null, one.result)),
      el("p", { class: "figures" }, figures(one)),
      el(
        "footer",
        null,
        one.started_at && time(one.started_at),
        one.follows && badge("follow-up"),
        item && [roomMade(item.items), el("button", { key: "thread", class: "link", onclick: () => openThread(this.state, one.id) }, "Thread")],
        isOpen(one) && el("button", { key: "cancel", class: "link", onclick }, "Cancel"),
      ),
    );
  }
}
