// The playground's form: it sends each message to both panes, and shows what the device is doing.

import { Attachments, imagePart } from "./attachments.js";
import { ChatPane } from "./chat_pane.js";
import { Starters } from "./starters.js";
import { clearOffline, showOffline } from "./trouble.js";

const byId = (id) => document.getElementById(id);
const form = byId("playground");
const api = `${form.dataset.root}/api`;
const [left, right] = ["left", "right"].map((side) => new ChatPane(byId(side), `${api}/chat`));
// The tuned model is usually on the right and brief, so it takes the first turn.
const panes = [right, left];
const message = byId("message");
const starters = new Starters(api, (starter) => send(async () => askedIn(await starters.withImages(starter))));
const attachments = new Attachments(form);
let asking = null;

function setAsking(controller) {
  asking = controller;
  byId("stop").disabled = !asking;
  const controls = [byId("send"), byId("clear"), ...panes.flatMap((pane) => [pane.select, pane.name]), ...starters.buttons];
  for (const control of controls) control.disabled = Boolean(asking);
}

function askedIn({ messages, tools, expected }) {
  const [first, ...rest] = messages;
  const hasSystem = first.role === "system";
  return { turns: hasSystem ? rest : messages, system: hasSystem ? first.content : "", tools, expected };
}

async function typed() {
  const filled = await starters.filled();
  const text = filled.prompt ?? message.value;
  const images = attachments.take();
  if (!text.trim() && !images.length) return null;
  if (filled.prompt == null) message.value = "";
  const content = images.length ? [...images.map(({ url }) => imagePart(url)), { type: "text", text }] : text;
  return { turns: [{ role: "user", content }], images, system: filled.system, typed: filled.prompt == null ? text : "" };
}

/** Undefined if the field is empty. A mistake is shown at the field, and keeps the form from being sent. */
function jsonIn(id) {
  const field = byId(id);
  field.setCustomValidity("");
  try {
    return field.value.trim() ? JSON.parse(field.value) : undefined;
  } catch (error) {
    field.setCustomValidity(`This is not valid JSON. ${error.message}`);
  }
}

function requestFor(asked) {
  const numbers = [...form.querySelectorAll("[type=number]")].filter((input) => input.value);
  const [tools, schema] = [asked.tools?.length ? asked.tools : jsonIn("tools"), jsonIn("schema")];
  return {
    ...Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber])),
    tools,
    tool_choice: byId("require").checked ? "required" : undefined,
    response_format: schema && { type: "json_schema", json_schema: { name: "answer", schema } },
  };
}

async function send(question) {
  if (asking || !form.reportValidity()) return;
  setAsking(new AbortController());
  const asked = await question();
  if (asked) {
    asked.system = byId("system").value || asked.system;
    const settings = { remember: byId("remember").checked, request: requestFor(asked), signal: asking.signal };
    const heard = await Promise.all(panes.filter((pane) => pane.inUse).map((pane) => pane.ask(asked, settings)));
    // A refused message need not be typed again.
    if (!heard.includes(true)) {
      message.value ||= asked.typed ?? "";
      asked.images?.forEach((image) => attachments.add(image));
    }
  }
  setAsking(null);
  showState();
}

async function showState() {
  const response = await fetch(`${api}/playground`).catch(showOffline);
  if (!response?.ok) return;
  clearOffline();
  const { state, message: text } = await response.json();
  const busy = state === "busy";
  byId("busy").hidden = !busy;
  byId("unload").hidden = state !== "ready" || Boolean(asking);
  // Screen readers would repeat a text that is set again.
  for (const [place, words] of [[byId("busy").firstElementChild, text], [byId("state"), busy ? "" : text]]) {
    if (place.textContent !== words) place.textContent = words;
  }
}

function showChoice() {
  const { about } = panes.find((pane) => pane.about.run) ?? right;
  byId("system").placeholder = about.system ?? "";
  byId("model-id").textContent = JSON.stringify(right.model).slice(1, -1);
  byId("key").textContent = right.isUntrained ? "ACCESS_TOKEN" : byId("key").dataset.key;
  starters.show(about);
}

function countTools() {
  const count = jsonIn("tools")?.length;
  Object.assign(byId("tool-count"), { hidden: !count, textContent: `${count} tool${count === 1 ? "" : "s"} on offer` });
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  // Or app.js would take a quick second message for a double click.
  event.stopPropagation();
  send(typed);
  if (!message.hidden) message.focus();
});
form.addEventListener("invalid", ({ target }) => (target.closest("details").open = true), true);
byId("composer").addEventListener("keydown", (event) => {
  if (event.key === "Escape") asking?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !event.target.matches("textarea")) return;
  event.preventDefault();
  form.requestSubmit();
});
byId("tools").addEventListener("input", countTools);
byId("schema").addEventListener("input", () => jsonIn("schema"));
byId("stop").addEventListener("click", () => (asking?.abort(), message.focus()));
byId("clear").addEventListener("click", () => panes.forEach((pane) => pane.clear()));
byId("unload").addEventListener("click", () => fetch(`${api}/playground`, { method: "DELETE" }).then(showState, showOffline));
for (const pane of panes) {
  for (const control of [pane.select, pane.name]) {
    control.addEventListener("change", () => {
      pane.clear();
      showChoice();
      history.replaceState(null, "", `?${new URLSearchParams({ left: left.model, right: right.model })}`);
    });
  }
}

byId("origin").textContent = location.origin;
showChoice();
setInterval(() => document.hidden || showState(), 2000);
