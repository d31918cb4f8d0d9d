// A reply's Markdown, as nodes. The gateway parses it into a tree, so no string is ever read as HTML here.

import { call } from "./api.js";
import { element, link } from "./dom.js";

const MAX_CHARACTERS = 50_000; // the most that the gateway parses
const PAUSE_MILLISECONDS = 150;
const SHORT_CELL = 24;
const views = new WeakMap();

/** The node that shows a reply's `content`. It is the same node each time, and catches up with a reply that grows. */
export function markdown(reply) {
  if (!views.has(reply)) views.set(reply, { node: element("div", "text markdown"), parsed: "", isParsing: false });
  const view = views.get(reply);
  if (!view.parsed && reply.content) view.node.replaceChildren(asItIs(reply.content));
  if (!view.isParsing) catchUp(view, reply);
  return view.node;
}

async function catchUp(view, reply) {
  view.isParsing = true;
  while (view.parsed !== reply.content) {
    const [text, began] = [reply.content, performance.now()];
    // If the gateway cannot format it, the text is still worth reading.
    const tree = text.length > MAX_CHARACTERS ? null : await call("api/v1/markdown", { text }).catch(() => null);
    following(view.node, () => view.node.replaceChildren(...(tree?.map(build) ?? [asItIs(text)])));
    view.parsed = text;
    // The longer the gateway takes, the less often a stream asks it.
    await new Promise((resolve) => setTimeout(resolve, Math.max(PAUSE_MILLISECONDS, performance.now() - began)));
  }
  view.isParsing = false;
}

/** Make a change to a node. In a chat, a reader who was at the end of the page stays there. */
export function following(node, change) {
  const page = document.documentElement;
  const wasAtEnd = innerHeight + scrollY > page.scrollHeight - 80;
  change();
  if (wasAtEnd && node.closest("#chat-view:not([hidden])")) scrollTo(0, page.scrollHeight);
}

const asItIs = (text) => element("p", "verbatim", text);

function build(tree) {
  if (typeof tree === "string") return tree;
  const [tag, { href, start, style, class: className }, ...inner] = tree;
  const node = href ? link(null, href) : element(tag, className);
  for (const child of inner) node.append(build(child));
  if (start != null) node.start = start;
  if (style) node.style.cssText = style; // a column's alignment
  if (tag === "td" && node.textContent.length <= SHORT_CELL) node.className = "short";
  return tag === "table" ? Object.assign(element("div", "wide", node), { tabIndex: 0 }) : node;
}
