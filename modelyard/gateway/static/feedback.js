// The queues of logged requests and suspect rows, with their search, paging and keys.
// The address is #feedback/QUEUE/MODEL/SEARCH, so that a reload, Back and a link all keep the reader's place.

import { call } from "./api.js";
import { button, element, heading, offer, reporting } from "./dom.js";
import { reviewCard } from "./review.js";

const PAGE = 25;
const ALL_SUSPECTS = 2 ** 31 - 1;
const UNLOGGED = "Replies are listed once they get a thumb, and all are if the setting gateway.log_requests_days is given.";
const isOpen = ({ correction }) => correction == null;
const QUEUES = {
  all: { label: "All", pages: requests({}), empty: `Nothing here. ${UNLOGGED}` },
  down: { label: "Thumbs down", pages: requests({ thumb: "down" }, isOpen), empty: "No thumb down is waiting for a correction." },
  disagreements: {
    label: "Disagreements",
    pages: requests({ disagreed: true }, isOpen),
    empty: "No disagreement is waiting. They are listed while a model is on trial and the setting gateway.log_requests_days is given.",
  },
  proposals: { label: "Proposals", pages: requests({ proposed: true }), empty: "No correction is waiting." },
  suspects: { label: "Suspect rows", pages: suspects, empty: "No row of its dataset looks wrong." },
  up: { label: "Thumbs up", pages: requests({ thumb: "up" }), empty: "No reply has a thumb up." },
};
const KEYS = { "j k": "next, previous", e: "correct", "Ctrl Enter": "save", a: "accept", r: "reject", u: "withdraw", "/": "search" };

const view = document.querySelector("#feedback-view");
const modelChooser = element("select");
const searchBox = Object.assign(element("input"), { type: "search", ariaLabel: "Search", placeholder: "Search", maxLength: 1000 });
const filters = element("form", "controls", element("label", "", "Model ", modelChooser), searchBox);
const tabs = Object.assign(element("div", "queues"), { role: "navigation", ariaLabel: "Queues" });
const cards = element("div", "content");
const status = Object.assign(element("p", "empty"), { role: "status" });
const more = Object.assign(button("Show more", showMore, "more"), { hidden: true });
const top = heading("Feedback", "A correction takes its reply's place in training.", [filters]);
const hints = Object.entries(KEYS).map(([keys, what]) => element("span", "", ...keys.split(" ").map((key) => element("kbd", "", key)), what));
view.append(top, tabs, element("p", "keys", ...hints), cards, status, more);

/** What is listed: its `address`, and the `pages` that are still to come. */
let listing;

export async function showFeedback() {
  if (listing?.address === location.hash && cards.querySelector("textarea")) return; // a correction is being written
  const wanted = place();
  const tab = ([queue, { label }]) =>
    Object.assign(element("a", "", label), { href: addressOf({ ...wanted, queue }), ariaCurrent: queue === wanted.queue ? "true" : null });
  tabs.replaceChildren(...Object.entries(QUEUES).map(tab));
  searchBox.value = wanted.search;
  cards.replaceChildren();
  more.hidden = true;
  const mine = (listing = { address: location.hash, wanted });
  status.textContent = "";
  const choices = await modelChoices(wanted.queue);
  if (listing !== mine) return;
  if (wanted.model && !choices.some(([name]) => name === wanted.model)) choices.push([wanted.model, wanted.model]);
  offer(modelChooser, choices, wanted.model);
  modelChooser.value = wanted.model;
  if (wanted.queue === "suspects" && !/-v\d+$/.test(wanted.model)) {
    status.textContent = "Choose a version of a model, to see the rows of its dataset that are likeliest to be wrong.";
    return;
  }
  status.textContent = wanted.queue === "suspects" ? "Looking for suspect rows. The first time, this can take minutes." : "Loading…";
  mine.pages = QUEUES[wanted.queue].pages(wanted);
  await showMore();
}

function place() {
  const [, queue, model = "", search = ""] = location.hash.split("/").map(decodeURIComponent);
  return { queue: Object.hasOwn(QUEUES, queue) ? queue : "all", model, search };
}

