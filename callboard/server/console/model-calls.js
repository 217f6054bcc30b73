// What each of a conversation's model calls was shown, and what it answered.

import { api, conversationPath } from "./api.js";
import { openDialog } from "./dialog.js";
import { el } from "./dom.js";
import { agentName, asJson, counted, dollars, duration, muted, section, time, tokensOf } from "./format.js";

const PAGE = 50;

/** The call that led to an event is its agent's last one before it. */
const causeOf = (event, calls) =>
  calls.findLast((call) => call.after < event.seq && call.agent === event.agent && call.assignment === (event.assignment ?? null) && call.purpose === "step");

/** Newest first. With `assignments`, only those of these workers. With `event`, it opens at the call that led to that. */
export async function openModelCalls(state, { assignments, event } = {}) {
  const path = `${conversationPath(state.id)}/model-calls`;
  const all = await api(`${path}/outline`);
  const calls = assignments ? all.filter((call) => assignments.includes(call.assignment)) : all;
  let [shown, limit] = [null, PAGE];
  const show = async (call) => {
    if (call) call.whole ??= (await api(`${path}?start=${call.number}&limit=1`))[0];
    shown = call;
  };
  if (event) await show(causeOf(event, calls));
  if (event && !shown) throw new Error("No model call led to this.");

  const step = (label, call) => el("button", { key: label, class: "quiet", disabled: !call, onclick: () => show(call) }, label);
  const one = () => [
    el(
      "nav",
      { class: "pager", "aria-label": "Model calls" },
      el("button", { class: "quiet", onclick: () => show(null) }, `All ${counted(calls.length, "call")}`),
      step("Earlier", calls[calls.indexOf(shown) - 1]),
      step("Later", calls[calls.indexOf(shown) + 1]),
    ),
    el("div", { key: shown.number, class: "model-call" }, el("div", { class: "call-row" }, heading(state, shown)), parts(shown.whole)),
  ];
  const row = (call) => el("li", { key: call.number }, el("button", { class: "call-row", onclick: () => show(call) }, heading(state, call)));
  const list = () => [
    calls.length ? el("ol", { class: "model-calls" }, calls.slice(-limit).reverse().map(row)) : muted("None yet."),
    calls.length > limit && el("button", { class: "quiet", onclick: () => (limit *= 4) }, "Show earlier"),
  ];
  openDialog(state.id, "Model calls", () => (shown ? one() : list()), "wide");
}

function heading(state, call) {
  const worker = state.worker(call.assignment)?.event;
  const facts = [
    call.purpose === "summary" && "a summary",
    call.whole?.model,
    counted(tokensOf(call.usage), "token"),
    call.usage.cost != null && dollars(call.usage.cost),
    call.seconds !== null && duration(call.seconds),
    call.waited >= 0.05 && `waited ${duration(call.waited)}`,
    call.error && `failed: ${call.error}`,
  ];
  const task = worker?.text ?? state.requests.get(call.turn);
  return [
    el("span", { class: "line" }, `${call.number + 1}.`, agentName(call.agent, worker?.handle), el("bdi", { class: "task" }, task), time(call.at)),
    el("span", { class: "figures" }, facts.filter(Boolean).join(" · ")),
  ];
}

const parts = (call) => [
  call.not_recorded.length > 0 && muted(`Not recorded: ${call.not_recorded.join(", ")}.`),
  call.response && section("Response", el("ol", { class: "entries" }, item(call.response))),
  call.instructions && section("Instructions", el("pre", { dir: "auto" }, call.instructions)),
  call.tools?.length > 0 && section("Tools", call.tools.map(tool)),
  call.output_schema && section("Output schema", el("pre", null, asJson(call.output_schema, 2))),
  call.items && section("Items", el("ol", { class: "entries" }, call.items.map(item))),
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
