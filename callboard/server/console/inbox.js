// The approvals and pending calls of all conversations. Cards are only added at the end, and only the person removes any.

import { api, conversationLink } from "./api.js";
import { approvalCard, approvalPath, isOpen, pauseDecisions, showDecision } from "./approval.js";
import { pendingCard, pendingPath } from "./pending.js";
import { byId, el } from "./dom.js";

const pathOf = (awaited) => (awaited.approver ? approvalPath : pendingPath)(awaited);
const cards = () => [...byId("inbox").children];

export async function refreshInbox() {
  const approvals = (await Promise.all([api("approvals"), api("pending")])).flat();
  Object.assign(byId("pending"), { textContent: approvals.length, hidden: !approvals.length });
  if (byId("approvals").hidden) return byId("inbox").replaceChildren();
  const pending = new Set(approvals.map(pathOf));
  const shown = new Set(cards().map((card) => card.path));
  byId("inbox").append(...approvals.filter((approval) => !shown.has(pathOf(approval))).map(newCard));
  await Promise.all(cards().filter((card) => isOpen(card) && !pending.has(card.path)).map(fetchDecision));
  byId("clear").disabled = cards().every(isOpen);
}

export function clearDecided() {
  cards().forEach((card) => (isOpen(card) ? pauseDecisions(card) : card.remove()));
  byId("clear").disabled = true;
}

function newCard(approval) {
  const footer = el("a", { href: conversationLink(approval.conversation) }, "Open the conversation");
  return Object.assign((approval.approver ? approvalCard : pendingCard)(approval, { footer, onDecided: refreshInbox }), { path: pathOf(approval) });
}

/** For a card that someone else has decided, or that has expired. */
async function fetchDecision(card) {
  try {
    const event = await api(card.path);
    if (event.outcome) showDecision(card, event);
  } catch (error) {
    if (error.status !== 404) throw error;
    showDecision(card, { outcome: "deleted" });
  }
}
