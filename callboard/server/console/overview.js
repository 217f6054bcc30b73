// For whoever is on call: how turns have gone, what waits and why, the releases, and the tenants.

import { api, conversationLink } from "./api.js";
import { chart } from "./charts.js";
import { showConversations } from "./conversation-list.js";
import { byId, el, guarded, onRedraw, render } from "./dom.js";
import { agentName, badge, clock, compact, counted, dollars, duration, muted, number, sum, table } from "./format.js";
import { tenantPanel } from "./tenants.js";

const REFRESH_MILLISECONDS = 5000;
const MOST_ROWS = 12;
const DAYS = 30;
const NOTHING = { count: 0, failures: 0, cost: 0, median: null, p95: null };
const KINDS = { waiting: "Waiting for", first_token: "First token of", model: "Model", tool: "Tool" };
const CAUSES = {
  limit: (what) => `The limit of ${what}`,
  rate_limit: (what) => `A pause after a 429 from ${what}`,
  quota: (what) => what.replace(/^t/, "T"),
  replica: (what) => `A replica of ${what}`,
  turn: (what) => `An earlier turn, with ${what}`,
  scheduler: (what) => `Room beside live turns (${what})`,
  model: (what) => `The model of ${what}`,
  tool: (what) => `The tool ${what}`,
};

let shown = null;
let readAt = 0;

/** It asks more of the store than the other views, so it is read less often. Hidden, it keeps no names. */
export async function refreshOverview() {
  if (byId("overview").hidden) return void ([shown, readAt] = [null, 0]);
  if (Date.now() - readAt >= REFRESH_MILLISECONDS) await load();
}

async function load() {
  const minutes = byId("span").value;
  const found = await api(`overview?minutes=${minutes}`);
  if (minutes === byId("span").value) [shown, readAt] = [found, Date.now()];
}

const ofKind = (timings, kind) => timings.find((one) => one.kind === kind) ?? NOTHING;
const percent = (part, whole) => (whole ? (part / whole).toLocaleString("en", { style: "percent", maximumSignificantDigits: 2 }) : "–");

