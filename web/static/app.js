// What every page does: report failed requests, guard forms, upload files and copy text.

import "./tips.js";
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
const REFRESHED = ["content", "activity", "run-list"];
on("htmx:beforeSwap", ({ detail }) => REFRESHED.includes(detail.target.id) && skipIfSame(detail, detail.serverResponse));
// What the user can change on the page may no longer be as it was sent.
on("htmx:oobBeforeSwap", ({ detail }) => detail.fragment.matches("[data-always]") || skipIfSame(detail, detail.fragment.innerHTML));

// A search that answers as it is typed can be reloaded, and come back to.
on("htmx:afterRequest", ({ target, detail }) => {
  if (target.matches("[data-keeps-address]") && detail.successful) history.replaceState(null, "", detail.xhr.responseURL);
});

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

// Starlette takes no more in one request.
const MOST_FILES = 1000;

for (const kind of ["dragenter", "dragleave", "drop"]) {
  on(kind, ({ target }) => target.closest?.(".drop")?.classList.toggle("over", kind === "dragenter"));
}

// A folder's files are sent through the zone's one field, each named by its path.
const isHidden = (path) => path.split("/").slice(1).some((name) => name.startsWith("."));
function uploadFolder(input, found) {
  const chosen = new DataTransfer();
  for (const [path, file] of found) if (!isHidden(path)) chosen.items.add(new File([file], path));
  if (!chosen.files.length) return showTrouble("The folder holds no files. Choose another.");
  input.files = chosen.files;
  input.dispatchEvent(new Event("change", { bubbles: true }));
}
async function collect(entry, found) {
  if (entry.isFile) return found.push([entry.fullPath.slice(1), await new Promise((...ends) => entry.file(...ends))]);
  // A reader gives its entries a batch at a time.
  for (let reader = entry.createReader(), batch; (batch = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
    for (const inner of batch) if (found.length <= MOST_FILES && !inner.name.startsWith(".")) await collect(inner, found);
  }
}
on("click", ({ target }) => target.matches("[data-choose-folder]") && target.form.querySelector("#folder").click());
// Captured, so that the form is not sent before its field is filled.
document.addEventListener(
  "change",
  (event) => {
    if (!event.target.matches("#folder")) return;
    event.stopPropagation();
    uploadFolder(event.target.form.file, [...event.target.files].map((file) => [file.webkitRelativePath, file]));
    event.target.value = "";
  },
  true,
);
on("drop", async (event) => {
  const input = event.target.closest?.(".drop")?.querySelector("[multiple]");
  const entries = [...(event.dataTransfer?.items ?? [])].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (!input || !entries.some((entry) => entry.isDirectory)) return;
  event.preventDefault();
  const found = [];
  try {
    for (const entry of entries) await collect(entry, found);
  } catch (error) {
    return showTrouble(`The browser could not read the folder: ${error.message} Zip it, and drop the zip.`);
  }
  uploadFolder(input, found);
});
on("htmx:confirm", (event) => {
  const input = event.target.querySelector(":scope > [type=file]");
  if (!input) return;
  const { files, dataset: { mostBytes } } = input;
  if (files.length > MOST_FILES) {
    showTrouble(`An upload takes up to ${MOST_FILES.toLocaleString("en")} files. Zip them, or give the folder's path.`);
  } else if ([...files].reduce((sum, file) => sum + file.size, 0) > Number(mostBytes)) {
    showTrouble(`The ${files.length > 1 ? "upload" : "file"} is over the limit of ${mostBytes / 2 ** 30} GB. Use a part of it.`);
  } else if (files.length) return;
  event.preventDefault();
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
