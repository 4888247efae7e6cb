// The playground's form: it sends each message to both panes, and shows what the device is doing.

import { ChatPane } from "./chat_pane.js";
import { clearOffline, showOffline } from "./trouble.js";

const byId = (id) => document.getElementById(id);
const form = byId("playground");
const api = `${form.dataset.root}/api`;
const [left, right] = ["left", "right"].map((side) => new ChatPane(byId(side), `${api}/chat`));
// The tuned model is usually on the right and brief, so it takes the first turn.
const panes = [right, left];
const message = byId("message");
let asking = null;

function setAsking(controller) {
  asking = controller;
  byId("stop").disabled = !asking;
  for (const control of [byId("send"), byId("clear"), left.select, right.select]) control.disabled = Boolean(asking);
}

async function send() {
  const text = message.value;
  if (asking || !text.trim()) return;
  const numbers = [...form.querySelectorAll("[type=number]")].filter((input) => input.value);
  setAsking(new AbortController());
  const settings = {
    system: byId("system").value,
    remember: byId("remember").checked,
    sampling: Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber])),
    signal: asking.signal,
  };
  message.value = "";
  message.focus();
  const heard = await Promise.all(panes.filter((pane) => pane.inUse).map((pane) => pane.ask(text, settings)));
  // A refused message need not be typed again.
  if (!heard.includes(true)) message.value ||= text;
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
  const { system, systemTemplate, promptTemplate } = right.select.selectedOptions[0].dataset;
  const hints = [];
  // A template that is only a column asks for nothing special.
  if (promptTemplate && !/^\{[^{}]*\}$/.test(promptTemplate)) hints.push(`It was trained on messages of this form: ${promptTemplate}`);
  if (systemTemplate && !system) hints.push(`Its system prompt was filled from columns, so write one like this: ${systemTemplate}`);
  byId("hint").textContent = hints.join("\n");
  byId("system").placeholder = system;
  byId("model-id").textContent = right.select.value;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  // Or app.js would take a quick second message for a double click.
  event.stopPropagation();
  send();
});
form.addEventListener("invalid", () => (byId("sampling").open = true), true);
message.addEventListener("keydown", (event) => {
  if (event.key === "Escape") asking?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
byId("stop").addEventListener("click", () => (asking?.abort(), message.focus()));
byId("clear").addEventListener("click", () => panes.forEach((pane) => pane.clear()));
byId("unload").addEventListener("click", () => fetch(`${api}/playground`, { method: "DELETE" }).then(showState, showOffline));
for (const pane of panes) {
  pane.select.addEventListener("change", () => {
    pane.clear();
    showChoice();
    history.replaceState(null, "", `?${new URLSearchParams({ left: left.select.value, right: right.select.value })}`);
  });
}

byId("origin").textContent = location.origin;
showChoice();
setInterval(() => document.hidden || showState(), 2000);
