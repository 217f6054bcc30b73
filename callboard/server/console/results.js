// A tool's or a worker's result. A large one is shown by its start, and opens in pages.

import { api, conversationPath } from "./api.js";
import { openDialog } from "./dialog.js";
import { el } from "./dom.js";
import { number, shortened } from "./format.js";

const SHOWN = 4_000;
const PAGE = 20_000;

/** `id` is that of the call or the assignment, and `event` the one that ended it. */
export function resultText(conversation, id, { text, omitted }) {
  const isLarge = Boolean(omitted) || text?.length > SHOWN;
  return [
    text && el("pre", { tabindex: 0, dir: "auto" }, shortened(text, SHOWN)),
    isLarge && el("button", { class: "link", onclick: () => openResult(conversation, id) }, "Read the whole result"),
  ];
}

async function openResult(conversation, id) {
  let page;
  const go = async (offset) => {
    page = { offset, ...(await api(`${conversationPath(conversation)}/results/${encodeURIComponent(id)}?offset=${offset}&limit=${PAGE}`)) };
  };
  await go(0);
  const content = () => [
    el(
      "nav",
      { class: "pager", "aria-label": "Pages" },
      el("span", { class: "muted", role: "status" }, `Characters ${number(page.offset + 1)} to ${number(page.offset + [...page.text].length)}`),
      el("button", { key: "previous", class: "quiet", disabled: !page.offset, onclick: () => go(page.offset - PAGE) }, "Previous"),
      el("button", { key: "next", class: "quiet", disabled: page.next_offset === null, onclick: () => go(page.next_offset) }, "Next"),
    ),
    el("pre", { key: page.offset, class: "sheet", tabindex: 0, dir: "auto" }, page.text),
  ];
  openDialog(conversation, "Result", content, "wide");
}
