// One job: its status, what has failed or waits in it, its output as it comes, and what it has made.

import { h } from "../base/dom.js";
import { feed } from "../base/feeds.js";
import { moment } from "../base/format.js";
import { pulse } from "../base/pulse.js";
import { actorTable } from "../parts/actors.js";
import { latestFailures } from "../parts/failures.js";
import { groupTable } from "../parts/groups.js";
import { findJob, runTime } from "../parts/jobs.js";
import { empty, facts, from, title } from "../parts/layout.js";
import { metricTable } from "../parts/metrics.js";
import { outputSection } from "../parts/output.js";
import { preview } from "../parts/searches.js";
import { waitingRows, waitingSection } from "../parts/waiting.js";

/** Only the head's own server has the log of a submitted job, which includes what its driver prints. */
function output(job) {
  if (job.is_submitted && pulse.ends_with_runtime) return outputSection({ submission: job.id });
  const driver = job.is_submitted ? "`aliquot job logs` has the driver's too." : "The driver prints to its own terminal.";
  return outputSection({ jobs: job.job_ids.join() }, `Of its workers. ${driver}`);
}

export const jobPage = (id) =>
  from(feed("jobs"), () => {
    const job = findJob(id);
    if (!job) return empty(`This runtime has no job ${id}, or has forgotten it.`);
    return [
      title("Job", job.name, job.status),
      facts({
        Command: h("code", job.entrypoint),
        Started: moment(job.started_at),
        Ended: job.ended_at && moment(job.ended_at),
        Ran: runTime(job),
        "Driver's pid": job.pid,
        Id: h("code", job.id),
      }),
      latestFailures().section,
      waitingSection(waitingRows()),
      output(job),
      preview("Metrics", "metrics", metricTable),
      preview("Actors", "actors", actorTable),
      preview("Placement groups", "groups", groupTable),
    ];
  });
