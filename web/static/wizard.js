// Conveniences in the wizard's forms. The server keeps and checks what is typed.

const on = (kind, handle) => document.addEventListener(kind, handle);

// An offer at the top of the page is the way out of the mistake below it.
if (!document.querySelector("#offer")) document.querySelector("[aria-invalid=true]")?.focus();

on("htmx:oobAfterSwap", ({ detail: { target } }) => {
  if (!target.matches(".problem")) return;
  target.parentElement.querySelector("[name]")?.setAttribute("aria-invalid", target.textContent !== "");
});

function typedInto(field) {
  field.focus();
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

// A column's button types its name into the template that was last in use.
let template = null;
on("focusin", ({ target }) => target.matches("#templates textarea") && (template = target));
on("click", ({ target }) => {
  const text = target.closest("[data-insert]")?.dataset.insert;
  if (!text) return;
  const field = template?.isConnected ? template : document.querySelector("#prompt");
  if (field !== template) field.selectionStart = field.value.length;
  field.setRangeText(text, field.selectionStart, field.selectionEnd, "end");
  typedInto(field);
});

on("click", ({ target }) => {
  const field = document.getElementById(target.closest("[data-reset]")?.dataset.reset);
  if (!field) return;
  field.value = "";
  typedInto(field);
});

// The summary. Review puts a new one in its place, so it is looked for each time.

const summary = () => document.querySelector("#summary");
const changesTheDraft = ({ target, detail }) => detail.requestConfig.verb === "post" && target.closest(".step") && summary();

on("htmx:beforeRequest", (event) => {
  if (!changesTheDraft(event)) return;
  summary().classList.add("stale");
  summary().querySelector("#start")?.setAttribute("disabled", "");
});
// On the body, because the answer may have replaced the element that asked.
on("htmx:beforeOnLoad", (event) => changesTheDraft(event) && htmx.trigger(document.body, "kept"));
on("htmx:afterSwap", ({ detail }) => {
  if (detail.target !== summary()) return;
  summary().classList.remove("stale");
  const automatic = JSON.parse(summary().querySelector("[data-automatic]").dataset.automatic);
  for (const field of document.querySelectorAll("[data-default]")) {
    const text = automatic[field.name] ?? field.dataset.default;
    if (field.options) field.options[0].text = text;
    else field.placeholder = text || " ";
  }
});

// The Model step. Text with a slash in it names a model, and other text only searches.

const models = document.querySelector("#models");
let picked = models?.model.value;

function pick(id) {
  const choice = [...models.querySelectorAll("[name=model]")].find((radio) => radio.value === id);
  if (choice) choice.checked = true;
}

// Captured, so that the radio button has moved before the form is sent.
models?.addEventListener(
  "input",
  ({ target }) => {
    if (target.name === "model") picked = target.value;
    if (target.id === "other_model") pick(target.value.includes("/") ? "" : picked);
    const chosen = models.querySelector("[name=model]:checked")?.value;
    document.querySelector("#model-page").pathname = chosen || models.other_model.value.trim();
  },
  true,
);
// A new list holds the model that was picked, with nothing checked: a click may have come in the meantime.
models?.addEventListener("htmx:configRequest", ({ detail }) => detail.verb === "get" && (detail.parameters.model = picked));
models?.addEventListener("htmx:afterSwap", () => models.other.checked || pick(picked));
