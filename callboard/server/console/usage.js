// What a conversation has spent.

import { agentName, counted, dollars, number, sum, table } from "./format.js";

/** The table and the line below it come from the same figures. */
export function usagePanel(byAgent) {
  const rows = Object.entries(byAgent);
  const row = ([agent, usage]) => [agentName(agent), ...[usage.model_calls, usage.input_tokens, usage.output_tokens].map(number), dollars(usage.cost)];
  const calls = sum(rows, ([, usage]) => usage.model_calls);
  const price = rows.some(([, usage]) => usage.cost == null) ? "at an unknown price" : `for ${dollars(sum(rows, ([, usage]) => usage.cost))}`;
  return {
    table: rows.length > 0 && table(["Agent", "Calls", "In", "Out", "Cost"], rows.map(row)),
    line: `This conversation has made ${counted(calls, "model call")}, ${price}.`,
  };
}
