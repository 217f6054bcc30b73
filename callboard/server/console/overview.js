// The views over all conversations: their list, and the actors.

import { api, conversationLink } from "./api.js";
import { byId, el, showList } from "./dom.js";
import { agentName, ago, badge, counted, dollars, number, table } from "./format.js";

const PAGE = 50;
const MOST = 1000;
let limit = PAGE;

export const showMore = () => (limit = Math.min(limit + PAGE, MOST));

export async function refreshList(openId) {
  const status = byId("status-filter").value;
  const summaries = await api(`conversations?limit=${limit}${status && `&status=${status}`}`);
  const row = (summary) =>
    el(
      "li",
      null,
      el(
        "a",
        { href: conversationLink(summary.id) },
        el("strong", { dir: "auto" }, summary.title || summary.id),
        el("span", null, badge(summary.status), summary.agent && agentName(summary.agent), el("time")),
      ),
    );
  const list = byId("conversations");
  showList(list, summaries, ({ id, status, agent, title }) => JSON.stringify([id, status, agent, title]), row);
  summaries.forEach((summary, n) => {
    list.children[n].firstChild.ariaCurrent = summary.id === openId() ? "page" : null;
    list.children[n].querySelector("time").textContent = ago(summary.updated_at);
  });
  byId("older").hidden = summaries.length < limit || limit === MOST;
}

export async function refreshActors(team) {
  // A deployment of an earlier version keeps no totals.
  const [status, spending] = await Promise.all([api("status"), api("usage?by=agent&by=model").catch(() => [])]);
  const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0).toLocaleString("en", { notation: "compact" });
  const scope = "in the whole store";
  const cost = spending.reduce((total, one) => total + one.known_cost, 0);
  const unpriced = spending.reduce((total, one) => total + one.unpriced_calls, 0);
  const serving = status.actors.filter((actor) => actor.state === "serving").length;
  const figures = [
    ["Serving", `${serving} of ${status.actors.length}`, "actors"],
    ["Running", number(status.running), `turns, ${number(status.queued)} queued`],
    ["Restarts", sum(status.actors, (actor) => actor.restarts), "since the start"],
    ["Tokens in", sum(spending, (one) => one.usage.input_tokens), scope],
    ["Tokens out", sum(spending, (one) => one.usage.output_tokens), scope],
    ["Cost", dollars(cost || !unpriced ? cost : null), unpriced ? `${counted(unpriced, "call")} without a price` : scope],
  ];
  const figure = ([label, value, about]) =>
    el("div", { class: "card" }, el("span", null, label), el("strong", null, value), el("span", null, about));
  showList(byId("figures"), figures, String, figure);

  const modelOf = (name) => team.agents.filter((agent) => agent.name === name).map((agent) => agent.model || `a ${agent.kind}`);
  const row = (actor) => [
    actor.role === "agent" ? agentName(actor.name) : el("strong", null, "supervisor"),
    actor.replica,
    [badge(actor.state), actor.problem && el("p", { class: "bad" }, actor.problem)],
    actor.role === "agent" ? modelOf(actor.name) : "–",
    actor.restarts,
    actor.sessions,
    actor.jobs,
    actor.pid ?? "–",
    actor.node?.slice(0, 16) ?? "–",
  ];
  const heads = ["Actor", "Replica", "State", "Model", "Restarts", "Sessions", "Jobs", "Process", "Node"];
  showList(byId("actor-table"), [status.actors], JSON.stringify, (actors) => table(heads, actors.map(row)));

  const spent = ({ agent, model, usage, known_cost }) => [
    agentName(agent),
    model || "–",
    ...[usage.model_calls, usage.input_tokens, usage.cached_tokens, usage.output_tokens].map(number),
    dollars(known_cost || usage.cost),
  ];
  const columns = ["Agent", "Model", "Calls", "Tokens in", "Cached", "Tokens out", "Cost"];
  byId("spending").hidden = !spending.length;
  showList(byId("spending"), [spending], JSON.stringify, (rows) => table(columns, rows.map(spent)));
}
