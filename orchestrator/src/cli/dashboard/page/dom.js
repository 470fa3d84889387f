// Builds elements, and brings the page into line with them. Everything from a job enters as text, never as markup.

export function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children.flat().filter(Boolean));
  return made;
}

export function withAttributes(made, attributes) {
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

export const titled = (made, title) => withAttributes(made, { title });

export function drawing(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  made.append(...children.flat().filter(Boolean));
  return withAttributes(made, attributes);
}

// Says which of its siblings an element is, from one update to the next.
export const keyed = (key, made) => Object.assign(made, { key });

// A node with no key is told by its tag and its first class. Equal ones are told apart by their order.
function byKey(nodes) {
  const counts = new Map();
  const entry = (node) => {
    const key = `${node.nodeName} ${node.key ?? node.classList?.[0]}`;
    counts.set(key, (counts.get(key) ?? 0) + 1);
    return [`${counts.get(key)} ${key}`, node];
  };
  return new Map([...nodes].map(entry));
}

// Only the part that differs is replaced, which keeps a selection in the rest.
function updateText(node, text) {
  const old = node.data;
  const shorter = Math.min(old.length, text.length);
  let [start, end] = [0, 0];
  while (start < shorter && old[start] === text[start]) start++;
  while (start + end < shorter && old.at(-1 - end) === text.at(-1 - end)) end++;
  if (old === text) return;
  // Inserting first lets a selection that spans the old part span the new one.
  node.insertData(start, text.slice(start, text.length - end));
  node.deleteData(text.length - end, old.length - start - end);
}

function update(node, wanted) {
  if (node instanceof Text) return updateText(node, wanted.data);
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) === value) continue;
    // The content security policy refuses a style that is set as an attribute.
    if (name === "style") node.style.cssText = value;
    else node.setAttribute(name, value);
  }
  updateChildren(node, wanted.childNodes);
}

// Nodes that stay are changed in place, so they keep their selection, their scroll position and the focus.
export function updateChildren(parent, children) {
  const [old, wanted] = [byKey(parent.childNodes), byKey(children)];
  for (const [key, node] of old) {
    if (!wanted.has(key)) node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = old.get(key) ?? child;
    if (node !== child) update(node, child);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}
