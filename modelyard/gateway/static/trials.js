// An alias's report: how a trial or a takeover is doing, and its charts.

import { canaryRule } from "./changes.js";
import { chart } from "./charts.js";
import { callout, element, figures, link, panel } from "./dom.js";
import { count, duration, money, percent, plural, roundPercent } from "./format.js";

const DAY = 86_400;
const MOST_PERIODS = 48;
const HEADINGS = {
  canary: "is on trial as a canary",
  undone: "was undone as a canary",
  shadowing: "is on trial as a shadow",
  cascade: "serves as a cascade",
  "took over": "has taken over",
  "handed back": "handed the traffic back",
  ended: "is no longer a shadow",
};
const outOf = (part, whole) => `${count(part)} of ${count(whole)}`;

/** `controls` are the buttons of a trial that is under way. */
export function trialPanel(trial, alias, controls) {
  const isCanary = ["canary", "undone"].includes(trial.state);
  return panel(
    { heading: `${trial.model} ${HEADINGS[trial.state]}`, controls },
    trial.alarm && callout("error", `Alarm: ${trial.alarm}`),
    trial.over_a_limit && callout("warning", `${trial.over_a_limit}.`),
    figures([...(isCanary ? canaryFigures(trial) : shadowFigures(trial)), ...savings(trial)], "large"),
    figures(smallFigures(trial)),
    element("p", "faint", [trial.so_far, outlook(trial, alias)].filter(Boolean).join(" ")),
    trial.missing_price && callout("warning", `The saving is unknown until the settings have ${trial.missing_price}.`),
  );
}

function canaryFigures({ requests, failed, local_share: share }) {
  return [
    ["Requests that it failed", outOf(failed, requests), null, failed > 0 && "bad"],
    ["Its share of the replies", percent(share)],
  ];
}

function shadowFigures(trial) {
  const serves = ["cascade", "took over"].includes(trial.state);
  const bound = trial.agreement_low != null && `at least ${percent(trial.agreement_low)}`;
  const minimum = trial.min_agreement && `the minimum is ${roundPercent(trial.min_agreement)}`;
  return [
    serves && trial.requests > 0 && ["Answered locally", percent(trial.local_share), `of ${plural(trial.requests, "request")}`],
    !serves && ["Replies that agreed", outOf(trial.agreed, trial.compared), trial.new_requests > 0 && `${outOf(trial.new_agreed, trial.new_requests)} on new requests`],
    !(serves && trial.requests) && ["Share proven so far", percent(trial.proven_share)],
    // Until a cascade has proven a share, its agreement is that of a model which answers everything.
    [`Agreement with ${trial.incumbent}`, percent(trial.agreement), [bound, minimum].filter(Boolean).join("; ")],
  ];
}

function savings({ saved, cost, cost_without: otherwise }) {
  const share = saved > 0 && otherwise ? `${roundPercent(saved / otherwise)} of the bill to date; ` : "";
  return [["Saved", money(saved), `${share}${money(cost)} paid`]];
}

function smallFigures(trial) {
  const beside = (value) => value && `${trial.incumbent}: ${value}`;
  return [
    trial.audits != null && ["Audits that agreed", outOf(trial.audits_agreed, trial.audits)],
    trial.state === "cascade" && ["Its own agreement", percent(trial.local_agreement)],
    trial.compared != null && trial.failed > 0 && ["Requests that it failed", count(trial.failed), null, "bad"],
    ...trial.accuracy.map(({ on, examples, successor, incumbent }) => [`Accuracy on ${on === "evaluation" ? "its evaluation" : on}`, percent(successor), `${beside(percent(incumbent))}; ${plural(examples, "example")}`]),
    ["Median latency", duration(trial.shadow_median_seconds), beside(duration(trial.incumbent_median_seconds))],
    ["90th percentile", duration(trial.shadow_p90_seconds), beside(duration(trial.incumbent_p90_seconds))],
    trial.thumbs_down > 0 && ["Thumbs down", link(count(trial.thumbs_down), `#feedback/down/${trial.model}`)],
  ];
}

