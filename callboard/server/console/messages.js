// The chat's items: messages, tool calls, handoffs, workers, approvals and notices.

import { approvalCard, showDecision } from "./approval.js";
import { el, icon, showList } from "./dom.js";
import { agentName, asJson, attachment, badge, callText, link, tinted } from "./format.js";

export function showMessages(parent, items, state, assignment = "") {
  const draft = state.drafts.get(assignment);
  const all = draft ? [...items, { kind: "message", key: "draft", version: draft.text, entry: draft }] : items;
  showList(parent, all, (item) => `${item.key}:${item.version}`, (item) => BUILDERS[item.kind](item));
  all.forEach((item, n) => {
    if (item.kind === "worker") showMessages(parent.children[n].querySelector(".work"), item.items, state, item.key);
    if (item.decision) showDecision(parent.children[n], item.decision);
  });
}

function message({ entry, html, key }) {
  const files = entry.attachments?.length > 0 && el("div", { class: "attached" }, entry.attachments.map(attachment));
  if (entry.role === "user") {
    return el("article", { class: "message by-user" }, files, entry.text && el("p", { dir: "auto" }, entry.text));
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

function worker({ event, result }) {
  return el(
    "details",
    { class: "step worker", open: !result },
    el("summary", null, icon("assignment"), agentName(event.target), el("span", null, event.text), outcome(result, "running")),
    el("div", { class: "work" }),
    result && result.outcome !== "done" && el("pre", null, result.text),
  );
}

const BUILDERS = {
  message,
  tool,
  worker,
  approval: ({ approval, decision }) => approvalCard(approval, { decision }),
  handoff: ({ event }) => el("p", { class: "divider handoff" }, agentName(event.agent), " handed off to ", agentName(event.target)),
  notice: ({ text, bad }) => el("p", { class: bad ? "failure" : "divider" }, text),
};
