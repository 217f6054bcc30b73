// Drives the official AG-UI client. Each line of input is a run, and each line of output is what came of it.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const [packages, url, token] = process.argv.slice(2);
const { HttpAgent } = createRequire(`${packages}/`)("@ag-ui/client");
const agent = new HttpAgent({ url, headers: { authorization: `Bearer ${token}` } });

for await (const line of createInterface({ input: process.stdin })) {
  const { say, resume, tools, results = {} } = JSON.parse(line);
  const events = [];
  for (const [toolCallId, content] of Object.entries(results)) {
    agent.addMessage({ id: crypto.randomUUID(), role: "tool", toolCallId, content });
  }
  if (say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: say });
  await agent.runAgent({ resume, tools }, { onEvent: ({ event }) => void events.push(event) });
  console.log(JSON.stringify({ events, messages: agent.messages }));
}
