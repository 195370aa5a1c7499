// What the API promises to a backend that is not on its own thread.

import assert from "node:assert/strict";
import { test } from "node:test";

import { NativeBackend } from "../dist/native.js";
import { openOn } from "../dist/opening.js";
import { ids, timeout, until, withSite } from "./site.js";

withSite("backends", (site) => {
  test("requests survive cloning, and subscriptions go on over a new connection", async () => {
    const ns = await site.namespace();
    const opening = { method: "connect", args: [site.path("core")], options: { timeout } };
    let current = new NativeBackend();
    const backend = {
      request: async (request) => structuredClone(await current.request(structuredClone(request))),
      close: () => current.close(),
    };
    const db = site.keep(await openOn(backend, opening));
    const [live, watch] = [await db.live(ns), await db.watch(ns)];
    await db.put(ns, "a", 1, { key: Uint8Array.of(255), vector: [1] });
    await until(live, ({ items }) => items.length === 1);
    await until(watch, ({ kind }) => kind === "commit");
    const unread = await db.watch(ns);

    await current.close();
    await site.admin.put(ns, "b", 2);
    await openOn((current = new NativeBackend()), opening);
    const { items, changes } = (await live.next()).value;
    assert.deepEqual(ids(items), ["a", "b"]);
    assert.deepEqual(changes.map(({ op, item }) => `${op} ${item.id}`), ["remove a", "insert a", "insert b"]);
    for (const each of [watch, unread]) {
      assert.deepEqual(ids((await until(each, ({ kind }) => kind === "commit")).changes), ["b"]);
    }
  });
});
