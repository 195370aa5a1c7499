// The page that the tests drive. The harness sets the globals `url`, `token` and `user`.

import * as foreshore from "foreshore";
import { useLiveQuery } from "foreshore/react";
import { createElement, StrictMode } from "react";
import { flushSync } from "react-dom";
import { createRoot } from "react-dom/client";

const root = createRoot(document.querySelector("main"));

function Prices({ options }) {
  const { items, error } = useLiveQuery(db.reading("local"), `notes/${user}/`, { ...options });
  return error?.name ?? items?.map((item) => item.value.price).join(" ") ?? "loading";
}

Object.assign(globalThis, {
  foreshore,
  tokenCalls: 0,

  /** One of the user's own ids. */
  own: (id) => `${user}/${id}`,

  /** Sets `db`. If `token` is undefined, the callback fails. */
  async openEdge({ name = "shop", ...options } = {}) {
    const callback = async () => {
      globalThis.tokenCalls++;
      if (token === undefined) throw new Error("the provider is down");
      return token;
    };
    globalThis.db = await foreshore.open(name, { url, token: callback, timeout: "30s", ...options });
    await db.ready();
  },

  /** Collects a subscription's steps in a global array, and last of all any error. */
  async collect(name, subscribing, read) {
    const [steps, subscription] = [(globalThis[name] = []), await subscribing];
    const follow = async () => {
      for await (const step of subscription) steps.push(read(step));
    };
    follow().catch((error) => steps.push(String(error)));
  },

  /** How a promise fails, as text. */
  failure: (promise) => promise.then(() => "it succeeded", String),

  /** How many stores have this name, for all users. */
  async countStores(name) {
    const folder = await (await navigator.storage.getDirectory()).getDirectoryHandle("foreshore");
    return (await Array.fromAsync(folder.keys())).filter((file) => file.startsWith(name)).length;
  },

  /** Renders the hook, and returns what it shows straight away. */
  render(options) {
    flushSync(() => root.render(createElement(StrictMode, null, createElement(Prices, { options }))));
    return document.querySelector("main").textContent;
  },
});