/** What happens next without the owner. */
function outlook({ state, min_agreement: minimum, audits, incumbent, saved, missing_price: missing }, alias) {
  if (state === "canary") return canaryRule(alias.rules);
  if (state === "shadowing") return minimum ? `It takes over by itself once it has proven ${roundPercent(minimum)} agreement.` : "It takes over only if you promote it.";
  const unpriced = saved === null && !missing ? " To see what it saves, give the hosted model a price in the settings." : "";
  return audits == null ? null : `If audits show that agreement has fallen under the minimum, all traffic goes back to ${incumbent}.${unpriced}`;
}

/** The charts that the alias has figures for. */
export function trialCharts(series, report) {
  const { periods, time } = gathered(series);
  const points = (name, kept = () => true) => periods.filter(kept).map((period) => [period.start, period[name]]);
  const minimum = (report?.next ?? report)?.min_agreement ?? report?.min_agreement;
  const least = (from, to) => minimum && { name: "Minimum", kind: "dashed", tone: "alarm", guide: true, points: [[from, minimum], [to, minimum]] };
  const hasServed = periods.some((period) => period.local_share > 0);
  const agreement = { format: roundPercent, low: 0.9, high: 1 };
  const trial = [report?.next, report].find((each) => each?.curve.length > 1);
  let saved = 0;
  return [
    hasServed && chart("Share answered locally", [{ name: "Share", kind: "area", points: points("local_share") }], time, { format: roundPercent, low: 0, high: 1 }),
    chart("Agreement", [
      { name: "All replies", kind: "line", points: points("agreement", (period) => period.local_share > 0) },
      { name: "Shadow", kind: "line", tone: "other", points: points("shadow_agreement") },
      least(time.low, time.high),
    ], time, agreement),
    periods.some((period) => period.saved) && chart("Saved so far", [{ name: "Saved", kind: "area", points: points("saved").map(([at, sum]) => [at, (saved += sum)]) }], time, { format: money, low: 0 }),
    chart("Requests", [
      { name: "Requests", kind: "bars", points: points("requests") },
      { name: "Failed", kind: "bars", tone: "alarm", points: points("failed", (period) => period.failed > 0) },
    ], time, { format: count, low: 0, isWhole: true }),
    trial && chart(`Agreement by the share that ${trial.model} answers`, [
      { name: "Observed", kind: "line", points: trial.curve.map((point) => [point.share, point.agreement]) },
      least(0, 1),
      trial.proven_share > 0 && { name: "Proven", kind: "dots", tone: "ink", guide: true, points: [[trial.proven_share, trial.agreement]] },
    ], { format: roundPercent, low: 0, high: 1 }, agreement),
  ].filter(Boolean);
}

/** Join the report's minutes or days into longer periods, since a few audits a minute make a ragged line. */
function gathered(series) {
  const isByDay = series.every(({ start }) => start % DAY === 0);
  const unit = isByDay ? DAY : 60;
  const units = series.length ? (series.at(-1).start - series[0].start) / unit : 0;
  const step = unit * Math.max(1, Math.ceil(units / MOST_PERIODS));
  const groups = Map.groupBy(series, ({ start }) => start - ((start - series[0].start) % step));
  const periods = [...groups].map(([start, group]) => {
    const sum = (value, rows = group) => rows.reduce((total, row) => total + value(row), 0);
    const mean = (name) => {
      const known = group.filter((row) => row[name] != null && row.requests);
      return known.length ? sum((row) => row[name] * row.requests, known) / sum((row) => row.requests, known) : null;
    };
    const means = ["local_share", "agreement", "shadow_agreement"].map((name) => [name, mean(name)]);
    return { start, requests: sum((row) => row.requests + row.failed), failed: sum((row) => row.failed), saved: sum((row) => row.saved), ...Object.fromEntries(means) };
  });
  const style = isByDay ? { month: "short", day: "numeric", timeZone: "UTC" } : { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  const format = (seconds) => new Date(1000 * seconds).toLocaleString("en", style);
  return { periods, time: { format, step, low: periods[0]?.start, high: periods.at(-1)?.start } };
}
