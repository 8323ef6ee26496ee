// Keeps the page's #live part fresh, and says so when it does not. Without this script, everything else works.

const SHORTEST_PAUSE_MS = 2000;
const LONGEST_PAUSE_MS = 30_000;
const PATIENCE_MS = 4000;
const GIVE_UP_MS = 120_000;
const NO_ANSWER = "The gate does not answer, so this page may be out of date.";

/**
 * Why replacing this part would take something from under the reader's hands, if it would.
 * @param {HTMLElement} live
 * @returns {string}
 */
function whyInUse(live) {
  const selection = document.getSelection();
  if (selection?.isCollapsed === false && selection.containsNode(live, true)) {
    return "text is selected";
  }
  if (live.querySelector(":focus-visible")) {
    return "a link has the keyboard's focus";
  }
  const canPoint = matchMedia("(hover: hover)").matches;
  return canPoint && live.querySelector("table:hover, a:hover") ? "the pointer is on it" : "";
}

/**
 * @param {HTMLElement} notice
 * @param {string} text
 * @returns {void}
 */
function say(notice, text) {
  if (notice.textContent !== text) {
    notice.textContent = text;
  }
  notice.hidden = text === "";
}

/**
 * Fetches the page, and puts its live part in place if it may. Returns what to tell the reader.
 * @param {HTMLElement} live
 * @returns {Promise<string>}
 */
async function update(live) {
  const signal = AbortSignal.timeout(GIVE_UP_MS);
  const response = await fetch(location.pathname + location.search, { signal });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.getElementById("live");
  if (!fresh) {
    return `The gate answered ${response.status}, so this page may be out of date.`;
  }
  const why = whyInUse(live);
  if (why) {
    return `Live updates are paused while ${why}.`;
  }
  if (fresh.innerHTML !== live.innerHTML) {
    live.replaceChildren(...fresh.childNodes);
  }
  return "";
}

/**
 * @param {HTMLElement} live
 * @param {HTMLElement} notice
 * @param {number} tookBefore
 * @returns {Promise<void>}
 */
async function refresh(live, notice, tookBefore = 0) {
  const began = performance.now();
  if (!document.hidden) {
    const late = setTimeout(say, PATIENCE_MS, notice, NO_ANSWER);
    say(notice, await update(live).catch(() => NO_ANSWER));
    clearTimeout(late);
  }
  // A page that is slow to make is asked for less often, so that it never costs the gate much.
  // One slow answer is no sign of that, as the gate may have hung.
  const took = performance.now() - began;
  const pause = Math.min(20 * Math.min(took, tookBefore), LONGEST_PAUSE_MS);
  setTimeout(refresh, Math.max(SHORTEST_PAUSE_MS, pause), live, notice, took);
}

// After Back, a browser puts what was typed last into the boxes, and not what this page was made for.
addEventListener("pageshow", (event) => {
  for (const form of event.persisted ? document.forms : []) {
    form.reset();
  }
});

const live = document.getElementById("live");
const notice = document.getElementById("notice");
if (live && notice) {
  setTimeout(refresh, SHORTEST_PAUSE_MS, live, notice);
}
