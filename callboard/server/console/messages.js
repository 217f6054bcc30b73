// The chat's items: messages, tool calls, handoffs, workers, approvals and notices.

import { approvalCard, showDecision } from "./approval.js";
import { pendingCard } from "./pending.js";
import { el, icon, showList } from "./dom.js";
import { agentName, asJson, attachment, badge, callText, counted, link, tinted } from "./format.js";

const MOST_STEPS = 12;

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

export function showMessages(parent, items, state, assignment = "") {
  const draft = state.drafts.get(assignment);
  const all = folded(items, state.unfolded);
  if (draft) all.push({ kind: "message", key: "draft", version: draft.text, entry: draft });
  showList(parent, all, (item) => `${item.key}:${item.version}`, (item) => BUILDERS[item.kind](item));
  all.forEach((item, n) => {
    if (item.kind === "worker") showMessages(parent.children[n].querySelector(".work"), item.items, state, item.key);
    if (item.decision) showDecision(parent.children[n], item.decision);
  });
}

function message({ entry, html, key, mark }) {
  const files = entry.attachments?.length > 0 && el("div", { class: "attached" }, entry.attachments.map(attachment));
  if (entry.role === "user") {
    return el("article", { class: "message by-user" }, files, entry.text && el("p", { dir: "auto" }, entry.text), mark && badge(mark));
  }
  const sources = (entry.citations ?? []).map((cited) => {
    const label = cited.title ?? cited.filename ?? cited.url ?? cited.file_id;
    return el("span", { class: "chip" }, link(cited.url, label) ?? label);
  });
  const prose = el("div", { class: "prose", dir: "auto" }, !html && el("p", { class: "plain" }, entry.text));
  if (html) prose.innerHTML = html;
  return el(
    "article",
    { class: "message by-agent", "aria-busy": key === "draft" && "true" },
    tinted(el("span", { class: "avatar", "aria-hidden": "true" }, [...entry.author][0]), entry.author),
    el("div", null, agentName(entry.author), prose, sources),
  );
}

function tool({ call, result }) {
  return el(
    "details",
    { class: "step" },
    el("summary", null, el("code", null, callText(call)), outcome(result, "pending")),
    el("pre", null, asJson(call.arguments ?? {}, 2)),
    result?.text && el("pre", null, result.text),
  );
}

const outcome = (result, otherwise) => (result ? badge(result.outcome, result.outcome.replace("_", " ")) : badge(otherwise));

function worker({ event, result, status = "running" }) {
  return el(
    "details",
    { class: "step worker", open: !result },
    el("summary", null, icon("assignment"), agentName(event.target), el("span", null, event.tool ?? event.text), event.outcome && badge("background"), outcome(result, status)),
    el("div", { class: "work" }),
    result && result.outcome !== "done" && el("pre", null, result.text),
  );
}

const BUILDERS = {
  message,
  tool,
  worker,
  approval: ({ approval, decision }) => approvalCard(approval, { decision }),
  pending: ({ pending, decision }) => pendingCard(pending, { decision }),
  note: ({ entry, label }) => el("p", { class: "progress note" }, `${label} from `, agentName(entry.author), ": ", el("bdi", null, entry.text)),
  handoff: ({ event }) => el("p", { class: "divider handoff" }, agentName(event.agent), " handed off to ", agentName(event.target)),
  notice: ({ text }) => el("p", { class: "divider" }, text),
  progress: ({ event }) => el("p", { class: "progress" }, agentName(event.agent), " ", el("bdi", null, event.text)),
  warning: ({ text }) => el("p", { class: "warning" }, text),
  failure: ({ text, canRetry }) =>
    el("div", { class: "failure" }, el("p", null, text), canRetry && el("button", { "data-retry": true }, "Retry")),
  fold: ({ key, count }) => el("button", { class: "quiet fold", "data-unfold": key }, `Show ${counted(count, "more step")}`),
};
