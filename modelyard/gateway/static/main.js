import { openSession, session } from "./api.js";
import { battle } from "./battle.js";
import { chat } from "./chat.js";
import { reporting } from "./dom.js";
import { showFeedback } from "./feedback.js";
import { showForm } from "./finetune.js";
import { showLeaderboard } from "./leaderboard.js";
import { showModels } from "./models.js";

// Each view's `show` gets the name in the URL, and is called again every `seconds` to refresh it.
const VIEWS = {
  battle: { show: (arena) => battle.show(arena), seconds: 5 },
  chat: { show: (model) => chat.show(model), seconds: 5 },
  leaderboard: { show: showLeaderboard, seconds: 10 },
  models: { show: showModels, seconds: 1.5, isForOwners: true },
  new: { show: showForm, isForOwners: true },
  feedback: { show: showFeedback, isForOwners: true },
};
let timer;

async function show() {
  const [wanted, name = ""] = location.hash.slice(1).split("/");
  const isOpen = (view) => Object.hasOwn(VIEWS, view) && (session.admin || !VIEWS[view].isForOwners);
  const current = isOpen(wanted) ? wanted : "battle";
  for (const link of document.querySelectorAll("nav a")) {
    const view = link.hash.slice(1);
    link.hidden = !isOpen(view);
    link.ariaCurrent = view === current ? "page" : null;
    document.querySelector(`#${view}-view`).hidden = view !== current;
  }
  clearTimeout(timer);
  if (VIEWS[current].seconds) timer = setTimeout(refresh, 1000 * VIEWS[current].seconds);
  await VIEWS[current].show(current === wanted ? decodeURIComponent(name) : "");
}

/** A failed refresh is not shown to the user, since the next one may succeed. */
function refresh() {
  if (!document.hidden) show().catch(() => {});
}

addEventListener("hashchange", reporting(show));
document.addEventListener("visibilitychange", () => location.hash.startsWith("#feedback") || refresh());
await reporting(openSession)();
await reporting(show)();
