// One model's page. For runs and lineage, it links to Dagster.

import { call, session } from "./api.js";
import { actionButtons, promotionButtons, rollbackButton } from "./changes.js";
import { chart } from "./charts.js";
import { callout, element, figures, heading, link, panel, patch, unpatched } from "./dom.js";
import { failureList } from "./failures.js";
import { bytes, count, decimal, duration, percent, plural, title, words } from "./format.js";
import { historyPanel, latestNews, marks, progressBar } from "./versions.js";

const WARNINGS_SHOWN = 8;
const interval = (name) => (all) => all[`${name}_low`] != null && `between ${percent(all[`${name}_low`])} and ${percent(all[`${name}_high`])}`;
// Each figure's label, its format, and a note made from the other figures. One that is not listed is shown by its name.
const FIGURES = {
  held_out_accuracy: ["Held-out accuracy", percent],
  accuracy: ["Accuracy in evaluation", percent, interval("accuracy")],
  win_rate: ["Win rate", percent, interval("win_rate")],
  evaluation_passed: ["Evaluation", (passed) => (passed ? "passed" : "not passed")],
  held_out_loss: ["Held-out loss", decimal, (all) => all.held_out_loss_before != null && `${decimal(all.held_out_loss_before)} before training`],
  safety: ["Safety score", percent],
  size_bytes: ["Size", bytes, (all) => all.quantization && `quantized as ${all.quantization}`],
  kl_divergence: ["KL divergence", decimal, () => "from full precision"],
  stress_p50_seconds: ["Median latency", duration, () => "in its start-up test"],
  throughput: ["Requests a second", decimal],
  training_tokens_per_second: ["Training speed", count, () => "tokens a second"],
  model_labelled_rows: ["Model-labelled rows", count],
};
const IN_A_NOTE = /_(low|high|before)$|^quantization$/;
let known = {};

/** Returns the seconds until it should be shown again. */
export async function showModel(content, id, signal) {
  if (known.id !== id) known = { id, log: [] };
  const path = `api/v1/models/${encodeURIComponent(id)}`;
  const model = await call(`${path}/overview?after=${known.log.at(-1)?.id ?? 0}`, undefined, signal);
  const { figures: all, status, progress } = model.status;
  const scores = "evaluation_passed" in all ? JSON.stringify(all) : null;
  if (scores !== known.scores) Object.assign(known, { evaluation: scores && (await call(`${path}/evaluation`, undefined, signal)), scores });
  known.log.push(...model.log);
  const log = content.querySelector(".log");
  const isAtEnd = !log || log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  patch(content, page(model, known));
  if (isAtEnd) content.querySelector(".log")?.scrollTo(0, 1e9);
  return status === "pending" || progress ? 1.5 : 5;
}

function page(model, { log, evaluation, scores }) {
  const { status, alias } = model;
  const isNextToGo = status.id === (alias.roles?.canary ?? alias.roles?.shadow ?? alias.roles?.current);
  const runs = new URLSearchParams({ "q[0]": `tag:dagster/partition=${status.id}` });
  const links = [
    (alias.roles || status.moves.length > 0) && link("Its alias", `#aliases/${alias.name}`),
    ["deployed", "inactive"].includes(status.status) && link("Chat", `#chat/${status.id}`),
    session.dagster && link("Runs", `${session.dagster}/runs?${runs}`),
    session.dagster && link("Lineage", `${session.dagster}/assets/endpoint?view=lineage`),
  ];
  const news = latestNews(status);
  const isBad = status.status === "failed" || status.reason.startsWith("alarm: ");
  const changes = status.history.map((step) => ({ ...step, what: /^(alarm:|the alarm is over)/.test(step.reason) ? "Alarm" : title(step.status) }));
  const buttons = [...promotionButtons(alias, model), isNextToGo && rollbackButton(alias), ...actionButtons(model)];
  return [
    heading([status.id, " ", ...marks(status)], [link("Models", "#models"), status.description && ` / ${status.description}`], links),
    panel(
      {},
      isBad ? callout("error", news) : news && element("p", "progress", progressBar(status), element("span", "", news)),
      figures(origins(model), "wide"),
      element("div", "controls actions", ...buttons),
    ),
    warnings(model, log),
    Object.keys(status.figures).length > 0 && panel({ heading: "Figures" }, figures(headlines(status.figures))),
    lossChart(model),
    evaluation && panel({ heading: "Evaluation" }, element("p", "faint", evaluation.reason), evaluation.failures?.length > 0 && unpatched(scores, failureList(evaluation.failures))),
    log.length > 0 && panel({ heading: "Log" }, Object.assign(element("pre", "log", ...log.map(logLine)), { tabIndex: 0 })),
    historyPanel([...changes, ...status.moves].sort((a, b) => a.at.localeCompare(b.at))),
  ];
}

const logLine = ({ stage, level, message }) => element("span", level, `${title(stage)}: ${message}\n`);

function origins({ status, base_model: base, datasets, rows, labels, requests, failed }) {
  const size = [rows != null && plural(rows, "row"), labels && `a closed set of ${plural(labels, "label")}`].filter(Boolean).join(", ");
  return [
    ["Base model", base],
    ["Dataset", datasets.join(", ") || null, size],
    (requests > 0 || status.status === "deployed") && ["Requests in the last 24 hours", count(requests), failed > 0 && `${count(failed)} failed`, failed > 0 && "bad"],
    ["Arena", status.arena && link(status.arena, `#leaderboard/${status.arena}`)],
  ];
}

function headlines(all) {
  const others = Object.keys(all).filter((name) => !(name in FIGURES) && !IN_A_NOTE.test(name));
  const plain = (name) => (name.includes("accuracy") ? percent : typeof all[name] === "number" ? decimal : words);
  return [
    ...Object.entries(FIGURES).filter(([name]) => name in all).map(([name, [label, format, note]]) => [label, format(all[name]), note?.(all)]),
    ...others.map((name) => [title(name), plain(name)(all[name])]),
  ];
}

/** The checks that failed and the log's warnings. An alarm is shown while it lasts, at the top. */
function warnings({ failed_checks: checks, status }, log) {
  const logged = log.filter(({ level, message }) => level === "warning" && !message.startsWith("alarm: ")).map(({ message }) => message);
  const texts = [...new Set([...checks, ...logged.slice(-WARNINGS_SHOWN)])].filter((text) => text !== status.reason);
  return texts.length > 0 && callout("warning", element("strong", "", plural(texts.length, "warning")), element("ul", "", ...texts.map((text) => element("li", "", text))));
}

function lossChart({ losses: { losses = [], held_out_losses: heldOut = [] }, status: { progress } }) {
  const lines = [{ name: "Training", kind: "line", points: losses }, { name: "Held out", kind: "dots", tone: "other", points: heldOut }];
  const steps = { format: (step) => `step ${count(step)}`, low: 0, high: progress?.activity === "training" ? progress.total : 0 };
  return chart("Loss by step", lines, steps, { format: decimal, low: 0 });
}
