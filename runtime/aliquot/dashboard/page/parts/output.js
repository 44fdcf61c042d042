// What processes have printed.

import { h } from "../base/dom.js";
import { feed } from "../base/feeds.js";
import { withoutColours } from "../base/format.js";
import { empty, faint, from, prose, section } from "./layout.js";

const MOST_LINES = 2000;

function merge(old, fresh) {
  if (fresh.is_cut) return fresh;
  const lines = [...old.lines, ...fresh.lines];
  return { lines: lines.slice(-MOST_LINES), cursor: fresh.cursor, is_cut: old.is_cut || lines.length > MOST_LINES };
}

const lineView = ({ key, source, text, is_error: isError }, showsSource) =>
  h("div", { key, class: isError && "stderr" }, showsSource && source && h("span.source", `(${source}) `), withoutColours(text) || " ");

export const terminal = (lines, showsSource = false) =>
  h("div.terminal", { followsEnd: true, tabindex: 0, role: "log" }, lines.map((line) => lineView(line, showsSource)));

export const outputOf = (parameters) => feed("output", parameters, { merge });

export function outputSection(parameters, note = "") {
  const output = outputOf(parameters);
  const isCut = output.data?.is_cut;
  const draw = ({ lines }) =>
    lines.length ? terminal(lines, !parameters.actor) : empty(isCut ? "No recent output." : "Nothing has been printed.");
  return section("Output", faint(prose(note), isCut && " Earlier lines are left out."), from(output, draw));
}
