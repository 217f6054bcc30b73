// The list of conversations: its search and filters, its pages, and moving through it by keyboard.

import { api, conversationLink } from "./api.js";
import { byId, el, guarded, onRedraw, redraw, render } from "./dom.js";
import { holdsConversations } from "./erasures.js";
import { agentName, ago, badge, time } from "./format.js";

const PAGE = 50;
const LARGEST_PAGE = 1000;
const TYPING_MILLISECONDS = 250;
const STILL_MILLISECONDS = 1500;

const [form, list] = [byId("filters"), byId("conversations")];
/** Newest first, for the filters in `query`. */
let summaries = [];
let query = "";
let wanted = PAGE;
let hasOlder = false;
/** Readings are numbered, because their answers may overtake each other. */
let [readings, shownReading] = [0, 0];
/** The ids as they are drawn. Their order stays while the person moves about in the list. */
let order = [];
let usedAt = 0;
/** Whether the person has asked for other rows, which are then drawn at once. */
let isReordered = false;
let openId = null;
let typing;

const queryNow = () => String(new URLSearchParams([...new FormData(form)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value)));

export const markOpen = (id) => (openId = id);

/** Reads all that is shown anew, older pages too, so that no row outlasts its conversation. */
export async function refreshList() {
  const asked = queryNow();
  if (asked !== query) [query, wanted, isReordered] = [asked, PAGE, true];
  const [count, number, found] = [wanted, ++readings, new Map()];
  let [before, hasMore] = ["", true];
  while (hasMore && found.size < count) {
    const limit = Math.min(count - found.size, LARGEST_PAGE);
    const page = await api(`conversations?limit=${limit}&${before}${asked}`);
    for (const one of page) found.set(one.id, one);
    [before, hasMore] = [`before=${page.at(-1)?.updated_at}&`, page.length === limit];
  }
  if (asked !== query || number < shownReading) return;
  if (isReordered && count === wanted) [usedAt, isReordered] = [0, false];
  [summaries, hasOlder, shownReading] = [[...found.values()], hasMore, number];
}

function loadOlder() {
  [wanted, isReordered] = [summaries.length + PAGE, true];
  return refreshList();
}

holdsConversations(() => [], (id) => (summaries = summaries.filter((one) => one.id !== id)));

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
