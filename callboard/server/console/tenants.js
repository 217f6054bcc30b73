// Tenants against their quotas, the fullest first, and the form that sets one.

import { api } from "./api.js";
import { showConversations } from "./conversation-list.js";
import { closeDialog, openDialog } from "./dialog.js";
import { el } from "./dom.js";
import { badge, dollars, muted, number, table } from "./format.js";
import { me } from "./sign-in.js";

const SHOWN = 12;
const NEARLY = 0.8;
let wanted = "";

/** Null without a limit on cost. */
const shareOf = ({ quota, spent }) => (quota?.cost == null ? null : quota.cost ? spent / quota.cost : 1);

function meter(share) {
  const state = share >= 1 ? "failed" : share >= NEARLY ? "waiting" : "ok";
  const bar = el("span", { class: "meter", "data-state": state, style: { "--share": Math.min(share, 1) } });
  return el("span", { class: "used" }, bar, badge(state, share >= 1 ? "used up" : `${Math.floor(share * 100)}%`));
}

function editQuota({ tenant = "", quota }, onChange) {
  const typed = { tenant, cost: quota?.cost ?? "", per: quota?.per ?? "month", concurrent: quota?.concurrent ?? "" };
  let refusal = null;
  const save = async (event) => {
    event.preventDefault();
    const [cost, concurrent] = [typed.cost, typed.concurrent].map((text) => (text === "" ? null : Number(text)));
    try {
      await api("quotas", "POST", { ...typed, cost, concurrent });
    } catch (error) {
      return void (refusal = error.message);
    }
    closeDialog();
    await onChange();
  };
  // With no `value` among its props, no redraw rewrites a number that is half typed.
  const field = (label, name, props) => el("label", null, label, el("input", { ...props, name, oninput: ({ target }) => (typed[name] = target.value) }));
  const period = (per) => el("option", { selected: per === typed.per }, per);
  openDialog(null, tenant ? ["Quota of ", el("bdi", null, tenant)] : "Set a quota", () =>
    el(
      "form",
      { id: "quota", onsubmit: save },
      !tenant && field("Tenant", "tenant", { required: true, maxlength: 200 }),
      field("Cost, in US dollars", "cost", { type: "number", min: 0, step: "any", placeholder: "No limit" }),
      el("label", null, "For each", el("select", { onchange: ({ target }) => (typed.per = target.value) }, ["day", "week", "month"].map(period))),
      field("Model calls at once", "concurrent", { type: "number", min: 1, placeholder: "No limit" }),
      refusal ? el("p", { class: "bad", role: "alert" }, refusal) : muted("It is in force at once. With both limits empty, the quota is removed."),
      el("button", { class: "primary" }, "Save"),
    ),
  );
  for (const name of ["cost", "concurrent"]) document.forms.quota[name].value = typed[name];
}

export function tenantPanel(tenants, onChange) {
  const mayEdit = !me().tenant;
  const found = tenants.filter((one) => one.tenant.toLowerCase().includes(wanted.toLowerCase()));
  found.sort((one, other) => (shareOf(other) ?? -1) - (shareOf(one) ?? -1) || other.spent - one.spent);
  const row = (one) => [
    el("button", { class: "link", onclick: () => showConversations(mayEdit ? { tenant: one.tenant } : {}) }, el("bdi", null, one.tenant)),
    shareOf(one) === null ? "–" : meter(shareOf(one)),
    `${dollars(one.spent)} ${one.quota?.per === "day" ? "today" : `this ${one.quota?.per ?? "month"}`}`,
    dollars(one.quota?.cost),
    one.quota?.concurrent ?? "–",
    mayEdit && el("button", { class: "link", "aria-label": `Edit the quota of ${one.tenant}`, onclick: () => editQuota(one, onChange) }, "Edit"),
  ];
  const search = { type: "search", "aria-label": "Find a tenant", placeholder: "Find a tenant", value: wanted, oninput: ({ target }) => (wanted = target.value) };
  return {
    tools: [tenants.length > SHOWN && el("input", search), mayEdit && el("button", { onclick: () => editQuota({}, onChange) }, "Set a quota")],
    content: [
      found.length ? table(["Tenant", "Used", "Spent", "Quota", "Calls at once", mayEdit && "Change"], found.slice(0, SHOWN).map(row)) : muted("Nothing matches."),
      found.length > SHOWN && muted(`These are the fullest ${SHOWN} of ${number(found.length)}.`),
    ],
  };
}
