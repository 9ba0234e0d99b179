// The page is described anew at each update, and only the differences reach the DOM.
// So focus, selection and scrolling survive, and text can only ever become a text node.

const SVG_TAGS = new Set(["svg", "path"]);
const shown = new WeakMap();

/** Describes an element. A `key` tells it from its siblings; children that are null or false are left out. */
export function h(tag, props, ...children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false);
  return { tag, props, children: present.map((child) => (child.tag ? child : String(child))) };
}

/** Makes the children of `parent` what `children` describe. */
export function patch(parent, children) {
  const wanted = identified(children);
  const existing = new Map();
  for (const node of [...parent.childNodes]) {
    const id = shown.get(node)?.id;
    if (wanted.has(id)) existing.set(id, node);
    else node.remove();
  }
  let position = 0;
  for (const [id, child] of wanted) {
    const node = existing.get(id) ?? create(child);
    update(node, child, id);
    const occupant = parent.childNodes[position++] ?? null;
    if (occupant !== node) place(parent, node, occupant);
  }
}

function identified(children) {
  const found = new Map();
  const seen = {};
  for (const child of children) {
    const kind = child.tag ? `${child.tag} ${child.props.key ?? child.props.class}` : "text";
    seen[kind] = (seen[kind] ?? 0) + 1;
    found.set(`${seen[kind]} ${kind}`, child);
  }
  return found;
}

function create({ tag }) {
  if (!tag) return document.createTextNode("");
  return SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

function place(parent, node, before) {
  const focused = document.activeElement;
  parent.insertBefore(node, before);
  if (node.contains(focused)) focused.focus({ preventScroll: true }); // Moving an element blurs it.
}

function update(node, child, id) {
  const before = shown.get(node)?.props ?? {};
  shown.set(node, { id, props: child.props });
  if (!child.tag) {
    if (node.data !== child) node.data = child;
    return;
  }
  for (const name of Object.keys({ ...before, ...child.props })) {
    const value = child.props[name];
    if (name === "key" || value === before[name]) continue;
    if (name.startsWith("on")) node[name] = value;
    else if (name === "value" && child.tag === "input") node.value = value; // Typing overrules the attribute.
    else if (name === "style") Object.assign(node.style, value); // The page's policy forbids the attribute.
    else if (value == null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  patch(node, child.children);
}
