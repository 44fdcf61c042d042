// Each GPU over the last hour: shares granted, memory, utilisation and health.

import { h } from "../base/dom.js";
import { feed } from "../base/feeds.js";
import { clock, duration, number, percent } from "../base/format.js";
import { pulse } from "../base/pulse.js";
import { redraw } from "../base/redraw.js";
import { chart } from "./charts.js";

const WHOLE = 10_000;
const [SHORTEST_SECONDS, LONGEST_SECONDS, LONGEST_GAP_SECONDS] = [120, 3600, 35];

let pointedAt = null; // A time. Every chart gives its values for it.

const part = (units) => (units < 0 ? null : units / WHOLE);

function readingsOf(node, position) {
  return (feed("gpus", { node: node.node_id }).data ?? []).map(([time, gpus]) => {
    const [held, reserved, memory, utilization, isOver, isFailed] = gpus[position];
    return { time, held: part(held), granted: part(held + reserved), memory: part(memory), utilization: part(utilization), isOver, isFailed };
  });
}

/** It ends at the head's last whole ten seconds, so that the paths are not made anew at each pulse. */
function span(readings) {
  const end = Math.max(Math.floor(pulse.now / 10) * 10, readings.at(-1)?.time ?? 0);
  const seconds = Math.min(Math.max(end - (readings[0]?.time ?? end), SHORTEST_SECONDS), LONGEST_SECONDS);
  return { start: end - seconds, end };
}

function drawing(readings, size) {
  const { start, end } = span(readings);
  const { line, area, svg } = chart({ start, end, longestGap: LONGEST_GAP_SECONDS });
  const points = (field) => readings.map((each) => [each.time, each[field]]);
  // A state lasts until the next reading, so that even a single one has a width.
  const spells = (field) => readings.map((each, at) => [each.time, each[field] ? 1 : readings[at - 1]?.[field] ? 0 : null]);
  return svg(
    { class: size },
    h("title", `The last ${duration(end - start)}`),
    area("reserved", points("granted")),
    area("held", points("held")),
    area("over", spells("isOver")),
    area("failed", spells("isFailed")),
    line("utilization", points("utilization")),
    line("memory", points("memory")),
  );
}

export const smallHistory = (node, position) => drawing(readingsOf(node, position), "small");

function pointAt(time) {
  pointedAt = time;
  redraw();
}

export function largeHistory(node, position) {
  const readings = readingsOf(node, position);
  const { start, end } = span(readings);
  const shown = readings.findLast((each) => each.time <= (pointedAt ?? Infinity));
  const key = (kind, text) => h("span", { key: kind }, h("i", { class: kind }), text);
  function onpointermove({ clientX, currentTarget }) {
    const { left, width } = currentTarget.getBoundingClientRect();
    pointAt(start + ((clientX - left) / width) * (end - start));
  }
  return h(
    "figure.history",
    h(
      "div.plot",
      { onpointermove, onpointerleave: () => pointAt(null) },
      drawing(readings, "large"),
      pointedAt && h("span.cursor", { style: `left: ${((pointedAt - start) / (end - start)) * 100}%` }),
    ),
    h("div.axis", h("span", clock(start)), h("span", clock(end))),
    h(
      "figcaption.legend",
      shown
        ? [
            key("held", `${number(shown.held)} held`),
            shown.granted > shown.held && key("reserved", `${number(shown.granted - shown.held)} reserved`),
            shown.memory !== null && key("memory", `${percent(shown.memory)} of memory`),
            shown.utilization !== null && key("utilization", `${percent(shown.utilization)} busy`),
            shown.isOver && key("over", "over budget"),
            shown.isFailed && key("failed", "failed"),
            h("span.at", `at ${clock(shown.time)}`),
          ]
        : "No reading yet. One is taken every 10 s.",
    ),
  );
}
