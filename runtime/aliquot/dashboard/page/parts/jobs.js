// Jobs: whose a thing is, which job is picked, and their table.

import { h } from "../base/dom.js";
import { feed } from "../base/feeds.js";
import { clock, duration } from "../base/format.js";
import { pulse } from "../base/pulse.js";
import { linkTo, matchesSearch, route } from "../base/route.js";
import { badge, table } from "./layout.js";

const NO_JOB = "ffffffff";
const indexes = new WeakMap();

export const allJobs = () => feed("jobs").data ?? [];
export const findJob = (id) => allJobs().find((job) => job.id === id) ?? jobOf(id);

function jobOf(jobId) {
  const jobs = allJobs();
  if (!indexes.has(jobs)) indexes.set(jobs, new Map(jobs.flatMap((job) => job.job_ids.map((id) => [id, job]))));
  return indexes.get(jobs).get(jobId);
}

export const jobName = (jobId) => jobOf(jobId)?.name ?? `job ${jobId}`;
export const jobLink = (jobId) => jobId && linkTo("job", jobOf(jobId)?.id ?? jobId, jobName(jobId));

/** Whose a row is. While there has been only one job, that goes without saying. */
export const whose = (jobId) => allJobs().length > 1 && jobLink(jobId);

/** Unfinished jobs are listed first. */
export const severalJobsRun = () => allJobs()[1]?.status === "RUNNING";

/** The job whose page this is, or else the one that is picked; empty for all. */
const chosen = () => (route().view === "job" ? route().id : route().job);
export const chosenJobIds = () => (chosen() ? (findJob(chosen())?.job_ids ?? [NO_JOB]) : []);
export const isOfChosenJob = (jobId) => !chosen() || chosenJobIds().includes(jobId);

export const shownJobs = () =>
  allJobs().filter((job) => isOfChosenJob(job.job_ids[0]) && matchesSearch(job.name, job.job_ids, job.status, job.entrypoint, job.pid));

export function runTime(job) {
  const end = job.ended_at ?? (["PENDING", "RUNNING"].includes(job.status) && pulse.now);
  return end && duration(end - job.started_at);
}

const COLUMNS = {
  Name: (job) => linkTo("job", job.id, job.name),
  Status: (job) => badge(job.status),
  Command: (job) => h("code.command", { title: job.entrypoint }, job.entrypoint),
  Started: (job) => clock(job.started_at),
  Ran: runTime,
};

export const jobTable = (jobs) => table(COLUMNS, jobs, (job) => job.id);
