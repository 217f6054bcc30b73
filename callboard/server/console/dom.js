// Views describe what they show with `el`, and `render` changes only what differs. So no refresh takes the focus,
// the selection or what was typed. No text can become markup: the only HTML is the Markdown that the server renders.

const SVG = "http://www.w3.org/2000/svg";

/** How long a control ignores clicks after it has changed under the pointer. */
export const PAUSE_MILLISECONDS = 700;

export const byId = (id) => document.getElementById(id);

/** Besides attributes, `props` may have `key`, handlers, `value`, `style` as an object, and `html`. */
export const el = (tag, props, ...children) => ({ tag, props: props ?? {}, children });

/** Like the `el` that `build` gives, which is only called when `version` changes. */
export const cached = (key, version, build) => ({ props: { key }, version, build });

export function render(parent, ...children) {
  const wanted = keyed(children);
  const keys = new Set(wanted.map(([key]) => key));
  const nodes = new Map();
  for (const node of [...parent.childNodes]) keys.has(node.key) ? nodes.set(node.key, node) : node.remove();
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = Object.assign(update(nodes.get(key), child, parent), { key });
    // Moving a node would take its focus, so the others move around that one.
    if (node === next || (node.parentNode && node.contains(document.activeElement))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** A child without a key is known by its tag, its class, and how many such came before it. */
function keyed(children) {
  const counts = new Map();
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => {
      const kind = typeof child === "object" ? (child.props.key ?? `${child.tag}.${child.props.class}`) : "text";
      counts.set(kind, (counts.get(kind) ?? 0) + 1);
      return [`${kind} ${counts.get(kind)}`, child];
    });
}

function update(node, child, parent) {
  if (typeof child !== "object") {
    node ??= document.createTextNode("");
    if (node.data !== String(child)) node.data = child;
    return node;
  }
  if (child.build) {
    if (node?.version === child.version) return node;
    return Object.assign(update(node, child.build(), parent), { version: child.version });
  }
  const { tag, props, children } = child;
  node ??= tag === "svg" || parent.namespaceURI === SVG ? document.createElementNS(SVG, tag) : document.createElement(tag);
  const before = node.props ?? {};
  for (const name of new Set([...Object.keys(before), ...Object.keys(props)])) {
    if (name === "value" ? node.value !== props.value : before[name] !== props[name]) set(node, name, props[name]);
  }
  node.props = props;
  if (!props.html) render(node, children);
  return node;
}

function set(node, name, value) {
  if (name === "key") return;
  if (name === "value") node.value = value;
  else if (name === "html") node.innerHTML = value ?? "";
  else if (name === "style") Object.entries(value ?? {}).forEach((property) => node.style.setProperty(...property));
  else if (name.startsWith("on")) node[name] = value && guarded(value);
  else if (value === false || value == null) node.removeAttribute(name);
  else node.setAttribute(name, value === true ? "" : value);
}

const views = [];
let frame = 0;

export const onRedraw = (draw) => views.push(draw);

/** Call after any change to what the views show. */
export function redraw() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    for (const draw of views) draw();
  });
}

/** An event handler whose effects are drawn, and whose failure is shown to the person. */
export const guarded = (action) => async (event) => {
  try {
    redraw();
    await action(event);
  } catch (error) {
    toast(error.message);
  }
  redraw();
};

let toastTimer;

export function toast(message) {
  Object.assign(byId("toast"), { textContent: message, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").hidden = true), 8000);
}
