// The message at the foot of the page, for what goes wrong while the page stays open.

const box = document.querySelector("#trouble");
const OFFLINE = "The studio is not answering. Runs go on without it: start it again with the command tuneloft.";

box.querySelector("button").addEventListener("click", () => (box.hidden = true));

export function showTrouble(message) {
  box.firstElementChild.textContent = message;
  box.hidden = false;
}

export const showOffline = () => showTrouble(OFFLINE);

export function clearOffline() {
  if (box.firstElementChild.textContent === OFFLINE) box.hidden = true;
}
