// The envelopes of a conversation, and what was inside each.

import { api, conversationPath } from "./api.js";
import { byId, el, guarded, icon, openDialog, showList } from "./dom.js";
import { agentName, callText, clock, counted, entryList } from "./format.js";

const KINDS = { input: "Message", handoff: "Handoff", assignment: "Assignment", return: "Return", decision: "Decision" };
const MOST_SHOWN = 40;
const TEXTS = { handoff: "Input", assignment: "Task", return: "Result" };

const ends = (event) => {
  const [from, to] = event.envelope ? [event.agent, event.target] : ["user", event.agent];
  return [agentName(from), " → ", agentName(to)];
};

export function showTimeline(parent, conversation, { envelopes, calls, unfolded }) {
  const row = (event) =>
    el(
      "button",
      { "data-kind": event.type, onclick: guarded(() => open(conversation, event, calls)) },
      icon(event.type),
      el("span", null, el("strong", null, KINDS[event.type]), el("span", null, ends(event))),
      el("time", null, clock(event.at)),
    );
  const shown = unfolded.has("envelopes") ? envelopes : envelopes.slice(-MOST_SHOWN);
  byId("earlier-envelopes").hidden = shown.length === envelopes.length;
  showList(parent, shown, (event) => `${conversation}:${event.seq}`, (event) => el("li", null, row(event)));
}

async function open(conversation, event, calls) {
  const title = [`${KINDS[event.type]}: `, ends(event)];
  if (event.entry) return openDialog(title, section(`What ${event.agent} got`, entryList([event.entry])));
  if (event.approval) {
    const verdict = `${event.approval.tool}: ${event.outcome}${event.text ? ` (${event.text})` : ""}`;
    return openDialog(title, section(`What ${event.agent} got`, el("pre", null, verdict)));
  }
  const path = `${conversationPath(conversation)}/deliveries/${encodeURIComponent(event.envelope)}`;
  const delivery = await api(path);
  const text = delivery.text && section(TEXTS[delivery.kind], el("pre", null, delivery.text));
  if (delivery.kind === "return") {
    return openDialog(title, text, note("A return carries only this. The worker's own messages and tool calls stay behind."));
  }
  const sendersCalls = calls
    .filter((call) => call.seq < event.seq && call.agent === event.agent && call.assignment === event.assignment)
    .map((call) => el("li", null, el("code", null, callText(call))));
  openDialog(
    title,
    text,
    section(`What ${delivery.recipient} got`, entryList(delivery.entries), "got"),
    delivery.filter && section(["Removed by the filter ", el("code", null, delivery.filter)], entryList(delivery.withheld), "withheld"),
    section("Removed by cleaning", [note(cleaned(delivery.cleaned)), el("ol", { class: "entries" }, sendersCalls)], "cleaned"),
  );
}

function cleaned({ tool_calls: calls, provider_items: items }) {
  const parts = [
    calls && `${counted(calls, "tool call")}, transfers included, and any results.`,
    items && `Reasoning, hosted-tool items or provider ids of ${counted(items, "response")}.`,
  ];
  return parts.filter(Boolean).join(" ") || "Nothing: the sender had only messages.";
}

const section = (title, content, kind) => el("section", { class: kind }, el("h3", null, title), content);

const note = (text) => el("p", { class: "muted" }, text);
