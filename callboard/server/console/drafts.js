// What has been typed and not yet sent. It belongs to a conversation, and not to the box that shows it, so it is the
// same in every view, outlasts a reload, and goes when the conversation is erased.

import { holdsConversations } from "./erasures.js";

const PREFIX = "callboard.drafts.";
/** The drafts by name, for each conversation. One that has yet to begin is "". */
const drafts = new Map(
  Object.keys(sessionStorage)
    .filter((key) => key.startsWith(PREFIX))
    .map((key) => [key.slice(PREFIX.length), JSON.parse(sessionStorage.getItem(key))]),
);

export const draftOf = (conversation, name) => drafts.get(conversation ?? "")?.[name] ?? null;

export function setDraft(conversation, name, text) {
  const own = { ...drafts.get(conversation ?? ""), [name]: text };
  if (text === null) delete own[name];
  store(conversation ?? "", own);
}

function store(conversation, own) {
  sessionStorage.removeItem(PREFIX + conversation);
  if (!Object.keys(own).length) return void drafts.delete(conversation);
  drafts.set(conversation, own);
  try {
    sessionStorage.setItem(PREFIX + conversation, JSON.stringify(own));
  } catch {
    // The storage is full. The draft still lasts as long as the page.
  }
}

/** The props of an input that shows a draft. */
export const editing = (conversation, name) => ({
  key: name,
  value: draftOf(conversation, name) ?? "",
  oninput: ({ target }) => setDraft(conversation, name, target.value),
});

holdsConversations(() => drafts.keys(), (id) => store(id, {}));
