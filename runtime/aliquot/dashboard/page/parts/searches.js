// Lists that the runtime searches and cuts short itself, since they can be too long to send.

import { feed } from "../base/feeds.js";
import { route } from "../base/route.js";
import { chosenJobIds } from "./jobs.js";
import { from, section, seeAll } from "./layout.js";

const MOST_ROWS = 10;

export const search = (kind, parameters) => feed(kind, { text: route().q.trim(), jobs: chosenJobIds().join(), ...parameters });

/** The first rows of a search, with a link to the rest; nothing if there are none. */
export function preview(title, view, draw) {
  const found = search(view, { most: MOST_ROWS });
  const { rows, matching } = found.data ?? {};
  return matching > 0 && section(title, seeAll(view, rows.length, matching), from(found, () => draw(rows)));
}
