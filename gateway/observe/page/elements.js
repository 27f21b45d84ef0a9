"use strict";
// Names and engines' output come from outside, so everything enters the page as a text node.

function make(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  element.append(...children.filter((child) => child !== ""));
  return element;
}

// An element with a key stays the same element when others come and go beside it.
function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

function byIdentity(nodes) {
  const seen = new Map();
  return new Map(nodes.map((node) => {
    const kind = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return [`${seen.get(kind)} ${kind}`, node];
  }));
}

// Changes only what differs, so that scrolling, focus, a selection and an open list all survive.
function update(parent, children) {
  const [old, wanted] = [byIdentity([...parent.childNodes]), byIdentity(children)];
  for (const [identity, node] of old) if (!wanted.has(identity)) node.remove();
  let next = parent.firstChild;
  for (const [identity, fresh] of wanted) {
    const node = old.get(identity) ?? fresh;
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (node === fresh) continue;
    if (node.nodeType === Node.TEXT_NODE) {
      if (node.data !== fresh.data) node.data = fresh.data;
    } else {
      if (node.className !== fresh.className) node.className = fresh.className;
      update(node, [...fresh.childNodes]);
    }
  }
}

// On a narrow screen a row becomes a block, in which each figure stands beside its heading.
function table(headings, rows) {
  for (const row of rows.filter((one) => one.cells.length === headings.length)) {
    headings.forEach((heading, at) => { row.cells[at].dataset.label = heading; });
  }
  const head = make("thead", make("tr", ...headings.map((heading) => make("th", heading))));
  return make("table.figures", head, make("tbody", ...rows));
}

const row = (key, cells) => keyed(key, make("tr", ...cells.map((cell) => make("td", cell))));
