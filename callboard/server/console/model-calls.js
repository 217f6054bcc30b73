// What each of a conversation's model calls was shown, and what it answered.

import { api, conversationPath } from "./api.js";
import { openDialog } from "./dialog.js";
import { el } from "./dom.js";
import { agentName, asJson, counted, dollars, muted, section } from "./format.js";

const PAGE = 20;

export async function openModelCalls(conversation) {
  const calls = [];
  let hasMore;
  const load = async () => {
    const start = calls.length;
    const page = await api(`${conversationPath(conversation)}/model-calls?start=${start}&limit=${PAGE}&brief=true`);
    calls.splice(start, PAGE, ...page);
    hasMore = page.length === PAGE;
  };
  await load();
  openDialog(conversation, "Model calls", () => [
    calls.length ? el("div", { class: "model-calls" }, calls.map((call) => row(conversation, call))) : muted("None yet."),
    hasMore && el("button", { class: "quiet", onclick: load }, "Show more"),
  ]);
}

function row(conversation, call) {
  const facts = [
    call.purpose === "summary" && "a summary",
    call.model,
    counted(call.usage.input_tokens + call.usage.output_tokens, "token"),
    call.usage.cost != null && dollars(call.usage.cost),
    call.seconds !== null && `${call.seconds.toFixed(2)} s`,
    call.error && `failed: ${call.error}`,
  ];
  const head = el("summary", null, `${call.number}. `, agentName(call.agent), ` ${facts.filter(Boolean).join(" · ")}`);
  const fetchWhole = async () => {
    call.whole ??= (await api(`${conversationPath(conversation)}/model-calls?start=${call.number}&limit=1`))[0];
  };
  return el("details", { ontoggle: fetchWhole }, head, call.whole && parts(call.whole));
}

const parts = (call) => [
  call.not_recorded.length > 0 && muted(`Not recorded: ${call.not_recorded.join(", ")}.`),
  call.instructions && section("Instructions", el("pre", { dir: "auto" }, call.instructions)),
  call.tools?.length > 0 && section("Tools", call.tools.map(tool)),
  call.items && section("Items", el("ol", { class: "entries" }, call.items.map(item))),
  call.response && section("Response", el("ol", { class: "entries" }, item(call.response))),
];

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
