// A logged chat, exactly as it was sent. Logged requests include refused ones, so no field's shape is relied on.

import { element, folded } from "./dom.js";
import { picture } from "./pictures.js";

const ROLES = { system: "System", developer: "System", user: "User", assistant: "Assistant", tool: "Tool result", function: "Tool result" };

export function transcript(messages, tools) {
  const names = list(tools).map((tool) => (tool?.function ?? tool?.custom)?.name ?? tool?.type);
  const offered = names.length > 0 && folded(`Tools offered: ${names.join(", ")}`, element("pre", "", asText(tools)));
  return element("div", "transcript", offered, ...messages.map((each) => message(label(each, messages), each)));
}

/** One message under a label, with its reasoning, its text and pictures, and its calls. */
export function message(label, { role, content, refusal, reasoning_content: reasoning, tool_calls: calls, function_call: call }) {
  const parts = Array.isArray(content) ? content : [content ?? refusal].filter(Boolean);
  return element(
    "div",
    `message ${Object.hasOwn(ROLES, role) ? role : ""}`,
    element("small", "", label),
    element(
      "div",
      "parts",
      Boolean(reasoning) && folded("Reasoning", text(reasoning)),
      ...parts.map(part),
      ...[...list(calls), call].filter(Boolean).map(toolCall),
    ),
  );
}

function label({ role, name, tool_call_id: id }, messages) {
  const called = id && messages.flatMap((each) => list(each.tool_calls)).find((call) => call?.id === id)?.function?.name;
  return [Object.hasOwn(ROLES, role) ? ROLES[role] : asText(role), called || name].filter(Boolean).map(asText).join(": ");
}

function part(part) {
  const url = part?.image_url?.url ?? part?.image_url;
  return typeof url === "string" ? picture(url) : text(part?.text ?? part?.refusal ?? part);
}

function toolCall(call) {
  const { name, arguments: given, input } = call.function ?? call.custom ?? call;
  return element("pre", "call", element("strong", "", asText(name)), `(${asText(given ?? input)})`);
}

const list = (value) => (Array.isArray(value) ? value : []);
const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? ""));
const text = (value) => element("p", "verbatim", asText(value));
