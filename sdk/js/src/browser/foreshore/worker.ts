// The dedicated worker. Its folder has the package's name for the sake of `EdgeWorker`, which says why.

import { Host } from "../host.js";
import type { FromOwner, ToWorker } from "../messages.js";

const host = new Host(self);

self.onmessage = ({ data }: MessageEvent<ToWorker | FromOwner>) => host.receive(data);

// A trap leaves the module's memory in any state, so whatever is thrown ends the worker.
self.addEventListener("error", (event) => {
  event.preventDefault();
  host.crash(event.message);
});
self.addEventListener("unhandledrejection", (event) => host.crash(String(event.reason)));
