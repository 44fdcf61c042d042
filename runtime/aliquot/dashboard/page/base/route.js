// What is shown lives in the address, so that any page can be shared: ?view=actor&id=…&job=…&q=…#TOKEN

import { h } from "./dom.js";
import { redraw } from "./redraw.js";

let current = read();

/** The token comes after the #, which a browser never sends. It then leaves the address bar. */
function read() {
  if (location.hash) {
    sessionStorage.setItem("token", location.hash.slice(1));
    history.replaceState(null, "", location.pathname + location.search);
  }
  return { view: "", id: "", job: "", q: "", skip: "", ...Object.fromEntries(new URLSearchParams(location.search)) };
}

export const route = () => current;
export const token = () => sessionStorage.getItem("token") ?? "";
export const queryString = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value)).toString();
export const sharableLink = () => `${location.origin}${location.pathname}${location.search}#${token()}`;

function addressOf(changes) {
  const query = queryString({ ...current, skip: "", ...changes });
  return location.pathname + (query && `?${query}`);
}

export function go(changes, { replace = false } = {}) {
  const isNewPage = ["view", "id"].some((field) => field in changes && changes[field] !== current[field]);
  history[replace ? "replaceState" : "pushState"](null, "", addressOf(changes));
  if (isNewPage) scrollTo(0, 0);
  follow();
}

/** Its address has the token, so that it also opens in a new tab, or for whoever it is sent to. */
export function link(changes, attributes, ...children) {
  function onclick(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    go(changes);
  }
  return h("a", { href: `${addressOf(changes)}#${token()}`, onclick, ...attributes }, ...children);
}

/** To the page of one actor, group, job or node. */
export const linkTo = (view, id, ...children) => link({ view, id, q: "" }, {}, ...children);

const words = () => current.q.toLowerCase().split(/\s+/).filter(Boolean);
export const isSearching = () => words().length > 0;

export function matchesSearch(...texts) {
  const text = isSearching() ? texts.flat().filter(Boolean).join(" ").toLowerCase() : "";
  return words().every((word) => text.includes(word));
}

function follow() {
  current = read();
  redraw();
}

addEventListener("popstate", follow);
addEventListener("hashchange", follow);
