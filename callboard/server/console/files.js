// A conversation's files and its owner's memory. An agent may have written any of them, so none is ever given to the
// browser as a document: a picture is known by its first bytes, and all else, HTML and SVG too, is shown as text.

import { api, conversationPath, request } from "./api.js";
import { openDialog } from "./dialog.js";
import { el } from "./dom.js";
import { bytes, counted, dataUrlOf, muted, number, shortened, time } from "./format.js";
import { icon } from "./icons.js";

const IN_THE_PANEL = 6;
const IN_THE_DIALOG = 200;
const LARGEST_PREVIEW = 5_000_000;
const LONGEST_TEXT = 200_000;
const PICTURES = { png: /^\x89PNG\r\n/, jpeg: /^\xff\xd8\xff/, gif: /^GIF8[79]a/, webp: /^RIFF.{4}WEBP/s };

function addressOf(conversation, { name, holder }, path) {
  const query = new URLSearchParams(holder === null ? { workspace: name } : { workspace: name, holder });
  return `${conversationPath(conversation)}/files${path ? `/${encodeURIComponent(path)}` : ""}?${query}`;
}

/** Each with its `files`. */
export async function loadWorkspaces(conversation) {
  const workspaces = await api(`${conversationPath(conversation)}/workspaces`);
  return Promise.all(workspaces.map(async (one) => ({ ...one, files: await api(addressOf(conversation, one)) })));
}

function titleOf({ name, scope, holder }) {
  const kind = scope === "owner" ? "Owner's memory" : "Files";
  const whose = holder === "" ? "from the start" : /^[\w -]+$/.test(holder) && !holder?.startsWith("assignment_") ? `of ${holder}` : "of a worker";
  return [kind, !["files", "memory"].includes(name) && `in ${name}`, holder !== null && whose].filter(Boolean).join(" ");
}

function fileList(conversation, workspace, files) {
  const row = (file) =>
    el(
      "button",
      { onclick: () => openFile(conversation, workspace, file), title: file.path },
      icon("note"),
      el("bdi", { class: "task" }, file.path),
      el("span", { class: "muted" }, bytes(file.size)),
    );
  return el("ol", { class: "rows files" }, files.map((file) => el("li", { key: file.path }, row(file))));
}

export function filePanels(conversation, workspaces) {
  const panel = (workspace) => [
    el("h2", null, titleOf(workspace)),
    fileList(conversation, workspace, workspace.files.toSorted((one, other) => other.changed_at - one.changed_at).slice(0, IN_THE_PANEL)),
    workspace.files.length > IN_THE_PANEL &&
      el("button", { class: "quiet fold", onclick: () => openAll(conversation, workspace) }, `Show all ${counted(workspace.files.length, "file")}`),
  ];
  return workspaces.filter((one) => one.files.length).map((one) => el("section", { key: `${one.name} ${one.holder}` }, panel(one)));
}

function openAll(conversation, workspace) {
  let wanted = "";
  openDialog(conversation, titleOf(workspace), () => {
    const found = workspace.files.filter((file) => file.path.toLowerCase().includes(wanted.toLowerCase()));
    return [
      el("input", { type: "search", "aria-label": "Find a file", placeholder: "Find a file", value: wanted, oninput: ({ target }) => (wanted = target.value) }),
      found.length ? fileList(conversation, workspace, found.slice(0, IN_THE_DIALOG)) : muted("Nothing matches."),
      found.length > IN_THE_DIALOG && muted(`These are the first ${IN_THE_DIALOG} of ${number(found.length)}. Type more of the name.`),
    ];
  });
}

async function previewOf(content, path) {
  const data = new Uint8Array(await content.arrayBuffer());
  const kind = Object.keys(PICTURES).find((kind) => PICTURES[kind].test(String.fromCharCode(...data.subarray(0, 12))));
  if (kind) return el("img", { class: "preview", alt: path, src: await dataUrlOf(new Blob([data], { type: `image/${kind}` })) });
  if (data.includes(0)) return muted("This file is not text, so it has no preview.");
  const text = new TextDecoder().decode(data);
  return [
    el("pre", { class: "sheet", tabindex: 0, dir: "auto" }, shortened(text, LONGEST_TEXT)),
    text.length > LONGEST_TEXT && muted("This is its start. Download it for the rest."),
  ];
}

async function openFile(conversation, workspace, { path, size, changed_at }) {
  const fetchContent = async () => (await request(addressOf(conversation, workspace, path), {})).blob();
  const download = async () => {
    const href = URL.createObjectURL(new Blob([await fetchContent()], { type: "application/octet-stream" }));
    Object.assign(document.createElement("a"), { href, download: path.split("/").at(-1) }).click();
    URL.revokeObjectURL(href);
  };
  const preview = size > LARGEST_PREVIEW ? muted("This file is too large for a preview.") : await previewOf(await fetchContent(), path);
  const about = el("span", { class: "muted" }, bytes(size), " · changed ", time(changed_at));
  openDialog(conversation, el("bdi", null, path), () => [el("div", { class: "pager" }, about, el("button", { onclick: download }, "Download")), preview], "wide");
}
