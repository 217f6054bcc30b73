// Erasing a customer: all their conversations and their memory, after saying what will go.

import { api } from "./api.js";
import { confirmFirst } from "./dialog.js";
import { el, toast } from "./dom.js";
import { erased } from "./erasures.js";
import { counted, muted, number, titleOf } from "./format.js";

/** `workspaces` are those of the open conversation, with the owner's memory among them. */
export async function eraseOwner({ id: conversation, owner, tenant }, workspaces, onErased) {
  const whose = tenant ? { owner, tenant } : { owner }; // Another tenant may have a customer of that name.
  const { count, newest, open_turns, background, timers } = await api(`purge?${new URLSearchParams(whose)}`);
  const memories = workspaces.filter((one) => one.scope === "owner");
  const remembered = memories.flatMap((one) => one.files).length;
  const ended = [open_turns && counted(open_turns, "open turn"), background && counted(background, "background task"), timers && counted(timers, "timer")];
  const consequence = [
    el("p", null, "All that is stored of ", el("strong", null, el("bdi", null, owner)), tenant && [" at ", el("bdi", null, tenant)], " is erased for good:"),
    el(
      "ul",
      null,
      el(
        "li",
        null,
        `${counted(count, "conversation")}, with messages, attachments and files`,
        el("ul", { class: "muted" }, newest.map((one) => el("li", null, el("bdi", null, titleOf(one)), one.tenant !== tenant && [" at ", el("bdi", null, one.tenant)])), count > newest.length && el("li", null, `and ${number(count - newest.length)} more`)),
      ),
      memories.length > 0 && el("li", null, `Their memory${remembered ? `, with ${counted(remembered, "file")}` : ""}`),
      el("li", null, "Their name in the totals of cost"),
    ),
    ended.some(Boolean) && el("p", null, `This also ends ${new Intl.ListFormat("en").format(ended.filter(Boolean))}.`),
    muted("Copies that a model's provider or a backup holds are not reached."),
  ];
  confirmFirst(conversation, "Erase this customer?", consequence, "Erase the customer", async () => {
    const done = await api("purge", "POST", whose);
    for (const id of [conversation, ...newest.map((one) => one.id)]) erased(id);
    toast(`Erased ${counted(done.count, "conversation")}.`);
    onErased();
  });
}
