// What waits and why: in the runtime's queues, for an argument, for a busy actor, or in `get`.

import { h } from "../base/dom.js";
import { feed } from "../base/feeds.js";
import { counted, duration, number, sentence, sum } from "../base/format.js";
import { linkTo, matchesSearch } from "../base/route.js";
import { isOfChosenJob, whose } from "./jobs.js";
import { badge, faint, from, prose, section, table } from "./layout.js";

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

function subject({ kind, name, count, members, is_deadlock: isDeadlock }) {
  const view = kind === "placement group" ? "group" : "actor";
  return [
    faint(`${kind} `),
    members.length === 1 ? linkTo(view, members[0][0], name) : name,
    count > 1 && faint(` × ${number(count)}`),
    isDeadlock && [" ", badge("DEADLOCK")],
  ];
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
