// Says, above everything else, when what follows is not the present state of the runtime that the user had open.

import { h } from "../base/dom.js";
import { oldestReading } from "../base/feeds.js";
import { clock } from "../base/format.js";
import { pulse } from "../base/pulse.js";
import { redraw } from "../base/redraw.js";

const EXACT_SECONDS = 5;

/** The end is noticed only by asking, so if nobody was looking, only its bounds are known. */
function endTime() {
  const { seen_at: seen, missed_at: missed } = pulse;
  return missed - seen < EXACT_SECONDS ? `at ${clock(missed)}` : `between ${clock(seen)} and ${clock(missed)}`;
}

/** A part that was out of sight, or is costly, was last read well before the runtime last answered. */
function age() {
  const [oldest, seen] = [oldestReading(), pulse.seen_at];
  return seen - oldest < EXACT_SECONDS ? `it is the state at ${clock(seen)}` : `it was read between ${clock(oldest)} and ${clock(seen)}`;
}

function trouble() {
  const { condition, seen_at: seen } = pulse;
  if (condition === "refused") return ["This page needs its token.", "Open the whole link that aliquot printed."];
  if (["live", "unknown"].includes(condition)) return null;
  if (!seen) return [condition === "ended" ? "No runtime is running." : "The runtime does not answer.", "This page keeps trying."];
  const old = `What follows is old: ${age()}.`;
  if (condition === "silent") {
    return [`No answer since ${clock(seen)}.`, `The runtime is frozen or overloaded, or the connection has stalled. ${old}`];
  }
  if (condition === "ended") return [`Ended ${endTime()}.`, `The runtime is gone. ${old}`];
  if (pulse.ends_with_runtime) {
    return [`Ended ${endTime()}.`, `The runtime that served this page is gone, unless only the connection to it is. ${old}`];
  }
  return [`Out of reach since ${clock(seen)}.`, `The dashboard command has stopped, or the connection is down. The runtime may still be running. ${old}`];
}

function change() {
  const { runtime, replaced } = pulse;
  if (!replaced) return null;
  if (runtime.cluster && runtime.cluster === replaced.runtime.cluster) {
    return [`The head was restarted at ${clock(runtime.started_at)}.`, "Work on the other nodes goes on, but earlier failures, output and history are gone."];
  }
  const before = `The one that this page showed before was last seen at ${clock(replaced.seen_at)}.`;
  return [`This is a new runtime, started at ${clock(runtime.started_at)}.`, before];
}

function dismiss() {
  pulse.replaced = null;
  redraw();
}

/** Call after the rest of the page has been described. */
export function notices() {
  const notice = (tone, words, ...more) =>
    words && h("div.notice", { key: tone, class: tone, role: "alert" }, h("p", h("strong", words[0]), ` ${words[1]}`), more);
  return h(
    "div.notices",
    notice(pulse.condition === "silent" ? "waiting" : "bad", trouble()),
    notice("news", change(), h("button", { onclick: dismiss }, "Dismiss")),
  );
}
