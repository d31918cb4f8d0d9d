// A reply's card, with its thumbs.

import { call, voter } from "./api.js";
import { element, reporting } from "./dom.js";
import { markdown } from "./markdown.js";

export const CUT = "Cut off at the length limit.";

/** A reply has `content`, and may have a `note` on why it is unfinished. Its `thumb` is noted on it, for a reload. */
export function replyCard(name, reply, { isBusy = false, takesThumb = true } = {}) {
  const card = element("article", "reply", element("header", "", element("span", "name", name)), markdown(reply));
  card.ariaBusy = String(isBusy);
  if (reply.note && !isBusy) card.append(element("p", "note", reply.note));
  if (takesThumb && reply.id && !isBusy) card.append(thumbsFor(reply));
  return card;
}

function thumbsFor(reply) {
  const thumbs = document.querySelector("#thumbs").content.firstElementChild.cloneNode(true);
  const [up, down, form, saved] = thumbs.children;
  const input = form.querySelector("input");
  const draw = () => ([up.ariaPressed, down.ariaPressed] = [true, false].map((isUp) => String(reply.thumb?.up === isUp)));
  async function give(thumb) {
    const stored = await call(`api/v1/replies/${reply.id}/thumb`, { ...thumb, voter: voter() });
    reply.thumb = thumb;
    draw();
    return stored;
  }
  const press = reporting(async ({ currentTarget }) => {
    await give({ ...reply.thumb, up: currentTarget === up });
    [form.hidden, saved.hidden] = [false, true];
  });
  const save = reporting(async (event) => {
    event.preventDefault();
    const { text_stored } = await give({ ...reply.thumb, comment: input.value });
    saved.textContent = text_stored ? "Saved" : "Saved, without the chat's text";
    [form.hidden, saved.hidden] = [true, false];
  });
  up.addEventListener("click", press);
  down.addEventListener("click", press);
  form.addEventListener("submit", save);
  input.value = reply.thumb?.comment ?? "";
  draw();
  return thumbs;
}
