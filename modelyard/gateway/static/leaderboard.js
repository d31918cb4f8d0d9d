import { call } from "./api.js";
import { element, offer, reporting } from "./dom.js";

const view = document.querySelector("#leaderboard-view");
const [arena, source] = view.querySelectorAll("select");
const REFRESH_MS = 10_000;

const number = (options) => (value) => value?.toLocaleString("en", options);
const percent = number({ style: "percent" });
const bytes = (size) => size && (size < 1e9 ? `${Math.ceil(size / 1e6)} MB` : `${(size / 1e9).toFixed(1)} GB`);

// Each is a heading, a class, and the cell of a row. "detail" columns give way on narrow screens.
const COLUMNS = [
  ["#", "rank", (row) => row.rank],
  ["Model", "model", (row) => row.id],
  ["Rating", "rating", (row) => Math.round(row.rating)],
  ["95% interval", "interval", interval],
  ["Battles", "", (row) => number()(row.battles)],
  ["Wins", "detail", (row) => percent(row.win_ratio)],
  ["Thumbs", "detail", (row) => (row.thumbs_up || row.thumbs_down ? `+${row.thumbs_up} −${row.thumbs_down}` : null)],
  ["Safety", "detail", (row) => percent(row.safety)],
  ["Requests/s", "detail", (row) => number({ maximumSignificantDigits: 2 })(row.throughput)],
  ["Size", "detail", (row) => bytes(row.size_bytes)],
  ["Status", "status detail", (row) => row.status && element("span", `badge ${row.status}`, row.status)],
];

export async function showLeaderboard() {
  offer(arena, (await call("api/v1/arenas")).map(({ name }) => [name, name]));
  await draw();
}

async function draw() {
  const query = () => String(new URLSearchParams({ arena: arena.value, source: source.value }));
  const asked = query();
  const rows = arena.value ? await call(`api/v1/leaderboard?${asked}`) : [];
  if (asked !== query()) return;
  const scale = scaleOf(rows);
  const columns = COLUMNS.filter(([, , cell]) => rows.some((row) => cell(row, scale) != null));
  const line = (row) =>
    element(
      "tr",
      row.status && row.status !== "deployed" ? "retired" : "",
      ...columns.map(([, kind, cell]) => element("td", kind, cell(row, scale) ?? element("span", "missing", "–"))),
    );
  const headings = columns.map(([heading, kind]) => element("th", kind, heading));
  view.querySelector("thead").replaceChildren(element("tr", "", ...headings));
  view.querySelector("tbody").replaceChildren(...rows.map(line));
  view.querySelector(".board").hidden = rows.length === 0;
  view.querySelector(".empty").textContent = "No model is deployed here, and none has votes.";
}

/** From a rating to its place on the track. Models with hardly any votes must not squeeze the others. */
function scaleOf(rows) {
  const settled = rows.filter((row) => row.rating_high - row.rating_low < 800);
  const ends = (settled.length ? settled : rows).flatMap((row) => [row.rating_low, row.rating_high]);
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

for (const select of [arena, source]) select.addEventListener("change", reporting(draw));
setInterval(() => view.hidden || document.hidden || reporting(draw)(), REFRESH_MS);
