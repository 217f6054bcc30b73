// The card on which staff answer a call, in the chat and in the inbox alike: an approval, a result, or a person's turn.
// An answer changes a card in place and never its size, so no other card comes under the pointer.

import { api, conversationPath } from "./api.js";
import { outcomeOf, standingOf, verdictOf } from "./call-state.js";
import { openDialog } from "./dialog.js";
import { el, PAUSE_MILLISECONDS, redraw } from "./dom.js";
import { draftOf, editing, setDraft } from "./drafts.js";
import { agentName, argumentsOf, asJson, badge, clock, entryList, exactJson, muted } from "./format.js";

/** The requests that this page is answering now, and the errors that its last answers met, by `keyOf`. */
const sending = new Set();
const refusals = new Map();

/** Two conversations may have calls with one id, as a fork has. */
export const keyOf = (awaited) => `${awaited.conversation} ${awaited.call}`;

const typed = (awaited, field) => draftOf(awaited.conversation, `${field} ${awaited.call}`);
const setTyped = (awaited, field, text) => setDraft(awaited.conversation, `${field} ${awaited.call}`, text);
const typing = (awaited, field) => editing(awaited.conversation, `${field} ${awaited.call}`);
const wasSent = (awaited) => typed(awaited, "sent") === awaited.id;

/** Once the server is back, that it did not answer is no longer news. */
export const forgetOutage = () => refusals.forEach((refusal) => refusal.isUnconfirmed && (refusal.message = undefined));

/** `context` goes below the heading. `seen` is the id of the newest message that is shown with the card. */
export function card(events, { context, footer, seen, onSent } = {}) {
  const standing = standingOf(events);
  const { awaited, answer, isApproval } = standing;
  if (awaited.tool || events[0].assignment) seen = undefined; // No message joins such a call.
  const tool = el("code", null, awaited.tool);
  const title = isApproval ? [" asks to run ", tool] : awaited.tool ? [" waits for the result of ", tool] : " is to answer";
  const send = (bodyOf) => () => submit(standing, bodyOf, onSent);
  const [outcome, loss] = [outcomeOf(standing), lossOf(standing)];
  const alert = answer ? loss && `${loss} ${outcome}` : (refusals.get(keyOf(awaited))?.message ?? awaited.reason);
  const [state, label] = verdictOf(standing);
  const looksRight = ["approved", "ok", "running"].includes(state);
  return el(
    "article",
    {
      key: `card ${keyOf(awaited)}`,
      class: "card approval",
      "data-open": !answer,
      "data-unsent": Boolean(loss),
      "data-awaited": seen ? `${awaited.id} ${seen}` : awaited.id,
    },
    el("header", null, el("h3", null, agentName(awaited.agent), title), loss && looksRight ? badge("stopped", "check this") : badge(state, label)),
    context,
    awaited.reference && muted(`Reference ${awaited.reference}`),
    awaited.expires_at && muted(`Expires ${clock(awaited.expires_at)}`),
    argumentList(standing.shownArguments),
    el("fieldset", { disabled: Boolean(answer) }, isApproval ? decisionFields(standing, send) : resolutionFields(standing, send, seen)),
    alert ? el("p", { class: "outcome bad", role: "alert" }, alert) : el("p", { class: "outcome", title: outcome }, outcome),
    footer,
  );
}

/** What to say if the call was answered, and not with what this person sent or was typing. */
function lossOf(standing) {
  const { awaited, answer } = standing;
  if (!answer || wasSent(awaited) || sending.has(keyOf(awaited))) return null;
  const refusal = refusals.get(keyOf(awaited));
  if (refusal?.isUnconfirmed) return "The server did not confirm your answer, so this may be someone else's.";
  if (!(refusal || editOf(standing) !== null || typed(awaited, "reason") || typed(awaited, "answer"))) return null;
  const why = ["expired", "lapsed"].includes(answer.outcome) ? "It is too late" : "Someone else answered first";
  return `${why}, so your ${editOf(standing) === null ? "answer" : "edit"} was not used.`;
}

/** An edit goes as it was typed, so that no number is rounded and the server says what is wrong with it. */
function editOf({ awaited }) {
  const text = typed(awaited, "edit");
  return text === asJson(argumentsOf(awaited), 2) ? null : text;
}

function argumentList(given) {
  const rows = Object.entries(given).map(([name, value]) => [el("dt", null, asJson(name).slice(1, -1)), el("dd", null, asJson(value))]);
  return rows.length > 0 && el("dl", null, rows);
}

