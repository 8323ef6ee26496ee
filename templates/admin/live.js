// Keeps the page's #live part fresh. Without this script, everything works but that.

const SHORTEST_PAUSE_MS = 2000;

/**
 * Whether replacing this part would take something from under the reader's hands.
 * @param {HTMLElement} live
 * @returns {boolean}
 */
function isInUse(live) {
  const isSelecting = document.getSelection()?.isCollapsed === false;
  return isSelecting || live.contains(document.activeElement);
}

/**
 * @param {HTMLElement} live
 * @param {HTMLElement} warning
 * @returns {Promise<void>}
 */
async function refresh(live, warning) {
  const began = performance.now();
  if (!document.hidden) {
    try {
      const response = await fetch(location.pathname + location.search);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      const fresh = page.getElementById("live");
      warning.hidden = fresh !== null;
      if (fresh && !isInUse(live) && fresh.innerHTML !== live.innerHTML) {
        live.replaceChildren(...fresh.childNodes);
      }
    } catch {
      warning.hidden = false;
    }
  }
  // A page that is slow to make is asked for less often, so that it never costs the gate much.
  setTimeout(refresh, Math.max(SHORTEST_PAUSE_MS, 50 * (performance.now() - began)), live, warning);
}

const live = document.getElementById("live");
const warning = document.getElementById("offline");
if (live && warning) {
  setTimeout(refresh, SHORTEST_PAUSE_MS, live, warning);
}
