// The card on which a person decides a tool call, in the chat and in the inbox alike.
// A decision changes a card in place and never its size, so no other card comes under the pointer.

import { api, conversationPath } from "./api.js";
import { el, guarded } from "./dom.js";
import { agentName, asJson, badge, fromJson } from "./format.js";

const PAUSE_MILLISECONDS = 700;

export const approvalPath = ({ conversation, id }) =>
  `${conversationPath(conversation)}/approvals/${encodeURIComponent(id)}`;

export function approvalCard(approval, { decision, footer, onDecided } = {}) {
  const card = el(
    "article",
    { class: "card approval", "data-open": !decision },
    el(
      "header",
      null,
      el("h3", null, agentName(approval.agent), " asks to run ", el("code", null, approval.tool)),
      decision ? badge(decision.outcome) : badge("waiting", "needs approval"),
    ),
    [approval.reason, !decision && expiry(approval), decision?.text].map((text) => text && el("p", { class: "muted" }, text)),
    argumentList(approval.arguments),
    !decision && controls(approval, (made) => (showDecision(card, made), onDecided?.())),
    footer,
  );
  pauseDecisions(card);
  return card;
}

export const expiry = ({ expires_at }) => expires_at && `Expires ${new Date(expires_at * 1000).toLocaleString()}`;

export function argumentList(given) {
  const rows = Object.entries(given).map(([name, value]) => [el("dt", null, asJson(name).slice(1, -1)), el("dd", null, asJson(value))]);
  return rows.length > 0 && el("dl", null, rows);
}

export const isOpen = (card) => card.hasAttribute("data-open");

export function showDecision(card, { outcome, text }) {
  if (!isOpen(card)) return;
  card.removeAttribute("data-open");
  card.querySelector(".badge").replaceWith(badge(outcome));
  card.querySelector("fieldset").disabled = true;
  Object.assign(card.querySelector("input") ?? {}, { value: text ?? "", placeholder: "" });
}

/** For a card that has just appeared or moved: a click at this moment was aimed at something else. */
export function pauseDecisions(card) {
  card.classList.add("paused");
  clearTimeout(card.pause);
  card.pause = setTimeout(() => card.classList.remove("paused"), PAUSE_MILLISECONDS);
}

function controls(approval, onDecided) {
  const original = asJson(approval.arguments, 2);
  const reason = el("input", { placeholder: "Reason (optional)", "aria-label": "Reason" });
  const editor = el("textarea", { "aria-label": "Arguments, as JSON", rows: 4, hidden: true }, original);
  const decide = (approve) =>
    guarded(async () => {
      const edited = approve && editor.value !== original;
      const body = { approve, reason: reason.value || null, arguments: edited ? fromJson(editor.value) : null };
      fields.disabled = true;
      try {
        await api(approvalPath(approval), "POST", { ...body, wait: false });
      } catch (error) {
        fields.disabled = !isOpen(fields.parentNode);
        throw error;
      }
      onDecided({ outcome: approve ? "approved" : "denied", text: body.reason });
    });
  const edit = (event) => {
    [editor.hidden, event.target.hidden] = [false, true];
    editor.focus();
  };
  const fields = el(
    "fieldset",
    null,
    editor,
    reason,
    el("button", { class: "quiet", onclick: edit }, "Edit"),
    el("button", { class: "decide", onclick: decide(false) }, "Deny"),
    el("button", { class: "decide primary", onclick: decide(true) }, "Approve"),
  );
  return fields;
}
