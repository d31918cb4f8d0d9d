// A logged request or a suspect row, as a card on which its reply is corrected.

import { call, remove } from "./api.js";
import { button, element, link, reporting } from "./dom.js";
import { differenceTable } from "./failures.js";
import { message, transcript } from "./transcript.js";

/** A card sends the event "decided" once its reply is corrected or its proposal is decided. A button's `key` presses it. */
export function reviewCard(item) {
  const card = Object.assign(element("article", "reply review"), { tabIndex: 0 });
  const path = `api/v1/requests/${encodeURIComponent(item.id)}`;
  const verdict = element("div", "verdict");

  async function change(send, isDecision = true) {
    if (card.ariaBusy === "true") return;
    card.ariaBusy = "true";
    const { correction, proposal } = await send().finally(() => (card.ariaBusy = "false"));
    Object.assign(item, { correction, proposal });
    // The reader may have gone on to another card meanwhile.
    const wasHere = card.contains(document.activeElement);
    draw();
    if (wasHere) card.focus({ preventScroll: true });
    if (wasHere && isDecision) card.dispatchEvent(new Event("decided", { bubbles: true }));
  }
  const correct = (text) => change(() => call(`${path}/correction`, { text }));
  const decide = (action) => change(() => call(`${path}/proposal/${action}`, {}));

  function draw() {
    const { correction, proposal, reply } = item;
    const [isCorrected, isProposed, other] = [correction != null, proposal != null, otherReply(item)];
    const buttons = element(
      "div",
      "buttons",
      isProposed && shortcut("a", "Accept", () => decide("accept")),
      isProposed && shortcut("r", "Reject", () => decide("reject")),
      !isProposed && !isCorrected && Boolean(other?.reply) && other.reply !== reply && shortcut("a", other.action, () => correct(other.reply)),
      // A request that failed has no reply to correct.
      (Boolean(reply) || !item.outcome || item.outcome === "answered") && shortcut("e", "Correct it", () => edit(buttons)),
      isCorrected && shortcut("u", "Withdraw correction", () => change(() => remove(`${path}/correction`), false)),
    );
    const nodes = [
      isCorrected && message("Corrected to", { role: "assistant", content: correction }),
      isProposed && message("Proposed, and not trained on until you accept it", { role: "assistant", content: proposal }),
      buttons,
    ];
    verdict.replaceChildren(...nodes.filter(Boolean));
    card.classList.toggle("corrected", isCorrected);
  }

  function edit(buttons) {
    const box = Object.assign(element("textarea"), { value: item.correction ?? item.proposal ?? item.reply, ariaLabel: "Correction" });
    const cancel = () => {
      form.replaceWith(buttons);
      card.focus({ preventScroll: true });
    };
    const form = element("form", "correction", box, element("div", "buttons", element("button", "primary", "Save correction"), button("Cancel", cancel)));
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      reporting(() => correct(box.value))();
    });
    form.addEventListener("keydown", (event) => {
      if (event.key === "Escape") cancel();
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
    });
    buttons.replaceWith(form);
    box.focus();
  }

  draw();
  card.append(heading(item), transcript(item.messages, item.tools), ...replies(item).filter(Boolean), verdict);
  return card;
}

function shortcut(key, label, handler) {
  return Object.assign(button(label, handler), { ariaKeyShortcuts: key });
}

function heading({ suspect, model, thumb, outcome, user, at }) {
  if (suspect) return element("header", "", element("span", "name", `${suspect.file}, row ${suspect.row.toLocaleString("en")}`));
  return element(
    "header",
    "",
    // A dataset's corrected row is listed too, and has no model.
    /-v\d+$/.test(model) ? link(model, `#models/${encodeURIComponent(model)}`) : model,
    thumb && element("span", `badge ${thumb}`, `thumb ${thumb}`),
    outcome !== "answered" && element("span", `badge ${outcome}`, outcome),
    user && element("span", "", `user ${user}`),
    element("time", "", new Date(at).toLocaleString()),
  );
}

/** The reply that is likelier than a suspect row's, or that a disagreeing model gave. */
function otherReply({ suspect, disagreement }) {
  if (suspect) return { label: "Likelier", action: "Take the likelier reply", reply: suspect.likelier };
  return disagreement && { ...disagreement, label: disagreement.model ?? "The incumbent", action: "Take the other reply" };
}

function replies(item) {
  const { reply, tool_calls, error, comment } = item;
  const other = otherReply(item);
  const said = message(item.suspect ? "The row's reply" : "Reply", tool_calls ? { tool_calls } : { content: reply });
  said.classList.add("answer");
  return [
    (reply || !error) && said,
    error && element("p", "note", error),
    comment && element("blockquote", "verbatim", comment),
    other && message(other.label, { role: "assistant", content: other.reply }),
    other?.error && element("p", "note", other.error),
    other?.differences?.length > 0 && differenceTable(other.differences, other.label, "Reply"),
  ];
}
