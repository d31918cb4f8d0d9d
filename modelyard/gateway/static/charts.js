// Charts that fill their box. The shapes are stretched SVG, and all text is HTML, so that it keeps its size on a phone.

import { element } from "./dom.js";

const MOST_TIPS = 60;

/**
 * Each of the `lines` has a `name`, `points` as [x, y], a `tone`, and a `kind`: line, area, dashed, dots or bars.
 * `x` and `y` each have a `format`, and may have a `low` and a `high` end. Bars are `x.step` wide.
 * Pointing at the chart shows the values of the lines, apart from those that are only a `guide`.
 */
export function chart(title, lines, x, y) {
  lines = lines.filter(Boolean).map((line) => ({ ...line, points: line.points.filter((point) => point[1] != null) })).filter((line) => line.points.length);
  const measured = lines.filter((line) => !line.guide);
  if (!measured.length) return null;
  const [first, last] = extent(lines, 0, x);
  const margin = (x.step ?? (first === last ? 1 : 0)) / 2;
  const ticks = ticksBetween(...extent(lines, 1, y), y.isWhole);
  const across = scale(first - margin, last + margin);
  const up = scale(ticks.at(-1), ticks[0]);
  const shapes = lines.flatMap((line) => shapesOf(line, across, up, across(first + margin) - across(first)));
  const grid = shape("path", { class: "grid", d: ticks.map((tick) => `M0 ${up(tick)}H100`).join("") });
  const picture = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title }, grid, ...shapes);
  const legend = lines.length > 1 && element("span", "legend", ...lines.map(({ name, kind, tone }) => element("span", `key ${kind} ${tone ?? ""}`, name)));
  const middle = x.step ? first + x.step * Math.round((last - first) / 2 / x.step) : (first + last) / 2;
  const labels = [...new Set([first, middle, last])].map((at) => placed(element("span", "", x.format(at)), "left", across(at)));
  return element(
    "figure",
    "chart",
    element("figcaption", "", element("strong", "", title), legend),
    element("div", "y-axis", ...ticks.toReversed().map((tick) => element("span", "", y.format(tick)))),
    element("div", "plot", picture, ...tips(measured, across, x, y)),
    element("div", "x-axis", ...labels),
  );
}

function extent(lines, axis, { low = Infinity, high = -Infinity }) {
  const values = lines.flatMap((line) => line.points.map((point) => point[axis]));
  return [values.reduce((a, b) => Math.min(a, b), low), values.reduce((a, b) => Math.max(a, b), high)];
}

const scale = (from, to) => (value) => Math.round((1e4 * (value - from)) / (to - from)) / 100;

/** Three to five round values that enclose the range. */
function ticksBetween(low, high, isWhole) {
  const rough = Math.max((high - low || 1) / 4, isWhole ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 2.5, 5, 10].map((factor) => factor * power).find((size) => size >= 0.999 * rough && !(isWhole && size % 1));
  const [from, to] = [Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9)];
  return Array.from({ length: Math.max(to - from, 1) + 1 }, (_, index) => (from + index) * step);
}

function shapesOf({ points, kind, tone = "" }, across, up, halfBar) {
  const placed = points.map(([x, y]) => [across(x), up(y)]);
  const floor = Math.min(100, up(0));
  const path = (name, d) => shape("path", { class: `${name} ${tone}`, d });
  const width = Math.min(1.6 * halfBar, 8);
  if (kind === "bars") return [path("bars", placed.map(([x, y]) => `M${x - width / 2} ${floor}V${y}h${width}V${floor}`).join(""))];
  // A stroke of no length with round caps is a dot that stays round when the picture is stretched.
  if (kind === "dots" || placed.length === 1) return [path("dots", placed.map((point) => `M${point}h0`).join(""))];
  const line = `M${placed.join("L")}`;
  return [...(kind === "area" ? [path("fill", `${line}V${floor}H${placed[0][0]}`)] : []), path(kind, line)];
}

/** A strip of the plot for each x, which shows the values there while it is pointed at. */
function tips(lines, across, x, y) {
  const values = lines.map((line) => new Map(line.points));
  const all = [...new Set(values.flatMap((each) => [...each.keys()]))].sort((a, b) => a - b);
  const shown = all.filter((_, index) => (all.length - 1 - index) % Math.ceil(all.length / MOST_TIPS) === 0);
  return shown.map((at, index) => {
    const edge = (other, end) => (other == null ? end : (across(other) + across(at)) / 2);
    const rows = lines.map((line, which) => values[which].has(at) && element("span", "", `${line.name}: ${y.format(values[which].get(at))}`));
    const strip = element("div", across(at) > 50 ? "strip right" : "strip", element("div", "tip", element("strong", "", x.format(at)), ...rows));
    return placed(placed(strip, "left", edge(shown[index - 1], 0)), "right", 100 - edge(shown[index + 1], 100));
  });
}

function placed(node, side, percentage) {
  node.style[side] = `${percentage}%`;
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
