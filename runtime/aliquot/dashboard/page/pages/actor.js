// One actor: what it is doing or why it died, its stack, its output and its metrics.

import { h } from "../base/dom.js";
import { feed, rememberedRow } from "../base/feeds.js";
import { amounts, joined, moment, precedence, sentence, shares, withoutColours } from "../base/format.js";
import { actorName, actorState, groupOf, nodeOf } from "../parts/actors.js";
import { failureList } from "../parts/failures.js";
import { memoryOf } from "../parts/gpus.js";
import { jobLink } from "../parts/jobs.js";
import { empty, facts, from, section, title } from "../parts/layout.js";
import { metricTable } from "../parts/metrics.js";
import { outputOf, outputSection } from "../parts/output.js";
import { stackSection } from "../parts/stacks.js";
import { doingNow } from "../parts/waiting.js";

function gpuMemory(actor) {
  if (Object.keys(actor.gpus).length === 0) return null;
  const node = feed("status").data?.nodes.find((each) => each.node_id === actor.node_id);
  const own = node?.gpus.flatMap((gpu) => gpu.shares.filter((share) => share.actor_id === actor.actor_id)) ?? [];
  const text = joined(own.map((share) => joined([memoryOf(share), share.capped && "capped"], ", ")), "; ");
  return text && h("span", { class: own.some((share) => share.over_share) && "alarm" }, text);
}

function actorFacts(actor) {
  const { num_restarts: restarts, max_restarts: most } = actor;
  return facts({
    Class: actor.class_name,
    Job: jobLink(actor.job_id),
    Node: nodeOf(actor),
    Pid: actor.pid,
    "Asks for": amounts(actor.required_resources),
    Holds: shares(actor.gpus),
    "GPU memory": gpuMemory(actor),
    Group: groupOf(actor),
    Restarts: most !== 0 && joined([String(restarts - actor.preemptions), most > 0 && most], " of "),
    Priority: precedence(actor),
    Lifetime: actor.is_detached && "detached",
    Started: actor.started_at && moment(actor.started_at),
    Id: h("code", actor.actor_id),
  });
}

export function actorPage(id) {
  const [found, failures, metrics] = ["actors", "failures", "metrics"].map((kind) => feed(kind, { id }));
  const actor = found.data ? found.data.rows.find((row) => row.actor_id === id) : rememberedRow("actors", (row) => row.actor_id === id);
  const failure = failures.data ? failures.data.rows.find((row) => row.id === id) : rememberedRow("failures", (row) => row.id === id);
  const isDead = actor?.state === "DEAD";
  const hasOutput = Boolean(actor) && outputOf({ actor: id }).data?.lines.length > 0;
  const wasFatal = failure && (!actor || actor.has_failed);
  const death = failure && section(wasFatal ? "Cause of death" : "Last failure", null, failureList([failure], !hasOutput));
  if (!actor) return death || from(found, () => empty(`This runtime has no actor ${id}, or has forgotten it.`));
  const ending = isDead && !wasFatal && sentence(withoutColours(actor.death_cause).replace(/^.*? died: /, ""));
  return [
    title("Actor", actorName(actor), actorState(actor)),
    actorFacts(actor),
    ending && section("Cause of death", null, h("p.card.sentence", ending)),
    !isDead && doingNow(id),
    death,
    !isDead && actor.started_at && actor.pid && stackSection(actor),
    outputSection({ actor: id }),
    metrics.data?.rows.length > 0 && section("Metrics", null, metricTable(metrics.data.rows)),
  ];
}
