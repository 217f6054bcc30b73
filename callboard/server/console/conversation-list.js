// The list of conversations: its search and filters, its pages, and moving through it by keyboard.

import { api, conversationLink, conversationPath } from "./api.js";
import { byId, el, guarded, onRedraw, redraw, render } from "./dom.js";
import { holdsConversations } from "./erasures.js";
import { agentName, ago, badge, counted, standingOfSummary, time, titleOf } from "./format.js";
import { icon } from "./icons.js";
import { retryAll } from "./retry-all.js";
import { me } from "./sign-in.js";

const PAGE = 50;
const LARGEST_PAGE = 1000;
const TYPING_MILLISECONDS = 250;
const STILL_MILLISECONDS = 1500;
const ERRORS = ["unavailable", "rate_limit", "quota", "auth", "rejected", "refused", "overflow", "incomplete", "bad_answer", "limit", "tenant_quota", "blocked", "diverged", "error"];
const STORED = "callboard.filters";

const [form, list] = [byId("filters"), byId("conversations")];
/** Newest first, for the filters in `query`. */
let summaries = [];
let query = "";
let wanted = PAGE;
let hasOlder = false;
/** Why the server does not take the filters. */
let refusal = null;
/** Readings are numbered, because their answers may overtake each other. */
let [readings, shownReading] = [0, 0];
/** The ids as they are drawn. Their order stays while the person moves about in the list. */
let order = [];
let usedAt = 0;
/** Whether the person has asked for other rows, which are then drawn at once. */
let isReordered = false;
let openId = null;
let typing;
/** What the search has found in each conversation, as parts of which every second is a match. */
let excerpts = new Map();

/** The form's values, less the empty ones. Those about failures count only while failures are shown. */
function queryNow() {
  Object.assign(byId("failure-filters"), { hidden: form.status.value !== "failed", disabled: form.status.value !== "failed" });
  return String(new URLSearchParams([...new FormData(form)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value)));
}

/** As the server takes them. */
function filtersOf(query) {
  const { within, status, ...rest } = Object.fromEntries(new URLSearchParams(query));
  return { ...rest, ...(status === "failed" ? { failed: true } : status && { status }), ...(within && { since: Date.now() / 1000 - within }) };
}

/** With no `values` it clears them, as after an erasure, when they must not go on naming the customer. */
export function setFilters(values = {}) {
  form.reset();
  for (const [name, value] of Object.entries(values)) if (form[name]) form[name].value = value;
}

/** From another view. */
export function showConversations(filters) {
  setFilters(filters);
  location.hash = "#/list";
}

form.error.append(new Option("Any error", ""), ...ERRORS.map((code) => new Option(code)));
setFilters(Object.fromEntries(new URLSearchParams(sessionStorage.getItem(STORED) ?? "")));

export const markOpen = (id) => (openId = id);

/** Reads all that is shown anew, older pages too, so that no row outlasts its conversation. */
export async function refreshList() {
  const asked = queryNow();
  if (asked !== query) {
    [query, wanted, isReordered, excerpts] = [asked, PAGE, true, new Map()];
    asked ? sessionStorage.setItem(STORED, asked) : sessionStorage.removeItem(STORED);
  }
  const [count, number, found] = [wanted, ++readings, new Map()];
  let [before, hasMore] = ["", true];
  let refused = null;
  const noteRefusal = (error) => (error.status === 400 ? ((refused = error.message), []) : Promise.reject(error));
  while (hasMore && found.size < count) {
    const limit = Math.min(count - found.size, LARGEST_PAGE);
    const page = await api(`conversations?limit=${limit}&${before}${new URLSearchParams(filtersOf(asked))}`).catch(noteRefusal);
    for (const one of page) found.set(one.id, one);
    [before, hasMore] = [`before=${page.at(-1)?.updated_at}&`, page.length === limit];
  }
  if (asked !== query || number < shownReading) return;
  if (isReordered && count === wanted) [usedAt, isReordered] = [0, false];
  [summaries, hasOlder, shownReading, refusal] = [[...found.values()], hasMore, number, refused];
  loadExcerpts(new URLSearchParams(asked).get("search"), excerpts);
}

/** One after the other, since each loads its conversation. A row is as useful without its own. */
async function loadExcerpts(search, into) {
  for (const { id } of search ? summaries : []) {
    if (into !== excerpts) return;
    if (into.has(id)) continue;
    into.set(id, []);
    await api(`${conversationPath(id)}/excerpt?${new URLSearchParams({ search })}`).then((parts) => into.set(id, parts), () => into.delete(id));
    redraw();
  }
}

function loadOlder() {
  [wanted, isReordered] = [summaries.length + PAGE, true];
  return refreshList();
}

holdsConversations(() => [], (id) => (excerpts.delete(id), (summaries = summaries.filter((one) => one.id !== id))));

function row(summary, isTabStop) {
  const { id, owner, tenant, error, agent, updated_at, background, timers } = summary;
  const marked = (excerpts.get(id) ?? []).map((part, n) => (n % 2 ? el("mark", null, part) : part));
  const isInTitle = excerpts.get(id)?.join("") === summary.title;
  const later = [
    background > 0 && badge("running", `${background} in the background`),
    timers > 0 && el("span", { class: "timers" }, icon("clock"), counted(timers, "timer")),
  ];
  return el(
    "li",
    { key: id },
    el(
      "a",
      { href: conversationLink(id), "aria-current": id === openId && "page", tabindex: isTabStop ? 0 : -1 },
      el("strong", { dir: "auto" }, isInTitle ? marked : titleOf(summary)),
      !isInTitle && marked.length > 0 && el("p", { class: "excerpt", dir: "auto" }, marked),
      el("span", null, badge(standingOfSummary(summary)), agent && agentName(agent), (owner || tenant) && el("bdi", { class: "owner" }, [tenant, owner].filter(Boolean).join(" / ")), time(updated_at, ago(updated_at))),
      error && el("p", { class: "reason task", title: error.message }, error.code && `${error.code}: `, error.message),
      later.some(Boolean) && el("span", { class: "later" }, later),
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
byId("retry-all").onclick = guarded(({ detail }) => {
  const { failed, search, ...filters } = filtersOf(queryNow());
  if (search) throw new Error("Retry all goes by time, error, owner and tenant, and not by words. Clear the search first.");
  return detail > 1 || retryAll(filters, refreshList);
});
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
  Object.assign(byId("no-conversations"), { hidden: order.length > 0, textContent: refusal ?? (query ? "Nothing matches." : "No conversations yet.") });
  if (form.tenant.value || summaries.some((one) => one.tenant)) form.tenant.hidden = Boolean(me().tenant);
  byId("older").hidden = !hasOlder;
});
