// One GPU as a bar of its shares, and what is wrong on it.

import { h } from "../base/dom.js";
import { bytes, gpuName, joined, number } from "../base/format.js";
import { link, matchesSearch } from "../base/route.js";
import { allJobs, isOfChosenJob, jobName, severalJobsRun } from "./jobs.js";

const placeOf = (share) => share.group && `${share.group}[${share.bundle}]`;

export const matchesShare = (share, node) =>
  isOfChosenJob(share.job_id) && matchesSearch(share.name, share.group, share.pid, share.actor_id, node.name);

export const memoryOf = ({ memory_used: used, budget }) =>
  used === null ? budget && `${bytes(budget)} budget` : joined([bytes(used), budget && bytes(budget)], " of ");

function shareView(share, node) {
  const { name, kind, group, memory_used: used, budget } = share;
  const job = allJobs().length > 1 && jobName(share.job_id);
  const lines = [
    name === null ? `${share.share} reserved, and idle` : `${share.share} for ${name} (${kind})`,
    job,
    group && `group ${group}, bundle ${share.bundle}`,
    share.pid && `pid ${share.pid}`,
    memoryOf(share),
  ];
  const attributes = {
    key: `${share.worker_id} ${share.group_id} ${share.bundle}`,
    class: ["share", kind, share.over_share && "over", !matchesShare(share, node) && "unmatched"],
    style: `width: ${share.share * 100}%`,
    title: joined(lines, "\n"),
  };
  const content = [
    h("span.amount", `${share.share} `),
    name ?? "idle",
    h("small", ` ${joined([placeOf(share), severalJobsRun() && job])}`),
    used !== null && budget > 0 && h("i", { style: `width: ${Math.min(used / budget, 1) * 100}%` }),
  ];
  const [view, id] = share.actor_id ? ["actor", share.actor_id] : ["group", share.group_id];
  return id ? link({ view, id, q: "" }, attributes, content) : h("span", attributes, content);
}

export function bar(gpu, node) {
  const title = joined([gpuName(gpu.id), gpu.model, gpu.failure ?? `${gpu.free} free`]);
  return h("div.bar", { title, class: gpu.failure && "failed" }, gpu.shares.map((share) => shareView(share, node)));
}

export function loadOf(gpu) {
  if (gpu.failure) return "failed";
  const memory = gpu.memory_total && `${bytes(gpu.memory_used)} / ${bytes(gpu.memory_total)}`.replace(/ (\w+) (\/ \S+ \1)$/, " $2");
  return joined([memory, Number.isFinite(gpu.utilization) && `${gpu.utilization}% busy`]) || `${number(gpu.free)} free`;
}

export const briefLoadOf = (gpu) => (gpu.memory_total && !gpu.failure ? `${bytes(gpu.memory_used)} used` : loadOf(gpu));

export const faultsOf = (gpu) =>
  [
    gpu.failure && `${gpuName(gpu.id)} has failed, and gets no work: ${gpu.failure}`,
    ...gpu.shares.filter((share) => share.over_share).map((share) => `${share.name} is over its budget on ${gpuName(gpu.id)}: it uses ${memoryOf(share)}`),
    ...gpu.others.map(
      ({ pid, memory_used: used, ours }) =>
        `pid ${pid} uses ${bytes(used)} of ${gpuName(gpu.id)}, and ${ours ? "holds no share" : "was not started by aliquot"}`,
    ),
  ].filter(Boolean);

export const faultList = (gpus) => gpus.flatMap(faultsOf).map((fault) => h("p.fault", fault));

const KINDS = { actor: "actor", task: "task", reserved: "reserved, idle", kept: "kept or exiting", free: "free" };
const MEASURES = { memory: "memory", utilization: "utilisation" };

export function legend(gpus) {
  const keys = { ...KINDS, ...(gpus.some((gpu) => gpu.memory_total) && MEASURES) };
  return h("span.legend", Object.entries(keys).map(([kind, text]) => h("span", h("i", { class: kind }), text)));
}
