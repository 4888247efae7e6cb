// Tabs. The address names the open one, or anything inside it, so links and reloads find their place.

const tabs = [...document.querySelectorAll("[role=tab]")];
const panelOf = (tab) => document.getElementById(tab.getAttribute("aria-controls"));

function open(chosen) {
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab === chosen);
    tab.tabIndex = tab === chosen ? 0 : -1;
    panelOf(tab).hidden = tab !== chosen;
  }
  panelOf(chosen).dispatchEvent(new Event("opened"));
}

function followAddress() {
  const named = document.getElementById(location.hash.slice(1));
  const tab = tabs.find((one) => (location.hash ? one.hash === location.hash || panelOf(one).contains(named) : true));
  if (tab) open(tab);
}

for (const [position, tab] of tabs.entries()) {
  tab.addEventListener("click", (event) => {
    event.preventDefault();
    history.replaceState(null, "", tab.hash);
    open(tab);
  });
  tab.addEventListener("keydown", (event) => {
    const next = { ArrowLeft: position - 1, ArrowRight: (position + 1) % tabs.length, Home: 0, End: -1, " ": position }[event.key];
    if (next === undefined || event.altKey) return;
    event.preventDefault();
    tabs.at(next).focus();
    tabs.at(next).click();
  });
}
addEventListener("hashchange", followAddress);
// By then htmx is listening for a panel to be opened.
addEventListener("DOMContentLoaded", () => setTimeout(followAddress));
followAddress();
