// What each of a conversation's model calls was shown, and what it answered.

import { api, conversationPath } from "./api.js";
import { el, guarded, openDialog } from "./dom.js";
import { agentName, asJson, counted, dollars } from "./format.js";

const PAGE = 20;

export async function openModelCalls(conversation) {
  const list = el("div", { class: "model-calls" });
  const load = async () => {
    const calls = await api(`${conversationPath(conversation)}/model-calls?start=${list.children.length}&limit=${PAGE}`);
    list.append(...calls.map(row));
    more.hidden = calls.length < PAGE;
  };
  const more = el("button", { class: "quiet", onclick: guarded(load) }, "Show more");
  await load();
  openDialog("Model calls", list.children.length ? list : el("p", { class: "muted" }, "None yet."), more);
}

function row(call) {
  const facts = [
    call.purpose === "summary" && "a summary",
    call.model,
    counted(call.usage.input_tokens + call.usage.output_tokens, "token"),
    call.usage.cost != null && dollars(call.usage.cost),
    call.seconds !== null && `${call.seconds.toFixed(2)} s`,
    call.error && `failed: ${call.error}`,
  ];
  const head = el("summary", null, `${call.number}. `, agentName(call.agent), ` ${facts.filter(Boolean).join(" · ")}`);
  const details = el("details", null, head);
  details.addEventListener("toggle", () => details.append(...parts(call).filter(Boolean)), { once: true });
  return details;
}

const parts = (call) => [
  call.not_recorded.length && el("p", { class: "muted" }, `Not recorded: ${call.not_recorded.join(", ")}.`),
  call.instructions && section("Instructions", el("pre", { dir: "auto" }, call.instructions)),
  call.tools?.length && section("Tools", call.tools.map(tool)),
  call.items && section("Items", el("ol", { class: "entries" }, call.items.map(item))),
  call.response && section("Response", el("ol", { class: "entries" }, item(call.response))),
];

const section = (title, content) => el("section", null, el("h3", null, title), content);

const tool = ({ name, description, parameters }) =>
  el("details", null, el("summary", null, el("code", null, name), ` ${description}`), el("pre", null, asJson(parameters, 2)));

const item = ({ role, text, attachments, calls }) =>
  el(
    "li",
    null,
    el("span", { class: "muted" }, role),
    text && el("p", { dir: "auto" }, text),
    attachments.map((one) => el("span", { class: "chip" }, one.filename ?? one.file_id ?? one.kind)),
    calls.map((call) => el("p", null, el("code", null, `${call.name}(${call.arguments})`))),
  );
