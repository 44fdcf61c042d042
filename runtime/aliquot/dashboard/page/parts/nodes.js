// Nodes: the map of their GPUs, which gives less detail the more there are, and their table.

import { h } from "../base/dom.js";
import { amount, bytes, clock, counted, gpuName, joined, number, sentence, sum } from "../base/format.js";
import { isSearching, link, linkTo, matchesSearch } from "../base/route.js";
import { smallHistory } from "./gpu_history.js";
import { bar, briefLoadOf, faultList, faultsOf, loadOf, matchesShare } from "./gpus.js";
import { badge, faint, table } from "./layout.js";

const MOST_GPUS_IN_ROWS = 32;
const MOST_NODES_IN_CARDS = 8;
const MOST_TILES = 256;
const MOST_LOST_IN_MAP = 4;

export const isGone = (node) => "death" in node;
export const freeOf = (node) => (node.draining ? 0 : sum(node.gpus.map((gpu) => gpu.free)));

export function nodeState(node) {
  if (isGone(node)) return node.lost_at ? "LOST" : "DRAINED";
  if (!node.answered) return "NO_ANSWER";
  if (node.draining) return "DRAINING";
  return node.gpus.some((gpu) => gpu.failure) ? "GPU_FAILED" : "ALIVE";
}

export function inUse(node, resource) {
  const total = node.total?.[resource];
  return total > 0 && `${amount(resource, total - (node.available[resource] ?? 0))} of ${amount(resource, total)}`;
}

export const drainOf = ({ draining, drain_deadline: deadline }) =>
  draining && joined([sentence(draining), deadline && `Work that is still there at ${clock(deadline)} is ended.`], " ");

const isWide = (node) => node.gpus.length > MOST_GPUS_IN_ROWS / 2;

export const storeOf = ({ object_store: store }) =>
  store && joined([`${bytes(store.used)} of ${bytes(store.capacity)}`, store.spilled > 0 && `${bytes(store.spilled)} spilled`], ", ");

const isTroubled = (node) => nodeState(node) !== "ALIVE" || node.gpus.some((gpu) => faultsOf(gpu).length > 0);

export const matchesNode = (node) =>
  !isSearching() ||
  matchesSearch(node.name, node.node_id, node.address, nodeState(node), Object.values(node.labels), node.gpus[0]?.model) ||
  node.gpus.some((gpu) => gpu.shares?.some((share) => matchesShare(share, node)));

const gpuRow = (node) => (gpu, position) =>
  h("div.gpu", { key: gpu.id }, h("span.gpu-id", gpuName(gpu.id)), bar(gpu, node), h("span.load", loadOf(gpu)), smallHistory(node, position));

const gpuCell = (node) => (gpu) =>
  h("div.gpu", { key: gpu.id }, h("span.gpu-id", gpuName(gpu.id)), h("span.load", { title: loadOf(gpu) }, briefLoadOf(gpu)), bar(gpu, node));

function card(node, inRows) {
  const state = nodeState(node);
  const cpus = inUse(node, "CPU");
  const heading = h(
    "div.node-title",
    h("h3", linkTo("node", node.node_id, node.name)),
    state !== "ALIVE" && badge(state),
    faint(joined([node.head && "head", node.gpus[0]?.model, cpus && `${cpus} CPUs`])),
  );
  if (isGone(node)) {
    const fate = `Lost at ${clock(node.lost_at)}${node.gpus.length ? `, with ${counted(node.gpus.length, "GPU")}` : ""}. ${sentence(node.death)}`;
    return h("div.card.node.lost", { key: node.node_id }, heading, h("p.faint", fate));
  }
  const gpus = h("div", { class: inRows ? "gpu-rows" : "gpu-cells" }, node.gpus.map((inRows ? gpuRow : gpuCell)(node)));
  const drain = node.draining && h("p.faint", drainOf(node));
  return h("div.card.node", { key: node.node_id, class: isWide(node) && "wide" }, heading, drain, node.gpus.length > 0 && gpus, faultList(node.gpus));
}

function gauge(gpu, node) {
  if (isGone(node) || gpu.failure) return h("span.failed");
  const shares = gpu.shares.filter((share) => matchesShare(share, node));
  const height = (isReserved) => `height: ${sum(shares.filter((each) => (each.kind === "reserved") === isReserved).map((each) => each.share)) * 100}%`;
  return h("span", h("i.reserved", { style: height(true) }), h("i", { class: faultsOf(gpu).length ? "over" : "actor", style: height(false) }));
}

function tile(node) {
  const state = nodeState(node);
  const room = node.gpus.length ? `${number(freeOf(node))} free` : `${inUse(node, "CPU") || "no"} CPUs`;
  return link(
    { view: "node", id: node.node_id, q: "" },
    { key: node.node_id, class: ["card tile", isTroubled(node) && "marked"], title: node.name },
    h("span.node-title", h("strong", node.name), state === "ALIVE" ? faint(room) : badge(state)),
    node.gpus.length > 0 && h("span.gauges", node.gpus.map((gpu) => gauge(gpu, node))),
  );
}

export const nodesInMap = (status) =>
  [...status.nodes, ...status.lost_nodes.filter((node) => node.lost_at).slice(0, MOST_LOST_IN_MAP)].filter(matchesNode);

export function nodeMap(nodes) {
  const living = nodes.filter((node) => !isGone(node));
  if (living.length <= MOST_NODES_IN_CARDS) {
    const [narrow, wide] = [nodes.filter((node) => !isWide(node)), nodes.filter(isWide)];
    const inRows = sum(living.filter((node) => !isWide(node)).map((node) => node.gpus.length)) <= MOST_GPUS_IN_ROWS;
    return h("div.cards", narrow.map((node) => card(node, inRows)), wide.map((node) => card(node, false)));
  }
  const shown = [...nodes.filter(isTroubled), ...nodes.filter((node) => !isTroubled(node))].slice(0, MOST_TILES);
  const rest = nodes.length > shown.length && h("p", link({ view: "nodes" }, {}, `See all ${number(nodes.length)} nodes`));
  return [h("div.tiles", shown.map(tile)), rest];
}

const COLUMNS = {
  Name: (node) => [linkTo("node", node.node_id, node.name), node.head && faint(" head")],
  State: (node) => badge(nodeState(node)),
  Address: (node) => node.address,
  GPUs: (node) => (isGone(node) ? node.gpus.length || null : inUse(node, "GPU")),
  Model: (node) => joined([...new Set(node.gpus.map((gpu) => gpu.model))], ", "),
  CPUs: (node) => inUse(node, "CPU"),
  Objects: storeOf,
  Why: (node) => (isGone(node) ? sentence(node.death) : drainOf(node)),
};

export const nodeTable = (nodes) => table(COLUMNS, nodes, (node) => node.node_id);
