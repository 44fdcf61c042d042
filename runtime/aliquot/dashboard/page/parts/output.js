// What processes have printed.

import { h } from "../base/dom.js";
import { feed } from "../base/feeds.js";
import { withoutColours } from "../base/format.js";
import { empty, faint, from, prose, section } from "./layout.js";

const MOST_LINES = 2000;

/** A flood from any process cuts the runtime's history. What has been read stays, and the gap is marked. */
function merge(old, fresh) {
  const isNewGap = fresh.is_cut && old.lines.length > 0 && !old.lines.at(-1).isGap;
  const gap = isNewGap ? [{ key: `gap ${old.cursor}`, text: "… lines may be missing here …", isGap: true }] : [];
  const lines = [...old.lines, ...gap, ...fresh.lines];
  const isCut = old.is_cut || (fresh.is_cut && old.lines.length === 0) || lines.length > MOST_LINES;
  return { lines: lines.slice(-MOST_LINES), cursor: fresh.cursor, is_cut: isCut };
}

const lineView = ({ key, source, text, is_error: isError, isGap }, showsSource) =>
  h("div", { key, class: [isError && "stderr", isGap && "source"] }, showsSource && source && h("span.source", `(${source}) `), withoutColours(text) || " ");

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
