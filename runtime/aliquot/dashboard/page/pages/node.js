// One node: each GPU now and over the last hour, what has failed there, its actors and their output.

import { h } from "../base/dom.js";
import { feed } from "../base/feeds.js";
import { bytes, gpuName, joined, sentence } from "../base/format.js";
import { actorsWithin } from "../parts/actors.js";
import { failureList } from "../parts/failures.js";
import { largeHistory } from "../parts/gpu_history.js";
import { bar, faultList, legend, loadOf, memoryOf } from "../parts/gpus.js";
import { badge, empty, facts, faint, from, section, title } from "../parts/layout.js";
import { drainOf, inUse, isGone, nodeState, storeOf } from "../parts/nodes.js";
import { outputSection } from "../parts/output.js";

const MOST_FAILURES = 5;
const MOST_HOLDERS = 8;

function memoryList(gpu) {
  const holders = gpu.shares.filter((share) => share.worker_id && memoryOf(share));
  const largest = holders.sort((one, other) => other.memory_used - one.memory_used).slice(0, MOST_HOLDERS);
  const holder = (share) =>
    h("li", { key: share.worker_id }, h("span", share.name), h("span", { class: share.over_share ? "alarm" : "faint" }, memoryOf(share)));
  return largest.length > 0 && h("ul.holders", largest.map(holder));
}

function gpuCard(node, gpu, position) {
  const isPresent = !isGone(node);
  const kind = joined([gpu.model, !gpu.memory_total && gpu.size && bytes(gpu.size), isPresent && !gpu.failure && loadOf(gpu)]);
  return h(
    "div.card.node",
    { key: gpu.id },
    h("div.node-title", h("h3", { title: gpu.uuid }, gpuName(gpu.id)), gpu.failure && badge("FAILED"), faint(kind)),
    isPresent && bar(gpu, node),
    largeHistory(node, position),
    isPresent && [memoryList(gpu), faultList([gpu])],
  );
}

function nodeFacts(node) {
  const custom = Object.keys(node.total ?? {}).filter((name) => !/^(CPU|GPU|memory|object_store_memory|node:.*)$/.test(name));
  const labels = Object.entries(node.labels).filter(([key]) => key !== "ray.io/node-id");
  return facts({
    Address: node.address,
    Role: node.head && "head",
    Gone: isGone(node) && !node.lost_at && sentence(node.death),
    Draining: drainOf(node),
    "CPUs granted": inUse(node, "CPU"),
    "GPUs granted": inUse(node, "GPU"),
    "Memory granted": inUse(node, "memory"),
    Objects: storeOf(node),
    Resources: joined(custom.map((name) => `${name}: ${inUse(node, name)}`), ", "),
    Labels: joined(labels.map((pair) => pair.join("=")), ", "),
    Id: h("code", node.node_id),
  });
}

export const nodePage = (id) =>
  from(feed("status"), (status) => {
    const node = [...status.nodes, ...status.lost_nodes].find((each) => each.node_id === id);
    if (!node) return empty(`This runtime has no node ${id}, or has forgotten it.`);
    const failures = feed("failures", { node: id, most: MOST_FAILURES }).data?.rows ?? [];
    const gpus = h("div.cards.charts", node.gpus.map((gpu, position) => gpuCard(node, gpu, position)));
    return [
      title("Node", node.name, nodeState(node)),
      nodeFacts(node),
      failures.length > 0 && section("Failures", null, failureList(failures)),
      node.gpus.length > 0 && section("GPUs", !isGone(node) && legend(node.gpus), gpus),
      actorsWithin({ node: id }),
      outputSection({ node: id }),
    ];
  });
