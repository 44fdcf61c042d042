// Lines and areas over time. A point is [time, value]; one whose value is null leaves a gap.

import { h } from "../base/dom.js";

const [WIDTH, HEIGHT] = [1000, 100];

/** Drawing functions for a chart of the times `start` to `end`, and of the values `low` to `high`. */
export function chart({ start, end, low = 0, high = 1, longestGap = Infinity }) {
  const x = (time) => (((time - start) / (end - start || 1)) * WIDTH).toFixed(1);
  const y = (value) => (HEIGHT - (high > low ? (value - low) / (high - low) : 0.5) * HEIGHT).toFixed(1);

  function runs(points) {
    const found = [];
    for (const [at, point] of points.entries()) {
      const before = points[at - 1];
      if (point[1] === null) continue;
      if (!before || before[1] === null || point[0] - before[0] > longestGap) found.push([]);
      found.at(-1).push(point);
    }
    return found;
  }

  const path = (kind, points, outline) => h("path", { key: kind, class: kind, d: runs(points).map(outline).join("") });
  const through = (run) => run.map(([time, value]) => `${x(time)},${y(value)}`).join(" ");
  const steps = (run) => run.map(([time, value]) => `H${x(time)}V${y(value)}`).join("");
  return {
    line: (kind, points) => path(`line ${kind}`, points, (run) => `M${through(run)}h0`),
    area: (kind, points) => path(`area ${kind}`, points, (run) => `M${x(run[0][0])},${HEIGHT}${steps(run)}V${HEIGHT}Z`),
    svg: (attributes, ...shapes) =>
      h("svg.chart", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", ...attributes }, shapes),
  };
}
