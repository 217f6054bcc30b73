// The one dialog.

import { byId, el, onRedraw, render } from "./dom.js";

let draw = () => {};

onRedraw(() => byId("dialog").open && draw());

/** `content` is a function, so that the dialog can change while it is open. */
export function openDialog(title, content) {
  const dialog = byId("dialog");
  const close = el("button", { class: "quiet", onclick: () => dialog.close() }, "Close");
  draw = () => render(dialog, el("header", null, el("h2", { id: "dialog-title" }, title), close), el("div", { class: "dialog-body" }, content()));
  dialog.replaceChildren();
  draw();
  if (!dialog.open) dialog.showModal();
}

export function confirmFirst(title, consequence, label, action) {
  const onclick = () => (byId("dialog").close(), action());
  openDialog(title, () => [el("p", null, consequence), el("button", { class: "danger", onclick }, label)]);
}
