// The chat's items: messages, notes, tool calls, handoffs, workers, cards and the ends of turns.

import { card } from "./card.js";
import { cached, el } from "./dom.js";
import { agentName, argumentsOf, asJson, attachment, badge, callText, counted, isModel, link, time, tint, usageText, workerName } from "./format.js";
import { icon } from "./icons.js";
import { openModelCalls } from "./model-calls.js";
import { resultText } from "./results.js";
import { openThread } from "./thread.js";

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

const footnote = ({ at, mark, by }, more) => el("footer", null, mark ? badge(mark, by ? `${mark} by ${by}` : mark) : by && el("bdi", { class: "chip" }, by), at && time(at), more);

const action = (label, onclick) => el("button", { key: label, class: "link", onclick }, label);

const modelCall = (state, event) => event && isModel(event.agent) && action("Model call", () => openModelCalls(state, { event }));

function message(item, { state }) {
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
    el("div", null, agentName(entry.author), prose, sources, footnote(item, modelCall(state, item.event))),
  );
}

/** The outcome of background work is Markdown, which the server has rendered. */
function note(item, { state }) {
  const { author, text } = item.entry;
  const work = item.html && state.worker(item.event.turn)?.event;
  if (!work) return el("div", { class: "note" }, el("p", null, "Note", author && [" from ", agentName(author)], ": ", el("bdi", null, text)), footnote(item));
  return el("div", { class: "note outcome" }, el("div", { class: "prose", dir: "auto", tabindex: 0, html: item.html }), footnote(item, action("Thread", () => openThread(state, work.envelope))));
}

/** `ran` is the decision that approved it, which has the arguments as they were then. */
function tool({ call, ran, isEdited, result, progress }, { state }) {
  const made = ran ? { ...ran, tool: call.tool } : call;
  return el(
    "details",
    { class: "step" },
    el("summary", null, el("code", null, callText(made)), !result && progress && el("span", { class: "activity" }, progress), isEdited && badge("edited"), outcome(result, "pending")),
    el("pre", { tabindex: 0 }, asJson(argumentsOf(made), 2)),
    isEdited && el("p", { class: "muted" }, "Before the edit: ", el("code", null, callText(call))),
    result && resultText(state.id, call.call, result),
    footnote(call, modelCall(state, call)),
  );
}

const outcome = (result, otherwise) => (result ? badge(result.outcome, result.outcome.replace("_", " ")) : badge(otherwise));

function worker({ key, event, items, result, status = "running" }, chat) {
  const { state } = chat;
  const calls = !event.tool && isModel(event.target) && action("Model calls", () => openModelCalls(state, { assignments: [key] }));
  const marks = [event.follows && badge("follow-up"), event.outcome && badge("background"), outcome(result, status)];
  return el(
    "details",
    { key, class: "step worker", open: !result },
    el("summary", null, icon("assignment"), workerName(event), el("span", null, event.tool ? "" : event.text), marks),
    el("div", { class: "work" }, messages(items, chat, key)),
    result && (result.outcome !== "done" || result.omitted) && resultText(state.id, key, result),
    result?.by && el("p", { class: "muted" }, `Cancelled by ${result.by}.`),
    footnote(event, [action("Thread", () => openThread(state, key)), calls]),
  );
}

function handoff({ event, takeover }) {
  const [from, to] = [agentName(event.agent), agentName(event.target)];
  const said = takeover ? [takeover.by ? [el("bdi", null, takeover.by), " took over as ", to] : [to, " took over"], " from ", from] : [from, " handed off to ", to];
  return el("p", { class: "divider handoff" }, said);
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
  handoff,
  notice: ({ text }) => el("p", { class: "divider" }, text),
  progress: ({ event }) => el("p", { class: "progress" }, agentName(event.agent), " ", el("bdi", null, event.text)),
  warning: ({ text }) => el("p", { class: "warning" }, text),
  failure: ({ text, seq, canRetry }, { retry }) =>
    el("div", { class: "failure" }, el("p", null, text), canRetry && el("button", { onclick: ({ detail }) => detail > 1 || retry(seq) }, "Retry")),
  fold: ({ key, count }, { state }) =>
    el("button", { class: "quiet fold", onclick: () => state.unfolded.add(key) }, `Show ${counted(count, "more step")}`),
};
