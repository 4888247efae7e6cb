// Shows the description of a term, or of a compact field, under the pointer or the keyboard's focus.

const tip = document.querySelector("#tip");
const DESCRIBED = "[aria-description], [data-help]";

function hide() {
  if (tip.matches(":popover-open")) tip.hidePopover();
}

function show({ target }) {
  const subject = target.closest?.(DESCRIBED);
  if (!subject) return hide();
  tip.textContent = subject.getAttribute("aria-description") ?? document.getElementById(subject.dataset.help).textContent;
  if (!tip.matches(":popover-open")) tip.showPopover();
  const { left, top, bottom } = subject.getBoundingClientRect();
  const above = top - tip.offsetHeight - 6;
  tip.style.left = `${Math.max(8, Math.min(left, document.documentElement.clientWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${above < 8 ? bottom + 6 : above}px`;
}

document.addEventListener("pointerover", show);
// The browser first scrolls what is focused into view.
document.addEventListener("focusin", (event) => requestAnimationFrame(() => requestAnimationFrame(() => show(event))));
document.addEventListener("keydown", ({ key }) => key === "Escape" && hide());
for (const kind of ["focusout", "input", "scroll"]) document.addEventListener(kind, hide, { capture: true, passive: true });
