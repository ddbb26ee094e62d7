// Draws series of {clock, value}, in which a value of null is a gap.
// The drawing stretches to its box. The labels are outside it, so they keep their size.

import { h, svg } from "./dom.js";
import { compact, duration } from "./format.js";

const [WIDTH, HEIGHT] = [600, 100];
const SPANS_S = [30, 60, 120, 180, 300, 600, 900, 1800, 3600];
const READINGS = 40;

function scaleOf(all) {
  const points = all.flat();
  const most = Math.max(2, ...points.map((point) => point.value ?? 0));
  const power = 10 ** Math.floor(Math.log10(most));
  const top = power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= most);
  const clocks = points.map((point) => point.clock);
  const now = Math.max(...clocks);
  // The chart spans half a minute at first, and widens as samples come.
  const span = SPANS_S.find((seconds) => seconds >= now - Math.min(...clocks)) ?? SPANS_S.at(-1);
  return { top, now, span };
}

function plot(series, { top, now, span }, tone) {
  const runs = [[]];
  for (const { clock, value } of series) {
    if (value === null) runs.push([]);
    else runs.at(-1).push([(WIDTH * (1 - (now - clock) / span)).toFixed(1), (HEIGHT * (1 - value / top)).toFixed(1)]);
  }
  return svg("g", { class: tone }, runs.filter((run) => run.length).map((run) => [
    svg("path", { class: "area", d: `M${run[0][0]},${HEIGHT}L${run.join("L")}V${HEIGHT}Z` }),
    svg("path", { class: "line", d: `M${run[0]}L${run.join("L")}` }),
  ]));
}

// Strips whose tooltips give the values under the pointer.
function readings(lines, { now, span }) {
  const step = span / READINGS;
  return Array.from({ length: READINGS }, (_, index) => {
    const until = now - index * step;
    const points = lines.map(([, series]) => series.findLast((point) => point.clock <= until));
    return points[0] && svg("rect", { x: WIDTH * (1 - (index + 1) / READINGS), width: WIDTH / READINGS, height: HEIGHT },
      svg("title", {}, `${duration(now - points[0].clock)} ago`,
        lines.map(([name], line) => `\n${name}: ${compact(points[line]?.value)}`)));
  });
}

const canvas = (attributes, ...children) =>
  svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", ...attributes }, children);

const level = (part) => svg("path", { class: "grid", d: `M0,${HEIGHT * part}H${WIDTH}` });

export const sparkline = (series) =>
  canvas({ class: "spark", "aria-hidden": "true" }, level(1), plot(series, scaleOf([series])));

// A line is [name, series, tone].
export function chart(...lines) {
  const scale = scaleOf(lines.map(([, series]) => series));
  return h("div", { class: "chart" },
    h("div", { class: "levels" }, [1, 0.5, 0].map((part) => h("span", {}, compact(part * scale.top)))),
    canvas({ role: "img", "aria-label": lines.map(([name]) => name).join(" and ") },
      [0, 0.5, 1].map(level),
      lines.map(([, series, tone]) => plot(series, scale, tone)),
      readings(lines, scale)),
    h("div", { class: "times" },
      h("span", {}, `${duration(scale.span)} ago`),
      lines.length > 1 && h("span", {}, lines.map(([name, , tone = ""]) => h("span", { class: `legend ${tone}` }, name))),
      h("span", {}, "now")));
}
