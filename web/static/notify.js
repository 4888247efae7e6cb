// A desktop notification when a run ends, for those who ask for one. The browser remembers the wish.

import { showTrouble } from "./trouble.js";

const WISH = "tuneloft-notify";
const box = document.querySelector("#notify");

box.checked = window.Notification?.permission === "granted" && localStorage.getItem(WISH) === "true";
box.addEventListener("change", async () => {
  if (box.checked && (await window.Notification?.requestPermission()) !== "granted") {
    box.checked = false;
    showTrouble("The browser refused. Allow notifications in this site's settings. They need HTTPS or localhost.");
  }
  localStorage.setItem(WISH, box.checked);
});

export function notifyOfEnd(title, body) {
  box.parentElement.hidden = true;
  // The tag makes one notification of those from several tabs.
  if (box.checked) new Notification(title, { body, tag: location.pathname }).onclick = () => window.focus();
}
