// Describes elements, and changes the document in place to match, so that focus, selection and scrolling stay.
// Strings only ever become text nodes or attribute values, so a user's text is never read as markup.

const SVG = "http://www.w3.org/2000/svg";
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
    // Moving a node would lose its focus or selection, so the others move around it.
    if (node === next || (node.parentNode && isInUse(node))) next = node.nextSibling;
    else parent.insertBefore(node, next);
    if (node instanceof Text) updateText(node, String(wanted[position]));
    else updateElement(node, wanted[position]);
  }
}

function create({ tag }, parent) {
  if (tag === undefined) return new Text();
  return tag === "svg" || parent.namespaceURI === SVG ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

const isInUse = (node) => node.contains(document.activeElement) || getSelection().containsNode(node, true);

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
