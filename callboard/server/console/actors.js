// The processes behind the team, and what the whole store has spent.

import { api } from "./api.js";
import { byId, el, onRedraw, render } from "./dom.js";
import { agentName, badge, compact, counted, dollars, number, sum, table } from "./format.js";

let shown = null;

export async function refreshActors(team) {
  const [status, spending] = await Promise.all([api("status"), api("usage?by=agent&by=model")]);
  shown = { team, status, spending };
}

function figures({ status, spending }) {
  const scope = "in the whole store";
  const [cost, unpriced] = [sum(spending, (one) => one.known_cost), sum(spending, (one) => one.unpriced_calls)];
  return [
    ["Serving", `${sum(status.actors, (actor) => actor.state === "serving")} of ${status.actors.length}`, "actors"],
    ["Running", number(status.running), `turns, ${number(status.queued)} queued`],
    ["Restarts", compact(sum(status.actors, (actor) => actor.restarts)), "since the start"],
    ["Tokens in", compact(sum(spending, (one) => one.usage.input_tokens)), scope],
    ["Tokens out", compact(sum(spending, (one) => one.usage.output_tokens)), scope],
    ["Cost", dollars(cost || !unpriced ? cost : null), unpriced ? `${counted(unpriced, "call")} without a price` : scope],
  ].map(([label, value, about]) => el("div", { class: "card" }, el("span", null, label), el("strong", null, value), el("span", null, about)));
}

function actorTable({ team, status }) {
  const modelOf = (name) => team.agents.filter((agent) => agent.name === name).map((agent) => agent.model || `a ${agent.kind}`);
  const row = (actor) => [
    actor.role === "agent" ? agentName(actor.name) : el("strong", null, "supervisor"),
    [actor.replica, actor.release && [" ", el("span", { class: "chip" }, actor.release)]],
    [badge(actor.state), actor.problem && el("p", { class: "bad" }, actor.problem)],
    actor.role === "agent" ? modelOf(actor.name) : "–",
    actor.restarts,
    actor.sessions,
    actor.jobs,
    actor.pid ?? "–",
    actor.node?.slice(0, 16) ?? "–",
  ];
  return table(["Actor", "Replica", "State", "Model", "Restarts", "Sessions", "Jobs", "Process", "Node"], status.actors.map(row));
}

function spendingTable({ spending }) {
  const row = ({ agent, model, usage, known_cost }) => [
    agentName(agent),
    model || "–",
    ...[usage.model_calls, usage.input_tokens, usage.cached_tokens, usage.output_tokens].map(number),
    dollars(known_cost || usage.cost),
  ];
  return table(["Agent", "Model", "Calls", "Tokens in", "Cached", "Tokens out", "Cost"], spending.map(row));
}

onRedraw(() => {
  if (!shown || byId("actors").hidden) return;
  render(byId("figures"), figures(shown));
  render(byId("actor-table"), actorTable(shown));
  render(byId("spending"), spendingTable(shown));
  byId("spending").hidden = !shown.spending.length;
});
