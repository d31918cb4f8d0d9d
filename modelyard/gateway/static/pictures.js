// Shows the picture of a message's `image_url` part.

import { download } from "./api.js";
import { element } from "./dom.js";

const LOGGED = /^picture:([0-9a-f]{64})$/;

/** A picture that is elsewhere is only named, since its host would learn who reads the log. A click enlarges the others. */
export function picture(url) {
  const [, digest] = url.match(LOGGED) ?? [];
  if (!digest && !url.startsWith("data:image/")) return missing(`A picture that is not kept here: ${url.slice(0, 200)}`);
  const image = Object.assign(element("img"), { alt: "A picture" });
  const node = Object.assign(element("button", "picture", image), { type: "button", ariaExpanded: "false" });
  node.addEventListener("click", () => (node.ariaExpanded = String(node.ariaExpanded !== "true")));
  image.addEventListener("error", () => node.replaceWith(missing("A picture that cannot be shown.")));
  if (!digest) image.src = url;
  // An image cannot send the key, so the picture is fetched first.
  else download(`api/v1/pictures/${digest}`).then(dataUrl).then((data) => (image.src = data), (error) => node.replaceWith(missing(error.message)));
  return node;
}

const missing = (why) => element("p", "faint", why);

export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });
}