const addressOf = ({ queue, model, search }) => `#feedback/${[queue, model, search].map(encodeURIComponent).join("/")}`.replace(/\/+$/, "");

/** Retired versions are offered too, since their requests are still kept. */
async function modelChoices(queue) {
  const models = (await call("api/v1/models?timings=false")).toReversed();
  const groups = queue === "suspects" ? [] : models.flatMap(({ name, alias, arena }) => [alias && name, arena]).filter(Boolean);
  return [["", queue === "suspects" ? "Choose one" : "All"], ...[...new Set([...groups, ...models.map(({ id }) => id)])].map((name) => [name, name])];
}

async function showMore() {
  const mine = listing;
  await (mine.loading ??= addPage(mine).finally(() => (mine.loading = null)));
}

async function addPage(mine) {
  const { items, hasMore } = await mine.pages().finally(() => listing === mine && (status.textContent = ""));
  if (listing !== mine) return;
  const added = items.map(reviewCard);
  cards.append(...added);
  if (document.activeElement === more) added[0]?.focus();
  more.hidden = !hasMore;
  const { queue, search } = mine.wanted;
  if (!cards.firstChild) status.textContent = search ? `Nothing here has “${search}”.` : QUEUES[queue].empty;
}

// A queue's `pages(wanted)` gives a function that resolves to the next page. After a failure, it tries the same one again.

function requests(conditions, isWanted = () => true) {
  return ({ model, search }) => {
    let before;
    return async () => {
      let [items, hasMore] = [[], true];
      while (hasMore && items.length === 0) {
        const query = Object.entries({ ...conditions, model, search, before, limit: PAGE + 1 }).filter(([, value]) => value);
        const found = await call(`api/v1/requests?${new URLSearchParams(query)}`);
        [items, hasMore, before] = [found.slice(0, PAGE).filter(isWanted), found.length > PAGE, found[PAGE - 1]?.id];
      }
      return { items, hasMore };
    };
  };
}

/** The list is fetched once, since each correction changes which rows are suspect. */
function suspects({ model, search }) {
  let left;
  const isFound = ({ text, label, likelier }) => [text, label, likelier].some((each) => each.toLowerCase().includes(search.toLowerCase()));
  const asItem = (suspect) => ({ id: suspect.id, messages: [{ role: "user", content: suspect.text }], reply: suspect.label, suspect });
  return async () => {
    left ??= (await call(`api/v1/models/${encodeURIComponent(model)}/suspects?limit=${ALL_SUSPECTS}`)).filter(isFound);
    return { items: left.splice(0, PAGE).map(asItem), hasMore: left.length > 0 };
  };
}

const currentCard = () => document.activeElement?.closest(".review");

async function move(direction) {
  const from = currentCard();
  if (from && from === cards.lastChild && direction === "next" && !more.hidden) await showMore();
  const to = from ? from[`${direction}Sibling`] : [...cards.children].find((card) => card.getBoundingClientRect().bottom > 0);
  to?.focus({ preventScroll: true });
  to?.scrollIntoView({ block: "nearest" });
}

function applyFilters(event) {
  event.preventDefault();
  const address = addressOf({ ...place(), model: modelChooser.value, search: searchBox.value.trim() });
  if (address === location.hash) reporting(showFeedback)();
  else location.hash = address;
  if (event.type === "submit") searchBox.blur(); // so that the keys work on what was found
}

filters.addEventListener("submit", applyFilters);
modelChooser.addEventListener("change", applyFilters);
searchBox.addEventListener("input", (event) => searchBox.value || applyFilters(event));
cards.addEventListener("decided", reporting(() => move("next")));
document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (view.hidden || event.ctrlKey || event.metaKey || event.altKey || target.closest("input, textarea, dialog")) return;
  // A key that is held down moves on, but must not decide on replies that nobody has read.
  const pressed = !event.repeat && [...(currentCard()?.querySelectorAll("button") ?? [])].find((each) => each.ariaKeyShortcuts === key);
  if (key === "j" || key === "k") reporting(move)(key === "j" ? "next" : "previous");
  else if (key === "/") searchBox.select();
  else if (pressed) pressed.click();
  else return;
  event.preventDefault();
});
