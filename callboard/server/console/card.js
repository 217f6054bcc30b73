// The card on which staff answer a call, in the chat and in the inbox alike: an approval, a result, or a person's turn.
// An answer changes a card in place and never its size, so no other card comes under the pointer.

import { api, conversationPath } from "./api.js";
import { outcomeOf, standingOf, verdictOf } from "./call-state.js";
import { openDialog } from "./dialog.js";
import { el, redraw } from "./dom.js";
import { draftOf, editing, setDraft } from "./drafts.js";
import { agentName, asJson, badge, clock, entryList, exactJson, muted } from "./format.js";

const PAUSE_MILLISECONDS = 700;

/** The ids of what this page has answered, or is answering. */
const sent = new Set();
/** Why the last answer was refused, by call. */
const refusals = new Map();

/** `context` goes below the heading. `isDeleted` says that the conversation has gone. */
export function card(events, { context, footer, isDeleted, onSent } = {}) {
  const standing = standingOf(events);
  const { awaited, answer, isApproval } = standing;
  const isOpen = !answer && !isDeleted;
  const tool = el("code", null, awaited.tool);
  const title = isApproval ? [" asks to run ", tool] : awaited.tool ? [" waits for the result of ", tool] : " is to answer";
  const send = (bodyOf) => () => submit(standing, bodyOf, onSent);
  const refusal = isOpen && (refusals.get(awaited.call) ?? awaited.reason);
  const outcome = isDeleted ? "The conversation was deleted." : outcomeOf(standing);
  return el(
    "article",
    { key: `card ${awaited.call}`, class: "card approval", "data-open": isOpen, "data-awaited": awaited.id },
    el("header", null, el("h3", null, agentName(awaited.agent), title), isDeleted ? badge("deleted") : badge(...verdictOf(standing))),
    context,
    awaited.reference && muted(`Reference ${awaited.reference}`),
    awaited.expires_at && muted(`Expires ${clock(awaited.expires_at)}`),
    argumentList(standing.shownArguments),
    el("fieldset", { disabled: !isOpen }, (isApproval ? decisionFields : resolutionFields)(standing, send)),
    refusal ? el("p", { class: "outcome bad", role: "alert" }, refusal) : el("p", { class: "outcome", title: outcome }, outcome),
    footer,
  );
}

function argumentList(given) {
  const rows = Object.entries(given).map(([name, value]) => [el("dt", null, asJson(name).slice(1, -1)), el("dd", null, asJson(value))]);
  return rows.length > 0 && el("dl", null, rows);
}

const pathOf = ({ awaited, isApproval }) =>
  `${conversationPath(awaited.conversation)}/${isApproval ? "approvals" : "pending"}/${encodeURIComponent(awaited.id)}`;

async function submit(standing, bodyOf, onSent) {
  const { id, call } = standing.awaited;
  if (sent.has(id)) return;
  sent.add(id);
  refusals.delete(call);
  try {
    await api(pathOf(standing), "POST", { ...bodyOf(), wait: false });
  } catch (error) {
    sent.delete(id);
    refusals.set(call, error.message);
  }
  await onSent?.();
}

const choice = (label, onclick, kind = "") => el("button", { key: label, class: `decide ${kind}`, onclick }, label);

function decisionFields({ awaited, answer, shownArguments }, send) {
  const [edit, reason] = [`edit ${awaited.call}`, `reason ${awaited.call}`];
  const original = asJson(shownArguments, 2);
  const startEdit = ({ target }) => {
    setDraft(edit, original);
    const fields = target.parentNode;
    redraw();
    requestAnimationFrame(() => fields.querySelector("textarea")?.focus());
  };
  // An edit goes as it was typed, so that no number is rounded and the server says what is wrong with it.
  const edited = () => ([null, original].includes(draftOf(edit)) ? null : draftOf(edit));
  const given = answer ? { value: answer.text ?? "" } : { placeholder: "Reason (optional)" };
  return [
    draftOf(edit) !== null && el("textarea", { ...editing(edit), "aria-label": "Arguments, as JSON", rows: 4, spellcheck: "false" }),
    el("input", { ...editing(reason), "aria-label": "Reason", ...given }),
    draftOf(edit) === null
      ? el("button", { class: "quiet", onclick: startEdit }, "Edit")
      : el("button", { class: "quiet", onclick: () => (setDraft(edit, null), refusals.delete(awaited.call)) }, "Undo the edit"),
    choice("Deny", send(() => ({ approve: false, reason: draftOf(reason) || null }))),
    choice("Approve", send(() => ({ approve: true, reason: draftOf(reason) || null, arguments: edited() })), "primary"),
  ];
}

function resolutionFields(standing, send) {
  const { awaited } = standing;
  const name = `answer ${awaited.call}`;
  const text = () => draftOf(name) ?? "";
  const label = !awaited.tool ? "Answer" : awaited.result_schema ? "Result, as JSON" : "Result";
  const box = el("textarea", { ...editing(name), "aria-label": label, placeholder: label, rows: 2, dir: "auto" });
  if (awaited.tool) {
    const result = () => ({ result: awaited.result_schema ? exactJson(text()) : text() });
    return [box, choice("Report a failure", send(() => ({ error: text() }))), choice("Resolve", send(result), "primary")];
  }
  const read = async () => {
    const entries = await api(`${pathOf(standing)}/transcript`);
    openDialog(`What ${awaited.agent} was sent`, () => entryList(entries));
  };
  return [
    box,
    el("button", { class: "quiet", onclick: read }, "Read what was handed over"),
    awaited.handoffs.map((handoff) => choice(`Hand back to ${handoff}`, send(() => ({ result: text(), handoff })))),
    choice("Answer", send(() => ({ result: text() })), "primary"),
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