function activityCharts({ since, step, steps, totals }) {
  const byTime = Map.groupBy(steps, (one) => one.at);
  const count = Math.max(Math.ceil((byId("span").value * 60) / step), 1);
  const format = { ...(count * step > 43_200 && { weekday: "short" }), hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  const points = (kind, ...names) =>
    Array.from({ length: count }, (_, n) => {
      const timing = ofKind(byTime.get(since + n * step) ?? [], kind);
      return { label: new Date((since + n * step) * 1000).toLocaleString([], format), values: names.map((name) => timing[name]) };
    });
  const [turns, calls] = [ofKind(totals, "turn"), ofKind(totals, "model")];
  return [
    chart({ title: "Turns", figure: number(turns.count), about: counted(calls.count, "model call"), points: points("turn", "count"), format: compact }),
    chart({ title: "Failures", figure: number(turns.failures), about: turns.count > 0 && `${percent(turns.failures, turns.count)} of turns`, points: points("turn", "failures"), format: compact, tone: "bad" }),
    chart({ title: "Latency", figure: duration(turns.median), about: turns.count > 0 && `p95 ${duration(turns.p95)}`, points: points("turn", "median", "p95"), format: duration, series: ["median", "p95"] }),
    chart({ title: "Cost", figure: dollars(calls.cost), about: turns.count > 0 && `${dollars(calls.cost / turns.count)} a turn`, points: points("model", "cost"), format: dollars, tone: "good" }),
  ];
}

/** A tenant's staff get these, as timings are not kept for each tenant. */
function dailyCharts(days) {
  const labels = Array.from({ length: DAYS }, (_, n) => new Date(Date.now() - (DAYS - 1 - n) * 86_400_000).toISOString().slice(0, 10));
  const daily = (title, valueOf, format, tone, more = "") => {
    const points = labels.map((label) => ({ label, values: [sum(days.filter((one) => one.day === label), valueOf)] }));
    return chart({ title, figure: format(sum(days, valueOf)), about: `in ${DAYS} days${more}`, points, format, tone });
  };
  const unpriced = sum(days, (one) => one.unpriced_calls);
  const leftOut = unpriced ? `, and ${counted(unpriced, "call")} at an unknown price` : "";
  return [daily("Model calls", (one) => one.usage.model_calls, compact), daily("Cost", (one) => one.known_cost, dollars, "good", leftOut)];
}

function waitingTable({ activity, waiting }) {
  const causes = Map.groupBy(activity?.queues ?? [], (one) => CAUSES[one.waits_for](one.what));
  const who = (queues) => {
    const most = queues.filter((one) => one.whom).sort((one, other) => other.count - one.count);
    return [most.slice(0, 3).map((one, n) => [n > 0 && ", ", el("bdi", null, one.whom), ` (${number(one.count)})`]), most.length > 3 && ` and ${counted(most.length - 3, "other")}`];
  };
  const forStaff = (label, count) => count > 0 && [[el("a", { class: "link", href: "#/approvals" }, label), number(count), "–", "–"]];
  const rows = [
    ...[...causes].slice(0, MOST_ROWS).map(([cause, queues]) => [cause, number(sum(queues, (one) => one.count)), duration(queues[0].seconds), who(queues)]),
    ...(forStaff("An approval", waiting.approvals) || []),
    ...(forStaff("A person or an outside result", waiting.pending - waiting.for_clients) || []),
  ];
  return [
    activity?.queues === null && el("p", { class: "bad" }, "A supervisor does not answer, so its queues are unknown. See Actors."),
    rows.length ? table(["For", "Count", "Longest", "Who"], rows) : activity?.queues !== null && muted("Nothing waits."),
    causes.size > MOST_ROWS && muted(`And ${counted(causes.size - MOST_ROWS, "shorter wait")}.`),
  ];
}

function failureTable({ failures, totals }) {
  const row = ({ error, count }) => [
    el("button", { class: "link", onclick: () => showConversations({ status: "failed", error }) }, error),
    number(count),
    percent(count, ofKind(totals, "turn").count),
  ];
  return failures.length ? table(["Error", "Turns", "Share"], failures.toSorted((one, other) => other.count - one.count).map(row)) : muted("No turn has failed.");
}

/** The figures of a trial count from its start, so that both sides have had the same time. */
function releaseTable({ releases, by_release }) {
  const timings = Map.groupBy(by_release, (one) => one.release);
  const columns = [...new Set([...releases.map((one) => one.name), ...timings.keys()])].map((name) => {
    const status = releases.find((one) => one.name === name) ?? { name, state: "ended", kept_by: [] };
    const [turns, calls] = ["turn", "model"].map((kind) => ofKind(timings.get(name) ?? [], kind));
    return status.since ? status : { ...status, ...turns, name, turns: turns.count, cost: calls.cost };
  });
  const keptBy = ({ open_work, kept_by }) => (open_work ? [number(open_work), kept_by.slice(0, 3).map((id) => [" ", el("a", { href: conversationLink(id) }, id)])] : "–");
  const rows = {
    State: (one) => badge({ current: "ok", trial: "running", retiring: "draining" }[one.state] ?? one.state, one.state),
    Traffic: (one) => (one.traffic ? `${one.traffic}%` : "–"),
    Turns: (one) => number(one.turns),
    Failures: (one) => `${number(one.failures)} (${percent(one.failures, one.turns)})`,
    Median: (one) => duration(one.median),
    p95: (one) => duration(one.p95),
    "Cost of a turn": (one) => dollars(one.turns ? one.cost / one.turns : null),
    ...(columns.some((one) => one.open_work) && { "Kept alive by": keptBy }),
  };
  const since = columns.find((one) => one.since)?.since;
  return [
    table(["Release", ...columns.map((one) => el("strong", null, one.name))], Object.entries(rows).map(([label, cell]) => [label, ...columns.map(cell)])),
    since && muted(`The trial's figures count from ${clock(since)}.`),
  ];
}

function timeTable({ parts }) {
  const slowest = parts.filter((one) => one.kind !== "turn" && one.p95 >= 0.005).sort((one, other) => other.seconds - one.seconds);
  const row = (one) => [[`${KINDS[one.kind]} `, el("code", null, one.name)], agentName(one.agent), number(one.count), duration(one.median), duration(one.p95), one.failures || "–"];
  return slowest.length ? table(["What", "Agent", "Count", "Median", "p95", "Failures"], slowest.slice(0, MOST_ROWS).map(row)) : muted("Nothing has ended.");
}

const panel = (id, title, content, tools) =>
  el("section", { key: id, id, class: "card panel" }, el("header", null, el("h2", null, title), tools), el("div", { class: "table", tabindex: 0, role: "group", "aria-label": title }, content));

function panels(overview) {
  const { activity, tenants } = overview;
  const quotas = tenants.length > 0 && tenantPanel(tenants, load);
  return [
    panel("waiting-now", "Waiting now", waitingTable(overview)),
    activity && panel("failures", "Failed turns", failureTable(activity)),
    activity?.releases.length > 0 && panel("releases", "Releases", releaseTable(activity)),
    quotas && panel("tenants", "Tenants", quotas.content, quotas.tools),
    activity && panel("timings", "Where the time goes", timeTable(activity)),
  ];
}

byId("span").onchange = guarded(load);

onRedraw(() => {
  byId("span").hidden = shown?.activity === null;
  render(byId("charts"), shown && (shown.activity ? activityCharts(shown.activity) : dailyCharts(shown.days)));
  render(byId("panels"), shown && panels(shown));
});
