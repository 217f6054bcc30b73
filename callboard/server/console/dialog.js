// The one dialog. It names the conversation that it is about, if any, and it closes when the view changes.

import { byId, el, onRedraw, render } from "./dom.js";
import { holdsConversations } from "./erasures.js";

const dialog = byId("dialog");
/** The conversation, and how to draw the dialog, while it is open. */
let shown = null;

onRedraw(() => shown?.draw());
holdsConversations(() => [shown?.conversation], (id) => id === shown?.conversation && closeDialog());
dialog.onclose = () => dialog.open || closeDialog();

export function closeDialog() {
  shown = null;
  dialog.close();
  dialog.replaceChildren();
}

/** `content` is a function, so that the dialog can change while it is open. */
export function openDialog(conversation, title, content, kind = "") {
  const close = el("button", { class: "quiet", onclick: closeDialog }, "Close");
  const heading = el("div", null, el("h2", { id: "dialog-title" }, title), conversation && el("span", { class: "muted" }, "Conversation ", el("bdi", null, conversation)));
  shown = { conversation, draw: () => render(dialog, el("header", null, heading, close), el("div", { class: "dialog-body" }, content())) };
  dialog.replaceChildren();
  dialog.className = kind;
  shown.draw();
  if (!dialog.open) dialog.showModal();
}

/** The second half of the double click that opened the dialog confirms nothing. */
export function confirmFirst(conversation, title, consequence, label, action) {
  const onclick = ({ detail }) => detail > 1 || (closeDialog(), action());
  openDialog(conversation, title, () => [el("div", { class: "consequence" }, consequence), el("button", { class: "danger", onclick }, label)]);
}
