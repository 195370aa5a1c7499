// When a page may run, and when its network may have come back.

/**
 * Calls `run` now, and again each time that the page resumes. The signal that it is given aborts just
 * before the page is frozen or left, and when `closed` does.
 */
export function whileActive(closed: AbortSignal, run: (active: AbortSignal) => void): void {
  let active: AbortController | undefined;
  const resume = () => {
    if (!active) run((active = new AbortController()).signal);
  };
  const suspend = () => {
    active?.abort();
    active = undefined;
  };
  listen(["freeze", "pagehide"], suspend, closed);
  listen(["resume", "pageshow"], resume, closed);
  closed.addEventListener("abort", suspend);
  resume();
}

/** A worker hears none of these events. */
export function onNetworkHint(active: AbortSignal, listener: () => void): void {
  listen(["online", "visibilitychange"], listener, active);
}

/** Some are the document's and do not bubble, so they are captured. */
function listen(events: string[], listener: () => void, signal: AbortSignal): void {
  for (const event of events) addEventListener(event, listener, { capture: true, signal });
}
