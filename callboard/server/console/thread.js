// All that a worker and those above it have told each other, as one thread. Staff can add a correction.

import { api, conversationPath } from "./api.js";
import { openDialog } from "./dialog.js";
import { el } from "./dom.js";
import { draftOf, editing, setDraft } from "./drafts.js";
import { agentName, badge, isModel, isRemote, muted, time, workerName } from "./format.js";
import { openModelCalls } from "./model-calls.js";
import { resultText } from "./results.js";

const ENDINGS = { done: "Result", asked: "Question", failed: "Failed", cancelled: "Cancelled" };

const line = (kind, from, at, content) =>
  el("li", { "data-kind": kind }, el("span", null, el("strong", null, kind), from, time(at)), content);

const words = (text) => el("p", { dir: "auto" }, text);

function lines(state, { key, event, items, result }) {
  const kind = !event.follows ? "Task" : state.worker(event.follows)?.result?.outcome === "asked" ? "Answer" : "Follow-up";
  const between = (item) =>
    item.event?.type === "correction"
      ? line("Correction", agentName(item.entry.author), item.at, words(item.entry.text))
      : item.event?.type === "compaction" && el("li", { class: "divider" }, item.text);
  return [
    line(event.tool ? "Arguments" : kind, agentName(event.agent), event.at, words(event.text)),
    items.map(between),
    result && line(ENDINGS[result.outcome], workerName(event), result.at, resultText(state.id, key, result)),
  ];
}

export function openThread(state, id) {
  const draft = `correction ${state.threadOf(id)[0].key}`;
  let [refusal, isSending] = [null, false];
  const tell = async (worker) => {
    const text = draftOf(state.id, draft)?.trim();
    if (!text || isSending) return;
    [refusal, isSending] = [null, true];
    try {
      await api(`${conversationPath(state.id)}/assignments/${encodeURIComponent(worker.key)}/tell`, "POST", { text });
      setDraft(state.id, draft, null);
    } catch (error) {
      refusal = error.message;
    }
    isSending = false;
  };
  const content = () => {
    const thread = state.threadOf(id);
    const newest = thread.at(-1);
    const hasModel = isModel(newest.event.target) && !newest.event.tool;
    const [isOpen, hasDraft] = [(hasModel || isRemote(newest.event.target)) && !newest.result, Boolean(draftOf(state.id, draft))];
    const placeholder = hasModel ? "The worker reads this before its next step." : "The worker is sent this when its present task ends.";
    const box = { ...editing(state.id, draft), "aria-label": "Correction", placeholder, rows: 2, dir: "auto" };
    return [
      el("ol", { class: "entries thread" }, thread.map((worker) => lines(state, worker))),
      !newest.result && el("p", { class: "activity" }, badge(newest.status ?? "running"), " ", el("bdi", null, newest.activity)),
      (isOpen || hasDraft) && el("textarea", box),
      refusal ? el("p", { class: "bad", role: "alert" }, refusal) : !isOpen && hasDraft && muted("The worker has ended, so this was not sent."),
      el(
        "div",
        { class: "buttons" },
        hasModel && el("button", { class: "quiet", onclick: () => openModelCalls(state, { assignments: thread.map((one) => one.key) }) }, "Model calls"),
        isOpen && el("button", { class: "primary", disabled: !hasDraft, onclick: () => tell(newest) }, "Send the correction"),
      ),
    ];
  };
  openDialog(state.id, ["Thread with ", workerName(state.worker(id).event)], content);
}
