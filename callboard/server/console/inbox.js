// All that waits for staff, in every conversation, a page at a time. Cards are only added at the end, and only the person removes any.

import { api, conversationLink, conversationPath } from "./api.js";
import { standingOf } from "./call-state.js";
import { card, keyOf, pausingMovedCards } from "./card.js";
import { byId, el, guarded, onRedraw, redraw, render } from "./dom.js";
import { holdsConversations } from "./erasures.js";
import { ago, badge, entryList, muted, number, time, titleOf } from "./format.js";

const PAGE = 25;
const CARDS = 50;

/** By call, in the order shown. Each has its `awaited`, its conversation's `summary`, and its `context`,
 * or else only `isDeleted` and the `height` that its card had. */
const rows = new Map();
let waiting = [];
/** A conversation may have hundreds of calls that wait, so a page's cards have a limit too. */
let limit = CARDS;
let total = 0;
/** Where each page up to this one begins, and where the next does, if there is one. */
let [pages, nextPage] = [[""], null];
let isStale = true;
let loading = null;

const isOpen = (row) => !row.isDeleted && !standingOf(row.context.events).answer;
const isRunning = (row) => !row.isDeleted && !isOpen(row) && !standingOf(row.context.events).isOver;

/** For each push. A failure leaves the inbox stale, and the page's next refresh tells of it. */
export function takeInboxChange(counts) {
  total = counts.approvals + counts.pending - counts.for_clients;
  reload().catch(() => {});
  redraw();
}

function reload() {
  isStale = true;
  return refreshInbox();
}

/** Asks nothing unless the inbox has changed, or an approved call runs: that has left the server's inbox. */
export async function refreshInbox() {
  if (byId("approvals").hidden) return void ([waiting, isStale] = [[], true]);
  isStale ||= [...rows.values()].some(isRunning);
  while (loading || isStale) await (loading ??= load().finally(() => ((loading = null), redraw())));
}

async function load() {
  isStale = false;
  try {
    await loadPage(pages.at(-1));
  } catch (error) {
    isStale = true;
    throw error;
  }
}

async function loadPage(start) {
  const found = await api(`inbox?limit=${PAGE + 1}${start}`);
  if (start !== pages.at(-1)) return;
  if (!found.length && !rows.size && pages.length > 1) return void (pages.pop(), (isStale = true));
  const summaries = found.slice(0, PAGE);
  nextPage = found.length > PAGE ? `&${new URLSearchParams({ after_time: summaries.at(-1).updated_at, after_id: summaries.at(-1).id })}` : null;
  waiting = summaries
    .flatMap((summary) => [...summary.approvals, ...(summary.pending ?? [])].map((awaited) => ({ awaited, summary })))
    .filter(({ awaited }) => awaited.resolver !== "client")
    .sort((one, other) => (one.awaited.created_at ?? one.summary.updated_at) - (other.awaited.created_at ?? other.summary.updated_at));
  const listed = new Map(waiting.map((one) => [keyOf(one.awaited), one]));
  const isCurrent = (row, now) =>
    row.isDeleted || (now ? now.summary.updated_at === row.summary.updated_at : standingOf(row.context.events).isOver);
  const outdated = [...rows].filter(([key, row]) => !isCurrent(row, listed.get(key))).map(([key, row]) => ({ ...row, ...listed.get(key) }));
  const room = Math.max(limit - [...rows.values()].filter(isOpen).length, 0);
  const added = waiting.filter((one) => !rows.has(keyOf(one.awaited))).slice(0, room);
  const read = await Promise.all([...outdated, ...added].map(withContext));
  for (const row of start === pages.at(-1) ? read : []) {
    const key = keyOf(row.awaited);
    if (row.isDeleted) blank(key);
    else if (!rows.get(key)?.isDeleted && isNewer(row, rows.get(key)) && (rows.has(key) || isOpen(row))) rows.set(key, row);
  }
}

const isNewer = (row, held) => row.context.events.length >= (held?.context.events.length ?? 0) && row.summary.updated_at >= (held?.summary.updated_at ?? 0);

/** Nothing of an erased conversation stays but the room that its card took, so that no other card moves. */
function blank(key) {
  if (!rows.has(key) || rows.get(key).isDeleted) return;
  const at = [...rows.keys()].indexOf(key);
  const all = [...rows];
  all[at] = [`deleted ${at}-${Date.now()}`, { isDeleted: true, height: byId("inbox").children[at]?.getBoundingClientRect().height }];
  rows.clear();
  for (const [name, row] of all) rows.set(name, row);
}

const conversationOf = (row) => row.awaited?.conversation;

holdsConversations(
  // Those on the server's newest page are known to exist.
  () => [...rows].filter(([key]) => !waiting.some((one) => keyOf(one.awaited) === key)).map(([, row]) => conversationOf(row)),
  (id) => [...rows].forEach(([key, row]) => conversationOf(row) === id && blank(key)),
);

async function withContext(row) {
  const { conversation, id } = row.awaited;
  try {
    const context = await api(`${conversationPath(conversation)}/context/${encodeURIComponent(id)}`);
    // Once it is answered, the messages stay as they were then, and so does the card's size.
    const isAnswered = row.context && standingOf(context.events).answer;
    return { ...row, context: isAnswered ? { ...row.context, events: context.events } : context };
  } catch (error) {
    if (error.status !== 404) throw error;
    return { ...row, isDeleted: true };
  }
}

function deletedCard(key, { height }) {
  const props = { key, class: "card approval deleted", style: { height: height ? `${height}px` : "auto" } };
  return el("article", props, el("header", null, muted("The conversation was deleted."), badge("deleted")));
}

function cardOf({ awaited, summary, context: { messages, queued, events } }) {
  const { since } = standingOf(events);
  const whose = el(
    "p",
    { class: "whose" },
    el("bdi", { class: "chip" }, summary.owner ?? "no owner"),
    el("bdi", { class: "title" }, titleOf(summary)),
    time(since, ago(since)),
  );
  const said = [...messages, ...queued];
  return card(events, {
    context: [whose, said.length > 0 && entryList(said, (entry) => queued.includes(entry) && "queued")],
    footer: el("a", { href: conversationLink(awaited.conversation) }, "Open the conversation"),
    seen: messages.at(-1)?.id,
    onSent: reload,
  });
}

byId("clear").onclick = guarded(() => (rows.forEach((row, key) => isOpen(row) || rows.delete(key)), reload()));
byId("more-waiting").onclick = guarded(() => ((limit += CARDS), reload()));

function turnTo(wanted) {
  [pages, nextPage, limit, byId("approvals").scrollTop] = [wanted, null, CARDS, 0];
  rows.clear();
  return reload();
}

byId("previous-page").onclick = guarded(() => turnTo(pages.slice(0, -1)));
byId("next-page").onclick = guarded(() => turnTo([...pages, nextPage]));

onRedraw(() => {
  Object.assign(byId("pending"), { textContent: number(total), hidden: !total });
  const cards = [...rows].map(([key, row]) => (row.isDeleted ? deletedCard(key, row) : cardOf(row)));
  pausingMovedCards(byId("inbox"), () => render(byId("inbox"), cards));
  byId("clear").disabled = [...rows.values()].every(isOpen);
  byId("more-waiting").hidden = [...rows.values()].filter(isOpen).length < limit || waiting.every((one) => rows.has(keyOf(one.awaited)));
  byId("inbox-pages").hidden = pages.length === 1 && !nextPage;
  byId("page-number").textContent = `Page ${pages.length}, of ${number(total)} that wait`;
  [byId("previous-page").disabled, byId("next-page").disabled] = [pages.length === 1, !nextPage];
});
