// What has been typed and not yet sent. It belongs to a conversation or a call, and not to the box that shows it,
// so it is the same in every view and outlasts a reload.

const stored = (name) => `callboard.draft.${name}`;
const drafts = new Map();

export const draftOf = (name) => (drafts.has(name) ? drafts.get(name) : sessionStorage.getItem(stored(name)));

export function setDraft(name, text) {
  drafts.set(name, text);
  try {
    if (text === null) sessionStorage.removeItem(stored(name));
    else sessionStorage.setItem(stored(name), text);
  } catch {
    // The storage is full. The draft still lasts as long as the page.
  }
}

/** The props of an input that shows a draft. */
export const editing = (name) => ({
  key: name,
  value: draftOf(name) ?? "",
  oninput: ({ target }) => setDraft(name, target.value),
});
