// One placement group: why it waits, where its bundles are, and its actors.

import { h } from "../base/dom.js";
import { feed, rememberedRow } from "../base/feeds.js";
import { amounts, precedence } from "../base/format.js";
import { linkTo } from "../base/route.js";
import { actorsWithin } from "../parts/actors.js";
import { groupName } from "../parts/groups.js";
import { jobLink } from "../parts/jobs.js";
import { empty, facts, faint, from, section, table, title } from "../parts/layout.js";
import { doingNow } from "../parts/waiting.js";

const BUNDLE_COLUMNS = {
  Bundle: (bundle) => String(bundle.index),
  Reserves: (bundle) => amounts(bundle.unit_resources) || faint("removed"),
  Node: (bundle) => (bundle.node_id ? linkTo("node", bundle.node_id, bundle.node_name) : faint("none")),
  GPUs: (bundle) => bundle.gpu_ids.join(", "),
};

export function groupPage(id) {
  const found = feed("groups", { id });
  const group = found.data ? found.data.rows.find((row) => row.placement_group_id === id) : rememberedRow("groups", (row) => row.placement_group_id === id);
  if (!group) return from(found, () => empty(`This runtime has no placement group ${id}, or has forgotten it.`));
  const bundles = group.bundles.map((bundle, index) => ({ ...bundle, index }));
  return [
    title("Placement group", groupName(group), group.state),
    facts({
      Job: jobLink(group.creator_job_id),
      Strategy: group.strategy,
      Priority: precedence(group),
      Lifetime: group.is_detached && "detached",
      Id: h("code", id),
    }),
    !["CREATED", "REMOVED"].includes(group.state) && doingNow(id),
    section("Bundles", null, table(BUNDLE_COLUMNS, bundles, (bundle) => bundle.index)),
    actorsWithin({ group: id }),
  ];
}
