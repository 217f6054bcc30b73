// The team as a graph. Each agent stands in the row of its distance from the first.

import { svg } from "./dom.js";
import { tinted } from "./format.js";

const [WIDTH, HEIGHT, ACROSS, DOWN, MOST_IN_A_ROW] = [112, 44, 156, 84, 3];

function rowsOf(agents) {
  const unplaced = new Map(agents.map((agent) => [agent.name, agent]));
  const rows = [];
  for (let next = []; unplaced.size; ) {
    const names = [...new Set(next)].filter((name) => unplaced.has(name));
    const row = (names.length ? names : [unplaced.keys().next().value]).map((name) => unplaced.get(name));
    row.forEach((agent) => unplaced.delete(agent.name));
    for (let n = 0; n < row.length; n += MOST_IN_A_ROW) rows.push(row.slice(n, n + MOST_IN_A_ROW));
    next = row.flatMap((agent) => [...agent.handoffs, ...agent.workers].map((arrow) => arrow.target));
  }
  return rows;
}

/** A curve between two boxes. It bows to one side, clear of the way back and of any box between. */
function curve(from, to) {
  if (from === to) return `M${from.x + WIDTH / 2} ${from.y - 8} c26 -16 26 32 3 16`;
  const [dx, dy] = [to.x - from.x, to.y - from.y];
  const length = Math.hypot(dx, dy);
  const skips = Math.abs(dy) > DOWN || (!dy && Math.abs(dx) > ACROSS);
  const bow = skips ? (dy ? 130 : 70) : dy && dx ? 6 : 20;
  const bend = { x: from.x + dx / 2 + (dy / length) * bow, y: from.y + dy / 2 - (dx / length) * bow };
  const rim = ({ x, y }) => {
    const share = Math.min((WIDTH / 2 + 3) / Math.abs(bend.x - x), (HEIGHT / 2 + 3) / Math.abs(bend.y - y));
    return `${x + (bend.x - x) * share} ${y + (bend.y - y) * share}`;
  };
  return `M${rim(from)} Q${bend.x} ${bend.y} ${rim(to)}`;
}

function box(agent, { x, y }) {
  const isWorkflow = agent.kind === "workflow";
  const letters = [...agent.name];
  const about = [agent.name, agent.description, agent.model || agent.kind, agent.tools.join(", ")].filter(Boolean).join("\n");
  const node = svg(
    "g",
    { class: "agent-node", "data-agent": agent.name, "data-kind": agent.kind, transform: `translate(${x} ${y})` },
    svg("title", null, about),
    svg("rect", { x: -WIDTH / 2, y: -HEIGHT / 2, width: WIDTH, height: HEIGHT, rx: isWorkflow ? 2 : 10 }),
    // The flowchart's sign for a subroutine.
    isWorkflow && svg("path", { d: [-1, 1].map((side) => `M${side * (WIDTH / 2 - 5)} ${-HEIGHT / 2} v${HEIGHT}`).join("") }),
    svg("text", { y: -2 }, letters.length > 14 ? `${letters.slice(0, 13).join("")}…` : agent.name),
    svg("text", { y: 13, class: "doing" }),
  );
  return tinted(node, agent.name);
}

/** Draws the team once, and gives a function that highlights it for a conversation. */
export function drawGraph(parent, agents) {
  const rows = rowsOf(agents);
  const places = new Map(
    rows.flatMap((row, r) => row.map((agent, n) => [agent.name, { x: (n - (row.length - 1) / 2) * ACROSS, y: r * DOWN }])),
  );
  const edges = agents.flatMap((agent) =>
    [["handoff", agent.handoffs], ["assignment", agent.workers]].flatMap(([kind, arrows]) =>
      arrows.map(({ target }) => {
        const d = curve(places.get(agent.name), places.get(target));
        return { kind, from: agent.name, target, node: svg("path", { d, class: `edge ${kind}` }) };
      }),
    ),
  );
  const boxes = agents.map((agent) => box(agent, places.get(agent.name)));
  const head = { id: "head", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 8, markerHeight: 8 };
  const width = Math.max(2, ...rows.map((row) => row.length)) * ACROSS;
  parent.replaceChildren(
    svg(
      "svg",
      { viewBox: `${-width / 2} -28 ${width} ${(rows.length - 1) * DOWN + 56}`, role: "group", "aria-label": "Agents" },
      svg("marker", { ...head, orient: "auto", markerUnits: "userSpaceOnUse" }, svg("path", { d: "M0 0L8 4L0 8z" })),
      edges.map((edge) => edge.node),
      boxes,
    ),
  );

  return (state) => {
    const assigned = [...state.workers.values()].map((worker) => worker.event);
    const active = [...assigned, state.envelopes.findLast((event) => event.type === "handoff")];
    for (const { kind, from, target, node } of edges) {
      node.classList.toggle("active", active.some((one) => one?.type === kind && one.agent === from && one.target === target));
    }
    agents.forEach(({ name, kind }, n) => {
      const tasks = assigned.filter((event) => event.target === name).length;
      const inControl = state.control === name && state.status !== "closed";
      boxes[n].dataset.state = inControl ? "control" : tasks ? "working" : "idle";
      const doing = inControl ? "in control" : tasks > 1 ? `${tasks} tasks` : tasks ? "working" : "idle";
      boxes[n].lastChild.textContent = { workflow: `code · ${doing}`, person: `person · ${doing}` }[kind] ?? doing;
    });
  };
}
