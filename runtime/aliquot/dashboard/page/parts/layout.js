// Sections, tables and labels.

import { h } from "../base/dom.js";
import { number } from "../base/format.js";
import { pulse } from "../base/pulse.js";
import { isSearching, link, route, sharableLink } from "../base/route.js";

const TONES = {
  good: ["ALIVE", "CREATED", "RUNNING", "SUCCEEDED"],
  bad: ["FAILED", "LOST", "NO_ANSWER", "DEADLOCK", "GPU_FAILED"],
  quiet: ["DEAD", "REMOVED", "ENDED", "STOPPED", "DRAINED"],
};
const WORDS = { DEPENDENCIES_UNREADY: "waiting", PENDING_CREATION: "pending", GPU_FAILED: "GPU failed" };

export const faint = (...children) => h("span.faint", ...children);
export const empty = (text) => h("p.card.empty", text);
export const nothing = (noun) => empty(isSearching() ? `Nothing matches “${route().q.trim()}” among the ${noun}.` : `No ${noun}.`);
export const section = (title, aside, ...children) =>
  h("section", { key: title, "aria-label": title }, h("div.heading", h("h2", title), aside), children);

export function badge(state) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(state)) ?? "waiting";
  return h("span.badge", { class: tone }, WORDS[state] ?? state.toLowerCase().replace("_", " "));
}

/** The runtime's sentences put commands in backticks. Any other backtick is part of a user's name for something. */
export const prose = (text) => text.split(/`((?:aliquot|pip) [^`]*)`/).map((part, at) => (at % 2 ? h("code", part) : part));

/** What `draw` makes of a feed's data, or else why there is none. */
export function from({ data, error }, draw) {
  const isLive = pulse.condition === "live";
  if (data !== undefined) return [error && isLive && h("p.alarm", `This is not up to date. ${error}`), draw(data)];
  return empty(isLive ? (error ?? "Loading…") : "This was not read while the runtime answered.");
}

/** `columns` maps each heading to a function that draws a row's cell. One that is empty throughout is left out. */
export function table(columns, rows, keyOf) {
  const all = Object.entries(columns).map(([heading, cell]) => ({ heading, cells: rows.map((row) => cell(row)) }));
  const shown = all.filter(({ cells }) => cells.some(Boolean));
  const cell = ({ heading, cells }, at) => h("td", { key: heading, "data-heading": heading }, cells[at]);
  return h(
    "div.card",
    h(
      "table",
      h("thead", h("tr", shown.map(({ heading }) => h("th", { key: heading, scope: "col" }, heading)))),
      h("tbody", rows.map((row, at) => h("tr", { key: keyOf(row) }, shown.map((column) => cell(column, at))))),
    ),
  );
}

export function facts(entries) {
  const shown = Object.entries(entries).filter(([, value]) => value);
  return h("dl.card.facts", shown.map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value))));
}

export function pager(matching, size) {
  const skip = Number(route().skip) || 0;
  if (matching <= size && !skip) return faint(number(matching));
  return h(
    "span.pager",
    faint(skip < matching && `${number(skip + 1)} to ${number(Math.min(skip + size, matching))} of `, number(matching)),
    skip > 0 && link({ skip: Math.max(skip - size, 0) }, { key: "previous" }, "Previous"),
    skip + size < matching && link({ skip: skip + size }, { key: "next" }, "Next"),
  );
}

/** From a job's page, the link keeps to that job. */
export function seeAll(view, shown, matching) {
  const job = route().view === "job" ? route().id : route().job;
  return matching > shown ? link({ view, id: "", job }, {}, `See all ${number(matching)}`) : faint(number(matching));
}

export const title = (kind, name, state) =>
  h("div.title", h("span.kind", kind), h("h1", name), state && badge(state), h("button", { onclick: copyLink }, "Copy link"));

async function copyLink({ currentTarget: button }) {
  try {
    await navigator.clipboard.writeText(sharableLink());
    button.classList.add("done");
    setTimeout(() => button.classList.remove("done"), 1500);
  } catch {
    prompt("Copy this link:", sharableLink()); // Browsers keep the clipboard from plain HTTP on another machine.
  }
}
