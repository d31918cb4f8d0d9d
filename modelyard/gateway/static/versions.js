// What the pages of aliases and of models both say about a version.

import { badge, element, link, panel, table } from "./dom.js";
import { actor, count, decimal, duration, title, when, words } from "./format.js";

const MOST_COUNTED = 1e6; // a larger total is of bytes, or too long to read

export const modelLink = (id) => link(id, `#models/${id}`);

/** A version's status, its role in its alias, and whether a rollback needs it. */
export function marks({ status, name, alias, is_rollback_target: isNeeded }) {
  const role = alias && (alias === name ? "serves" : alias.slice(name.length + 2, -1));
  return [badge(status), role && element("span", "badge role", role), isNeeded && element("span", "badge needed", "needed for a rollback")];
}

/** The one thing to know about a version now. What it did when it was deployed comes last. */
export function latestNews({ status, reason, progress, awaiting, alias_news: news }) {
  if (reason.startsWith("alarm: ")) return `Alarm: ${reason.slice(7)}`;
  if (progress) return progressText(progress);
  if (status === "pending") return "It waits for its next stage.";
  if (news) return news;
  if (status === "deployed" && awaiting.length) return `It gets no traffic until it passes its ${awaiting.map(words).join(" and ")}.`;
  return reason || null;
}

function progressText({ stage, activity, done, total, figures }) {
  const amount = total >= MOST_COUNTED ? `${Math.floor((100 * done) / total)}%` : `${activity === "training" ? "step " : ""}${count(done)} of ${count(total)}`;
  const named = { seconds_left: (value) => `${duration(Math.ceil(value) || 1)} left`, tokens_per_second: (value) => `${count(value)} tokens a second` };
  const details = Object.entries(figures).map(([name, value]) => named[name]?.(value) ?? `${words(name)} ${decimal(value)}`);
  return [`${title(stage)}: ${activity}`, total && amount, ...details].filter(Boolean).join(", ");
}

export function progressBar({ progress }) {
  return progress && Object.assign(element("progress"), progress.total && { max: progress.total, value: progress.done });
}

/** Each event has `at`, `what`, `by` and `reason`. They are given oldest first, and shown newest first. */
export function historyPanel(events) {
  const columns = [
    ["When", "status", (event) => when(event.at)],
    ["What", "prose", (event) => element("span", "", event.what, event.reason && element("small", "", event.reason))],
    ["By", "status", (event) => actor(event.by)],
  ];
  return events.length > 0 && panel({ heading: "History" }, element("div", "history", table(columns, events.toReversed())));
}
