// The table of actors.

import { feed } from "../base/feeds.js";
import { counted, precedence, shares } from "../base/format.js";
import { linkTo, route } from "../base/route.js";
import { whose } from "./jobs.js";
import { badge, faint, pager, section, table } from "./layout.js";

const PAGE_ROWS = 50;

export const actorName = (actor) => actor.name || `${actor.class_name} ${actor.actor_id.slice(-8)}`;
export const actorState = (actor) => (actor.has_failed ? "FAILED" : actor.state);
export const nodeOf = (actor) => actor.node_id && linkTo("node", actor.node_id, actor.node_name);

export const groupOf = ({ placement_group_id: id, group_name: name, bundles }) =>
  id && linkTo("group", id, name, bundles.length > 0 && `[${bundles}]`);

const COLUMNS = {
  Name: (actor) => linkTo("actor", actor.actor_id, actorName(actor)),
  State: (actor) => [badge(actorState(actor)), actor.num_restarts > 0 && faint(` ${counted(actor.num_restarts, "restart")}`)],
  Class: (actor) => actor.class_name,
  Job: (actor) => whose(actor.job_id),
  Node: nodeOf,
  GPUs: (actor) => shares(actor.gpus),
  Group: groupOf,
  Priority: precedence,
  Pid: (actor) => actor.pid,
};

export const actorTable = (actors) => table(COLUMNS, actors, (actor) => actor.actor_id);

/** Those of one node or one group. */
export function actorsWithin(bounds) {
  const { rows, matching } = feed("actors", { ...bounds, most: PAGE_ROWS, skip: route().skip }).data ?? {};
  return matching > 0 && section("Actors", pager(matching, PAGE_ROWS), actorTable(rows));
}
