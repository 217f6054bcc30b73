// The card of a call that waits for an answer. On a person's, staff read what was handed over, answer, and hand back.

import { api, conversationPath } from "./api.js";
import { argumentList, expiry, isOpen, pauseDecisions, showDecision } from "./approval.js";
import { el, guarded, openDialog } from "./dom.js";
import { agentName, badge, entryList, fromJson } from "./format.js";

export const pendingPath = ({ conversation, id }) => `${conversationPath(conversation)}/pending/${encodeURIComponent(id)}`;

export function pendingCard(pending, { decision, footer, onDecided } = {}) {
  const isPersons = !pending.tool;
  const title = isPersons ? " is to answer" : [" waits for the result of ", el("code", null, pending.tool)];
  const read = guarded(async () => openDialog(`What ${pending.agent} was sent`, entryList(await api(`${pendingPath(pending)}/transcript`))));
  const card = el(
    "article",
    { class: "card approval", "data-open": !decision },
    el(
      "header",
      null,
      el("h3", null, agentName(pending.agent), title),
      decision ? badge(decision.outcome) : badge("waiting", isPersons ? "needs an answer" : "needs a result"),
    ),
    [pending.reference && `Reference ${pending.reference}`, !decision && expiry(pending)].map((text) => text && el("p", { class: "muted" }, text)),
    pending.message && !pending.arguments.task && el("blockquote", { dir: "auto" }, pending.message),
    argumentList(pending.arguments),
    !decision && controls(pending, isPersons && read, (made) => (showDecision(card, made), onDecided?.())),
    footer,
  );
  pauseDecisions(card);
  return card;
}

function controls(pending, read, onResolved) {
  const label = read ? "Answer" : pending.result_schema ? "Result, as JSON" : "Result";
  const text = el("textarea", { "aria-label": label, placeholder: label, rows: 2, dir: "auto" });
  const send = (bodyOf) =>
    guarded(async () => {
      const body = bodyOf(text.value);
      fields.disabled = true;
      try {
        await api(pendingPath(pending), "POST", { ...body, wait: false });
      } catch (error) {
        fields.disabled = !isOpen(fields.parentNode);
        throw error;
      }
      onResolved({ outcome: "error" in body ? "error" : "ok" });
    });
  const button = (label, bodyOf, more = "") => el("button", { class: `decide ${more}`, onclick: send(bodyOf) }, label);
  const handBack = (handoff) => button(`Hand back to ${handoff}`, (result) => ({ result, handoff }));
  const fields = el(
    "fieldset",
    null,
    text,
    read && el("button", { class: "quiet", onclick: read }, "Read what was handed over"),
    read ? pending.handoffs.map(handBack) : button("Report a failure", (error) => ({ error })),
    button(read ? "Answer" : "Resolve", (result) => ({ result: pending.result_schema ? fromJson(result) : result }), "primary"),
  );
  return fields;
}
