// Keeps the run page up to date from the run's event stream.

import { Curves } from "./curves.js";
import { notifyOfEnd } from "./notify.js";
import "./tabs.js";
import { clearOffline, showOffline, showTrouble } from "./trouble.js";

const MOST_LOG_CHARACTERS = 200_000;

const section = document.querySelector("#charts");
const log = document.querySelector("#log");
const curves = new Curves(section);
let { lastEvent, status } = section.dataset;
let stream = null;

const isActive = (state = status) => state === "queued" || state === "running";
// As the page shows it. The stream may be behind, or closed.
let ended = !isActive();

/** Calls `work` soon after each request, but at most once in `milliseconds` and never twice at a time. */
function throttled(milliseconds, work) {
  let busy = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (busy) return;
    busy = true;
    while (wanted) {
      await new Promise((done) => setTimeout(done));
      wanted = false;
      await work();
      await new Promise((done) => setTimeout(done, milliseconds));
    }
    busy = false;
  };
}

const redraw = throttled(250, () => curves.draw());
// A failed request is reported by app.js.
const refresh = throttled(700, async () => {
  const { page, task } = section.dataset;
  await htmx.ajax("GET", `${page}/state?task=${task}`, { source: section, swap: "none" }).catch(() => {});
  const { dataset: shown, textContent: name } = document.querySelector("h1");
  if (ended || isActive(shown.status)) return;
  ended = true;
  notifyOfEnd(`${name} has ${shown.status}`, shown.outcome);
});

function appendLog({ text }) {
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
  log.append(text);
  if (log.textContent.length > 2 * MOST_LOG_CHARACTERS) log.textContent = log.textContent.slice(-MOST_LOG_CHARACTERS);
  if (following) log.scrollTop = log.scrollHeight;
}

const HANDLERS = {
  metric: (data) => (curves.addMetric(data), redraw()),
  evaluation: (data) => (curves.addEvaluation(data), redraw()),
  rewind: (data) => (curves.rewind(data), redraw()),
  status: (data) => (status = data.status),
  log: appendLog,
  // These only change what the server renders.
  progress() {},
  note() {},
  samples() {},
  engine() {},
};

function follow() {
  stream?.close();
  // A browser allows few connections to one host, so a tab in the background gives its own back.
  if (document.hidden) return;
  stream = new EventSource(`${section.dataset.events}?after=${lastEvent}`);
  for (const [kind, handle] of Object.entries(HANDLERS)) {
    stream.addEventListener(kind, (event) => {
      lastEvent = event.lastEventId;
      handle(JSON.parse(event.data));
      refresh();
    });
  }
  stream.onopen = clearOffline;
  // The server also ends the stream when the run ends.
  stream.onerror = () => {
    stream.close();
    if (!isActive()) return;
    showOffline();
    setTimeout(follow, 2000);
  };
}

log.scrollTop = log.scrollHeight;
log.closest("[role=tabpanel]").addEventListener("opened", () => (log.scrollTop = log.scrollHeight));
for (const evaluation of JSON.parse(section.dataset.evaluations)) curves.addEvaluation(evaluation);
await curves.load(`${section.dataset.page}/curves`).catch((error) => showTrouble(error.message));
curves.draw();
if (isActive()) follow();
document.addEventListener("visibilitychange", follow);
// The tab's title still shows the progress.
setInterval(() => document.hidden && !ended && refresh(), 5000);
