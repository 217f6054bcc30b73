// Staff take a conversation over, write as often as they like, and hand back. An answer that they owe goes on its card.

import { api, conversationPath, newId } from "./api.js";
import { openDialog, closeDialog } from "./dialog.js";
import { byId, el, render } from "./dom.js";
import { draftOf, editing, setDraft } from "./drafts.js";
import { agentName, muted } from "./format.js";

const sending = new Set();

export const peopleOf = (team) => team.agents.filter((member) => member.kind === "person");

/** A request that may have arrived keeps its id until that is known, so sending it again says nothing twice. */
async function takeOver(conversation, body) {
  const [content, earlier] = [JSON.stringify(body), JSON.parse(draftOf(conversation, "takeover"))];
  const id = earlier?.content === content ? earlier.id : newId();
  setDraft(conversation, "takeover", JSON.stringify({ id, content }));
  await api(`${conversationPath(conversation)}/takeover`, "POST", { ...body, id, wait: false });
  setDraft(conversation, "takeover", null);
}

export function offerTakeover(team, state) {
  const people = peopleOf(team);
  const choice = ({ name }) => {
    const onclick = ({ detail }) => detail > 1 || (closeDialog(), takeOver(state.id, { person: name }));
    return el("button", { class: "primary", onclick }, `Take over as ${name}`);
  };
  openDialog(state.id, "Take over?", () => [
    el("p", null, agentName(state.control), " stops answering, and the customer's messages come to staff until you hand back."),
    state.openTurn && el("p", null, "The open turn is cancelled, with its workers and approvals. Background work and timers go on."),
    people.filter((one) => !one.handoffs.length).map((one) => muted(`${one.name} has no handoffs, so cannot hand back.`)),
    el("div", { class: "buttons" }, people.map(choice)),
  ]);
}

async function reply(conversation, person, handoff) {
  const typed = draftOf(conversation, "reply");
  const text = typed?.trim() || undefined;
  if (sending.has(conversation) || !(text || handoff)) return;
  sending.add(conversation);
  try {
    await takeOver(conversation, { person, text, handoff });
    const now = draftOf(conversation, "reply") ?? ""; // They may have typed on meanwhile.
    if (now.startsWith(typed)) setDraft(conversation, "reply", now.slice(typed.length) || null);
  } finally {
    sending.delete(conversation);
  }
}

/** If the customer writes first, what was being typed goes on in the card, below their message. */
function moveDraftToCard(conversation, owed) {
  const [text, name] = [draftOf(conversation, "reply"), `answer ${owed.call}`];
  if (!text || sending.has(conversation)) return;
  setDraft(conversation, name, [draftOf(conversation, name), text].filter(Boolean).join("\n"));
  setDraft(conversation, "reply", null);
  if (byId("reply").contains(document.activeElement)) queueMicrotask(() => document.querySelector("#messages .approval[data-open] textarea")?.focus());
}

/** Call before the chat is drawn. Says whether the box is shown. */
export function drawReplyBox(team, state, isWanted) {
  const person = peopleOf(team).find((one) => one.name === state.control);
  if (state.owed) moveDraftToCard(state.id, state.owed);
  const isShown = Boolean(isWanted && person && !state.owed);
  const send = (handoff) => () => reply(state.id, person.name, handoff);
  const onkeydown = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && (event.preventDefault(), send()());
  render(
    byId("reply"),
    isShown && [
      el("textarea", { ...editing(state.id, "reply"), rows: 1, dir: "auto", "aria-label": "Reply", placeholder: `Write to the customer as ${person.name}…`, onkeydown }),
      person.handoffs.map(({ target }) => el("button", { key: target, type: "button", onclick: ({ detail }) => detail > 1 || send(target)() }, `Hand back to ${target}`)),
      el("button", { type: "button", class: "primary", onclick: send() }, "Send reply"),
    ],
  );
  return isShown;
}
