// The chat's items: messages, notes, tool calls, handoffs, workers, cards and the ends of turns.

import { card } from "./card.js";
import { cached, el } from "./dom.js";
import { agentName, argumentsOf, asJson, attachment, badge, callText, counted, link, time, tint, usageText } from "./format.js";
import { icon } from "./icons.js";

const MOST_STEPS = 12;
const ENDINGS = { done: "", waiting: "The turn waits.", cancelled: "The turn was cancelled.", failed: "The turn failed." };

/** Of a long run of tool calls and workers, only the newest that have started are drawn, until the person asks. */
function folded(items, unfolded) {
  const isStep = (item) => item?.kind === "tool" || item?.kind === "worker";
  const runs = [];
  items.forEach((item, n) => (isStep(item) && isStep(items[n - 1]) ? runs.at(-1).push(item) : runs.push([item])));
  return runs.flatMap((run) => {
    const key = `steps ${run[0].key}`;
    if (run.length <= MOST_STEPS || unfolded.has(key)) return run;
    const shown = run.filter((item) => item.result || item.status !== "queued").slice(-MOST_STEPS / 2);
    const count = run.length - shown.length;
    return [{ kind: "fold", key, version: count, count }, ...shown];
  });
}

/** `chat` has the conversation's `state`, and `retry`. */
export function messages(items, chat, assignment = "") {
  const draft = chat.state.drafts.get(assignment);
  const all = folded(items, chat.state.unfolded);
  if (draft) all.push({ kind: "message", key: "draft", version: draft.text, entry: draft });
  return all.map((item) => {
    if (item.kind === "card") return card(item.events, { seen: chat.state.newestEntry });
    return item.kind === "worker" ? worker(item, chat) : cached(item.key, item.version, () => VIEWS[item.kind](item, chat));
  });
}

const footnote = ({ at, mark, by }) => el("footer", null, mark && badge(mark, by ? `${mark} by ${by}` : mark), at && time(at));

function message(item) {
  const { entry, html, key } = item;
  if (entry.role === "user") {
    const files = entry.attachments?.length > 0 && el("div", { class: "attached" }, entry.attachments.map(attachment));
    const text = entry.text && el("p", { dir: "auto" }, entry.text);
    return el("article", { class: "message by-user", "data-mark": item.mark }, files, text, footnote(item));
  }
  const sources = (entry.citations ?? []).map((cited) => {
    const label = cited.title ?? cited.filename ?? cited.url ?? cited.file_id;
    return el("span", { class: "chip" }, link(cited.url, label) ?? label);
  });
  const prose = el("div", { class: "prose", dir: "auto", html }, el("p", { class: "plain" }, entry.text));
  return el(
    "article",
    { class: "message by-agent", "aria-busy": key === "draft" && "true" },
    el("span", { class: "avatar", "aria-hidden": "true", style: tint(entry.author) }, [...entry.author][0]),
    el("div", null, agentName(entry.author), prose, sources, footnote(item)),
  );
}

function note(item) {
  const { author, text } = item.entry;
  return el("div", { class: "note" }, el("p", null, "Note", author && [" from ", agentName(author)], ": ", el("bdi", null, text)), footnote(item));
}

function tool({ call, result }) {
  return el(
    "details",
    { class: "step" },
    el("summary", null, el("code", null, callText(call)), outcome(result, "pending")),
    el("pre", { tabindex: 0 }, asJson(argumentsOf(call), 2)),
    result?.text && el("pre", { tabindex: 0 }, result.text),
  );
}

const outcome = (result, otherwise) => (result ? badge(result.outcome, result.outcome.replace("_", " ")) : badge(otherwise));

function worker({ key, event, items, result, status = "running" }, chat) {
  const task = el("span", null, event.tool ?? event.text);
  return el(
    "details",
    { key, class: "step worker", open: !result },
    el("summary", null, icon("assignment"), agentName(event.target, event.handle), task, event.outcome && badge("background"), outcome(result, status)),
    el("div", { class: "work" }, messages(items, chat, key)),
    result && result.outcome !== "done" && el("pre", { tabindex: 0 }, result.text, result.by && ` Cancelled by ${result.by}.`),
  );
}

function ending({ event, status }) {
  const said = status === "cancelled" && event.by ? `The turn was cancelled by ${event.by}.` : ENDINGS[status];
  return el("p", { class: "ending" }, said && el("strong", null, said), " ", usageText(event.usage), " · ", time(event.at));
}

const VIEWS = {
  message,
  note,
  tool,
  ending,
  handoff: ({ event }) => el("p", { class: "divider handoff" }, agentName(event.agent), " handed off to ", agentName(event.target)),
  notice: ({ text }) => el("p", { class: "divider" }, text),
  progress: ({ event }) => el("p", { class: "progress" }, agentName(event.agent), " ", el("bdi", null, event.text)),
  warning: ({ text }) => el("p", { class: "warning" }, text),
  failure: ({ text, seq, canRetry }, { retry }) =>
    el("div", { class: "failure" }, el("p", null, text), canRetry && el("button", { onclick: () => retry(seq) }, "Retry")),
  fold: ({ key, count }, { state }) =>
    el("button", { class: "quiet fold", onclick: () => state.unfolded.add(key) }, `Show ${counted(count, "more step")}`),
};
