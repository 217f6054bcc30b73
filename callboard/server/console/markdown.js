// Markdown as nodes. HTML stays text, links go only to the web or to mail, and no image is fetched.

import { el } from "./dom.js";
import { table } from "./format.js";

const DEEPEST = 8;
const LONGEST = 100_000;
const FENCE = /^ {0,3}(`{3,}|~{3,})/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-*+]|\d{1,9}[.)]) +/;
// Each span has a longest length, so that unclosed marks cannot make this quadratic.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^\n]{1,500}?)\k<ticks>/,
    /!?\[(?<label>[^\]\n]{0,300})\]\((?<target>[^)\s]{1,2000})\)/,
    /(?<bare>https?:\/\/[^\s<>"]{0,2000}[^\s<>".,:;!?)*])/,
    /\*\*(?<strong>\S(?:[^\n]{0,500}?\S)??)\*\*(?!\*)/,
    /~~(?<struck>[^\n]{1,500}?)~~/,
    /\*(?<starred>[^\s*](?:[^\n*]{0,500}?[^\s*])?)\*/,
    /\b_(?<scored>[^\n_]{1,500})_\b/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export const markdown = (text) => (text.length > LONGEST ? [el("p", null, text)] : blocks(text.split(/\r?\n/), 0));

function blocks(lines, depth) {
  if (depth > DEEPEST) return [el("p", null, lines.join("\n"))];
  const nodes = [];
  let at = 0;
  const takeWhile = (test) => {
    const start = at;
    while (at < lines.length && test(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && /^(?=.*-)(?=.*\|)[-|: ]+$/.test(lines[at + 1] ?? "");
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((mark) => mark.test(line)) || startsTable();

  while (at < lines.length) {
    const line = lines[at];
    let found;
    if (!line.trim()) at++;
    else if ((found = FENCE.exec(line))) {
      at++;
      const code = takeWhile((next) => !next.trim().startsWith(found[1]));
      at++;
      nodes.push(el("pre", { tabindex: 0 }, el("code", null, code.join("\n"))));
    } else if ((found = HEADING.exec(line))) {
      at++;
      nodes.push(el(`h${Math.min(found[1].length + 2, 6)}`, null, inline(found[2], 0)));
    } else if (RULE.test(line)) {
      at++;
      nodes.push(el("hr"));
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, ""));
      nodes.push(el("blockquote", null, blocks(quoted, depth + 1)));
    } else if ((found = ITEM.exec(line))) {
      const ordered = isNumbered(found);
      const list = ordered ? el("ol", { start: parseInt(found[2]) }) : el("ul");
      while ((found = ITEM.exec(lines[at] ?? "")) && isNumbered(found) === ordered) {
        const first = lines[at++].slice(found[0].length);
        const rest = takeWhile((next) => !next.trim() || next.startsWith(`${found[1]}  `));
        const indent = new RegExp(`^ {0,${found[0].length}}`);
        list.append(el("li", null, blocks([first, ...rest.map((next) => next.replace(indent, ""))], depth + 1)));
      }
      nodes.push(list);
    } else if (startsTable()) {
      const [head, , ...rows] = takeWhile((next) => next.includes("|")).map(cells);
      nodes.push(el("div", { class: "table" }, table(head, rows)));
    } else {
      const paragraph = takeWhile((next) => next.trim() && !startsBlock(next));
      nodes.push(el("p", null, inline(paragraph.join("\n"), 0)));
    }
  }
  return nodes;
}

const isNumbered = (item) => /\d/.test(item[2]);

const cells = (row) =>
  row
    .trim()
    .replace(/^\||\|$/g, "")
    .split(/(?<!\\)\|/)
    .map((cell) => inline(cell.trim(), 0));

function inline(text, depth) {
  const nodes = [];
  let end = 0;
  for (const found of depth > DEEPEST ? [] : text.matchAll(INLINE)) {
    nodes.push(text.slice(end, found.index), span(found, depth + 1));
    end = found.index + found[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ 0: whole, groups }, depth) {
  if (groups.escaped) return groups.escaped;
  if (groups.code) return el("code", null, groups.code);
  if (groups.strong) return el("strong", null, inline(groups.strong, depth));
  if (groups.struck) return el("s", null, inline(groups.struck, depth));
  if (groups.starred || groups.scored) return el("em", null, inline(groups.starred ?? groups.scored, depth));
  const address = groups.bare ?? groups.target;
  return link(address, groups.label || address) ?? whole;
}

export function link(href, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(href ?? "")) return null;
  return el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
