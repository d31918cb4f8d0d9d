import { showAliases } from "./aliases.js";
import { call, openSession, session } from "./api.js";
import { battle } from "./battle.js";
import { chat } from "./chat.js";
import { reporting } from "./dom.js";
import { showFeedback } from "./feedback.js";
import { showForm } from "./finetune.js";
import { clock } from "./format.js";
import { showLeaderboard } from "./leaderboard.js";
import { showModels } from "./models.js";

// Each view's `show` gets the name in the URL and an abort signal. It is called again after `seconds`, or after as
// many as it returns. A view that `isLive` only shows how things stand, so it must say when it no longer knows.
const VIEWS = {
  battle: { show: (arena) => battle.show(arena), seconds: 5 },
  chat: { show: (model) => chat.show(model), seconds: 5 },
  leaderboard: { show: showLeaderboard, seconds: 10, isLive: true },
  aliases: { show: showAliases, seconds: 5, isLive: true, isForOwners: true },
  models: { show: showModels, seconds: 5, isLive: true, isForOwners: true },
  new: { show: showForm, isForOwners: true },
  feedback: { show: showFeedback, isForOwners: true },
};
// The supervisor holds the gateway's socket, so a gateway that is down may leave a request waiting and not refuse it.
const PATIENCE_SECONDS = 8;
const GIVE_UP_SECONDS = 60;
const outage = document.querySelector("#outage");
let [showing, timer, shownAt] = [new AbortController()];

function addressed() {
  const [wanted, name = ""] = location.hash.slice(1).split("?")[0].split("/");
  return isOpen(wanted) ? [wanted, name] : ["battle", ""];
}

const isOpen = (view) => Object.hasOwn(VIEWS, view) && (session.admin || !VIEWS[view].isForOwners);

function navigate() {
  const [current] = addressed();
  for (const link of document.querySelectorAll("nav a")) {
    const view = link.hash.slice(1);
    link.hidden = !isOpen(view);
    link.ariaCurrent = view === current ? "page" : null;
    document.querySelector(`#${view}-view`).hidden = view !== current;
  }
  // What the last address showed must not pass for this one's, least of all its buttons.
  if (VIEWS[current].isLive) document.querySelector(`#${current}-view .content`).replaceChildren();
  document.querySelector("#change-dialog").close();
  shownAt = null;
  showOutage(null);
  return show();
}

async function show() {
  const [current, name] = addressed();
  const view = VIEWS[current];
  showing.abort();
  clearTimeout(timer);
  const { signal } = (showing = new AbortController());
  if (view.isLive) timer = setTimeout(showOutage, 1000 * PATIENCE_SECONDS, "The gateway is not answering.");
  const began = Date.now();
  let { seconds } = view;
  try {
    const asked = await view.show(decodeURIComponent(name), AbortSignal.any([signal, AbortSignal.timeout(1000 * GIVE_UP_SECONDS)]));
    if (signal.aborted) return;
    shownAt = Date.now();
    // A view that is slow to compute is refreshed less often, since the gateway has chats to answer.
    if (view.isLive) seconds = Math.max(asked ?? seconds, Math.min(GIVE_UP_SECONDS, (5 * (shownAt - began)) / 1000));
    showOutage(null);
  } catch (error) {
    if (!view.isLive) throw error;
    if (!signal.aborted) showOutage(error.message.replace(/ Try again\.$/, ""));
  } finally {
    if (!signal.aborted) {
      clearTimeout(timer);
      if (seconds) timer = setTimeout(refresh, 1000 * seconds);
    }
  }
}

/** Say why the view could not be refreshed. Its statuses and buttons are hidden until it can. */
function showOutage(message) {
  const text = message && shownAt ? `${message} This is how things stood at ${clock(shownAt)}.` : message ?? "";
  if (outage.textContent !== text) outage.textContent = text;
  outage.hidden = !message;
  document.body.classList.toggle("stale", Boolean(message));
}

/** The other views do not show a failed refresh, since the next one may succeed. */
function refresh() {
  if (!document.hidden && VIEWS[addressed()[0]].seconds) show().catch(() => {});
}

/** An owner who has aliases starts on them. Others start on a battle, if there are two models to vote between. */
async function homeView() {
  const aliases = session.admin ? await call("api/v1/aliases") : [];
  if (aliases.length) return aliases.length > 1 ? "#aliases" : `#aliases/${aliases[0].name}`;
  if ((await call("api/v1/arenas")).some(({ models }) => models.length > 1)) return "";
  return session.admin ? "#models" : "#chat";
}

async function goHome() {
  const view = location.hash ? "" : await homeView();
  if (view && !location.hash) history.replaceState(null, "", view);
}

addEventListener("hashchange", reporting(navigate));
addEventListener("redraw", refresh);
document.addEventListener("visibilitychange", refresh);
await reporting(() => openSession().then(goHome))();
await reporting(navigate)();
