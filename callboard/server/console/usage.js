// What a conversation has spent.

import { agentName, counted, dollars, number, table } from "./format.js";

/** `turns` has each turn's usage by agent. */
export function usageTable(turns) {
  const byAgent = Map.groupBy([...turns].flatMap(Object.entries), ([agent]) => agent);
  const row = ([agent, parts]) => {
    const sum = (name) => parts.reduce((total, [, usage]) => total + usage[name], 0);
    const isPriced = parts.every(([, usage]) => usage.cost != null);
    return [agentName(agent), ...["model_calls", "input_tokens", "output_tokens"].map(sum).map(number), dollars(isPriced ? sum("cost") : null)];
  };
  return byAgent.size > 0 && table(["Agent", "Calls", "In", "Out", "Cost"], [...byAgent].map(row));
}

/** Unlike the turns' sum, a summary's usage has background work, and not what a fork's source spent. */
export function spentText({ model_calls: calls, cost }) {
  return `This conversation has made ${counted(calls, "model call")}, ${cost == null ? "at an unknown price" : `for ${dollars(cost)}`}.`;
}
