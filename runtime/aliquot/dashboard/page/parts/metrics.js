// The series that programs record with `util.metrics`.

import { h } from "../base/dom.js";
import { counted, duration, joined, sum } from "../base/format.js";
import { pulse } from "../base/pulse.js";
import { linkTo } from "../base/route.js";
import { chart } from "./charts.js";
import { whose } from "./jobs.js";
import { faint, table } from "./layout.js";

const RATE_SECONDS = 60;
const [plain, scientific] = ["standard", "scientific"].map(
  (notation) => new Intl.NumberFormat("en", { notation, maximumSignificantDigits: 4, maximumFractionDigits: 0, roundingPriority: notation === "standard" ? "morePrecision" : "auto" }),
);

/** What JSON has no number for comes as its name. */
function figure(value) {
  if (!Number.isFinite(value)) return String(value);
  return (value !== 0 && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e15) ? scientific : plain).format(value).toLowerCase();
}

function pointsOf({ trend }) {
  const points = [];
  for (let at = 0; at < trend.length; at += 2) points.push([trend[at], Number.isFinite(trend[at + 1]) ? trend[at + 1] : null]);
  return points;
}

function rate(series) {
  const points = pointsOf(series);
  const [since, then] = points.findLast(([time]) => time <= pulse.now - RATE_SECONDS) ?? points[0] ?? [];
  return pulse.now - since > 1 && faint(` ${figure((points.at(-1)[1] - then) / (pulse.now - since))}/s`);
}

function valueOf(series) {
  const { kind, values } = series;
  if (kind !== "histogram") return [h("strong", figure(values[0])), kind === "counter" && rate(series)];
  const count = sum(values.slice(0, -1));
  return [h("strong", figure(values.at(-1) / count)), faint(` mean of ${counted(count, "value")}`)];
}

function buckets({ boundaries, values }) {
  const counts = values.slice(0, -1);
  const bucket = (count, at) => {
    const title = `${count} ${at < boundaries.length ? `up to ${boundaries[at]}` : `over ${boundaries.at(-1)}`}`;
    return h("span", { title }, h("i", { style: `height: ${(count / Math.max(...counts)) * 100}%` }));
  };
  return h("span.buckets", counts.map(bucket));
}

function trendOf(series) {
  if (series.kind === "histogram") return buckets(series);
  const points = pointsOf(series);
  if (points.length < 2) return null;
  const values = points.map(([, value]) => value).filter((value) => value !== null);
  const [start, low, high] = [points[0][0], Math.min(...values), Math.max(...values)];
  const { line, svg } = chart({ start, end: pulse.now, low, high });
  const label = `${figure(low)} to ${figure(high)} in the last ${duration(pulse.now - start)}`;
  return h("span", { title: label }, svg({ class: "trend", "aria-label": label }, line("value", [...points, [pulse.now, points.at(-1)[1]]])));
}

const COLUMNS = {
  Name: (series) => [series.name, series.description && h("span.fix", series.description)],
  Tags: ({ labels }) => joined(labels.filter(([key]) => key !== "WorkerId").map((pair) => pair.join("=")), ", "),
  From: (series) => (series.actor_id ? linkTo("actor", series.actor_id, series.actor_name) : linkTo("node", series.node_id, series.node_name ?? "a lost node")),
  Job: (series) => whose(series.job_id),
  Value: valueOf,
  Trend: trendOf,
};

export const metricTable = (rows) => table(COLUMNS, rows, (series) => [series.name, series.kind, series.node_id, series.labels].join());
