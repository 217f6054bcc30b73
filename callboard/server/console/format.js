// Small pieces that several views show in the same way.

import { el } from "./dom.js";

const HUES = [252, 168, 32, 330, 204, 96, 8, 286];
/** The server cuts a title at this length. */
const TITLE = 80;
let agents = [];

export const useAgents = (given) => (agents = given);

const isA = (kind) => (name) => agents.some((agent) => agent.name === name && agent.kind === kind);

export const [isModel, isRemote] = [isA("agent"), isA("remote")];

/** The style that gives an agent's colour, which is the same everywhere. */
export const tint = (agent) => ({ "--hue": HUES[Math.max(agents.findIndex((one) => one.name === agent), 0) % HUES.length] });

export const agentName = (agent, handle) =>
  agent === "user" ? el("span", { class: "name user" }, agent) : el("bdi", { class: "name", style: tint(agent) }, handle ?? agent);

/** Of an assignment's event. A background call is an assignment that its agent gives itself. */
export const workerName = ({ tool, target, handle }) => (tool ? el("code", { class: "tool" }, tool) : agentName(target, handle));

export const titleOf = (summary) => (summary.title.length >= TITLE ? `${summary.title}…` : summary.title || summary.id);

export const shortened = (text, longest) => (text.length > longest ? `${text.slice(0, longest).toWellFormed()}…` : text);

export const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);

export const tokensOf = (usage) => usage.input_tokens + usage.output_tokens;

export const number = (value) => value.toLocaleString("en");

export const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** One call often costs less than a cent, so small amounts get more digits. Null is an unknown price. */
export function dollars(cost) {
  if (cost == null) return "–";
  const digits = cost >= 1 || !cost ? 2 : cost >= 0.001 ? 4 : 6;
  return `$${cost.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: digits })}`;
}

export const compact = (value) => value.toLocaleString("en", { notation: "compact" });

export function bytes(size) {
  const step = Math.min(Math.floor(Math.log10(size || 1) / 3), 2);
  return `${(size / 1000 ** step).toFixed(step && 1)} ${["B", "kB", "MB"][step]}`;
}

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 120) return `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
}

/** With the day, unless that is today. */
export function clock(at) {
  const date = new Date(at * 1000);
  const day = date.toDateString() === new Date().toDateString() ? {} : { dateStyle: "medium" };
  return date.toLocaleString([], { ...day, timeStyle: "medium", hourCycle: "h23" });
}

export const time = (at, text = clock(at)) => el("time", { datetime: new Date(at * 1000).toISOString(), title: clock(at) }, text);

export const usageText = (usage) =>
  [counted(usage.model_calls, "model call"), counted(tokensOf(usage), "token"), usage.cost && dollars(usage.cost)]
    .filter(Boolean)
    .join(" · ");

export const muted = (...text) => el("p", { class: "muted" }, text);

export const section = (title, content, kind) => el("section", { class: kind }, el("h3", null, title), content);

export function ago(at) {
  const minutes = Math.floor((Date.now() / 1000 - at) / 60);
  if (minutes < 60) return minutes < 1 ? "now" : `${minutes} min`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h` : new Date(at * 1000).toLocaleDateString();
}

/** A conversation whose newest turn has failed is idle to the server. */
export const standingOfSummary = ({ status, error }) => (status === "idle" && error ? "failed" : status);

export const badge = (state, label = state) => el("span", { class: "badge", "data-state": state }, label);

/** JSON in which nothing is invisible or reorders the text, so that people approve what they read. */
export const asJson = (value, indent) =>
  JSON.stringify(value, null, indent).replace(
    // The two joiners stay, because emoji and some scripts are spelled with them.
    /(?![\u200c\u200d])[\p{Cf}\u007f-\u009f\u2028\u2029]/gu,
    (character) => character.split("").map(escaped).join(""),
  );

const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;

export function callText(call) {
  const given = Object.entries(argumentsOf(call)).map(([name, value]) => `${name}=${asJson(value)}`);
  return `${call.tool}(${given.join(", ")})`;
}

const digitsOf = (number) => number.replace(/e.*|[-.]/gi, "").replace(/^0+|0+$/g, "");

const isRounded = (value, source) =>
  (Number.isInteger(value) && !Number.isSafeInteger(value)) || (source !== String(value) && digitsOf(source) !== digitsOf(String(value)));

/** A number that JavaScript would round, such as an account's id or a long decimal, stays as it is written. */
export const fromJson = (text) =>
  JSON.parse(text, (_, value, { source }) => (typeof value === "number" && isRounded(value, source) ? JSON.rawJSON(source) : value));

/** Keeps every number as it is written. The result is only for `asJson` and for a request's body. */
export const exactJson = (text) => JSON.parse(text, (_, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value));

/** Of a call, an approval or a decision. */
export const argumentsOf = (holder) => (holder.exact_arguments ? exactJson(holder.exact_arguments) : (holder.arguments ?? {}));

export function table(heads, rows) {
  const row = (tag, cells) => el("tr", null, cells.map((cell) => el(tag, null, cell)));
  return el("table", null, el("thead", null, row("th", heads)), el("tbody", null, rows.map((cells) => row("td", cells))));
}

export function link(href, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(href ?? "")) return null;
  return el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}

export const dataUrlOf = (blob) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(new Error(`${blob.name} cannot be read.`)) });
    reader.readAsDataURL(blob);
  });

export function attachment({ kind, url, filename, file_id }) {
  const label = filename ?? file_id ?? (url.startsWith("data:") ? kind : url);
  // A picture from elsewhere would tell its host who is reading, so only embedded ones are shown.
  if (kind === "image" && url?.startsWith("data:image/")) return el("img", { src: url, alt: label });
  if (url?.startsWith("data:") && url !== "data:,") return el("a", { class: "chip", href: url, download: label }, label);
  return el("span", { class: "chip" }, label);
}

/** `markOf` may give a word to show on an entry. */
export function entryList(list, markOf = () => null) {
  const line = (entry) =>
    el(
      "li",
      null,
      el("span", null, agentName(entry.author), entry.role === "note" && el("span", { class: "chip" }, "note"), markOf(entry) && badge(markOf(entry))),
      el("p", { dir: "auto" }, entry.text),
      entry.attachments?.length > 0 && el("div", { class: "attached" }, entry.attachments.map(attachment)),
    );
  return list.length ? el("ol", { class: "entries" }, list.map(line)) : muted("Nothing.");
}
