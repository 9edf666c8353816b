// @ts-check
// Keeps the overview current. The server draws and escapes everything. Idiomorph
// then changes only the nodes that differ, so scrolling, focus and a selection stay,
// and none of them holds an update back.

const pauseMs = 2000;
// The server answers within two seconds, even while a database does not.
const staleAfterMs = 6000;
const timeoutMs = 15000;

const reasons = {
  silent: "The dashboard does not answer, so what you see is out of date. Still trying.",
  expired: "Your token is no longer accepted, so what you see is out of date. Reload the page to give the new one.",
  /** @param {Response} response */
  refused: (response) => `The dashboard answers with status ${response.status}, so what you see is out of date. Still trying.`,
};

/**
 * Replaces what has changed. It returns why it could not, or "".
 * @param {Element} live
 * @returns {Promise<string>}
 */
async function refresh(live) {
  // The address has no credentials, which fetch refuses.
  const response = await fetch(location.origin + location.pathname, {
    headers: { "Pgonce-Refresh": "1" },
    signal: AbortSignal.timeout(timeoutMs),
  });
  if (response.status === 401) return reasons.expired;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.getElementById(live.id);
  if (!response.ok || fresh === null) return reasons.refused(response);
  // @ts-ignore: idiomorph.min.js defines it.
  Idiomorph.morph(live, fresh, { callbacks: { beforeAttributeUpdated: (/** @type {string} */ name) => name !== "open" } });
  return "";
}

/**
 * Refreshes while the page is visible, one request at a time. The warning goes by the
 * clock and not by a request's failure: a frozen server fails none for a long time, and
 * a tab that was hidden or asleep has sent none.
 * @param {HTMLElement} live
 * @param {HTMLElement} warning
 */
async function follow(live, warning) {
  let freshAt = Date.now();
  let failure = "";
  const judge = () => {
    const why = failure || (Date.now() - freshAt > staleAfterMs ? reasons.silent : "");
    if (warning.textContent !== why) warning.textContent = why;
    warning.hidden = why === "";
    document.title = `${why ? "Out of date" : live.dataset.title} · pgonce`;
  };
  setInterval(judge, 250);
  let wake = () => {};
  document.addEventListener("visibilitychange", () => {
    judge();
    wake();
  });
  for (;;) {
    await new Promise((resolve) => {
      wake = () => resolve(null);
      setTimeout(resolve, pauseMs);
    });
    if (document.hidden) continue;
    failure = await refresh(live).catch(() => reasons.silent);
    if (failure === "") freshAt = Date.now();
    judge();
  }
}

// The server answers a repeated form as it did the first. This only shows that one is on its way.
document.addEventListener("submit", (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  if (form.method === "post") form.ariaBusy = "true";
});
addEventListener("pageshow", () => {
  for (const form of document.forms) form.ariaBusy = null;
});

const live = document.getElementById("live");
const stale = document.getElementById("stale");
if (live !== null && stale !== null) {
  // A reload must not announce the last action again.
  if (location.search !== "") history.replaceState(null, "", document.URL.split("?")[0]);
  follow(live, stale);
}
