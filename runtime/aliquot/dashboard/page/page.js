// Draws the whole page from what is known, whenever that changes.
// `base/` has the machinery, `parts/` draws one kind of thing each, and `pages/` puts the parts together.

import { h, patch } from "./base/dom.js";
import { pollingOnlyThoseUsedBy } from "./base/feeds.js";
import { startPulse, pulse } from "./base/pulse.js";
import { onChange } from "./base/redraw.js";
import { route } from "./base/route.js";
import { actorPage } from "./pages/actor.js";
import { groupPage } from "./pages/group.js";
import { jobPage } from "./pages/job.js";
import { LIST_PAGES } from "./pages/lists.js";
import { nodePage } from "./pages/node.js";
import { overviewPage } from "./pages/overview.js";
import { header } from "./parts/header.js";
import { notices } from "./parts/notices.js";

const PAGES = new Map(Object.entries({ ...LIST_PAGES, actor: actorPage, group: groupPage, job: jobPage, node: nodePage }));

function draw() {
  const { view, id } = route();
  const page = PAGES.get(view) ?? overviewPage;
  const isOld = pulse.condition !== "live";
  const hasFacts = pulse.runtime !== null && pulse.condition !== "refused";
  function body() {
    const [top, main] = [header(hasFacts), hasFacts && h("main", { key: `${view} ${id}`, class: isOld && "old" }, page(id))];
    return [top, notices(), main];
  }
  patch(document.body, pollingOnlyThoseUsedBy(body));
  const heading = document.querySelector("main h1")?.textContent;
  document.title = [isOld && hasFacts && "Not live", heading, "aliquot"].filter(Boolean).join(" · ");
}

onChange(draw);
startPulse();
draw();
