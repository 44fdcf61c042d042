// What waits and why: in the runtime's queues, for an argument, for a busy actor, or in `get`.

import { h } from "../base/dom.js";
import { feed } from "../base/feeds.js";
import { counted, duration, number, sentence, sum } from "../base/format.js";
import { linkTo, matchesSearch } from "../base/route.js";
import { isOfChosenJob, whose } from "./jobs.js";
import { badge, faint, from, prose, section, table } from "./layout.js";

const MOST_NAMED = 4;

/** The status also names actors that wait for arguments, but has neither their time nor the whole reason. */
export function waitingRows() {
  const found = (feed("waits").data?.rows ?? []).map((row) => ({ ...row, isLowerBound: true }));
  const explained = new Set(found.filter((row) => row.kind === "actor").map((row) => row.members[0][0]));
  const queued = (feed("status").data?.waiting ?? []).filter(
    (row) => row.seconds !== null || !row.members.every(([id]) => explained.has(id)),
  );
  const covered = new Set(queued.flatMap((row) => row.members.map(([id]) => id)));
  return [...queued, ...found.filter((row) => row.kind !== "actor" || !covered.has(row.members[0][0]))]
    .filter((row) => isOfChosenJob(row.job_id) && matchesSearch(row.kind, row.name, row.members.flat(), row.cause))
    .sort((one, other) => Boolean(other.is_deadlock) - Boolean(one.is_deadlock));
}

export const countOf = (rows) => sum(rows.map((row) => row.count));
const reason = ({ cause, fix }) => [prose(sentence(cause)), fix && h("span.fix", prose(fix))];

/** Named actors that wait alike share a row. Those that the user searches for are named first. */
function namesOf({ members, count }) {
  const named = [...new Set([...members.filter((member) => matchesSearch(member)), ...members])].slice(0, MOST_NAMED);
  const rest = count > named.length && faint(` and ${number(count - named.length)} more`);
  return [named.map(([id, name], at) => [at > 0 && ", ", linkTo("actor", id, name)]), rest];
}

function nameOf({ kind, name, count, members }) {
  const view = kind === "placement group" ? "group" : "actor";
  return [members.length === 1 ? linkTo(view, members[0][0], name) : name, count > 1 && faint(` × ${number(count)}`)];
}

function subject(row) {
  const hasNames = row.kind === "actor" && row.members.length > 1 && row.members[0][1];
  return [faint(`${row.kind} `), hasNames ? namesOf(row) : nameOf(row), row.is_deadlock && [" ", badge("DEADLOCK")]];
}

const COLUMNS = {
  What: subject,
  Job: (row) => whose(row.job_id),
  Priority: (row) => row.priority || null,
  For: (row) => row.seconds !== null && `${row.isLowerBound ? "≥ " : ""}${duration(row.seconds)}`,
  Why: reason,
};

export function waitingSection(rows) {
  const silent = feed("waits").data?.silent;
  const gap = silent > 0 && h("span.alarm", `No answer from ${counted(silent, "caller")}: stopped, or holding the GIL. Waiting calls may be missing.`);
  const keyOf = (row) => [row.kind, row.name, row.job_id, row.members[0]?.[0]].join();
  return (rows.length > 0 || gap) && section("Waiting", gap || faint(number(countOf(rows))), rows.length > 0 && table(COLUMNS, rows, keyOf));
}

export function doingNow(id) {
  const draw = ({ subject, cause, fix }) => h("p.card.sentence", reason({ cause: `${subject} ${cause}`, fix }));
  return section("Now", null, from(feed("explanation", { id }), draw));
}
