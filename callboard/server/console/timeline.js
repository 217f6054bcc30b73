// The envelopes of a conversation, and what their recipients really got.

import { api, conversationPath } from "./api.js";
import { openDialog } from "./dialog.js";
import { cached, el } from "./dom.js";
import { agentName, argumentsOf, asJson, callText, counted, entryList, muted, section, time } from "./format.js";
import { icon } from "./icons.js";

const KINDS = { input: "Message", note: "Note", handoff: "Handoff", assignment: "Assignment", correction: "Correction", return: "Return", decision: "Decision" };
const MOST_SHOWN = 40;
const TEXTS = { handoff: "Input", assignment: "Task", correction: "Message", return: "Result" };

const ends = (event) => {
  const sender = event.type === "correction" ? (event.by ?? event.sender) : event.agent;
  const [from, to] = event.envelope ? [sender, event.target] : [event.by ?? event.entry?.author ?? "staff", event.agent];
  return [agentName(from), " → ", agentName(to)];
};

export function timeline(conversation, { envelopes, calls, unfolded }) {
  const row = (event) =>
    el(
      "button",
      { "data-kind": event.type, onclick: () => open(conversation, event, calls) },
      icon(event.type),
      el("span", null, el("strong", null, KINDS[event.type]), el("span", null, ends(event))),
      time(event.at),
    );
  const shown = unfolded.has("envelopes") ? envelopes : envelopes.slice(-MOST_SHOWN);
  return [
    shown.length < envelopes.length && el("button", { class: "quiet fold", onclick: () => unfolded.add("envelopes") }, "Show earlier"),
    el("ol", { id: "timeline" }, shown.map((event) => cached(`${conversation} ${event.seq}`, 0, () => el("li", null, row(event))))),
  ];
}

async function open(conversation, event, calls) {
  const title = [`${KINDS[event.type]}: `, ends(event)];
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
