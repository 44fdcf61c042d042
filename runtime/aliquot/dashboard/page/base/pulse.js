// Whether what the page shows is current. It is asked every second, whatever else is slow or rare.

import { redraw } from "./redraw.js";
import { get } from "./server.js";

const EVERY_MS = 1000;
const LATE_MS = 2500;

export const pulse = {
  // "live"; "silent" or "ended", of the runtime; "unreachable" or "refused", of the server.
  condition: "unknown",
  runtime: null,
  now: 0, // The head's time at its last answer, so ages stand still while it gives none.
  seen_at: null,
  missed_at: null,
  ends_with_runtime: false,
  replaced: null, // The runtime that was shown before this one, until the user has read of that.
};

export const runtimeKey = () => JSON.stringify(pulse.runtime);

function note(news) {
  const isNew = pulse.runtime && news.runtime && JSON.stringify(news.runtime) !== runtimeKey();
  if (isNew) pulse.replaced = { runtime: pulse.runtime, seen_at: pulse.seen_at };
  Object.assign(pulse, news, { runtime: news.runtime ?? pulse.runtime, now: news.now ?? news.seen_at ?? pulse.now });
  redraw();
}

async function beat() {
  const late = setTimeout(() => ["live", "unknown"].includes(pulse.condition) && note({ condition: "silent" }), LATE_MS);
  try {
    note(await get("pulse"));
  } catch (error) {
    if (error.status === 401) note({ condition: "refused" });
    else if (error.name !== "TimeoutError" && pulse.condition !== "ended") {
      note({ condition: "unreachable", missed_at: pulse.missed_at ?? Date.now() / 1000 });
    }
  } finally {
    clearTimeout(late);
  }
}

const whenVisible = () =>
  document.hidden && new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));

export async function startPulse() {
  for (;;) {
    await whenVisible();
    await beat();
    await new Promise((resolve) => setTimeout(resolve, EVERY_MS));
  }
}
