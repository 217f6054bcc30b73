// The envelopes of a conversation, and what their recipients really got.

import { api, conversationPath } from "./api.js";
import { openDialog } from "./dialog.js";
import { cached, el } from "./dom.js";
import { agentName, argumentsOf, asJson, callText, counted, entryList, muted, section, shortened, time, workerName } from "./format.js";
import { icon } from "./icons.js";

const KINDS = { input: "Message", note: "Note", handoff: "Handoff", assignment: "Assignment", correction: "Correction", return: "Return", decision: "Decision" };
const MOST_SHOWN = 40;
const TEXTS = { handoff: "Input", assignment: "Task", correction: "Message", return: "Result" };

/** `assigned` is the event of the assignment that this one begins, corrects, ends or tells of. */
const ends = (event, assigned) => {
  const worker = assigned && workerName(assigned);
  if (!event.envelope) return [worker ?? agentName(event.by ?? event.entry?.author ?? "staff"), " → ", agentName(event.agent)];
  const from = { correction: agentName(event.by ?? event.sender), return: worker }[event.type] ?? agentName(event.agent);
  return [from, " → ", event.type === "return" || !worker ? agentName(event.target) : worker];
};

const assignedOf = (state, event) => state.worker({ assignment: event.envelope, note: event.turn }[event.type] ?? (event.envelope && event.assignment))?.event;

const kindOf = (event) => (event.type === "assignment" && event.tool ? "Background call" : KINDS[event.type]);

export function timeline(state) {
  const { id: conversation, envelopes, unfolded } = state;
  const row = (event) => {
    const assigned = assignedOf(state, event);
    const task = assigned?.text ?? event.approval?.tool ?? event.text;
    return el(
      "button",
      { "data-kind": event.type, onclick: () => open(state, event) },
      icon(event.type),
      el("span", null, el("span", null, el("strong", null, kindOf(event)), " ", ends(event, assigned)), task && el("bdi", { class: "task muted" }, shortened(task, 200))),
      time(event.at),
    );
  };
  const shown = unfolded.has("envelopes") ? envelopes : envelopes.slice(-MOST_SHOWN);
  return [
    shown.length < envelopes.length && el("button", { class: "quiet fold", onclick: () => unfolded.add("envelopes") }, "Show earlier"),
    el("ol", { id: "timeline", class: "rows" }, shown.map((event) => cached(`${conversation} ${event.seq}`, 0, () => el("li", null, row(event))))),
  ];
}

async function open(state, event) {
  const { id: conversation, calls } = state;
  const title = [`${kindOf(event)}: `, ends(event, assignedOf(state, event)), " ", time(event.at)];
  if (event.approval) {
    const verdict = `${event.approval.tool}: ${event.outcome}${event.text ? ` (${event.text})` : ""}`;
    const approved = event.arguments && el("pre", null, asJson(argumentsOf(event), 2));
    return openDialog(conversation, title, () => [section(`What ${event.agent} got`, el("pre", null, verdict)), approved && section("Arguments", approved)]);
  }
  const envelope = event.envelope ?? `${event.entry.id}.message`;
  const delivery = await api(`${conversationPath(conversation)}/deliveries/${encodeURIComponent(envelope)}`);
  const sendersCalls = calls.filter((call) => call.seq < event.seq && call.agent === event.agent && call.assignment === event.assignment);
  openDialog(conversation, title, () => contents(delivery, sendersCalls));
}

function contents(delivery, sendersCalls) {
  const { kind, recipient } = delivery;
  const got = delivery.received ?? delivery;
  const text = got.text && section(TEXTS[kind], el("pre", null, got.text));
  if (kind === "return") return [text, muted("A return carries only this. The worker's own messages and tool calls stay behind.")];
  if (kind === "correction") return [text, delivery.received && section(`Changed or blocked by the guardrails of ${recipient}`, screened(delivery), "screened")];
  const callList = el("ol", { class: "entries" }, sendersCalls.map((call) => el("li", null, el("code", null, callText(call)))));
  return [
    text,
    section(`What ${recipient} got`, entryList(got.entries), "got"),
    delivery.filter && section(["Removed by the filter ", el("code", null, delivery.filter)], filtered(delivery), "withheld"),
    delivery.received && section(`Changed or blocked by the guardrails of ${recipient}`, screened(delivery), "screened"),
    kind !== "message" && section("Removed by cleaning", [muted(cleaned(delivery.cleaned)), callList], "cleaned"),
  ];
}

const filtered = ({ kind, withheld, is_text_redacted: isRedacted }) => [
  isRedacted && el("p", null, `It redacted part of the ${TEXTS[kind].toLowerCase()}.`),
  (withheld.length > 0 || !isRedacted) && entryList(withheld),
];

function screened({ kind, text, entries, received }) {
  const passed = new Set(received.entries.map((entry) => entry.id));
  const changed = entries.filter((entry) => !passed.has(entry.id));
  return [
    received.text !== text && [el("p", null, `The ${TEXTS[kind].toLowerCase()} was sent as:`), el("pre", null, text)],
    changed.length > 0 && entryList(changed),
  ];
}

function cleaned({ tool_calls: calls, provider_items: items }) {
  const parts = [
    calls && `${counted(calls, "tool call")}, transfers included, and any results.`,
    items && `Reasoning, hosted-tool items or provider ids of ${counted(items, "response")}.`,
  ];
  return parts.filter(Boolean).join(" ") || "Nothing: the sender had only messages.";
}
