// What a chat and a battle share: the choice of who answers, the thread, and the composer.

import { address, button, element, offer, reporting } from "./dom.js";

/**
 * A turn is plain data, so that a reload keeps it: its `question`, and `reply` once there is one to continue from.
 * `kind.answer(turn, messages, signal)` fills a turn in, and `kind.draw(turn)` gives its nodes.
 */
export class Conversation {
  #request = new AbortController();
  #nodes = new Map();
  #isBusy = false;
  #isAvailable = false;

  constructor(name, kind) {
    const view = document.querySelector(`#${name}-view`);
    view.append(...layout(kind.words));
    Object.assign(this, { name, kind, choice: "", turns: [] }, JSON.parse(sessionStorage.getItem(`modelyard.${name}`)));
    this.select = view.querySelector("select");
    this.thread = view.querySelector(".thread");
    this.notice = view.querySelector(".notice");
    this.input = view.querySelector("textarea");
    this.send = view.querySelector(".composer .primary");
    this.select.addEventListener("change", reporting(() => this.show(this.select.value)));
    view.querySelector(".restart").addEventListener("click", () => this.restart());
    this.input.form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.send.disabled && this.input.value.trim()) reporting(() => this.#take(this.input.value))();
    });
    this.input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.input.form.requestSubmit();
    });
  }

  /** Only the user changes the chosen model or arena. If it becomes unavailable, the conversation waits for it. */
  async show(wanted) {
    const choices = await this.kind.choices();
    if (wanted && wanted !== this.choice) {
      this.choice = wanted;
      this.restart();
    }
    this.choice ||= choices[0]?.[0] ?? "";
    this.#isAvailable = offer(this.select, choices, this.choice);
    this.notice.textContent = this.#isAvailable ? "" : this.kind.whyUnavailable(this.choice, choices.length > 0);
    address(this.name, this.choice);
    for (const turn of this.turns) if (!this.#nodes.has(turn)) this.redraw(turn);
    this.save();
  }

  restart() {
    this.#request.abort();
    this.turns = [];
    this.#nodes.clear();
    this.thread.replaceChildren();
    this.save();
    this.input.focus();
  }

  redraw(turn) {
    if (!this.turns.includes(turn)) return;
    if (!this.#nodes.has(turn)) this.#nodes.set(turn, this.thread.appendChild(element("div", "turn")));
    const again = button("Regenerate", () => this.#regenerate(turn), "quiet again");
    this.#nodes.get(turn).replaceChildren(element("p", "question", turn.question), ...this.kind.draw(turn), again);
    this.save();
  }

  scrollTo(turn) {
    this.#nodes.get(turn)?.scrollIntoView({ block: "start" });
  }

  save() {
    const isOpen = this.turns.some((turn) => turn.reply === undefined);
    this.send.disabled = this.#isBusy || isOpen || !this.#isAvailable;
    this.thread.classList.toggle("settled", !this.#isBusy && this.#isAvailable);
    const turns = this.turns.filter((turn) => turn.isKept);
    sessionStorage.setItem(`modelyard.${this.name}`, JSON.stringify({ choice: this.choice, turns }));
  }

  #remove(turn) {
    this.turns = this.turns.filter((other) => other !== turn);
    this.#nodes.get(turn)?.remove();
  }

  async #regenerate(turn) {
    this.#remove(turn);
    await this.#take(turn.question);
  }

  async #take(question) {
    const said = ({ question, reply }) => [{ role: "user", content: question }, { role: "assistant", content: reply }];
    const messages = [...this.turns.flatMap(said), { role: "user", content: question }];
    const { signal } = (this.#request = new AbortController());
    const turn = { question };
    if (this.input.value === question) this.input.value = "";
    this.turns.push(turn);
    this.#isBusy = true;
    this.redraw(turn);
    this.scrollTo(turn);
    try {
      await this.kind.answer(turn, messages, signal);
    } catch (error) {
      if (!turn.isKept) {
        this.#remove(turn);
        if (!signal.aborted) this.input.value ||= question;
      }
      this.show().catch(() => {});
      throw error;
    } finally {
      this.#isBusy = false;
      this.save();
    }
  }
}

function layout({ title, about, chooser, empty, placeholder }) {
  const controls = element("div", "controls", element("label", "", `${chooser} `, element("select")), element("button", "restart", "Start over"));
  const input = Object.assign(element("textarea"), { rows: 1, ariaLabel: "Message", placeholder });
  const stop = Object.assign(element("button", "stop", "Stop"), { type: "button", hidden: true });
  return [
    element("div", "heading", element("div", "", element("h1", "", title), element("p", "", about)), controls),
    Object.assign(element("div", "thread"), { ariaLive: "polite" }),
    element("p", "empty", empty),
    Object.assign(element("p", "notice"), { role: "status" }),
    element("form", "composer", input, stop, element("button", "primary", "Send")),
  ];
}
