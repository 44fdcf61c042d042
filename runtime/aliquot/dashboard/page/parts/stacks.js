// An actor's Python stacks. They are taken when its page opens and on request, as taking them interrupts it.

import { h } from "../base/dom.js";
import { feed } from "../base/feeds.js";
import { clock } from "../base/format.js";
import { redraw } from "../base/redraw.js";
import { empty, faint, from, prose, section } from "./layout.js";

let askedAt = Date.now();

function takeAgain() {
  askedAt = Date.now();
  redraw();
}

/** Whoever leaves an actor's page and comes back expects its stack now. */
addEventListener("click", (event) => event.target.closest("a") && (askedAt = Date.now()), { capture: true });

const frameView = ({ file, line, function: name, text, origin }) =>
  h("div", { class: origin !== "program" && "source" }, `  File "${file}", line ${line}, in ${name}`, text && `\n    ${text}`);

const threadView = ({ name, count, frames }) =>
  h("div.thread", h("strong", name, count > 1 && ` and ${count - 1} more`, " (most recent call last):"), frames.map(frameView));

function stacksView({ threads, trouble }) {
  if (threads.length === 0) return empty(prose(trouble ?? "It is running none of the program's code."));
  return [trouble && h("p.alarm", trouble), h("div.terminal", { tabindex: 0 }, threads.map(threadView))];
}

export function stackSection(actor) {
  const stacks = feed("stacks", { id: actor.actor_id, pid: actor.pid, at: askedAt }, { once: true });
  const aside = [faint(stacks.data && `at ${clock(stacks.data.taken_at)}`), h("button", { onclick: takeAgain }, "Take again")];
  return section("Python stack", aside, from(stacks, stacksView));
}
