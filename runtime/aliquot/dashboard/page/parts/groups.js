// The table of placement groups.

import { amounts, joined, precedence } from "../base/format.js";
import { linkTo } from "../base/route.js";
import { whose } from "./jobs.js";
import { badge, table } from "./layout.js";

const MOST_NODES_NAMED = 4;

export const groupName = (group) => group.name || group.placement_group_id;

function bundleKinds({ bundles }) {
  const counts = new Map();
  for (const kind of bundles.map((bundle) => amounts(bundle.unit_resources)).filter(Boolean)) {
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
  }
  return joined([...counts].map(([kind, count]) => `${count} × ${kind}`), "; ");
}

function places({ bundles }) {
  const nodes = [...new Map(bundles.filter((bundle) => bundle.node_id).map((bundle) => [bundle.node_id, bundle.node_name]))];
  if (nodes.length > MOST_NODES_NAMED) return `${nodes.length} nodes`;
  return nodes.length > 0 && nodes.map(([id, name], at) => [at > 0 && ", ", linkTo("node", id, name)]);
}

const COLUMNS = {
  Name: (group) => linkTo("group", group.placement_group_id, groupName(group)),
  State: (group) => badge(group.state),
  Job: (group) => whose(group.creator_job_id),
  Strategy: (group) => group.strategy,
  Priority: precedence,
  Bundles: bundleKinds,
  Where: places,
};

export const groupTable = (groups) => table(COLUMNS, groups, (group) => group.placement_group_id);
