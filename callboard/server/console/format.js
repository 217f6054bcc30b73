// Small pieces that several views show in the same way.

import { el } from "./dom.js";

const HUES = [252, 168, 32, 330, 204, 96, 8, 286];
let agents = [];

export const useAgents = (given) => (agents = given.map((agent) => agent.name));

/** Gives a node an agent's colour, which is the same everywhere. */
export function tinted(node, agent) {
  node.style.setProperty("--hue", HUES[Math.max(agents.indexOf(agent), 0) % HUES.length]);
  return node;
}

export const agentName = (agent) =>
  agent === "user" ? el("span", { class: "name user" }, agent) : tinted(el("bdi", { class: "name" }, agent), agent);

export const number = (value) => value.toLocaleString("en");

export const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** One call often costs less than a cent, so small amounts get more digits. Null is an unknown price. */
export function dollars(cost) {
  if (cost == null) return "–";
  const digits = cost >= 1 || !cost ? 2 : cost >= 0.001 ? 4 : 6;
  return `$${cost.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

export const clock = (at) => new Date(at * 1000).toLocaleTimeString([], { timeStyle: "medium", hourCycle: "h23" });

export function ago(at) {
  const minutes = Math.floor((Date.now() / 1000 - at) / 60);
  if (minutes < 60) return minutes < 1 ? "now" : `${minutes} min`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h` : new Date(at * 1000).toLocaleDateString();
}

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
  const given = Object.entries(call.arguments ?? {}).map(([name, value]) => `${name}=${asJson(value)}`);
  return `${call.tool}(${given.join(", ")})`;
}

/** Keeps every digit of an integer that is too large for a JavaScript number, such as an account's id. */
export const fromJson = (text) =>
  JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value,
  );

export function table(heads, rows) {
  const row = (tag, cells) => el("tr", null, cells.map((cell) => el(tag, null, cell)));
  return el("table", null, el("thead", null, row("th", heads)), el("tbody", null, rows.map((cells) => row("td", cells))));
}

export function link(href, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(href ?? "")) return null;
  return el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}

export function attachment({ kind, url, filename, file_id }) {
  const label = filename ?? file_id ?? (url.startsWith("data:") ? kind : url);
  // A picture from elsewhere would tell its host who is reading, so only embedded ones are shown.
  if (kind === "image" && url?.startsWith("data:image/")) return el("img", { src: url, alt: label });
  if (url?.startsWith("data:")) return el("a", { class: "chip", href: url, download: label }, label);
  return el("span", { class: "chip" }, label);
}

export function entryList(list) {
  const line = (entry) =>
    el(
      "li",
      null,
      el("span", null, agentName(entry.author), entry.role === "note" && el("span", { class: "chip" }, "note")),
      el("p", { dir: "auto" }, entry.text),
      entry.attachments.length > 0 && el("div", { class: "attached" }, entry.attachments.map(attachment)),
    );
  return list.length ? el("ol", { class: "entries" }, list.map(line)) : el("p", { class: "muted" }, "Nothing.");
}