const pathOf = ({ awaited, isApproval }) =>
  `${conversationPath(awaited.conversation)}/${isApproval ? "approvals" : "pending"}/${encodeURIComponent(awaited.id)}`;

async function submit(standing, bodyOf, onSent) {
  const [{ awaited }, key] = [standing, keyOf(standing.awaited)];
  if (sending.has(key) || wasSent(awaited)) return;
  let body;
  sending.add(key);
  refusals.delete(key);
  try {
    await api(pathOf(standing), "POST", (body = { ...bodyOf(), wait: false }));
    setTyped(awaited, "sent", awaited.id);
  } catch (error) {
    const message = error.status === 409 && body?.seen ? "Your answer was not sent, because the conversation has moved on. Read what is new." : error.message;
    refusals.set(key, { message, isUnconfirmed: Boolean(body) && !(error.status < 500) });
  }
  sending.delete(key);
  await onSent?.();
}

const choice = (label, onclick, kind = "") => el("button", { key: label, class: `decide ${kind}`, onclick }, label);

function decisionFields(standing, send) {
  const { awaited, answer } = standing;
  const startEdit = ({ target }) => {
    setTyped(awaited, "edit", asJson(argumentsOf(awaited), 2));
    const fields = target.parentNode;
    redraw();
    requestAnimationFrame(() => fields.querySelector("textarea")?.focus());
  };
  const undoEdit = () => (setTyped(awaited, "edit", null), refusals.delete(keyOf(awaited)));
  const [isEditing, reason] = [typed(awaited, "edit") !== null, () => typed(awaited, "reason") || null];
  const given = answer ? { value: answer.text ?? "", title: answer.text } : { placeholder: "Reason (optional)" };
  return [
    isEditing && el("textarea", { ...typing(awaited, "edit"), "aria-label": "Arguments, as JSON", rows: 4, spellcheck: "false" }),
    el("input", { ...typing(awaited, "reason"), "aria-label": "Reason", ...given }),
    el("button", { class: "quiet", onclick: isEditing ? undoEdit : startEdit }, isEditing ? "Undo the edit" : "Edit"),
    choice("Deny", send(() => ({ approve: false, reason: reason() }))),
    choice("Approve", send(() => ({ approve: true, reason: reason(), arguments: editOf(standing) })), "primary"),
  ];
}

function resolutionFields(standing, send, seen) {
  const { awaited } = standing;
  const text = () => typed(awaited, "answer") ?? "";
  const label = !awaited.tool ? "Answer" : awaited.result_schema ? "Result, as JSON" : "Result";
  const box = el("textarea", { ...typing(awaited, "answer"), "aria-label": label, placeholder: label, rows: 2, dir: "auto" });
  if (awaited.tool) {
    const result = () => ({ result: awaited.result_schema ? exactJson(text()) : text() });
    const failure = () => {
      if (!text().trim()) throw new Error("Write in the box what went wrong. The agent is told that.");
      return { error: text() };
    };
    return [box, choice("Report a failure", send(failure)), choice("Resolve", send(result), "primary")];
  }
  const read = async () => {
    const entries = await api(`${pathOf(standing)}/transcript`);
    openDialog(awaited.conversation, `What ${awaited.agent} was sent`, () => entryList(entries));
  };
  return [
    box,
    el("button", { class: "quiet", onclick: read }, "Read what was handed over"),
    awaited.handoffs.map((handoff) => choice(`Hand back to ${handoff}`, send(() => ({ result: text(), handoff, seen })))),
    choice("Answer", send(() => ({ result: text(), seen })), "primary"),
  ];
}

/** Draws, and has each card that appeared, moved or asks anew ignore clicks for a moment: they were aimed elsewhere. */
export function pausingMovedCards(parent, draw) {
  const placeOf = (card) => `${card.dataset.awaited} ${Math.round(card.querySelector("fieldset").getBoundingClientRect().bottom)}`;
  const cards = () => [...parent.querySelectorAll(".approval[data-open]")];
  const before = new Map(cards().map((card) => [card, placeOf(card)]));
  draw();
  for (const card of cards().filter((card) => before.get(card) !== placeOf(card))) {
    card.classList.add("paused");
    clearTimeout(card.pause);
    card.pause = setTimeout(() => card.classList.remove("paused"), PAUSE_MILLISECONDS);
  }
}
