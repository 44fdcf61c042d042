// Users' names reach the page only as text nodes and properties, never as markup.

const POLL_MS = 1000;
const MOST_GPUS_IN_FULL = 32;

const byId = (id) => document.getElementById(id);
const openNodes = new Set();
const drawn = new Map();
let state = null;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child !== null && child !== false));
  return made;
}

const span = (className, ...children) => element("span", { className }, ...children);
const div = (className, ...children) => element("div", { className }, ...children);
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 4 });
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const gib = (bytes) => Number((bytes / 2 ** 30).toFixed(1));
const joined = (parts, between = " · ") => parts.filter(Boolean).join(between);
const amounts = (resources) => joined(Object.entries(resources).map(([name, n]) => `${number(n)} ${name}`), ", ");
const duration = (seconds) => (seconds < 120 ? `${Math.floor(seconds)} s` : `${Math.floor(seconds / 60)} min`);
const searched = () => byId("search").value.trim().toLowerCase();
const matches = (text) => text.toLowerCase().includes(searched());

/** Redraw a part only when it has changed, so that selections, tooltips and scrolling survive. */
function draw(id, ...children) {
  const fresh = div("", ...children);
  if (drawn.get(id) === fresh.outerHTML) return;
  drawn.set(id, fresh.outerHTML);
  const scrolled = byId(id).querySelector(".rows")?.scrollTop ?? 0;
  byId(id).replaceChildren(...fresh.childNodes);
  byId(id).querySelector(".rows")?.scrollTo(0, scrolled);
}

function shareView(share, node) {
  const place = share.group && `${share.group}[${share.bundle}]`;
  const label = joined([`${share.share} ${share.name ?? "idle"}`, place]);
  const title = joined(
    [
      share.name === null ? `${share.share} reserved, and idle` : `${share.share} for ${share.name} (${share.kind})`,
      share.group && `group ${share.group}, bundle ${share.bundle}`,
      share.pid && `pid ${share.pid}`,
      share.memory_used !== null && `${gib(share.memory_used)} GiB`,
    ],
    "\n",
  );
  const classes = ["share", share.kind, share.over_share && "over", !matches(`${title} ${node.name}`) && "unmatched"];
  const view = element("span", { className: joined(classes, " "), title }, label);
  view.style.width = `${share.share * 100}%`;
  return view;
}

function marksOn(gpu) {
  const over = gpu.shares.filter((share) => share.over_share);
  return [
    ...over.map((share) => `${share.name} uses ${gib(share.memory_used)} GiB, over its share of ${share.share}`),
    ...gpu.others.map(
      (other) =>
        `pid ${other.pid} uses ${gib(other.memory_used)} GiB, and ` +
        (other.ours ? "holds no share" : "was not started by aliquot"),
    ),
  ];
}

function gpuViews(gpu, node) {
  const load = joined([
    gpu.memory_total !== null && `${gib(gpu.memory_used)} / ${gib(gpu.memory_total)} GiB`,
    gpu.utilization !== null && `${gpu.utilization}%`,
  ]);
  const title = joined([`GPU ${gpu.id}`, gpu.model, `${gpu.free} free`]);
  return [
    element("span", { className: "gpu-id faint", title }, `GPU ${gpu.id}`),
    element("div", { className: "bar", title }, gpu.shares.map((share) => shareView(share, node))),
    span("load faint", load || `${gpu.free} free`),
    ...marksOn(gpu).map((mark) => span("marks alarm", mark)),
  ];
}

function nodeView(node, many) {
  const tile = many && !openNodes.has(node.node_id);
  const used = (name) => `${number((node.total[name] ?? 0) - (node.available[name] ?? 0))} / ${node.total[name] ?? 0}`;
  const facts = joined([node.head && "head", node.gpus[0]?.model, `${used("CPU")} CPUs`]);
  const marked = !node.answered || node.gpus.some((gpu) => marksOn(gpu).length);
  const view = div(
    joined(["node card", tile ? "tile" : "open", marked && "marked"], " "),
    div(
      "node-title",
      element("strong", { title: node.name }, node.name),
      !node.answered && span("alarm", "no answer"),
      !tile && span("faint", facts),
    ),
    node.gpus.length > 0 && div("gpus", node.gpus.flatMap((gpu) => gpuViews(gpu, node))),
    tile && node.gpus.length === 0 && span("faint", `${used("CPU")} CPUs`),
  );
  view.dataset.node = node.node_id;
  if (many) Object.assign(view, { tabIndex: 0, role: "button", ariaExpanded: String(!tile) });
  return view;
}

function table(title, headings, rows, total = rows.length) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell ?? "")));
  const shown = rows.map((cells) => row("td", cells)).filter((view) => matches(view.textContent));
  if (shown.length === 0) return [];
  const part = shown.length < total && span("faint", ` ${number(shown.length)} of ${number(total)}`);
  return [element("h2", {}, title, part), div("rows card", element("table", {}, row("th", headings), shown))];
}

const stateView = (name) => span(["ALIVE", "CREATED"].includes(name) ? "" : "pending", name.toLowerCase().replace("_", " "));

