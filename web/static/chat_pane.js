// One side of the playground: a model and the conversation with it.

import { thumbnail } from "./attachments.js";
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

const element = (tag, className, textContent = "") => Object.assign(document.createElement(tag), { className, textContent, dir: "auto" });

function bubble({ role, content }) {
  const shown = element("p", `typed bubble ${role === "user" ? "user" : "given"}`);
  shown.append(...(Array.isArray(content) ? content.map((part) => part.text ?? thumbnail(part.image_url.url)) : [content ?? ""]));
  return shown;
}

function callCard(name, values) {
  const card = element("div", "bubble call");
  card.append(element("p", "small", "Calls "), element("pre", "", JSON.stringify(values, null, 2)));
  card.firstChild.append(element("strong", "mono", name));
  return card;
}

/** One answer as it comes: its reasoning, its text and its calls. */
class Answer {
  text = element("p", "typed bubble assistant");
  status = element("p", "typed muted small", "Waiting");
  // Until the model has written something.
  progress = Object.assign(document.createElement("progress"), { ariaLabel: "Waiting for the model" });
  #thought = null;
  #calls = [];

  show(reply) {
    if (reply.kind === "note") return this.status.before(element("p", "typed notice small", reply.text));
    if (reply.kind !== "status") this.progress.remove();
    if (reply.kind === "reasoning") this.#reasoning().append(reply.text);
    if (reply.kind === "text") this.#append(reply.text);
    if (reply.kind === "call") {
      this.#calls.push({ type: "function", function: { name: reply.name, arguments: reply.arguments } });
      this.status.before(callCard(reply.name, reply.arguments));
    }
    const doing = { status: reply.text, reasoning: "Thinking" }[reply.kind] ?? "Answering";
    this.status.textContent = reply.kind === "done" ? ending(reply) : doing;
  }

  #append(text) {
    if (!this.text.isConnected) {
      this.status.before(this.text);
      if (this.#thought) this.#thought.parentElement.open = false;
    }
    this.text.append(text);
  }

  #reasoning() {
    if (!this.#thought) {
      const box = Object.assign(element("details", "reasoning small"), { open: true });
      box.append(element("summary", "", "Reasoning"), (this.#thought = element("p", "typed")));
      this.status.before(box);
    }
    return this.#thought;
  }

  /** Null until there is text or a call. */
  get message() {
    if (!this.text.textContent && !this.#calls.length) return null;
    const message = { role: "assistant", content: this.text.textContent };
    if (this.#thought) message.reasoning_content = this.#thought.textContent;
    if (this.#calls.length) message.tool_calls = this.#calls;
    return message;
  }
}

export class ChatPane {
  #log;
  #address;
  #frame = null;
  // Only exchanges that got an answer, so that roles always alternate.
  #messages = [];

  constructor(section, address) {
    this.select = section.querySelector("select");
    this.name = section.querySelector("input");
    this.#log = section.querySelector(".conversation");
    this.#address = address;
  }

  /** The run's id, its system prompt and its prompt template. Empty for a model that has no run. */
  get about() {
    return this.select.selectedOptions[0].dataset;
  }

  get inUse() {
    return this.select.value !== "none";
  }

  get isUntrained() {
    return this.inUse && !this.about.run;
  }

  get model() {
    return this.select.value + (this.isUntrained ? this.name.value.trim() : "");
  }

  clear() {
    this.#messages = [];
    this.#log.replaceChildren();
    this.name.hidden = !this.isUntrained;
  }

  /** Resolves to whether the model got to the question. `expected` is the data's own answer, if it has one. */
  async ask({ turns, system, expected }, { remember, request, signal }) {
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...(remember ? this.#messages : []), ...turns];
    const answer = new Answer();
    this.#log.append(...turns.map(bubble), answer.status, answer.progress);
    this.#log.scrollTop = this.#log.scrollHeight;
    this.#log.ariaBusy = "true";
    let failed = false;
    try {
      await this.#stream({ model: this.model, messages, ...request }, signal, answer);
    } catch (error) {
      failed = !signal.aborted;
      const reason = error instanceof TypeError ? "The studio is not answering." : error.message;
      this.#following(() => (answer.status.textContent = failed ? reason : "Stopped"));
      if (failed) answer.status.className = "typed notice error small";
    }
    this.#log.ariaBusy = "false";
    answer.progress.remove();
    if (expected && !failed) this.#showExpected(expected, answer.status);
    if (!answer.message) return !failed;
    this.#messages.push(...turns, answer.message);
    // The editor takes no new images.
    const isText = !messages.some(({ content }) => Array.isArray(content));
    if (!failed && this.about.run && isText) this.#offerCorrection(answer.status, { messages: [...messages, answer.message] });
    return !failed;
  }

  #showExpected({ content, tool_calls: calls = [] }, status) {
    const texts = [content, ...calls.map((call) => `${call.function.name} ${JSON.stringify(call.function.arguments)}`)];
    this.#following(() => status.before(element("p", "typed small expected", `In the data: ${texts.filter(Boolean).join("\n")}`)));
  }

  /** The editor opens in another tab, so that the conversation stays. */
  #offerCorrection(status, exchange) {
    const model = this.model;
    const button = Object.assign(document.createElement("button"), { type: "button", className: "small correct", textContent: "Correct and add to the data" });
    button.addEventListener("click", () => {
      const form = document.getElementById("correction");
      form.elements.model.value = model;
      form.elements.exchange.value = JSON.stringify(exchange);
      form.submit();
    });
    this.#following(() => status.after(button));
  }

  async #stream(body, signal, answer) {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(this.#address, { method: "POST", headers, body: JSON.stringify(body), signal });
    if (!response.ok) throw await refusalOf(response);
    let done = false;
    for await (const reply of jsonLines(response)) {
      if (reply.kind === "error") throw new Error(reply.text);
      done = reply.kind === "done";
      this.#following(() => answer.show(reply));
    }
    if (!done) throw new Error("The answer broke off. Send the message again.");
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
