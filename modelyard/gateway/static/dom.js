// Strings reach the page only as text nodes. The gateway's content policy forbids any other way.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Fill a select with [value, label] pairs, and keep the choice if it is still there. */
export function offer(select, choices) {
  const chosen = select.value;
  select.replaceChildren(...choices.map(([value, label]) => new Option(label, value)));
  if (choices.some(([value]) => value === chosen)) select.value = chosen;
  select.disabled = choices.length === 0;
}

const problem = document.querySelector("#problem");
problem.addEventListener("click", () => (problem.hidden = true));

/** Wrap an event handler so that its failure is shown. */
export function reporting(handler) {
  return async (...args) => {
    problem.hidden = true;
    try {
      await handler(...args);
    } catch (error) {
      if (error.name === "AbortError") return;
      problem.textContent = error.message;
      problem.hidden = false;
    }
  };
}
