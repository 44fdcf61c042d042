// The bar at the top: the tabs, the choice of job, the search box, and whether the page is live.

import { h } from "../base/dom.js";
import { pulse } from "../base/pulse.js";
import { go, link, route } from "../base/route.js";
import { allJobs } from "./jobs.js";

// Each tab's view, its label, and the view of one of its things.
const TABS = [
  ["", "Overview"],
  ["failures", "Failures"],
  ["jobs", "Jobs", "job"],
  ["actors", "Actors", "actor"],
  ["groups", "Groups", "group"],
  ["nodes", "Nodes", "node"],
  ["metrics", "Metrics"],
];
const CONDITIONS = { live: "Live", silent: "Stale", ended: "Ended", unreachable: "Offline", refused: "Locked", unknown: "Connecting" };

const conditionName = () => CONDITIONS[pulse.condition === "unreachable" && pulse.ends_with_runtime ? "ended" : pulse.condition];

/** Narrowing makes no sense on the page of one thing, so it leads from there to the overview. */
const narrow = (changes, options) => go({ ...(route().id && { view: "", id: "" }), ...changes }, options);

function tab([view, label, single]) {
  const isCurrent = [view, single].includes(route().view);
  return link({ view, id: "" }, { key: view, "aria-current": isCurrent && "page" }, label);
}

function jobPicker() {
  const [jobs, picked] = [allJobs(), route().job];
  const option = (id, label) => h("option", { key: id, value: id }, label);
  return h(
    "select",
    { "aria-label": "Job", value: picked, onchange: (event) => narrow({ job: event.target.value }) },
    option("", "All jobs"),
    jobs.map((job) => option(job.id, job.status === "RUNNING" ? job.name : `${job.name} (${job.status.toLowerCase()})`)),
    picked && !jobs.some((job) => job.id === picked) && option(picked, `${picked} (unknown)`),
  );
}

function searchBox() {
  const oninput = (event) => narrow({ q: event.target.value }, { replace: !route().id });
  return h("input", { type: "search", placeholder: "Find a name, id or pid", "aria-label": "Find", value: route().q, oninput });
}

export const header = (hasFacts) =>
  h(
    "header",
    link({ view: "", id: "", q: "", job: "" }, { class: "brand" }, h("i"), "aliquot"),
    hasFacts && h("nav", TABS.map(tab)),
    hasFacts && h("div.filters", jobPicker(), searchBox()),
    h("span.pulse", { class: pulse.condition, role: "status" }, conditionName()),
  );
