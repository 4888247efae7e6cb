// One side of the playground: a model and the conversation with it.

import { count } from "./format.js";

async function* jsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.filter(Boolean).map((line) => JSON.parse(line));
  }
}

async function refusalOf(response) {
  const { detail } = await response.json().catch(() => ({}));
  return new Error(typeof detail === "string" ? detail : `The request failed with status ${response.status}.`);
}

function ending({ finish_reason, completion_tokens: tokens, seconds }) {
  const length = `${count(tokens)} token${tokens === 1 ? "" : "s"} in ${seconds.toFixed(1)} s`;
  return finish_reason === "length" ? `${length}, cut off at the longest answer` : length;
}

export class ChatPane {
  #log;
  #address;
  #frame = null;
  // Only exchanges that got an answer, so that roles always alternate.
  #messages = [];

  constructor(section, address) {
    this.select = section.querySelector("select");
    this.#log = section.querySelector(".conversation");
    this.#address = address;
  }

  get inUse() {
    return this.select.value !== "none";
  }

  clear() {
    this.#messages = [];
    this.#log.replaceChildren();
  }

  /** Resolves to whether the model got to the question. */
  async ask(text, { system, remember, sampling, signal }) {
    const question = { role: "user", content: text };
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...(remember ? this.#messages : []), question];
    this.#line("bubble user", text);
    const answer = this.#line("bubble assistant", "");
    const status = this.#line("muted small", "Waiting");
    this.#log.scrollTop = this.#log.scrollHeight;
    this.#log.ariaBusy = "true";
    let failed = false;
    try {
      await this.#stream({ model: this.select.value, messages, ...sampling }, signal, answer, status);
    } catch (error) {
      failed = !signal.aborted;
      const reason = error instanceof TypeError ? "The studio is not answering." : error.message;
      this.#following(() => (status.textContent = failed ? reason : "Stopped"));
      if (failed) status.className = "typed notice error small";
    }
    this.#log.ariaBusy = "false";
    if (answer.textContent) this.#messages.push(question, { role: "assistant", content: answer.textContent });
    if (answer.textContent && !failed) this.#offerCorrection(status, [...messages, this.#messages.at(-1)]);
    return !failed;
  }

  /** The editor opens in another tab, so that the conversation stays. */
  #offerCorrection(status, messages) {
    const model = this.select.value;
    const button = Object.assign(document.createElement("button"), { type: "button", className: "small correct", textContent: "Correct and add to the data" });
    button.addEventListener("click", () => {
      const form = document.getElementById("correction");
      form.elements.model.value = model;
      form.elements.exchange.value = JSON.stringify({ messages });
      form.submit();
    });
    this.#following(() => status.after(button));
  }

  async #stream(body, signal, answer, status) {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(this.#address, { method: "POST", headers, body: JSON.stringify(body), signal });
    if (!response.ok) throw await refusalOf(response);
    let done = false;
    for await (const reply of jsonLines(response)) {
      if (reply.kind === "error") throw new Error(reply.text);
      done = reply.kind === "done";
      this.#following(() => {
        if (reply.kind === "note") return answer.before(this.#line("notice small", reply.text));
        if (reply.kind === "text") answer.append(reply.text);
        status.textContent = done ? ending(reply) : reply.kind === "status" ? reply.text : "Answering";
      });
    }
    if (!done) throw new Error("The answer broke off. Send the message again.");
  }

  #line(style, text) {
    const line = Object.assign(document.createElement("p"), { className: `typed ${style}`, dir: "auto", textContent: text });
    return this.#log.appendChild(line);
  }

  /** Keeps the end in view, unless the reader has scrolled back. Measuring at every token would freeze the page. */
  #following(change) {
    const log = this.#log;
    if (!this.#frame) {
      const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
      this.#frame = requestAnimationFrame(() => {
        this.#frame = null;
        log.normalize();
        if (atEnd) log.scrollTop = log.scrollHeight;
      });
    }
    change();
  }
}
