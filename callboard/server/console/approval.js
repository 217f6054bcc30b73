// The card on which a person decides a tool call, in the chat and in the inbox alike.

import { api, conversationPath } from "./api.js";
import { el, guarded } from "./dom.js";
import { agentName, asJson, badge, fromJson } from "./format.js";

export function approvalCard(approval, { decision, footer, onDecided } = {}) {
  const rows = Object.entries(approval.arguments).map(([name, value]) => [
    el("dt", null, asJson(name).slice(1, -1)),
    el("dd", null, asJson(value)),
  ]);
  const expiry = approval.expires_at && `Expires ${new Date(approval.expires_at * 1000).toLocaleString()}`;
  return el(
    "article",
    { class: "card approval", "data-open": !decision },
    el(
      "header",
      null,
      el("h3", null, agentName(approval.agent), " asks to run ", el("code", null, approval.tool)),
      decision ? badge(decision.outcome) : badge("waiting", "needs approval"),
    ),
    [approval.reason, !decision && expiry, decision?.text].map((text) => text && el("p", { class: "muted" }, text)),
    rows.length > 0 && el("dl", null, rows),
    !decision && controls(approval, onDecided),
    footer,
  );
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
        await api(`${conversationPath(approval.conversation)}/approvals/${approval.id}`, "POST", { ...body, wait: false });
      } finally {
        fields.disabled = false;
      }
      onDecided?.();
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
    el("button", { onclick: decide(false) }, "Deny"),
    el("button", { class: "primary", onclick: decide(true) }, "Approve"),
  );
  return fields;
}
