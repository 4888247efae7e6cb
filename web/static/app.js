// What every page does: report failed requests, guard forms, upload files and copy text.

import { clearOffline, showOffline, showTrouble } from "./trouble.js";

const on = (kind, handle) => document.addEventListener(kind, handle);

on("htmx:sendError", showOffline);
on("htmx:beforeOnLoad", clearOffline);
on("htmx:responseError", ({ target, detail: { xhr } }) => {
  // Asking again would only be refused again, unless it is a proxy that is waiting for the studio.
  if (target.matches("[hx-trigger^=every]") && xhr.status < 502) target.remove();
  const isOurs = xhr.getResponseHeader("Content-Type")?.startsWith("text/plain");
  showTrouble(isOurs ? xhr.responseText : `The request failed with status ${xhr.status}. Reload the page.`);
});

// Putting back the same HTML would only restart animations and lose a selection or a click.
const shown = new Map();
function skipIfSame(detail, html) {
  if (shown.get(detail.target.id) === html) detail.shouldSwap = false;
  shown.set(detail.target.id, html);
}
on("htmx:beforeSwap", ({ detail }) => detail.target.id === "content" && skipIfSame(detail, detail.serverResponse));
on("htmx:oobBeforeSwap", ({ detail }) => skipIfSame(detail, detail.fragment.innerHTML));

// A double click sends a form once.
let lastSubmit = { form: null, time: 0 };
on("submit", (event) => {
  const form = event.target;
  const repeated = lastSubmit.form === form && event.timeStamp - lastSubmit.time < 1000;
  if (repeated || (form.dataset.confirm && !confirm(form.dataset.confirm))) event.preventDefault();
  else lastSubmit = { form, time: event.timeStamp };
});

on("click", async ({ target }) => {
  if (target.matches("[data-back]")) history.back();
  if (!target.matches("[data-copy]")) return;
  const source = document.getElementById(target.dataset.copy);
  getSelection().selectAllChildren(source);
  if (!navigator.clipboard) return showTrouble("Browsers only copy over HTTPS or on localhost. Press Ctrl+C.");
  await navigator.clipboard.writeText(source.textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

// A button that acts on ticked rows waits for one.
function countTicks() {
  const button = document.querySelector("[data-needs-ticks]");
  if (button) button.disabled = ![...button.form.elements].some((control) => control.checked);
}
for (const kind of ["change", "htmx:afterSwap"]) on(kind, countTicks);
addEventListener("pageshow", countTicks);

// Uploads

for (const kind of ["dragenter", "dragleave", "drop"]) {
  on(kind, ({ target }) => target.closest?.(".drop")?.classList.toggle("over", kind === "dragenter"));
}
on("htmx:confirm", (event) => {
  const input = event.target.querySelector(":scope > [type=file]");
  if (!input || input.files[0]?.size <= Number(input.dataset.mostBytes)) return;
  event.preventDefault();
  if (input.files.length) showTrouble(`The file is over the limit of ${input.dataset.mostBytes / 2 ** 30} GB. Use a part of it.`);
});
on("htmx:xhr:progress", ({ target, detail }) => {
  if (!target.matches(".drop") || !detail.lengthComputable) return;
  const bar = target.querySelector("progress");
  Object.assign(bar, { hidden: false, max: detail.total, value: detail.loaded });
  // Once the last byte is sent, the server still has to store the file.
  if (detail.loaded === detail.total) bar.removeAttribute("value");
});
on("htmx:afterRequest", ({ target, detail }) => {
  if (!target.matches(".drop") || detail.xhr.status === 200) return;
  target.querySelector("progress").hidden = true;
  target.reset();
});
