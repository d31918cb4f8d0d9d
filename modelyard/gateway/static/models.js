// The admin's list of models, and each model's page. For runs and lineage, it links to Dagster.

import { call, session } from "./api.js";
import { badge, button, element, link, table } from "./dom.js";
import { failureList } from "./failures.js";

const content = document.querySelector("#models-view .content");
const RESTING = ["redeploy", "teardown"];
const ACTIONS = {
  pending: ["cancel"],
  deployed: ["promote", "deactivate", "teardown"],
  inactive: RESTING,
  trained: RESTING,
  failed: ["retry", "teardown"],
  cancelled: ["retry", "teardown"],
  torndown: ["redeploy"],
};
const LABELS = { stop: "Stop and keep", teardown: "Tear down", rollback: "Roll back" };
let drawn;

export async function showModels(id) {
  const facts = id ? await factsOf(id) : await call("api/v1/models");
  const isStillWanted = location.hash === (id ? `#models/${encodeURIComponent(id)}` : "#models");
  // Drawing the same again would drop the reader's selection and scroll position.
  if (!isStillWanted || drawn === (drawn = JSON.stringify([id, facts]))) return;
  content.replaceChildren(...(id ? page(...facts) : [list(facts)]).filter(Boolean));
  content.querySelector(".log")?.scrollTo(0, 1e9);
}

async function factsOf(id) {
  const path = `api/v1/models/${encodeURIComponent(id)}`;
  const model = await call(path);
  const evaluation = "evaluation_passed" in model.figures ? call(`${path}/evaluation`) : null;
  return Promise.all([model, call(`api/v1/training/jobs/${model.id}/logs`), call(`${path}/losses`), evaluation]);
}

function list(models) {
  if (!models.length) return element("p", "empty", "There are no models yet. ", link("Start a fine-tune.", "#new"));
  const columns = [
    ["Model", "model", (model) => element("span", "", link(model.id, `#models/${model.id}`), element("small", "", model.description))],
    ["Status", "status", (model) => badge(model.status)],
    ["Alias", "status", (model) => model.alias],
    ["Arena", "status", (model) => model.arena],
    ["Tags", "prose", (model) => model.tags.join(", ") || null],
    ["Why", "prose", (model) => progress(model) ?? model.reason],
  ];
  return table(columns, models.toReversed());
}

function page(model, log, losses, evaluation) {
  const names = [...ACTIONS[model.status].filter((name) => name !== "promote" || model.alias !== model.name)];
  if (model.status === "pending" && model.progress?.activity === "training") names.unshift("stop");
  if (model.alias && !model.alias.endsWith("(fallback)")) names.push("rollback");
  if (model.status === "deployed" && !model.alias) names.push(model.pinned ? "unpin" : "pin");
  const runs = session.dagster && `${session.dagster}/runs?${new URLSearchParams({ "q[0]": `tag:dagster/partition=${model.id}` })}`;
  const lineage = session.dagster && `${session.dagster}/assets/endpoint?view=lineage`;
  const links = [["deployed", "inactive"].includes(model.status) && link("Chat", `#chat/${model.id}`), runs && link("Runs", runs), lineage && link("Lineage", lineage)];
  const figures = Object.entries(model.figures).map(([name, value]) =>
    element("div", "", element("dt", "", name.replaceAll("_", " ")), element("dd", "", name.includes("accuracy") ? `${(100 * value).toFixed(1)}%` : figure(value))),
  );
  const columns = (...names) => names.map((name) => [name[0].toUpperCase() + name.slice(1), "prose", (row) => row[name]]);
  return [
    panel(
      element("span", "", model.id, " ", badge(model.status), " ", model.alias && element("span", "badge", `alias: ${model.alias}`)),
      model.description && element("p", "", model.description),
      element("p", "faint", model.reason),
      progress(model),
      element("div", "controls", ...names.map((name) => actionButton(model, name)), ...links),
      figures.length > 0 && element("dl", "", ...figures),
    ),
    losses.losses?.length > 0 && panel("Loss", curve(losses)),
    evaluation && panel("Evaluation", element("p", "faint", evaluation.reason), evaluation.failures?.length > 0 && failureList(evaluation.failures)),
    log.length > 0 && panel("Log", element("pre", "log", log.map((line) => `${line.stage}: ${line.message}`).join("\n"))),
    panel("History", table(columns("at", "status", "by", "reason"), model.history)),
  ];
}

const panel = (title, ...children) => element("div", "panel", element("h2", "", title), ...children);
const figure = (value) => (typeof value === "number" ? value.toLocaleString("en", value < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 }) : String(value));

function actionButton(model, name) {
  const label = LABELS[name] ?? name[0].toUpperCase() + name.slice(1);
  return button(label, async () => {
    const changesTraffic = model.status === "deployed" && !name.endsWith("pin");
    if (changesTraffic && !confirm(`${label}: ${model.id}?`)) return;
    await call(name === "rollback" ? `api/v1/aliases/${model.name}/rollback` : `api/v1/models/${model.id}/${name}`, {});
    await showModels(model.id);
  });
}

function progress({ progress: now }) {
  if (!now) return null;
  const figures = Object.entries(now.figures).map(([name, value]) =>
    name === "seconds_left" ? `, ${Math.ceil(value / 60)} min left` : `, ${name.replaceAll("_", " ")} ${figure(value)}`,
  );
  const bar = Object.assign(element("progress"), now.total && { max: now.total, value: now.done });
  return element("span", "progress", bar, `${now.stage}: ${now.activity}${now.total ? ` ${now.done}/${now.total}` : ""}${figures.join("")}`);
}

function curve({ losses, held_out_losses: heldOut }) {
  const shape = (tag, attributes, ...children) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children);
    return node;
  };
  const [steps, highest] = [0, 1].map((axis) => Math.max(...[...losses, ...heldOut].map((point) => point[axis])) || 1);
  const place = ([step, loss]) => [45 + (540 * step) / steps, 170 - (160 * loss) / highest];
  return shape(
    "svg",
    { viewBox: "0 0 600 195", class: "curve", role: "img", "aria-label": "Loss by step" },
    shape("path", { d: "M45 10V170H585", class: "axis" }),
    shape("polyline", { points: losses.map(place).join(" ") }),
    ...heldOut.map((point) => shape("circle", { cx: place(point)[0], cy: place(point)[1], r: 4 })),
    shape("text", { x: 40, y: 16 }, highest.toFixed(2)),
    shape("text", { x: 40, y: 172 }, "0"),
    shape("text", { x: 585, y: 188 }, `step ${steps}; dots are held-out loss`),
  );
}
