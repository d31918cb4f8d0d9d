// The owner's home: the list of aliases, and each alias's page.

import { call } from "./api.js";
import { promotionButtons, rollbackButton, unpromoteButton } from "./changes.js";
import { callout, element, heading, keyed, link, panel, patch, table } from "./dom.js";
import { percent, roundPercent, when, words } from "./format.js";
import { trialCharts, trialPanel } from "./trials.js";
import { historyPanel, latestNews, marks, modelLink } from "./versions.js";

const content = document.querySelector("#aliases-view .content");
const NEWEST_SHOWN = 5;
const DISAGREEMENTS_SHOWN = 5;

export async function showAliases(name, signal) {
  const found = await call(name ? `api/v1/aliases/${encodeURIComponent(name)}/overview` : "api/v1/aliases", undefined, signal);
  patch(content, name ? page(found) : list(found));
}

function list(aliases) {
  const trial = ({ canary, canary_percent: share, shadow }) =>
    canary ? element("span", "", modelLink(canary), `, a canary on ${roundPercent(share / 100)}`) : shadow && element("span", "", modelLink(shadow), ", a shadow");
  const columns = [
    ["Alias", "model", ({ name }) => link(name, `#aliases/${name}`)],
    ["Serves", "status", ({ current }) => modelLink(current)],
    ["On trial", "status", trial],
    ["Fallback", "status", ({ fallback }) => fallback && modelLink(fallback)],
    ["Changed", "", (alias) => when(1000 * alias.changed_at)],
  ];
  return [
    heading("Aliases", "An alias is the name that callers use. You decide which version answers to it."),
    aliases.length ? table(columns, aliases) : element("p", "empty", "There is no alias yet. Promote one of ", link("your models", "#models"), " to make one."),
  ];
}

function page({ alias, versions, report, series, history }) {
  const { name, roles } = alias;
  const onTrial = versions.find(({ status }) => [roles?.canary, roles?.shadow].includes(status.id));
  const isUnderWay = (trial) => ["canary", "shadowing"].includes(trial.state);
  const trials = [report, report?.next].filter(Boolean);
  const charts = trialCharts(series, report);
  const links = roles ? [link("Chat", `#chat/${name}`), link("Feedback", `#feedback/all/${name}`)] : [];
  return [
    heading(name, [link("Aliases", "#aliases"), ` / callers ask for the model “${name}”`], [...links, !onTrial && rollbackButton(alias), unpromoteButton(alias)]),
    ...alarms(versions, trials),
    roles ? answerers(alias, versions, report) : callout("warning", `No version is promoted, so requests for “${name}” fail.`),
    ...trials.map((trial) => trialPanel(trial, alias, isUnderWay(trial) && onTrial ? [...promotionButtons(alias, onTrial), rollbackButton(alias)] : [])),
    charts.length > 0 && element("div", "charts", ...charts),
    versionsPanel(alias, versions, onTrial),
    disagreements(name, trials.findLast((trial) => trial.disagreements.some(({ prompt }) => prompt != null))),
    historyPanel(history),
  ];
}

/** The alarms of the alias's versions, apart from those that a trial's own panel shows. */
function alarms(versions, trials) {
  const isAlarmed = ({ id, reason }) => reason.startsWith("alarm: ") && !trials.some((trial) => trial.model === id && trial.alarm);
  return versions.map(({ status }) => isAlarmed(status) && callout("error", modelLink(status.id), ` has an ${status.reason}`));
}

function answerers({ roles, after_rollback: afterRollback }, versions, report) {
  const canary = roles.canary_percent / 100;
  // A cascade's share is measured. Until it has answered a request, the share that it has proven is the best guess.
  const local = roles.is_cascade ? (report.requests ? report.local_share : report.proven_share ?? 0) : 1;
  const parts = [
    [roles.current, "Serves", (1 - canary) * local, "", roles.is_cascade ? "the requests that it is sure of" : null],
    [roles.fallback, "Fallback", (1 - canary) * (1 - local), "rest", roles.is_cascade ? "the other requests" : `answers when ${roles.current} fails`],
    [roles.canary, "Canary", canary, "other", "requests picked at random"],
    [roles.shadow, "Shadow", 0, "other", "gets a copy of each request"],
  ].filter(([id]) => id);
  const segment = ([, , share, tone]) => {
    const node = element("span", tone);
    node.style.flexGrow = share;
    return share > 0 && node;
  };
  const card = ([id, role, share, tone, note]) =>
    element("li", "", element("span", `key ${tone}`, role), element("strong", "", modelLink(id), share > 0 && ` ${(share === 1 ? roundPercent : percent)(share)}`), note && element("small", "", note));
  const needed = versions.find(({ status }) => status.is_rollback_target)?.status;
  const isBlocked = needed && !afterRollback;
  return panel(
    { heading: "Who answers" },
    element("div", "split", ...parts.map(segment)),
    element("ul", "roles", ...parts.map(card)),
    isBlocked && callout("warning", "A rollback needs ", modelLink(needed.id), needed.status === "deployed" ? ", which has yet to pass its checks." : `, which is ${words(needed.status)}. It must be deployed again first.`),
  );
}

function versionsPanel(alias, versions, onTrial) {
  const newest = versions.toReversed();
  const shown = newest.filter(({ status }, index) => index < NEWEST_SHOWN || status.status === "deployed" || status.is_rollback_target);
  const buttons = (version) => (version === onTrial ? [] : promotionButtons(alias, version));
  const row = (version) => {
    const { status } = version;
    const about = element("div", "", element("strong", "", modelLink(status.id)), " ", ...marks(status), element("small", "", latestNews(status)));
    return keyed(status.id, element("li", "", about, element("div", "controls actions", ...buttons(version))));
  };
  const controls = [shown.length < versions.length && link(`All ${versions.length}`, `#models?search=${alias.name}-v`)];
  return versions.length > 0 && panel({ heading: "Versions", controls }, element("ul", "versions", ...shown.map(row)));
}

function disagreements(name, trial) {
  if (!trial) return null;
  const shortened = (text) => (text?.length > 200 ? `${text.slice(0, 199)}…` : text);
  const columns = [
    ["Request", "prose", (row) => shortened(row.prompt)],
    [trial.incumbent, "prose", (row) => shortened(row.incumbent)],
    [trial.model, "prose", (row) => shortened(row.shadow ?? row.error)],
  ];
  const rows = trial.disagreements.filter(({ prompt }) => prompt != null).slice(0, DISAGREEMENTS_SHOWN);
  return panel({ heading: "The latest disagreements", controls: [link("Review them all", `#feedback/disagreements/${name}`)] }, table(columns, rows));
}
