// Makes a textarea fit for Python: line numbers, indentation, and a mark at the line that an error names.

const INDENT = "    ";
const on = (kind, handle) => document.addEventListener(kind, handle);
const isCode = (element) => element.matches?.(".editor textarea");

function number(reward) {
  const code = reward.querySelector(".editor textarea");
  const name = reward.querySelector("[name$='-name']").value.trim();
  const errors = [reward.querySelector(".problem"), document.querySelector("#trial .error:not(.stale)")];
  const marked = errors.map((error) => Number(error?.textContent.split(` ${name}, line `)[1]?.match(/\d+/)));
  const lines = code.value.split("\n").map((_, index) => {
    const line = document.createElement(marked.includes(index + 1) ? "mark" : "span");
    line.textContent = index + 1;
    return line;
  });
  code.rows = lines.length + 1;
  reward.querySelector(".gutter").replaceChildren(...lines);
}

const numberAll = () => document.querySelectorAll(".own-reward").forEach(number);
for (const kind of ["htmx:afterSwap", "htmx:oobAfterSwap"]) on(kind, numberAll);
numberAll();

// Tab indents only once the code is being worked on, so that tabbing through the page changes nothing.
let working = false;
on("focusout", () => (working = false));
on("click", ({ target }) => (working = isCode(target)));
on("input", ({ target }) => {
  if (!(working = isCode(target))) return;
  document.querySelector("#trial .error")?.classList.add("stale");
  numberAll();
});
on("keydown", (event) => {
  const { target: code, key } = event;
  if (!isCode(code) || event.isComposing || event.shiftKey || event.ctrlKey || event.metaKey) return;
  if (key === "Escape") working = false;
  if (key !== "Enter" && !(key === "Tab" && working && code.selectionStart === code.selectionEnd)) return;
  event.preventDefault();
  const line = code.value.slice(0, code.selectionStart).split("\n").at(-1);
  const text = key === "Tab" ? INDENT : `\n${line.match(/^\s*/)[0]}${line.trimEnd().endsWith(":") ? INDENT : ""}`;
  // The one way to type into a field that Undo can take back.
  document.execCommand("insertText", false, text);
});
