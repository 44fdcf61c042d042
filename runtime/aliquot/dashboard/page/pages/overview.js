// The page to leave open: what is wrong first, then the GPUs, then the beginning of each list.

import { h } from "../base/dom.js";
import { feed } from "../base/feeds.js";
import { amounts, clock, counted, joined, number, sum } from "../base/format.js";
import { isSearching, link, route } from "../base/route.js";
import { actorTable } from "../parts/actors.js";
import { latestFailures } from "../parts/failures.js";
import { legend } from "../parts/gpus.js";
import { groupTable } from "../parts/groups.js";
import { jobName, jobTable, shownJobs } from "../parts/jobs.js";
import { empty, from, section, seeAll } from "../parts/layout.js";
import { metricTable } from "../parts/metrics.js";
import { freeOf, nodeMap, nodesInMap, nodeState } from "../parts/nodes.js";
import { preview } from "../parts/searches.js";
import { countOf, waitingRows, waitingSection } from "../parts/waiting.js";

const MOST_JOBS = 10;

function figure(view, label, value, note, tone) {
  const content = [h("span.label", label), h("strong", value), h("span.faint", note)];
  const attributes = { key: label, class: ["card figure", tone] };
  return view ? link({ view }, attributes, content) : h("div", attributes, content);
}

function figures(status, failures, waiting) {
  const { nodes, counts } = status;
  const gpus = nodes.flatMap((node) => node.gpus);
  const failedGpus = gpus.filter((gpu) => gpu.failure).length;
  const [alive, actors] = [counts.actors.ALIVE ?? 0, sum(Object.values(counts.actors))];
  const states = [...nodes, ...status.lost_nodes].map(nodeState);
  const inState = (state, word) => states.includes(state) && `${states.filter((each) => each === state).length} ${word}`;
  const nodeTrouble = joined([inState("LOST", "lost"), inState("NO_ANSWER", "silent")], ", ");
  const isDeadlocked = waiting.some((row) => row.is_deadlock);
  const restarted = status.head.restarts > 0 && `head restarted at ${clock(status.head.started_at)}`;
  const ofAll = route().job && "in all jobs";
  return h(
    "div.figures",
    figure("failures", "Failures", failures ?? "–", "", failures && "bad"),
    figure("", "Waiting", number(countOf(waiting)), isDeadlocked && "deadlock", isDeadlocked ? "bad" : waiting.length && "waiting"),
    figure("nodes", "GPUs free", number(sum(nodes.map(freeOf))), joined([`of ${gpus.length}`, failedGpus && `${failedGpus} failed`], ", "), failedGpus && "bad"),
    figure("actors", "Actors", number(alive), joined([actors > alive && `${actors - alive} to start`, ofAll], ", ")),
    figure("nodes", "Nodes", number(nodes.length), joined([nodeTrouble, inState("DRAINING", "draining"), restarted], ", "), nodeTrouble && "bad"),
  );
}

function scalingSection({ requests, autoscaler }) {
  const bundles = (request) => request.bundles.map((each) => `${each.count} × ${amounts(each.resources)}`).join("; ");
  const lines = [
    ...requests.map((each) => `${jobName(each.job_id)} requests ${bundles(each)}${each.additive ? ", on top of its work" : ""}.`),
    ...(autoscaler?.reasons ?? []),
    autoscaler?.draining.length && `Draining ${counted(autoscaler.draining.length, "idle node")}.`,
  ].filter(Boolean);
  return lines.length > 0 && section("Scaling", null, h("ul.card.plan", lines.map((line) => h("li", line))));
}

export function overviewPage() {
  const [failures, waiting, jobs] = [latestFailures(), waitingRows(), shownJobs()];
  const lists = [
    preview("Metrics", "metrics", metricTable),
    preview("Actors", "actors", actorTable),
    preview("Placement groups", "groups", groupTable),
    jobs.length > 0 && section("Jobs", seeAll("jobs", MOST_JOBS, jobs.length), jobTable(jobs.slice(0, MOST_JOBS))),
  ];
  return from(feed("status"), (status) => {
    const nodes = nodesInMap(status);
    const hasGpus = nodes.some((node) => node.gpus.length > 0);
    const map = nodes.length > 0 && section(hasGpus ? "GPUs" : "Nodes", hasGpus && legend(nodes.flatMap((node) => node.gpus)), nodeMap(nodes));
    const found = [failures.section, waitingSection(waiting), map, !isSearching() && scalingSection(status), ...lists];
    if (!isSearching()) return [figures(status, failures.count, waiting), found];
    return found.some(Boolean) ? found : empty(`Nothing matches “${route().q.trim()}”.`);
  });
}
