// The views over all conversations: their list, and the actors.

import { api, conversationLink } from "./api.js";
import { byId, el, showList } from "./dom.js";
import { agentName, ago, badge, counted, number, table } from "./format.js";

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
  const [status, recent] = await Promise.all([api("status"), api(`conversations?limit=${MOST}`)]);
  const sum = (items, valueOf) => number(items.reduce((total, item) => total + valueOf(item), 0));
  const scope = `${recent.length === MOST ? "newest " : ""}${counted(recent.length, "conversation")}`;
  const serving = status.actors.filter((actor) => actor.state === "serving").length;
  const figures = [
    ["Serving", `${serving} of ${status.actors.length}`, "actors"],
    ["Running", number(status.running), `turns, ${number(status.queued)} queued`],
    ["Restarts", sum(status.actors, (actor) => actor.restarts), "since the start"],
    ["Tokens in", sum(recent, (one) => one.usage.input_tokens), scope],
    ["Tokens out", sum(recent, (one) => one.usage.output_tokens), scope],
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
}
