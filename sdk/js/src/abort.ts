// Listening to a signal. Node.js warns of a leak past ten listeners, and one signal often serves
// many requests, so they all share one listener.

const listeners = new WeakMap<AbortSignal, Set<() => void>>();

/** Returns a function that stops listening. */
export function onAbort(signal: AbortSignal, listener: () => void): () => void {
  const all = listeners.get(signal) ?? listenTo(signal);
  all.add(listener);
  return () => all.delete(listener);
}

function listenTo(signal: AbortSignal): Set<() => void> {
  const all = new Set<() => void>();
  listeners.set(signal, all);
  signal.addEventListener("abort", () => all.forEach((listener) => listener()), { once: true });
  return all;
}
