// Small charts over time. Each of `points` has a `label`, and `values` with one for each series, or null for none.

import { el } from "./dom.js";

const HEIGHT = 100;

/** A round number at or above the largest value. */
function topOf(points) {
  const most = Math.max(...points.flatMap((point) => point.values), 0) || 1;
  const power = 10 ** Math.floor(Math.log10(most));
  return [1, 2, 3, 5, 10].map((step) => Number((step * power).toPrecision(1))).find((top) => top >= most);
}

const bars = (points, yOf) =>
  points.map(({ values: [value] }, x) => value > 0 && el("rect", { key: x, class: "bar-mark", x: x + 0.12, width: 0.76, y: yOf(value), height: HEIGHT - yOf(value) }));

/** A step without a value breaks the line, and one that stands alone is a dot. */
function lines(points, yOf) {
  const pathOf = (series) =>
    points.map(({ values }, x) => (values[series] == null ? "" : `${points[x - 1]?.values[series] == null ? "M" : "L"}${x + 0.5} ${yOf(values[series])}h0`)).join("");
  return points[0].values.map((_, series) => el("path", { class: `line-mark series-${series}`, d: pathOf(series) })).reverse();
}

/** With `series`, their names, it has lines. Otherwise it has bars. `format` writes a value. */
export function chart({ title, figure, about, points, format, series, tone = "accent" }) {
  const top = topOf(points);
  const yOf = (value) => HEIGHT * (1 - value / top);
  const said = ({ label, values }) => `${label}: ${values.map((value, n) => `${series ? `${series[n]} ` : ""}${value == null ? "–" : format(value)}`).join(", ")}`;
  const highest = points.reduce((best, point) => (point.values.at(-1) > (best?.values.at(-1) ?? 0) ? point : best), null);
  return el(
    "figure",
    { key: title, class: "card chart", "data-tone": tone },
    el("figcaption", null, el("span", null, title), el("strong", null, figure), el("span", null, about)),
    el("p", { class: "axis" }, el("span", null, highest ? format(top) : "\u00a0"), el("span", null, series?.map((name, n) => el("span", { class: `key series-${n}` }, name)))),
    el(
      "svg",
      { viewBox: `0 0 ${points.length} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": `${title}. ${highest ? `Highest at ${said(highest)}` : "None"}` },
      series ? lines(points, yOf) : bars(points, yOf),
      points.map((point, x) => el("rect", { key: `slot ${x}`, class: "slot", x, width: 1, height: HEIGHT }, el("title", null, said(point)))),
    ),
    el("p", { class: "axis" }, el("span", null, points[0].label), el("span", null, points.at(-1).label)),
  );
}
