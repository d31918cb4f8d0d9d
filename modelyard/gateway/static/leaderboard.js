import { call } from "./api.js";
import { address, badge, element, offer, patch, reporting, table } from "./dom.js";
import { bytes, count, decimal, roundPercent } from "./format.js";

const view = document.querySelector("#leaderboard-view");
const [arena, source] = view.querySelectorAll("select");

const columns = (scale) => [
  ["#", "rank", (row) => row.rank],
  ["Model", "model", (row) => element("span", "", row.id, row.reason && element("small", "", row.reason))],
  ["Rating", "rating", (row) => (row.battles ? Math.round(row.rating) : null)],
  ["95% interval", "interval", (row) => (row.battles ? interval(row, scale) : null)],
  ["Battles", "", (row) => count(row.battles)],
  ["Wins", "", (row) => roundPercent(row.win_ratio)],
  ["Thumbs", "", (row) => (row.thumbs_up || row.thumbs_down ? `+${row.thumbs_up} −${row.thumbs_down}` : null)],
  ["Safety", "", (row) => roundPercent(row.safety)],
  ["Requests/s", "", (row) => decimal(row.throughput)],
  ["Size", "", (row) => bytes(row.size_bytes)],
  ["Status", "status", (row) => row.status && badge(row.status)],
];

export async function showLeaderboard(wanted, signal) {
  const names = (await call("api/v1/arenas", undefined, signal)).map(({ name }) => [name, name]);
  const exists = offer(arena, names, wanted || sessionStorage.getItem("modelyard.arena") || arena.value);
  const query = () => String(new URLSearchParams({ arena: arena.value, source: source.value }));
  const asked = query();
  address("leaderboard", arena.value);
  const rows = exists ? await call(`api/v1/leaderboard?${asked}`, undefined, signal) : [];
  if (asked !== query()) return;
  const board = table(columns(scaleOf(rows)), rows, { classOf: (row) => (row.status && row.status !== "deployed" ? "retired" : "") });
  patch(view.querySelector(".content"), [rows.length ? board : element("p", "empty", "No model is deployed here, and none has votes.")]);
}

/** A function from a rating to its position on the bar. Very wide intervals do not set the scale. */
function scaleOf(rows) {
  const rated = rows.filter((row) => row.battles);
  const settled = rated.filter((row) => row.rating_high - row.rating_low < 800);
  const ends = (settled.length ? settled : rated).flatMap((row) => [row.rating_low, row.rating_high]);
  const [low, high] = [Math.min(...ends), Math.max(...ends)];
  return (rating) => `${100 * Math.min(1, Math.max(0, (rating - low) / (high - low || 1)))}%`;
}

function interval(row, scale) {
  const track = element("span", "track");
  track.style.setProperty("--low", scale(row.rating_low));
  track.style.setProperty("--rating", scale(row.rating));
  track.style.setProperty("--high", scale(row.rating_high));
  track.title = `${Math.round(row.rating_low)} to ${Math.round(row.rating_high)}`;
  return element("span", "range", track, element("span", "bounds", track.title));
}

for (const select of [arena, source]) select.addEventListener("change", reporting(() => showLeaderboard(arena.value)));
