// Views describe the page with `h`, and `patch` changes only what differs. So a refresh keeps
// focus, selection and typed text, and a string can only ever become a text node.

const SVG = "http://www.w3.org/2000/svg";
const described = new WeakMap();

/**
 * Props are attributes, but for `key` (identity among siblings), `on…` (handlers), `style` (an
 * object) and `spec` (data for a custom element). A child that is null or false holds its place.
 */
export function h(tag, props, ...children) {
  return { tag, props: props ?? {}, children };
}

export function patch(parent, ...content) {
  const old = new Map([...parent.childNodes].map((node, at) => [keyOf(node) ?? at, node]));
  const nodes = content.flat(Infinity).map((child, at) => {
    const key = child?.props?.key ?? at;
    const node = reuse(old.get(key), child) ?? create(parent, child);
    old.delete(key);
    update(node, child);
    return node;
  });
  // Removing comes first, so that what stays need not move: a node that moves loses focus.
  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  nodes.forEach((node, at) => {
    if (parent.childNodes[at] !== node) parent.insertBefore(node, parent.childNodes[at] ?? null);
  });
}

const keyOf = (node) => described.get(node)?.props.key;

function reuse(node, child) {
  return node && described.get(node)?.tag === child?.tag ? node : null;
}

function create(parent, child) {
  if (!child?.tag) return document.createTextNode("");
  const isDrawing = child.tag === "svg" || parent.namespaceURI === SVG;
  return isDrawing ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

function update(node, child) {
  if (!child?.tag) {
    const text = child === false ? "" : String(child ?? "");
    if (node.data !== text) node.data = text;
    return;
  }
  const before = described.get(node)?.props ?? {};
  for (const name of Object.keys({ ...before, ...child.props })) {
    if (name !== "key" && before[name] !== child.props[name]) set(node, name, child.props[name]);
  }
  described.set(node, child);
  if (!child.props.spec) patch(node, child.children);
}

function set(node, name, value) {
  if (name.startsWith("on") || name === "spec") {
    node[name] = value ?? null;
  } else if (name === "style") {
    // The security policy forbids the attribute.
    for (const property of [...node.style]) node.style.removeProperty(property);
    for (const entry of Object.entries(value ?? {})) node.style.setProperty(...entry);
  } else if (value === false || value == null) {
    node.removeAttribute(name);
  } else {
    node.setAttribute(name, value === true ? "" : value);
  }
}
