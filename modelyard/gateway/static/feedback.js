// Thumbs, comments and logged requests, each with a box to correct its reply.

import { call, remove } from "./api.js";
import { button, element, link, offer, reporting } from "./dom.js";

const view = document.querySelector("#feedback-view");
const model = element("select");
const thumb = element("select", "", new Option("Any", ""), new Option("down"), new Option("up"));
const proposed = element("select", "", new Option("All", ""), new Option("Proposals", "true"));
const title = element("div", "", element("h1", "", "Feedback"), element("p", "", "A correction takes its reply's place in training."));
const controls = element("div", "controls", element("label", "", "Model ", model), element("label", "", "Thumb ", thumb), element("label", "", "Show ", proposed));
view.append(element("div", "heading", title, controls), element("div", "content"));
const NONE = "Nothing here. Replies are listed once they get a thumb, and all are if the setting gateway.log_requests_days is given.";

export async function showFeedback() {
  const { data } = await call("v1/models");
  offer(model, [["", "All"], ...data.map(({ id }) => [id, id]).filter(([id]) => !id.includes(":"))]);
  const filters = Object.entries({ model: model.value, thumb: thumb.value, proposed: proposed.value }).filter(([, value]) => value);
  const found = await call(`api/v1/requests?${new URLSearchParams(filters)}`);
  view.querySelector(".content").replaceChildren(...(found.length ? found.map(entry) : [element("p", "empty", proposed.value ? "No correction is waiting." : NONE)]));
}

function entry(request) {
  const path = `api/v1/requests/${request.id}`;
  const change = async (answer) => article.replaceWith(entry(await answer));
  const asked = request.messages.at(-1)?.content;
  const rating = request.thumb && element("span", `badge ${request.thumb}`, `thumb ${request.thumb}`);
  const isCorrected = request.correction != null;
  const box = Object.assign(element("textarea"), { value: request.correction ?? request.reply, ariaLabel: "Correction" });
  const withdraw = isCorrected && button("Withdraw correction", () => change(remove(`${path}/correction`)));
  const form = element("form", "correction", box, element("div", "buttons", element("button", "", "Save correction"), withdraw));
  form.addEventListener("submit", reporting(async (event) => {
    event.preventDefault();
    await change(call(`${path}/correction`, { text: box.value }));
  }));
  const decide = (action) => button(action, () => change(call(`${path}/proposal/${action.toLowerCase()}`, {})));
  const proposal = request.proposal != null && element(
    "div",
    "correction",
    element("strong", "", "Proposed, and not trained on until you accept it:"),
    element("p", "text", request.proposal),
    element("div", "buttons", decide("Accept"), decide("Reject")),
  );
  const article = element(
    "article",
    "reply",
    element("header", "", link(request.model, `#models/${request.model}`), rating, new Date(request.at).toLocaleString()),
    element("p", "question", typeof asked === "string" ? asked : JSON.stringify(asked)),
    element("p", "text", request.reply),
    request.comment && element("blockquote", "", request.comment),
    proposal,
    element("details", "", element("summary", "", "Correct it", element("span", "saved", isCorrected && "Corrected")), form),
  );
  return article;
}

for (const select of [model, thumb, proposed]) select.addEventListener("change", reporting(showFeedback));
