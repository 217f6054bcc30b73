// The console's few icons.

import { el } from "./dom.js";

const ICONS = {
  theme: "M20 14.5A8 8 0 1 1 9.5 4a6.5 6.5 0 0 0 10.5 10.5z",
  clip: "M19 11l-7.5 7.5a4.6 4.6 0 0 1-6.5-6.5l8-8a3.1 3.1 0 0 1 4.4 4.4l-8 8a1.5 1.5 0 0 1-2.2-2.2L14.5 7",
  handoff: "M4 12h15M13 6l6 6-6 6",
  assignment: "M6 4v8a3 3 0 0 0 3 3h10M14 10l5 5-5 5",
  correction: "M5 19l1-4L16 5l3 3L9 18z",
  return: "M19 19v-7a3 3 0 0 0-3-3H5M10 4L5 9l5 5",
  input: "M5 5h14v11H10l-5 4z",
  note: "M6 4h12v16H6zM9 9h6M9 13h6",
  clock: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18zM12 7v5l3 2",
  repeat: "M4 11V9a3 3 0 0 1 3-3h12M16 3l3 3-3 3M20 13v2a3 3 0 0 1-3 3H5M8 21l-3-3 3-3",
  decision: "M5 13l4 4L19 7",
};

export const icon = (name) =>
  el("svg", { viewBox: "0 0 24 24", class: "glyph", "aria-hidden": "true" }, el("path", { d: ICONS[name] }));