function waitingRow(row) {
  const what = [span("faint", `${row.kind} `), span("pending", row.name), row.count > 1 && ` × ${number(row.count)}`];
  return [what, row.seconds === null ? "" : duration(row.seconds), [`${row.cause}. `, span("faint", row.fix)]];
}

function actorRow(actor, names) {
  const group = names.get(actor.placement_group_id);
  return [
    actor.name || span("faint", actor.actor_id),
    actor.class_name,
    [stateView(actor.state), actor.num_restarts > 0 && span("faint", `, ${counted(actor.num_restarts, "restart")}`)],
    names.get(actor.node_id),
    joined(Object.entries(actor.gpus).map(([id, share]) => `${share} of GPU ${id}`), ", "),
    group && `${group}${actor.bundles.length ? `[${actor.bundles}]` : ""}`,
    actor.pid || "",
  ];
}

function groupRow(group, names) {
  const kinds = new Map();
  const places = new Map();
  for (const bundle of group.bundles) {
    const kind = amounts(bundle.unit_resources);
    kinds.set(kind, (kinds.get(kind) ?? 0) + 1);
    if (bundle.node_id) places.set(bundle.node_id, new Set([...(places.get(bundle.node_id) ?? []), ...bundle.gpu_ids]));
  }
  return [
    names.get(group.placement_group_id),
    stateView(group.state),
    group.strategy,
    joined([...kinds].map(([kind, count]) => `${count} × ${kind}`), "; "),
    joined([...places].map(([id, gpus]) => joined([names.get(id), gpus.size && `GPU ${[...gpus].join(", ")}`], " ")), "; "),
  ];
}

function scalingViews({ requests, autoscaler }) {
  const bundles = (request) => request.bundles.map((each) => `${each.count} × ${amounts(each.resources)}`).join("; ");
  const lines = [
    ...requests.map((each) => `Job ${each.job_id} requests ${bundles(each)}${each.additive ? ", on top of its work" : ""}.`),
    ...(autoscaler?.reasons ?? []),
    autoscaler?.draining.length && `Draining ${counted(autoscaler.draining.length, "idle node")}.`,
  ].filter(Boolean);
  if (lines.length === 0) return [];
  return [element("h2", {}, "Scaling"), element("ul", { className: "plan card" }, lines.map((line) => element("li", {}, line)))];
}

function render() {
  if (state === null) return;
  const { nodes, groups, actors, counts } = state;
  const gpus = nodes.flatMap((node) => node.gpus);
  const total = (kind) => sum(Object.values(counts[kind]));
  const many = gpus.length > MOST_GPUS_IN_FULL || nodes.length > MOST_GPUS_IN_FULL / 4;
  const names = new Map([
    ...nodes.map((node) => [node.node_id, node.name]),
    ...groups.map((group) => [group.placement_group_id, group.name || group.placement_group_id]),
  ]);
  const free = `${number(sum(gpus.map((gpu) => gpu.free)))} of ${counted(gpus.length, "GPU")} free`;
  draw("summary", joined([counted(nodes.length, "node"), free, counted(total("actors"), "actor"), `${number(total("waiting"))} waiting`]));
  byId("nodes").classList.toggle("many", many);
  draw("nodes", nodes.map((node) => nodeView(node, many)));
  draw("waiting", table("Waiting", ["What", "For", "Why"], state.waiting.map(waitingRow)));
  draw("scaling", scalingViews(state));
  const actorHeadings = ["Name", "Class", "State", "Node", "GPUs", "Group", "Pid"];
  draw("actors", table("Actors", actorHeadings, actors.map((actor) => actorRow(actor, names)), total("actors")));
  const groupHeadings = ["Name", "State", "Strategy", "Bundles", "Where"];
  draw("groups", table("Placement groups", groupHeadings, groups.map((group) => groupRow(group, names)), total("groups")));
}

/** The token comes after the #, which a browser never sends. It then leaves the address bar. */
function token() {
  if (location.hash) {
    sessionStorage.setItem("token", location.hash.slice(1));
    history.replaceState(null, "", location.pathname);
  }
  return sessionStorage.getItem("token");
}

/** Update `state`, or return what is wrong. */
async function refresh() {
  try {
    const response = await fetch("state", { headers: { Authorization: `Bearer ${token()}` } });
    if (response.status === 401) return "This page needs its token. Open the whole link that aliquot printed.";
    if (!response.ok) return await response.text();
    state = await response.json();
    return "";
  } catch {
    return "`aliquot dashboard` does not answer. It may have been stopped.";
  }
}

async function poll() {
  try {
    if (document.hidden) return;
    const trouble = await refresh();
    Object.assign(byId("notice"), { textContent: trouble, hidden: !trouble });
    Object.assign(document.querySelector("main"), { className: trouble && "stale", hidden: state === null });
    render();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

function toggleNode(event) {
  const id = event.target.closest(".many .node")?.dataset.node;
  if (id === undefined || (event.type === "keydown" && event.key !== "Enter")) return;
  if (!openNodes.delete(id)) openNodes.add(id);
  render();
  document.querySelector(`[data-node="${CSS.escape(id)}"]`).focus();
}

byId("nodes").addEventListener("click", toggleNode);
byId("nodes").addEventListener("keydown", toggleNode);
byId("search").addEventListener("input", render);
poll();
