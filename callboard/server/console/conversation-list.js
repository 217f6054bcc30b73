// The list of conversations: its search and filters, its pages, and moving through it by keyboard.

import { api, conversationLink } from "./api.js";
import { byId, el, guarded, onRedraw, redraw, render } from "./dom.js";
import { agentName, ago, badge, time } from "./format.js";

const PAGE = 50;
const TYPING_MILLISECONDS = 250;
const STILL_MILLISECONDS = 1500;

const [form, list] = [byId("filters"), byId("conversations")];
/** Newest first, for the filters in `query`. */
let summaries = [];
let query = "";
let hasOlder = false;
/** The ids as they are drawn. Their order stays while the person moves about in the list. */
let order = [];
let usedAt = 0;
let openId = null;
let typing;

const queryNow = () => String(new URLSearchParams([...new FormData(form)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value)));

export const markOpen = (id) => (openId = id);

/** Reads the newest page, and keeps the older ones that have been loaded. */
export async function refreshList() {
  const asked = queryNow();
  const page = await api(`conversations?limit=${PAGE}&${asked}`);
  if (asked !== queryNow()) return;
  const fresh = new Set(page.map((one) => one.id));
  const follows = asked === query && page.length === PAGE && summaries[0]?.updated_at >= page.at(-1).updated_at;
  const older = follows ? summaries.filter((one) => one.updated_at < page.at(-1).updated_at && !fresh.has(one.id)) : [];
  if (!follows) [hasOlder, usedAt] = [page.length === PAGE, asked === query ? usedAt : 0];
  [summaries, query] = [[...page, ...older], asked];
}

export const forget = (id) => (summaries = summaries.filter((one) => one.id !== id));

async function loadOlder() {
  const [asked, last] = [query, summaries.at(-1)];
  const page = await api(`conversations?limit=${PAGE}&before=${last.updated_at}&${asked}`);
  if (asked !== query || last.id !== summaries.at(-1)?.id) return;
  [summaries, hasOlder, usedAt] = [[...summaries, ...page], page.length === PAGE, 0];
}

function row(summary, isTabStop) {
  const { id, title, owner, status, agent, updated_at } = summary;
  return el(
    "li",
    { key: id },
    el(
      "a",
      { href: conversationLink(id), "aria-current": id === openId && "page", tabindex: isTabStop ? 0 : -1 },
      el("strong", { dir: "auto" }, title || id),
      el("span", null, badge(status), agent && agentName(agent), owner && el("bdi", { class: "owner" }, owner), time(updated_at, ago(updated_at))),
    ),
  );
}

/** The list is one stop for Tab, however long it is. */
function moveFocus(event) {
  const item = event.target.closest("li");
  const next = { ArrowDown: item.nextSibling, ArrowUp: item.previousSibling, Home: list.firstChild, End: list.lastChild }[event.key];
  if (next) event.preventDefault(), next.firstChild.focus();
}

form.onsubmit = guarded((event) => (event.preventDefault(), refreshList()));
form.oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(guarded(refreshList), TYPING_MILLISECONDS);
};
byId("older").onclick = guarded(loadOlder);
list.onkeydown = (event) => ((usedAt = Date.now()), moveFocus(event));
list.onpointermove = () => (usedAt = Date.now());
list.addEventListener("focusin", redraw);

onRedraw(() => {
  const byIds = new Map(summaries.map((one) => [one.id, one]));
  order = Date.now() - usedAt < STILL_MILLISECONDS ? order.filter((id) => byIds.has(id)) : [...byIds.keys()];
  const focused = order.find((id) => conversationLink(id) === document.activeElement.getAttribute("href"));
  const tabStop = focused ?? (order.includes(openId) ? openId : order[0]);
  render(list, order.map((id) => row(byIds.get(id), id === tabStop)));
  Object.assign(byId("no-conversations"), { hidden: order.length > 0, textContent: query ? "Nothing matches." : "No conversations yet." });
  byId("older").hidden = !hasOlder;
});
