// No event says that a conversation was erased. So the page asks about each one that it holds words of, and every
// part of it drops them together.

import { api, conversationPath } from "./api.js";

const ASKED_AT_ONCE = 25;
const STORED = "callboard.created";

const holders = [];
/** When each held conversation began, since its id may be used again. */
const created = new Map(JSON.parse(sessionStorage.getItem(STORED)));
let unasked = [];

/** `ids` gives the conversations to ask about, and `drop` is called for any that has gone. */
export const holdsConversations = (ids, drop) => holders.push({ ids, drop });

export function erased(id) {
  created.delete(id);
  for (const { drop } of holders) drop(id);
}

/** Null if there is no such conversation. */
export async function summaryOf(id) {
  const summary = await api(conversationPath(id)).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
  if (!summary || (created.get(id) ?? summary.created_at) !== summary.created_at) erased(id);
  if (summary) created.set(id, summary.created_at);
  return summary;
}

/** If there are many, each call asks about the next few. */
export async function findErased() {
  const held = new Set(holders.flatMap(({ ids }) => [...ids()]).filter(Boolean));
  if (!unasked.length) unasked = [...held];
  await Promise.all(unasked.splice(0, ASKED_AT_ONCE).map(summaryOf));
  const kept = [...created].filter(([id]) => held.has(id));
  if (kept.length) sessionStorage.setItem(STORED, JSON.stringify(kept));
  else sessionStorage.removeItem(STORED);
}
