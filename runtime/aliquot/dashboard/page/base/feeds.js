// A feed is one of the server's views, kept up to date for as long as the page draws something from it.

import { pulse, runtimeKey } from "./pulse.js";
import { redraw } from "./redraw.js";
import { queryString } from "./route.js";
import { get, Refusal } from "./server.js";

const MOST_KEPT = 100; // Those that are no longer drawn are all that is left once the runtime has ended.
const RETRY_SECONDS = 1;

const feeds = new Map(); // Used longest ago first.
let used = new Set();
let usedBefore = new Set();
let runtime = null;

/**
 * Returns `{data, error}`, of which either or both may be missing.
 * With `once`, it is read one time. With `merge(old, new)`, it is read on from its data's `cursor`.
 */
export function feed(name, parameters = {}, options = {}) {
  const key = `${name}?${queryString(parameters)}`;
  const slot = `${name}?${queryString({ ...parameters, text: "", skip: "" })}`;
  const found = feeds.get(key) ?? { name, parameters, slot, dueAt: 0, ...options };
  if (!feeds.delete(key) && pulse.condition === "live") {
    // While the user types, the last results stay until the next have come.
    found.data = [...usedBefore].find((other) => other.slot === slot)?.data;
  }
  feeds.set(key, found);
  used.add(found);
  return found;
}

/** The newest row that any search of this kind has given, even one that is no longer drawn. */
export function rememberedRow(name, isWanted) {
  return [...feeds.values()].reverse().flatMap((each) => (each.name === name && each.data?.rows) || []).find(isWanted);
}

/** Once the runtime no longer answers, the latest reading of a list is the best, even one of fewer rows. */
export function latestLike(found) {
  if (pulse.condition === "live") return found;
  const listOf = ({ name, parameters }) => `${name}?${queryString({ ...parameters, most: "" })}`;
  const alike = [...feeds.values()].filter((each) => each.readAt && listOf(each) === listOf(found));
  const latest = alike.sort((one, other) => other.readAt - one.readAt)[0] ?? found;
  used.delete(found);
  used.add(latest);
  return latest;
}

/** When the oldest part of what has been drawn was read. One that is read once gives its own time. */
export const oldestReading = () => Math.min(...[...used].filter((each) => each.readAt && !each.once).map((each) => each.readAt));

export function pollingOnlyThoseUsedBy(draw) {
  if (runtime !== runtimeKey()) [feeds, used].forEach((each) => each.clear());
  [runtime, usedBefore, used] = [runtimeKey(), used, new Set()];
  const drawn = draw();
  for (const key of [...feeds.keys()].slice(0, -MOST_KEPT)) if (!used.has(feeds.get(key))) feeds.delete(key);
  for (const each of used) if (isDue(each)) read(each);
  return drawn;
}

function isDue(feed) {
  const isWorthAsking = pulse.condition === "live" || !(feed.data || feed.error);
  return isWorthAsking && !feed.isReading && !document.hidden && performance.now() >= feed.dueAt;
}

async function read(feed) {
  let seconds = RETRY_SECONDS;
  feed.isReading = true;
  try {
    const answer = await get(`view/${feed.name}?${queryString({ ...feed.parameters, after: feed.data?.cursor })}`);
    feed.data = feed.merge && feed.data ? feed.merge(feed.data, answer.data) : answer.data;
    [feed.error, feed.readAt, seconds] = [null, answer.read_at, feed.once ? Infinity : answer.fresh_seconds];
  } catch (error) {
    feed.error = error instanceof Refusal ? error.message : "The dashboard's server did not answer.";
    if (!feed.readAt) feed.data = undefined;
  }
  Object.assign(feed, { isReading: false, dueAt: performance.now() + seconds * 1000 });
  redraw();
}
