// Describes elements, and changes the document in place to match, so that focus, selection and scrolling stay.
// Strings only ever become text nodes or attribute values, so a user's text is never read as markup.

const SVG = "http://www.w3.org/2000/svg";
const OVERRIDES = /[\u202d\u202e]/g; // One in a name would also reverse the page's own words after it.
const drawn = new WeakMap(); // The description that each element was last given.

/** `h("td.faint", {title}, ...children)`. A `key` names an element among its siblings. False children are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const hasAttributes = children[0]?.constructor === Object && !("tag" in children[0]);
  const { key, ...attributes } = hasAttributes ? children.shift() : {};
  attributes.class = [...classes, attributes.class].flat().filter(Boolean).join(" ") || null;
  return { tag, key: `${selector} ${key ?? ""}`, attributes, children };
}

export function patch(parent, descriptions) {
  const wanted = descriptions.flat(Infinity).filter((each) => each || each === 0);
  const spare = new Map();
  for (const node of parent.childNodes) {
    const key = drawn.get(node)?.key;
    if (!spare.has(key)) spare.set(key, []);
    spare.get(key).push(node);
  }
  const nodes = wanted.map((each) => spare.get(each.key)?.shift() ?? create(each, parent));
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const [position, node] of nodes.entries()) {
    if (node === next) next = node.nextSibling;
    else if (node.parentNode) move(node, next);
    else parent.insertBefore(node, next);
    if (node instanceof Text) updateText(node, String(wanted[position]).replace(OVERRIDES, spelledOut));
    else updateElement(node, wanted[position]);
  }
}

const spelledOut = (character) => `\\u${character.charCodeAt(0).toString(16)}`;

function create({ tag }, parent) {
  if (tag === undefined) return new Text();
  return tag === "svg" || parent.namespaceURI === SVG ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

/** A browser drops the focus and the selection inside a node that moves. */
function move(node, next) {
  const focused = document.activeElement;
  const { anchorNode, anchorOffset, focusNode, focusOffset } = getSelection();
  node.parentNode.insertBefore(node, next);
  if (node.contains(focused)) focused.focus({ preventScroll: true });
  if (anchorNode && [anchorNode, focusNode, focused].some((each) => node.contains(each))) {
    getSelection().setBaseAndExtent(anchorNode, anchorOffset, focusNode, focusOffset);
  }
}

/** Only the characters that differ are replaced, which keeps a selection of the others. */
function updateText(node, text) {
  const old = node.data;
  if (old === text) return;
  const shorter = Math.min(old.length, text.length);
  let [start, end] = [0, 0];
  while (start < shorter && old[start] === text[start]) start++;
  while (start + end < shorter && old.at(-1 - end) === text.at(-1 - end)) end++;
  const fresh = text.slice(start, text.length - end);
  node.insertData(old.length - end, fresh);
  node.deleteData(start, old.length - end - start);
}

/** An attribute is set only when its description changes, so that what the user has opened stays open. */
function updateElement(element, description) {
  const old = drawn.get(element)?.attributes ?? {};
  const { value, followsEnd, ...attributes } = description.attributes;
  drawn.set(element, description);
  for (const name of Object.keys({ ...old, ...attributes })) {
    if (attributes[name] !== old[name] && name !== "value" && name !== "followsEnd") set(element, name, attributes[name]);
  }
  const wasAtEnd = followsEnd && element.scrollHeight - element.scrollTop - element.clientHeight < 8;
  patch(element, description.children);
  if (value !== undefined && element.value !== value) element.value = value;
  if (wasAtEnd && !getSelection().toString()) element.scrollTop = element.scrollHeight;
}

function set(element, name, value) {
  if (name.startsWith("on")) element[name] = value ?? null;
  else if (name === "style") element.style.cssText = value ?? ""; // The content policy forbids the attribute.
  else if (value === undefined || value === null || value === false) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : value);
}
