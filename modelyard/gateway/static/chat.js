import { call, stream } from "./api.js";
import { Conversation } from "./conversation.js";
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
    return model ? `“${model}” does not answer now.${hasOthers ? " Choose another to start over." : ""}` : "No model is deployed yet.";
  },

  async answer(turn, messages, restarted) {
    const stopping = new AbortController();
    const signal = AbortSignal.any([restarted, stopping.signal]);
    const stop = document.querySelector("#chat-view .stop");
    let note;
    stop.onclick = () => stopping.abort();
    stop.hidden = false;
    try {
      for await (const { id, model, choices } of stream("v1/chat/completions", { model: chat.choice, messages }, signal)) {
        const following = innerHeight + scrollY > document.documentElement.scrollHeight - 80;
        // Until the stream has ended, this is what a reload would show.
        Object.assign(turn, { id, model, isKept: true, note: "It broke off before its end." });
        turn.reply = (turn.reply ?? "") + (choices[0]?.delta?.content ?? "");
        if (choices[0]?.finish_reason === "length") note = CUT;
        streaming.add(turn);
        chat.redraw(turn);
        if (following) scrollTo(0, document.documentElement.scrollHeight);
      }
      turn.note = note;
    } catch (error) {
      if (stopping.signal.aborted) turn.note = "You stopped it here.";
      throw error;
    } finally {
      stop.hidden = true;
      streaming.delete(turn);
      chat.redraw(turn);
    }
  },

  draw(turn) {
    const isBusy = streaming.has(turn) || !turn.isKept;
    return [replyCard(turn.model ?? chat.choice, { content: turn.reply, id: turn.id, note: !isBusy && turn.note }, isBusy)];
  },
});

const streaming = new WeakSet();
