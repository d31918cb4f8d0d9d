// The list of models, with its search and its order.

import { call } from "./api.js";
import { button, element, heading, link, patch, table } from "./dom.js";
import { count, percent, when, words } from "./format.js";
import { showModel } from "./model.js";
import { latestNews, marks, modelLink, progressBar } from "./versions.js";

const content = document.querySelector("#models-view .content");
const PAGE = 100;
const STATUS_ORDER = ["pending", "deployed", "inactive", "trained", "failed", "cancelled", "torndown"];
// What each column sorts by, and the direction of the first click. A missing value always comes last.
const SORTS = {
  Model: [(model) => model.id, 1],
  Status: [(model) => STATUS_ORDER.indexOf(model.status), 1],
  "Held-out accuracy": [(model) => accuracies.get(model.id), -1],
  Submitted: [(model) => positions.get(model.id), -1],
};
const collator = new Intl.Collator("en", { numeric: true });
let [models, positions, accuracies, measured] = [[], new Map(), new Map(), ""];
let [sort, direction, shown] = ["Submitted", -1, PAGE];

/** Returns the seconds until it should be shown again. */
export async function showModels(id, signal) {
  if (id) return showModel(content, id, signal);
  models = await call("api/v1/models?timings=false", undefined, signal);
  positions = new Map(models.map((model, index) => [model.id, index]));
  // Reading every model's figures is slow, and they change only together with a status.
  const statuses = String(models.map(({ id, status }) => id + status));
  if (statuses !== measured) {
    const sorted = await call("api/v1/models?timings=false&sort=held_out_accuracy", undefined, signal);
    [accuracies, measured] = [new Map(sorted.map((model) => [model.id, model.held_out_accuracy])), statuses];
  }
  draw();
  return models.some(({ status }) => status === "pending") ? 2 : 5;
}

/** The search is kept in the address, so that Back returns to it. */
const query = () => new URLSearchParams(location.hash.split("?")[1]).get("search") ?? "";

function draw() {
  const search = Object.assign(element("input"), { type: "search", placeholder: "Search", ariaLabel: "Search", value: query() });
  search.oninput = ({ target }) => {
    history.replaceState(null, "", target.value ? `#models?${new URLSearchParams({ search: target.value })}` : "#models");
    draw();
  };
  const found = models.filter(matches(query())).sort(order);
  const columns = [
    ["Model", "model", (model) => element("span", "", modelLink(model.id), element("small", "", [model.description, ...model.tags].filter(Boolean).join(" · ")))],
    ["Status", "status marks", (model) => element("span", "", ...marks(model))],
    ["Arena", "status", (model) => model.arena],
    ["Latest", "prose", (model) => latestNews(model) && element("span", "progress", progressBar(model), element("span", "brief", latestNews(model)))],
    ["Held-out accuracy", "", (model) => percent(accuracies.get(model.id))],
    ["Submitted", "", (model) => when(model.created_at)],
  ].map(([name, ...rest]) => [name, ...rest, SORTS[name] && { direction: name === sort ? direction : 0, choose: () => sortBy(name) }]);
  const nothing = models.length ? [`No model matches “${query()}”.`] : ["There are no models yet. ", link("Start a fine-tune.", "#new")];
  patch(content, [
    heading("Models", "Every version, and how it stands.", [models.length > 0 && search]),
    found.length ? table(columns, found.slice(0, shown), { keyOf: (model) => model.id }) : element("p", "empty", ...nothing),
    found.length > shown && button(`Show more (${count(found.length - shown)} left)`, () => ((shown += PAGE), draw())),
  ]);
}

/** A model matches if each word of the search is in something that its row shows. */
function matches(search) {
  const wanted = search.toLowerCase().split(/\s+/);
  return (model) => {
    const text = [model.id, words(model.status), model.description, model.tags, model.alias, model.arena, latestNews(model)].join(" ").toLowerCase();
    return wanted.every((word) => text.includes(word));
  };
}

function order(one, other) {
  const [a, b] = [one, other].map(SORTS[sort][0]);
  const difference = a == null || b == null ? (a == null) - (b == null) : direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
  return difference || positions.get(other.id) - positions.get(one.id);
}

function sortBy(name) {
  [sort, direction] = [name, name === sort ? -direction : SORTS[name][1]];
  draw();
}
