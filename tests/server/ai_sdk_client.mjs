// Holds one chat through the Vercel AI SDK, and prints the answers and the request bodies.
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const [packages, baseURL, apiKey, api, how, ...texts] = process.argv.slice(2);
const load = (name) => import(pathToFileURL(createRequire(`${packages}/`).resolve(name)));
const [ai, { createOpenAI }] = await Promise.all([load("ai"), load("@ai-sdk/openai")]);

const [messages, answers, bodies] = [[], [], []];
const recording = (url, options) => (bodies.push(JSON.parse(options.body)), fetch(url, options));
const model = createOpenAI({ baseURL, apiKey, fetch: recording })[api]("desk");
for (const content of texts) {
  messages.push({ role: "user", content });
  const result = await Promise.resolve(ai[how]({ model, messages })).catch((error) => ({ text: error.message, response: { messages: [] } }));
  answers.push(await result.text);
  messages.push(...(await result.response).messages);
}
console.log(JSON.stringify({ answers, bodies }));
