// Images for the playground's next message: dropped, pasted or picked.

import { showTrouble } from "./trouble.js";

const byId = (id) => document.getElementById(id);
const TYPES = ["image/jpeg", "image/png", "image/webp", "image/tiff"];
// How a dataset's text holds an image.
export const MARK = /<image \d+x\d+ ([0-9a-f]{32})>/g;

export const imagePart = (url) => ({ type: "image_url", image_url: { url } });
export const thumbnail = (src, alt = "An image") => Object.assign(document.createElement("img"), { src, alt, className: "sent-image" });

export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    Object.assign(new FileReader(), { onload: ({ target }) => resolve(target.result), onerror: reject }).readAsDataURL(blob);
  });
}

export class Attachments {
  #urls = new Map();

  constructor(form) {
    const picker = byId("image-files");
    byId("attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => this.#read([...picker.files]).then(() => (picker.value = "")));
    const take = (event, { files }) => files.length && (event.preventDefault(), this.#read([...files]));
    // Office programs copy a picture of the text along with it.
    form.addEventListener("paste", (event) => event.clipboardData.types.includes("text/rtf") || take(event, event.clipboardData));
    form.addEventListener("drop", (event) => take(event, event.dataTransfer));
    form.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  }

  /** Each as its data URL and its name. They are no longer attached. */
  take() {
    const taken = [...this.#urls.values()];
    this.#urls.clear();
    byId("attached").replaceChildren();
    return taken;
  }

  add({ url, name }) {
    const button = Object.assign(document.createElement("button"), { type: "button", title: `Remove ${name}`, ariaLabel: `Remove ${name}` });
    button.append(thumbnail(url, name));
    button.addEventListener("click", () => (this.#urls.delete(button), button.remove(), byId("attach").focus()));
    this.#urls.set(button, { url, name });
    byId("attached").append(button);
  }

  async #read(files) {
    for (const file of files) {
      const url = TYPES.includes(file.type) && (await dataUrl(file).catch(() => null));
      if (url) this.add({ url, name: file.name });
      else showTrouble(`${file.name} cannot be read as a JPEG, PNG, WebP or TIFF image. Save it as one of those.`);
    }
  }
}
