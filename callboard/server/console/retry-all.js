// Retrying every failed conversation that the list's filters find, after a dry run.

import { api } from "./api.js";
import { confirmFirst, openDialog } from "./dialog.js";
import { el, toast } from "./dom.js";
import { counted, muted, number } from "./format.js";

const tally = (outcomes, keyOf) =>
  el("ul", null, [...Map.groupBy(outcomes, keyOf)].map(([key, all]) => el("li", null, `${number(all.length)} × `, el("bdi", null, key))));

/** `filters` may have `since`, `error`, `owner` and `tenant`. */
export async function retryAll(filters, onDone) {
  const found = await api("retry", "POST", { ...filters, dry_run: true });
  const [able, refused] = [found.filter((one) => !one.refusal), found.filter((one) => one.refusal)];
  const reasonOf = ({ refusal, conversation }) => refusal.replace(` '${conversation.id}'`, "");
  const left = refused.length > 0 && [muted(`${counted(refused.length, "conversation")} cannot be retried:`), tally(refused, reasonOf)];
  if (!able.length) return openDialog(null, "Nothing to retry", () => el("div", { class: "consequence" }, left || muted("No failed conversation matches.")));
  const consequence = [
    el("p", null, `${counted(able.length, "conversation")} will go on from where the turn failed. That makes model calls, and may run tools.`),
    tally(able, (one) => one.conversation.error.code ?? one.conversation.error.kind),
    left,
  ];
  confirmFirst(null, "Retry them all?", consequence, `Retry ${counted(able.length, "conversation")}`, async () => {
    const done = await api("retry", "POST", filters);
    toast(`Retrying ${counted(done.filter((one) => one.turn).length, "conversation")}.`);
    await onDone();
  });
}
