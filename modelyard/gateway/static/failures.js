// The prompts that an evaluation got wrong, and how two replies differ field by field.

import { button, element, folded } from "./dom.js";

const PAGE = 20;

/** The `failures` of an evaluation's report, a page at a time. */
export function failureList(failures) {
  const list = element("div", "failures");
  const more = button("", showMore);
  function showMore() {
    const shown = list.childElementCount;
    list.append(...failures.slice(shown, shown + PAGE).map(failure));
    more.textContent = `Show more (${(failures.length - list.childElementCount).toLocaleString("en")} left)`;
    more.hidden = list.childElementCount === failures.length;
  }
  showMore();
  return element("div", "failures", list, more);
}

function failure({ prompt, expected, reply, differences = [], nearest = [] }) {
  const whole = element("div", "pair", labelled("Expected", expected), labelled("Reply", reply));
  const rows = nearest.map(({ text, label }) => element("li", "verbatim", `${text} → ${label}`));
  return element(
    "article",
    "failure",
    element("p", "verbatim prompt", prompt),
    differences.length > 0 && differenceTable(differences, "Expected", "Reply"),
    differences.length > 0 ? folded("Both in full", whole) : whole,
    rows.length > 0 && folded("The nearest training rows", element("ul", "", ...rows)),
  );
}

/** Each difference has a `field`, and its `expected` and `reply` values as JSON, or null where it is absent. */
export function differenceTable(differences, ...headings) {
  const value = (json) => (json == null ? element("td", "absent", "absent") : element("td", "", json));
  const rows = differences.map(({ field, expected, reply }) => element("tr", "", element("td", "", field), value(expected), value(reply)));
  const head = element("tr", "", ...["Field", ...headings].map((heading) => element("th", "", heading)));
  return element("table", "differences", element("thead", "", head), element("tbody", "", ...rows));
}

const labelled = (label, text) => element("div", "", element("small", "", label), element("p", "verbatim", text));
