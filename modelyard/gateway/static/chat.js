import { call, stream } from "./api.js";
import { Conversation } from "./conversation.js";
import { following } from "./markdown.js";
import { CUT, replyCard } from "./reply.js";

const KINDS = ["alias", "arena", "model"];

export const chat = new Conversation("chat", {
  words: {
    title: "Chat",
    about: "Talk to one version, to an alias, or to whichever model an arena picks.",
    chooser: "Model",
    empty: "Say something to begin.",
    placeholder: "Write a message",
  },

  async choices() {
    const { data } = await call("v1/models");
    data.sort((a, b) => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind));
    return data.map(({ id, kind }) => [id, kind === "model" || id.includes(":") ? id : `${id} (${kind})`]);
  },

  whyUnavailable(model, hasOthers) {
    return model ? `“${model}” does not answer now.${hasOthers ? " Choose another." : ""}` : "No model is deployed yet.";
  },

  async answer(turn, { choice, messages, signal }) {
    // Until the stream has ended, the note is what a reload would show.
    const reply = (turn.answer = { model: choice, content: "", note: "It broke off before its end." });
    let isCut = false;
    try {
      for await (const { id, model, choices } of stream("v1/chat/completions", { model: choice, messages }, signal)) {
        const { delta, finish_reason } = choices[0] ?? {};
        Object.assign(reply, { id, model, content: reply.content + (delta?.content ?? delta?.refusal ?? "") });
        isCut ||= finish_reason === "length";
        following(chat.thread, () => chat.redraw(turn));
      }
      reply.note = isCut ? CUT : undefined;
    } finally {
      if (signal.aborted) reply.note = "You stopped it here.";
    }
  },

  hasAnswer: (turn) => Boolean(turn.answer?.content),
  reply: (turn) => turn.answer?.content,
  draw: ({ answer = { model: chat.choice, content: "" } }, isBusy) => [replyCard(answer.model, answer, { isBusy })],
});
