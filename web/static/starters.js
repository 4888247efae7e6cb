// What the playground offers for a run: held-out prompts to click, its tools, and its template's fields.

import { dataUrl, imagePart, MARK, thumbnail } from "./attachments.js";
import { showOffline, showTrouble } from "./trouble.js";

const byId = (id) => document.getElementById(id);
const NOTHING = { prompts: [], tools: [], fields: [] };

function fieldFor(name, place) {
  const field = Object.assign(document.createElement("div"), { className: "field" });
  const id = `field-${place}`;
  field.append(
    Object.assign(document.createElement("label"), { htmlFor: id, textContent: name }),
    Object.assign(document.createElement("textarea"), { id, rows: 1, dir: "auto" }),
  );
  return field;
}

export class Starters {
  #api;
  #ask;
  #about = {};
  #fields = [];
  // What was last put into the tools' field. The user's own are left alone.
  #tools = "";
  buttons = [];

  constructor(api, ask) {
    this.#api = api;
    this.#ask = ask;
    byId("fill").addEventListener("change", () => this.#showFields());
  }

  async show(about) {
    if (about.run === this.#about.run) return;
    this.#about = about;
    const response = about.run && (await fetch(`${this.#api}/runs/${about.run}/starters`).catch(showOffline));
    const { prompts, tools, fields } = response?.ok ? await response.json() : NOTHING;
    if (about !== this.#about) return;
    this.#showPrompts(prompts);
    this.#offerTools(tools);
    this.#fields = fields;
    byId("fields").replaceChildren(...fields.map(fieldFor));
    this.#showFields();
  }

  /** The system prompt and the prompt, as training would make them of the fields. */
  async filled() {
    if (byId("fields").hidden) return {};
    const values = Object.fromEntries(this.#fields.map((name, place) => [name, byId(`field-${place}`).value]));
    const nothing = { prompt: "" };
    if (this.#about.promptTemplate && !Object.values(values).join("").trim()) return nothing;
    const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(values) };
    const response = await fetch(`${this.#api}/runs/${this.#about.run}/prompt`, request).catch(showOffline);
    const answer = await response?.json().catch(() => null);
    if (response && !response.ok) showTrouble(answer?.detail ?? `The request failed with status ${response.status}.`);
    return response?.ok ? answer : nothing;
  }

  /** With each image in place of its mark. One that cannot be had stays a mark, which the model refuses. */
  async withImages(starter) {
    const partOf = async (piece, place) => {
      if (place % 2 === 0) return { type: "text", text: piece };
      const response = await fetch(this.#imageAddress(piece)).catch(showOffline);
      return response?.ok ? imagePart(await dataUrl(await response.blob())) : { type: "text", text: `<image 1x1 ${piece}>` };
    };
    const filled = async (message) => {
      const pieces = (message.content ?? "").split(MARK);
      return pieces.length > 1 ? { ...message, content: await Promise.all(pieces.map(partOf)) } : message;
    };
    return { ...starter, messages: await Promise.all(starter.messages.map(filled)) };
  }

  #imageAddress(id) {
    return `${this.#api}/runs/${this.#about.run}/starters/images/${id}`;
  }

  #showPrompts(prompts) {
    this.buttons.forEach((button) => button.remove());
    const texts = prompts.map(({ messages }) => messages.at(-1).content.replace(MARK, ""));
    // Rows made by one template start alike, and a button shows only a few words.
    const words = texts.map((text) => text.split(/(?<=\s)/));
    const shared = words.length > 1 ? Math.max(0, words[0].findIndex((word, at) => words.some((other) => other[at] !== word))) : 0;
    this.buttons = prompts.map((prompt, place) => {
      const textContent = ((shared > 1 ? `…${words[place].slice(shared).join("")}` : texts[place]) || "(empty)").slice(0, 120);
      const button = Object.assign(document.createElement("button"), { type: "button", className: "small", dir: "auto", textContent, title: texts[place].slice(0, 1000) });
      const [, image] = prompt.messages.at(-1).content.split(MARK);
      if (image) button.replaceChildren(thumbnail(this.#imageAddress(image), `Held-out image ${place + 1}`), Object.assign(document.createElement("span"), { textContent: texts[place] && textContent }));
      button.addEventListener("click", () => this.#ask(prompt));
      return button;
    });
    byId("starters").append(...this.buttons);
    byId("starters").hidden = !prompts.length;
  }

  #offerTools(tools) {
    const field = byId("tools");
    if (field.value !== this.#tools) return;
    field.value = this.#tools = tools.length ? JSON.stringify(tools, null, 2) : "";
    field.dispatchEvent(new Event("input"));
  }

  #showFields() {
    const { promptTemplate } = this.#about;
    const fills = this.#fields.length > 0 && byId("fill").checked;
    byId("templated").hidden = !this.#fields.length;
    byId("fields").hidden = !fills;
    byId("message").hidden = fills && Boolean(promptTemplate);
    byId("hint").textContent = this.#fields.length && promptTemplate ? `It was trained on messages of this form: ${promptTemplate}` : "";
  }
}
