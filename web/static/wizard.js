// Conveniences in the wizard's forms. The server keeps and checks what is typed.

const on = (kind, handle) => document.addEventListener(kind, handle);

document.querySelector("[aria-invalid=true]")?.focus();

on("htmx:oobAfterSwap", ({ detail: { target } }) => {
  if (!target.matches(".problem")) return;
  target.parentElement.querySelector("[name]")?.setAttribute("aria-invalid", target.textContent !== "");
});

// A column's button types its name into the template that was last in use.
let template = null;
on("focusin", ({ target }) => target.matches("#templates textarea") && (template = target));
on("click", ({ target }) => {
  const text = target.closest("[data-insert]")?.dataset.insert;
  if (!text) return;
  const field = template ?? document.querySelector("#prompt");
  if (!template) field.selectionStart = field.value.length;
  field.setRangeText(text, field.selectionStart, field.selectionEnd, "end");
  field.focus();
  field.dispatchEvent(new Event("input", { bubbles: true }));
});

// Captured, so that the radio button has moved before the form is sent.
document.querySelector("#models")?.addEventListener(
  "input",
  ({ target, currentTarget: form }) => {
    if (target.id === "other_model") form.other.checked = true;
    const model = form.model.value || form.other_model.value.trim();
    document.querySelector("#model-page").pathname = model;
  },
  true,
);
