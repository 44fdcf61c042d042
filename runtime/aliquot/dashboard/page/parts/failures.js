// What died, why, and its last lines.

import { h } from "../base/dom.js";
import { counted, joined, moment, shares, withoutColours } from "../base/format.js";
import { linkTo, matchesSearch } from "../base/route.js";
import { allJobs, isOfChosenJob, jobName, whose } from "./jobs.js";
import { faint, section, seeAll } from "./layout.js";
import { terminal } from "./output.js";
import { search } from "./searches.js";

const MOST_LATEST = 3;
const VIEWS = { actor: "actor", node: "node", job: "job", "placement group": "group" };
const VERBS = { actor: "died", task: "crashed", node: "was lost", job: "failed", GPU: "failed" };

const nameView = ({ kind, id, name }) => (id ? linkTo(VIEWS[kind], id, name) : name);

/** A submitted job's message ends with its last lines. */
function ofJob(job) {
  const [cause, ...lines] = job.message.split("\n");
  const time = job.ended_at ?? job.started_at;
  return { kind: "job", id: job.id, name: job.name, time, cause, lines: lines.map((line) => [1, line]) };
}

export const failedJobs = () =>
  allJobs()
    .filter((job) => job.status === "FAILED" && isOfChosenJob(job.job_ids[0]) && matchesSearch(job.name, job.message))
    .map(ofJob);

export const newestFirst = (failures) => failures.sort((one, other) => other.time - one.time);

function losses({ took, took_counts: counts, objects, gpu_count: gpus }) {
  const ofKind = ([kind, count]) => {
    const named = took.filter((each) => each.kind === kind);
    const names = named.map((each, at) => [at > 0 && ", ", nameView(each), whose(each.job_id) && faint(` (${jobName(each.job_id)})`)]);
    return h("li", { key: kind }, `${counted(count, kind)}: `, names, count > named.length && ` and ${count - named.length} more`);
  };
  const rest = joined([gpus && counted(gpus, "GPU"), objects && `the only copy of ${counted(objects, "object")}`], " and ");
  if (!rest && took.length === 0) return h("p.faint", "Nothing was running there.");
  return [h("p.faint", "It took with it:"), h("ul", Object.entries(counts).map(ofKind), rest && h("li", rest))];
}

function details(failure, isOpen) {
  if (failure.took) return losses(failure);
  if (!failure.lines) return null;
  const lines = failure.lines.map(([stream, text], key) => ({ key, text, is_error: stream === 2 }));
  if (lines.length === 0) return h("p.faint", "It printed nothing.");
  const last = lines.findLast((line) => line.text.trim())?.text ?? "";
  return h("details", { open: isOpen }, h("summary", h("span", "Last lines"), h("code", withoutColours(last))), terminal(lines));
}

function failureView(failure, isOpen) {
  const { kind, times = 1, node_id: node, node_name: nodeName, gpus = {} } = failure;
  const [cause, ...rest] = withoutColours(failure.cause).trimEnd().split("\n");
  const wasPrinted = failure.lines?.some(([, text]) => withoutColours(text) === rest.at(-1));
  const where = [whose(failure.job_id), nodeName && linkTo("node", node, nodeName), shares(gpus), moment(failure.time)];
  return h(
    "article.card.failure",
    { key: `${kind} ${failure.id ?? [failure.job_id, failure.name, kind === "GPU" && node]}` },
    h(
      "div.failure-title",
      h("h3", faint(`${kind} `), nameView(failure), ` ${VERBS[kind]}`, times > 1 && ` ${times} times`),
      h("span.where", where.filter(Boolean).map((each) => h("span", each))),
    ),
    h("p", times > 1 && faint("The last time: "), cause),
    rest.length > 0 && !wasPrinted && h("pre", rest.join("\n")),
    details(failure, isOpen),
  );
}

export const failureList = (failures, isOpen = false) => h("div.stack", failures.map((each) => failureView(each, isOpen)));

export function latestFailures() {
  const { rows = [], matching } = search("failures", { most: MOST_LATEST }).data ?? {};
  const jobs = failedJobs();
  const [shown, count] = [newestFirst([...rows, ...jobs]).slice(0, MOST_LATEST), matching === undefined ? null : matching + jobs.length];
  return { count, section: count > 0 && section("Failures", seeAll("failures", shown.length, count), failureList(shown)) };
}
