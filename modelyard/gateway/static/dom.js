// Strings reach the page only as text nodes. The gateway's content policy forbids any other way.

import { words } from "./format.js";

const isShown = (child) => child != null && child !== false;

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(isShown));
  return node;
}

export function link(text, href) {
  return Object.assign(element("a", "link", text), { href }, /^http/.test(href) && { target: "_blank", rel: "noreferrer" });
}

export function button(label, handler, className = "") {
  return keyed(label, Object.assign(element("button", className, label), { type: "button", onclick: reporting(handler) }));
}

export const badge = (status) => element("span", `badge ${status}`, words(status));

/** A box that stands out. Its `tone` is "error", "warning" or "". */
export const callout = (tone, ...children) => element("div", `callout ${tone}`, ...children);

export const folded = (summary, ...children) => element("details", "", element("summary", "", summary), ...children);

/** The top of a view. `title` and `subtitle` are each a text or a list of children. */
export function heading(title, subtitle, controls = []) {
  const text = element("div", "", element("h1", "", ...[title].flat()), element("p", "", ...[subtitle].flat()));
  return element("div", "heading", text, element("div", "controls actions", ...controls));
}

export function panel({ heading, controls = [] }, ...children) {
  const top = heading && element("header", "", element("h2", "", heading), element("div", "controls actions", ...controls));
  return keyed(heading ?? "", element("div", "panel", top, ...children));
}

/** Each figure is [label, value, note, class]. Those with no value are left out. */
export function figures(all, className = "") {
  const figure = ([label, value, note, kind]) => element("div", kind || "", element("dt", "", label), element("dd", "", value, note && element("small", "", note)));
  const known = all.filter((each) => each && each[1] != null);
  return known.length > 0 && element("dl", className, ...known.map(figure));
}

/**
 * Each column is [heading, class, a function from a row to its cell]. Empty columns are left out.
 * A column that sorts the table also has {direction, choose}, where the direction is 1, -1, or 0 if another one does.
 */
export function table(columns, rows, { classOf = () => "", keyOf } = {}) {
  const values = rows.map((row) => columns.map(([, , cell]) => cell(row)));
  const used = [...columns.keys()].filter((index) => values.some((cells) => cells[index] != null));
  const top = ([heading, kind, , sort]) =>
    Object.assign(element("th", kind, sort ? button(heading, sort.choose, "sort") : heading), { ariaSort: ["descending", null, "ascending"][sort?.direction + 1] });
  const cell = ([heading, kind], value) => {
    const node = element("td", value == null ? `${kind} missing` : kind, value ?? "–");
    node.dataset.label = heading;
    return node;
  };
  const line = (row, at) => keyed(keyOf?.(row) ?? "", element("tr", classOf(row), ...used.map((index) => cell(columns[index], values[at][index]))));
  const head = element("thead", "", element("tr", "", ...used.map((index) => top(columns[index]))));
  return Object.assign(element("div", "board", element("table", "", head, element("tbody", "", ...rows.map(line)))), { tabIndex: 0 });
}

/** Give a node a name by which `patch` tells it from its siblings. */
export function keyed(key, node) {
  if (key) node.dataset.key = key;
  return node;
}

/** Mark a node that looks after its own content. `patch` replaces it only when its key changes. */
export function unpatched(key, node) {
  node.dataset.unpatched = "";
  return keyed(key, node);
}

/**
 * Make a node's children equal to new ones by changing only what differs. The nodes that stay keep their focus,
 * scroll position, selection and typed text, which replacing them would lose at every refresh.
 */
export function patch(parent, children) {
  const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0]}`;
  const spare = Map.groupBy(parent.childNodes, kindOf);
  const nodes = children.filter(isShown).map((fresh) => update(spare.get(kindOf(fresh))?.shift(), fresh));
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(node, fresh) {
  if (!node) return fresh;
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
  } else if (!("unpatched" in node.dataset)) {
    for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of fresh.attributes) {
      if (node.getAttribute(name) === value) continue;
      if (name === "style") node.style.cssText = value; // the content policy forbids setting the attribute
      else node.setAttribute(name, value);
    }
    node.onclick = fresh.onclick;
    patch(node, [...fresh.childNodes]);
  }
  return node;
}

/** Ask for the current view to be refreshed at once. */
export const redraw = () => void dispatchEvent(new Event("redraw"));

/** Fill a select with [value, label] pairs. If the chosen one is gone, it stays selected and this returns false. */
export function offer(select, choices, chosen = select.value) {
  const isGone = Boolean(chosen) && !choices.some(([value]) => value === chosen);
  const all = isGone ? [[chosen, `${chosen} (unavailable)`], ...choices] : choices;
  if (String(all) !== String([...select.options].map(({ value, text }) => [value, text]))) {
    select.replaceChildren(...all.map(([value, label]) => new Option(label, value)));
  }
  if (chosen) select.value = chosen;
  select.disabled = all.length === 0;
  return all.length > 0 && !isGone;
}

/** Put a view's current selection into the URL, without drawing the view again. */
export function address(view, name) {
  if (!location.hash || location.hash.split("/")[0] === `#${view}`) {
    history.replaceState(null, "", name ? `#${view}/${encodeURIComponent(name)}` : `#${view}`);
  }
}

const problem = document.querySelector("#problem");
problem.querySelector("button").addEventListener("click", () => (problem.hidden = true));

/** Wrap an event handler so that its failure is shown. */
export function reporting(handler) {
  return async (...args) => {
    problem.hidden = true;
    try {
      await handler(...args);
    } catch (error) {
      if (error.name === "AbortError") return;
      problem.querySelector("p").textContent = error.message;
      problem.hidden = false;
    }
  };
}
