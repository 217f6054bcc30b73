// A conversation's timers and schedules, which staff can cancel.

import { api, conversationPath } from "./api.js";
import { confirmFirst } from "./dialog.js";
import { el } from "./dom.js";
import { clock, counted, duration, shortened } from "./format.js";
import { icon } from "./icons.js";

const UNITS = { week: 604_800, day: 86_400, hour: 3600, minute: 60, second: 1 };

/** Null for a timer that rings once. */
function rhythmOf({ every, cron, tz }) {
  if (!every && !cron) return null;
  const unit = Object.keys(UNITS).find((unit) => every % UNITS[unit] === 0) ?? "second";
  const rhythm = cron ? el("code", null, cron) : `Every ${counted(every / UNITS[unit], unit).replace(/^1 /, "")}`;
  return [rhythm, (tz || cron) && ` in ${tz ?? "UTC"}`];
}

export function timerPanel(conversation, timers, onChange) {
  const row = (timer) => {
    const rhythm = rhythmOf(timer);
    const cancel = () => api(`${conversationPath(conversation)}/timers/${encodeURIComponent(timer.id)}`, "DELETE").finally(onChange);
    const consequence = el("p", null, "“", el("bdi", null, shortened(timer.text, 300)), `” will ${rhythm ? "not come again" : "not come"}.`);
    const onclick = () => confirmFirst(conversation, `Cancel this ${rhythm ? "schedule" : "timer"}?`, consequence, "Cancel it", cancel);
    const due = `${clock(timer.due_at)}, in ${duration(Math.max(timer.due_at - Date.now() / 1000, 1))}`;
    const about = [el("bdi", { class: "task", title: timer.text }, timer.text), rhythm && el("span", { class: "figures" }, rhythm), el("span", { class: "figures" }, rhythm ? `Next: ${due}` : due)];
    return el("li", { key: timer.id }, el("div", null, icon(rhythm ? "repeat" : "clock"), el("span", null, about), el("button", { class: "link", onclick }, "Cancel")));
  };
  return timers.length > 0 && [el("h2", null, "Timers"), el("ol", { class: "rows" }, timers.map(row))];
}
