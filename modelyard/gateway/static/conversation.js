// What a chat and a battle share: the choice of who answers, the thread, and the composer.

import { Attachments } from "./attachments.js";
import { address, button, element, heading, offer, reporting } from "./dom.js";
import { picture } from "./pictures.js";

const LOST_PICTURES = "This tab had no room to keep the pictures over a reload, so the models no longer see them.";

/**
 * Each model or arena has a thread of its own, so going to another and back loses nothing.
 *
 * A turn is plain data, so that a reload keeps it. It begins as a `question` with its `pictures`. The `kind` says the rest:
 * - `answer(turn, {choice, messages, signal})` fills a turn in;
 * - `hasAnswer(turn)` says whether it has anything worth keeping;
 * - `reply(turn)` is the text to go on from, if there is one yet;
 * - `whenAnswered(turn)`, if it is given, is called once a whole answer is drawn;
 * - `draw(turn, isBusy)` gives its nodes.
 */
export class Conversation {
  #threads;
  /** By choice, the `turn` that is being answered, the `earlier` ones, and whether it `isAgain` in place of another. */
  #asking = new Map();
  #nodes = new WeakMap();
  #isAvailable = false;

  constructor(name, kind) {
    const { choice = "", threads = [] } = JSON.parse(sessionStorage.getItem(`modelyard.${name}`)) ?? {};
    Object.assign(this, { name, kind, choice });
    this.#threads = new Map(threads);
    document.querySelector(`#${name}-view`).append(...this.#layout(kind.words));
    document.addEventListener("visibilitychange", () => this.#save());
    addEventListener("pagehide", () => this.#save());
  }

  #layout({ title, about, chooser, empty, placeholder }) {
    this.select = element("select");
    this.thread = Object.assign(element("div", "thread"), { ariaLive: "polite" });
    this.notice = Object.assign(element("p", "notice"), { role: "status" });
    this.input = Object.assign(element("textarea"), { rows: 1, ariaLabel: "Message", placeholder });
    this.attachments = new Attachments(this.input);
    this.stop = Object.assign(button("Stop", () => this.#asking.get(this.choice)?.request.abort(), "stop"), { hidden: true });
    this.send = Object.assign(element("button", "primary", "Send"), { disabled: true });
    const composer = element("form", "composer", this.attachments.previews, this.attachments.button, this.input, this.stop, this.send);

    this.select.addEventListener("change", reporting(() => this.show(this.select.value)));
    composer.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.send.disabled) reporting(() => this.#sendDraft())();
    });
    this.input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      composer.requestSubmit();
    });
    const controls = [element("label", "", `${chooser} `, this.select), button("Start over", () => this.#restart())];
    return [heading(title, about, controls), this.thread, element("p", "empty", empty), this.notice, composer];
  }

  /** Only the user changes the chosen model or arena. If it becomes unavailable, the conversation waits for it. */
  async show(wanted) {
    if (wanted && wanted !== this.choice) [this.choice, this.#isAvailable] = [wanted, false];
    address(this.name, this.choice);
    this.#drawThread();
    const choices = await this.kind.choices();
    this.choice ||= choices[0]?.[0] ?? "";
    this.#isAvailable = offer(this.select, choices, this.choice);
    this.notice.textContent = this.#isAvailable ? "" : this.kind.whyUnavailable(this.choice, choices.length > 0);
    address(this.name, this.choice);
    this.#drawThread();
  }

  /** Draw a turn that has changed. */
  redraw(turn) {
    this.#drawTurn(turn);
    this.#drawThread();
  }

  scrollTo(turn) {
    this.#nodes.get(turn)?.scrollIntoView({ block: "start" });
  }

  get #turns() {
    return this.#threads.get(this.choice) ?? [];
  }

  #drawTurn(turn) {
    if (!this.#nodes.has(turn)) this.#nodes.set(turn, element("div", "turn"));
    const isBusy = [...this.#asking.values()].some((asking) => asking.turn === turn);
    const question = element("div", "question", ...turn.pictures.map(picture), turn.question && element("p", "verbatim", turn.question));
    if (turn.hadPictures) question.append(element("p", "note", LOST_PICTURES));
    const again = button("Regenerate", () => this.#ask({ question: turn.question, pictures: turn.pictures, hadPictures: turn.hadPictures }, true), "quiet again");
    this.#nodes.get(turn).replaceChildren(question, ...this.kind.draw(turn, isBusy), again);
    return this.#nodes.get(turn);
  }

  #drawThread() {
    const asking = this.#asking.get(this.choice);
    const turns = asking ? [...asking.earlier, asking.turn] : this.#turns;
    const nodes = turns.map((turn) => this.#nodes.get(turn) ?? this.#drawTurn(turn));
    // Nodes that stay are not moved, which would drop the reader's selection and focus.
    for (const node of [...this.thread.children]) if (!nodes.includes(node)) node.remove();
    this.thread.append(...nodes.slice(this.thread.childElementCount));
    const isSettled = !asking && this.#isAvailable;
    this.thread.classList.toggle("settled", isSettled);
    this.send.disabled = !isSettled || turns.some((turn) => this.kind.reply(turn) === undefined);
    this.stop.hidden = !asking;
  }

  #restart() {
    this.#asking.get(this.choice)?.request.abort();
    this.#asking.delete(this.choice);
    this.#threads.delete(this.choice);
    this.#drawThread();
    this.#save();
    this.input.focus();
  }

  async #sendDraft() {
    await this.attachments.ready();
    if (this.send.disabled || !(this.input.value.trim() || this.attachments.urls.length)) return;
    const turn = { question: this.input.value, pictures: this.attachments.take() };
    this.input.value = "";
    await this.#ask(turn, false);
  }

  /** A turn that `isAgain` takes the last one's place only once it is whole, so a failure loses no reply. */
  async #ask(turn, isAgain) {
    const { choice, kind } = this;
    const earlier = isAgain ? this.#turns.slice(0, -1) : this.#turns;
    const messages = [...earlier.flatMap((each) => [asked(each), { role: "assistant", content: kind.reply(each) }]), asked(turn)];
    const asking = { turn, earlier, isAgain, request: new AbortController() };
    this.#asking.set(choice, asking);
    this.redraw(turn);
    this.scrollTo(turn);
    let isWhole = false;
    try {
      await kind.answer(turn, { choice, messages, signal: asking.request.signal });
      isWhole = true;
    } finally {
      if (this.#asking.get(choice) === asking) this.#settle(choice, isWhole);
    }
  }

  #settle(choice, isWhole) {
    const { turn, earlier, isAgain } = this.#asking.get(choice);
    this.#asking.delete(choice);
    if (isWhole || (!isAgain && this.kind.hasAnswer(turn))) {
      this.#threads.set(choice, [...earlier, turn]);
    } else if (!isAgain) {
      this.input.value = [turn.question, this.input.value].filter(Boolean).join("\n\n");
      this.attachments.add(turn.pictures);
    }
    this.redraw(turn);
    this.#save();
    if (isWhole) this.kind.whenAnswered?.(turn);
    else this.show().catch(() => {}); // the model may be gone
  }

  #save() {
    const threads = new Map(this.#threads);
    for (const [choice, { turn, earlier, isAgain }] of this.#asking) {
      if (!isAgain && this.kind.hasAnswer(turn)) threads.set(choice, [...earlier, turn]);
    }
    const withoutPictures = (_, value) => (value?.pictures?.length ? { ...value, pictures: [], hadPictures: true } : value);
    for (const replacer of [null, withoutPictures]) {
      try {
        return sessionStorage.setItem(`modelyard.${this.name}`, JSON.stringify({ choice: this.choice, threads: [...threads] }, replacer));
      } catch (error) {
        if (error.name !== "QuotaExceededError") throw error; // a tab has room for about 5 MB
      }
    }
  }
}

function asked({ question, pictures }) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  if (question.trim()) parts.push({ type: "text", text: question });
  return { role: "user", content: pictures.length ? parts : question };
}
