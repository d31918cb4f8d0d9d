// Strings reach the page only as text nodes. The gateway's content policy forbids any other way.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}

export function link(text, href) {
  return Object.assign(element("a", "link", text), { href }, /^http/.test(href) && { target: "_blank", rel: "noreferrer" });
}

export function button(label, handler, className = "") {
  const node = Object.assign(element("button", className, label), { type: "button" });
  node.addEventListener("click", reporting(handler));
  return node;
}

export const badge = (status) => element("span", `badge ${status}`, status);

/** Each column is [heading, class, a function from a row to its cell]. Empty columns are left out. */
export function table(columns, rows, classOf = () => "") {
  const used = columns.filter(([, , cell]) => rows.some((row) => cell(row) != null));
  const line = (row) =>
    used.map(([heading, kind, cell]) => {
      const value = cell(row);
      const node = element("td", value == null ? `${kind} missing` : kind, value ?? "–");
      node.dataset.label = heading;
      return node;
    });
  const head = element("thead", "", element("tr", "", ...used.map(([heading, kind]) => element("th", kind, heading))));
  const body = element("tbody", "", ...rows.map((row) => element("tr", classOf(row), ...line(row))));
  return Object.assign(element("div", "board", element("table", "", head, body)), { tabIndex: 0 });
}

/** Fill a select with [value, label] pairs. If the chosen one is gone, it stays selected and this returns false. */
export function offer(select, choices, chosen = select.value) {
  const isGone = Boolean(chosen) && !choices.some(([value]) => value === chosen);
  const all = isGone ? [[chosen, `${chosen} (unavailable)`], ...choices] : choices;
  if (String(all) !== String([...select.options].map(({ value, text }) => [value, text]))) {
    select.replaceChildren(...all.map(([value, label]) => new Option(label, value)));
  }
  if (chosen) select.value = chosen;
  select.disabled = all.length === 0;
  return all.length > 0 && !isGone;
}

/** Put a view's current selection into the URL, without drawing the view again. */
export function address(view, name) {
  if (!location.hash || location.hash.split("/")[0] === `#${view}`) {
    history.replaceState(null, "", name ? `#${view}/${encodeURIComponent(name)}` : `#${view}`);
  }
}

const problem = document.querySelector("#problem");
problem.querySelector("button").addEventListener("click", () => (problem.hidden = true));

/** Wrap an event handler so that its failure is shown. */
export function reporting(handler) {
  return async (...args) => {
    problem.hidden = true;
    try {
      await handler(...args);
    } catch (error) {
      if (error.name === "AbortError") return;
      problem.querySelector("p").textContent = error.message;
      problem.hidden = false;
    }
  };
}
