import { showBattle } from "./battle.js";
import { showChat } from "./chat.js";
import { reporting } from "./dom.js";
import { showLeaderboard } from "./leaderboard.js";

const VIEWS = { "#battle": showBattle, "#chat": showChat, "#leaderboard": showLeaderboard };

const show = reporting(() => {
  const current = location.hash in VIEWS ? location.hash : "#battle";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === current ? "page" : null;
    document.querySelector(`${link.hash}-view`).hidden = link.hash !== current;
  }
  return VIEWS[current]();
});

addEventListener("hashchange", show);
show();
