import { call, stream } from "./api.js";
import { Conversation, ReplyCard } from "./conversation.js";

const view = document.querySelector("#chat-view");
const stop = view.querySelector(".stop");
const conversation = new Conversation(view, answer);
const KINDS = ["alias", "arena", "model"];

export async function showChat() {
  const { data } = await call("v1/models");
  data.sort((a, b) => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind));
  conversation.offer(
    data.map(({ id, kind }) => [id, kind === "model" || id.includes(":") ? id : `${id} (${kind})`]),
    "Say something to begin.",
    "No model is deployed yet.",
  );
}

async function answer(messages, turn, restarted) {
  const model = conversation.select.value;
  const card = new ReplyCard(model);
  const stopping = new AbortController();
  const signal = AbortSignal.any([restarted, stopping.signal]);
  let id;
  turn.append(card.node);
  stop.onclick = () => stopping.abort();
  stop.hidden = false;
  try {
    for await (const chunk of stream("v1/chat/completions", { model, messages }, signal)) {
      const following = innerHeight + scrollY > document.documentElement.scrollHeight - 80;
      id = chunk.id;
      card.name.textContent = chunk.model;
      card.text.append(chunk.choices[0]?.delta?.content ?? "");
      if (following) scrollTo(0, document.documentElement.scrollHeight);
    }
  } catch (error) {
    if (!(id && stopping.signal.aborted)) throw error;
  } finally {
    stop.hidden = true;
  }
  card.finish(id);
  return card.text.textContent;
}
