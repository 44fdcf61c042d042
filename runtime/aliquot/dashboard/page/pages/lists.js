// The tabs that list one kind of thing, a page of rows at a time.

import { h } from "../base/dom.js";
import { feed, latestLike } from "../base/feeds.js";
import { counted } from "../base/format.js";
import { route } from "../base/route.js";
import { actorTable } from "../parts/actors.js";
import { failedJobs, failureList, newestFirst } from "../parts/failures.js";
import { groupTable } from "../parts/groups.js";
import { jobTable, shownJobs } from "../parts/jobs.js";
import { empty, from, nothing, pager, section } from "../parts/layout.js";
import { metricTable } from "../parts/metrics.js";
import { matchesNode, nodeTable } from "../parts/nodes.js";
import { search } from "../parts/searches.js";

const PAGE_ROWS = 100;

const skipped = () => Number(route().skip) || 0;
const searched = (kind) => latestLike(search(kind, { most: PAGE_ROWS, skip: skipped() }));
const paged = (rows) => ({ rows: rows.slice(skipped(), skipped() + PAGE_ROWS), matching: rows.length });

/** `select` gives `{rows, matching}` for the source's data. */
function listPage(title, source, draw, select = (data) => data) {
  const { rows, matching } = source.data ? select(source.data) : {};
  function list() {
    if (rows.length === 0) return matching > 0 ? empty("The list ends before this page.") : nothing(title.toLowerCase());
    const isPartial = !skipped() && rows.length < Math.min(matching, PAGE_ROWS);
    return [draw(rows), isPartial && h("p.faint", `Only ${counted(rows.length, "row")} had been read when the runtime last answered.`)];
  }
  return section(title, matching > 0 && pager(matching, PAGE_ROWS), from(source, list));
}

function withFailedJobs({ rows, matching }) {
  const jobs = failedJobs();
  return { rows: newestFirst([...rows, ...(skipped() ? [] : jobs)]), matching: matching + jobs.length };
}

export const LIST_PAGES = {
  failures: () => listPage("Failures", searched("failures"), failureList, withFailedJobs),
  jobs: () => listPage("Jobs", feed("jobs"), jobTable, () => paged(shownJobs())),
  actors: () => listPage("Actors", searched("actors"), actorTable),
  groups: () => listPage("Placement groups", searched("groups"), groupTable),
  nodes: () => listPage("Nodes", feed("status"), nodeTable, (status) => paged([...status.nodes, ...status.lost_nodes].filter(matchesNode))),
  metrics: () => listPage("Metrics", searched("metrics"), metricTable),
};
