// The page is built from nodes, so no text can become markup. The only HTML is the Markdown that the server renders.

export const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

export const el = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const ICONS = {
  theme: "M20 14.5A8 8 0 1 1 9.5 4a6.5 6.5 0 0 0 10.5 10.5z",
  clip: "M19 11l-7.5 7.5a4.6 4.6 0 0 1-6.5-6.5l8-8a3.1 3.1 0 0 1 4.4 4.4l-8 8a1.5 1.5 0 0 1-2.2-2.2L14.5 7",
  handoff: "M4 12h15M13 6l6 6-6 6",
  assignment: "M6 4v8a3 3 0 0 0 3 3h10M14 10l5 5-5 5",
  return: "M19 19v-7a3 3 0 0 0-3-3H5M10 4L5 9l5 5",
  input: "M5 5h14v11H10l-5 4z",
  decision: "M5 13l4 4L19 7",
};

export const icon = (name) =>
  svg("svg", { viewBox: "0 0 24 24", class: "glyph", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));

/** Makes `parent` show `items`. A node whose item is unchanged stays, with its focus and whatever was typed. */
export function showList(parent, items, keyOf, build) {
  const old = new Map([...parent.children].map((node) => [node.listKey, node]));
  const nodes = items.map((item) => {
    const listKey = keyOf(item);
    return old.get(listKey) ?? Object.assign(build(item), { listKey });
  });
  const wanted = new Set(nodes);
  for (const node of [...parent.children]) if (!wanted.has(node)) node.remove();
  nodes.forEach((node, n) => parent.children[n] === node || parent.insertBefore(node, parent.children[n] ?? null));
}

let toastTimer;

export function toast(message) {
  Object.assign(byId("toast"), { textContent: message, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").hidden = true), 8000);
}

/** An event handler whose failure is shown to the person. */
export const guarded = (action) => async (event) => {
  try {
    await action(event);
  } catch (error) {
    toast(error.message);
  }
};

export function openDialog(title, ...content) {
  const dialog = byId("dialog");
  const close = el("button", { class: "quiet", onclick: () => dialog.close() }, "Close");
  dialog.replaceChildren(
    el("header", null, el("h2", { id: "dialog-title" }, title), close),
    el("div", { class: "dialog-body" }, content),
  );
  if (!dialog.open) dialog.showModal();
}

export function confirmFirst(title, consequence, label, action) {
  const onclick = guarded(() => (byId("dialog").close(), action()));
  openDialog(title, el("p", null, consequence), el("button", { class: "danger", onclick }, label));
}
