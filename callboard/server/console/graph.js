// The team as a graph. Its members stand in one column, and each has a lane for its edges: handoffs on the right, and
// assignments on the left. So no edge passes behind a box, however many there are.

import { el } from "./dom.js";
import { tint } from "./format.js";

const [WIDTH, HEIGHT, DOWN, LANE, CORNER, MARGIN] = [132, 36, 46, 9, 7, 16];
const CORNERS = { agent: 9, workflow: 2, remote: 9, person: HEIGHT / 2 };

/** Each member comes soon after the first one that leads to it. */
function ordered(agents) {
  const byName = new Map(agents.map((agent) => [agent.name, agent]));
  const seen = new Set();
  const visit = (agent) => {
    if (seen.has(agent)) return;
    seen.add(agent);
    for (const { target } of [...agent.workers, ...agent.handoffs]) visit(byName.get(target));
  };
  agents.forEach(visit);
  return [...seen];
}

/** The members with short edges get the inner lanes, so that few edges cross. */
function edgesOf(members, kind, option, side) {
  const yOf = (name) => members.findIndex((member) => member.name === name) * DOWN;
  const reach = (member) => Math.max(...member[option].map(({ target }) => Math.abs(yOf(target) - yOf(member.name))));
  const senders = members.filter((member) => member[option].length).sort((one, other) => reach(one) - reach(other));
  const edges = senders.flatMap((sender, lane) =>
    sender[option].map(({ target }) => {
      const [rim, x] = [(side * WIDTH) / 2, side * (WIDTH / 2 + MARGIN + lane * LANE)];
      const [from, to] = [yOf(sender.name) - CORNER, yOf(target) + CORNER];
      const [across, along] = [x - side * CORNER, Math.sign(to - from) * CORNER];
      const d = `M${rim} ${from} H${across} Q${x} ${from} ${x} ${from + along} V${to - along} Q${x} ${to} ${across} ${to} H${rim + side}`;
      return { kind, from: sender.name, target, d };
    }),
  );
  return { edges, width: MARGIN + senders.length * LANE };
}

function box(member, row, state, doing, point) {
  const letters = [...member.name];
  const targets = (label, edges) => edges.length > 0 && `${label} ${edges.map((edge) => edge.target).join(", ")}`;
  const about = [member.name, member.description, member.model || member.kind, member.tools.join(", ")];
  const props = { class: "agent-node", "data-agent": member.name, "data-kind": member.kind, "data-state": state, style: tint(member.name) };
  return el(
    "g",
    { ...props, key: member.name, transform: `translate(0 ${row * DOWN})`, onpointerenter: () => point(member.name), onpointerleave: () => point(null) },
    el("title", null, [...about, targets("Hands off to", member.handoffs), targets("Assigns to", member.workers)].filter(Boolean).join("\n")),
    el("rect", { x: -WIDTH / 2, y: -HEIGHT / 2, width: WIDTH, height: HEIGHT, rx: CORNERS[member.kind] }),
    el("text", { y: -2 }, letters.length > 16 ? `${letters.slice(0, 15).join("")}…` : member.name),
    el("text", { y: 12, class: "doing" }, { workflow: "code · ", person: "person · ", remote: "remote · " }[member.kind], doing),
  );
}

/** Lays the team out once, and gives a function that shows it for a conversation. */
export function graphOf(agents) {
  const members = ordered(agents);
  const [left, right] = [edgesOf(members, "assignment", "workers", -1), edgesOf(members, "handoff", "handoffs", 1)];
  const width = Math.max(WIDTH + left.width + right.width, 300);
  const viewBox = `${(right.width - left.width - width) / 2} ${-DOWN / 2} ${width} ${members.length * DOWN}`;
  const head = { id: "head", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 7, markerHeight: 7, orient: "auto", markerUnits: "userSpaceOnUse" };
  let pointedAt = null;

  return (state) => {
    const assigned = [...state.workers.values()].map((worker) => worker.event);
    const active = [...assigned, state.envelopes.findLast((event) => event.type === "handoff")];
    const edge = ({ kind, from, target, d }) => {
      const isActive = active.some((one) => one?.type === kind && one.agent === from && one.target === target);
      const isFaded = pointedAt !== null && pointedAt !== from;
      return el("path", { d, class: `edge ${kind}`, "data-active": isActive, "data-faded": isFaded, style: tint(from) });
    };
    const node = (member, row) => {
      const tasks = assigned.filter((event) => event.target === member.name).length;
      const inControl = state.control === member.name && state.status !== "closed";
      const doing = inControl ? "in control" : tasks > 1 ? `${tasks} tasks` : tasks ? "working" : "idle";
      return box(member, row, inControl ? "control" : tasks ? "working" : "idle", doing, (name) => (pointedAt = name));
    };
    return el(
      "svg",
      { viewBox, role: "group", "aria-label": "Agents" },
      el("marker", head, el("path", { d: "M0 0L8 4L0 8z" })),
      [...left.edges, ...right.edges].map(edge),
      members.map(node),
    );
  };
}
