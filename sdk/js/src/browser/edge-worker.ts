// The page's handle on a worker.

import type { Farewell, FromOwner, FromWorker, Port, ToWorker } from "./messages.js";

/** It loads the module at once, and opens nothing until it is told to. */
export class EdgeWorker implements Port<ToWorker | FromOwner> {
  // One name, two readings. To most bundlers, and to a browser, it is a relative path. Up to version 7,
  // Vite's dev server moves this file and breaks such paths, but finds the package's export of that name.
  readonly #worker = new Worker(new URL("foreshore/worker.js", import.meta.url), {
    type: "module",
    name: "foreshore",
  });
  readonly #farewell = Promise.withResolvers<Farewell>();
  /** Gets all but the last message. */
  onMessage: ((message: Exclude<FromWorker, Farewell>) => void) | undefined;
  /** Resolves when the worker has been terminated, with its reason. */
  readonly farewell = this.#farewell.promise;

  constructor() {
    this.#worker.onmessage = ({ data }: MessageEvent<FromWorker>) => {
      if (isFarewell(data)) this.terminate(data);
      else this.onMessage?.(data);
    };
    // Once its script runs, the worker reports its own errors.
    this.#worker.onerror = ({ message }) => {
      const cause = message || "its script could not be fetched, or the page's policy forbids it";
      this.terminate({ kind: "failed", failure: ["unavailable", `the worker did not start: ${cause}`] });
    };
  }

  postMessage(message: ToWorker | FromOwner): void {
    this.#worker.postMessage(message);
  }

  /** To the edge this is a crash, which loses nothing that it has acknowledged. */
  terminate(farewell: Farewell = { kind: "stopped" }): void {
    this.#worker.onmessage = null;
    this.#worker.terminate();
    this.#farewell.resolve(farewell);
  }
}

export function isFarewell(message: FromWorker): message is Farewell {
  return !Array.isArray(message) && ["stopped", "failed", "ended"].includes(message.kind);
}
