// The pictures that go with the next message. They are chosen, pasted or dropped.

import { button, element, reporting } from "./dom.js";
import { dataUrl, picture } from "./pictures.js";

const PORTABLE_TYPES = ["image/png", "image/jpeg", "image/webp"];
// Each turn sends all of its chat's pictures again, so a camera's photo is scaled down first.
const MAX_BYTES = 1 << 20;
const MAX_SIDE = 2048;

export class Attachments {
  urls = [];
  previews = element("div", "previews");
  #reading = Promise.resolve();

  constructor(textarea) {
    const chooser = Object.assign(element("input"), { type: "file", accept: "image/*", multiple: true });
    this.button = Object.assign(button("+", () => chooser.click(), "attach"), { ariaLabel: "Attach a picture", title: "Attach a picture" });
    const attach = (files) => (this.#reading = this.#reading.then(reporting(() => this.#read(files))));
    chooser.addEventListener("change", () => {
      attach([...chooser.files]);
      chooser.value = ""; // or else choosing the same file again would be no change
      textarea.focus();
    });
    textarea.addEventListener("paste", (event) => {
      // A spreadsheet's cells come both as text and as a picture, and the text is what is meant.
      if (event.clipboardData.files.length === 0 || event.clipboardData.getData("text/html") && event.clipboardData.getData("text/plain")) return;
      event.preventDefault();
      attach([...event.clipboardData.files]);
    });
    textarea.addEventListener("drop", (event) => {
      if (event.dataTransfer.files.length === 0) return;
      event.preventDefault();
      attach([...event.dataTransfer.files]);
    });
  }

  /** Resolves once the files that were given have been read. */
  ready() {
    return this.#reading;
  }

  add(urls) {
    this.#set([...this.urls, ...urls]);
  }

  take() {
    const { urls } = this;
    this.#set([]);
    return urls;
  }

  async #read(files) {
    for (const file of files) this.add([await dataUrl(await fitted(file))]);
  }

  #set(urls) {
    this.urls = urls;
    const remove = (place) => Object.assign(button("✕", () => this.#set(urls.toSpliced(place, 1))), { ariaLabel: "Remove the picture" });
    this.previews.replaceChildren(...urls.map((url, place) => element("span", "", picture(url), remove(place))));
  }
}

/** The file as it is if any model takes it, and otherwise as a JPEG that is turned upright. */
async function fitted(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} cannot be read as a picture. Attach a PNG, JPEG or WebP file.`);
  });
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  if (PORTABLE_TYPES.includes(file.type) && file.size <= MAX_BYTES && scale === 1) return file;
  const canvas = new OffscreenCanvas(...[bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale))));
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, canvas.width, canvas.height); // JPEG would turn what is transparent black
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });
}
