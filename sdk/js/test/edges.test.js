// An embedded edge: offline, shared by processes and threads, and as its program ends.

import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { Worker } from "node:worker_threads";

import { open, UnavailableError } from "foreshore";

import { eventually, ids, timeout, until, withSite } from "./site.js";

const OPENING = `
  import { open } from "foreshore";
  const [folder, ticket, ns] = process.argv.slice(1);
  const db = await open(folder, { ticket, timeout: ${timeout} });
  await db.sync();
`;

withSite("edges", (site) => {
  test("an edge works through an outage, and keeps what is refused", async () => {
    const ns = await site.namespace({ mode: "timestamp" });
    await site.admin.put(ns, "tea", 240);
    await (await site.edge("till", { follow: ns })).close();
    await site.admin.setGrant("till", { read: "*", write: `${ns}/mine/` });
    let db, watch;
    await site.offline(async () => {
      db = site.keep(await open(site.path("till"), { follow: ns, timeout }));
      await db.ready();
      assert.equal((await db.get(ns, "tea")).value, 240);
      watch = await db.watch(ns);
      for (const id of ["mine/1", "theirs"]) assert.equal((await db.put(ns, id, 1)).outcome, "queued");
      await until(watch, ({ kind, changes }) => kind === "pending" && changes[0].id === "theirs");
      assert.ok((await db.get(ns, "mine/1")).pending);
      assert.deepEqual([(await db.outbox()).length, (await db.status()).pending], [2, 2]);
      await assert.rejects(db.reading("latest").withTimeout(50).get(ns, "tea"), UnavailableError);

      const controller = new AbortController();
      const waits = Array.from({ length: 20 }, () => db.sync({ signal: controller.signal }));
      controller.abort();
      await Promise.all(waits.map((wait) => assert.rejects(wait, { name: "AbortError" })));
    });
    await db.sync();
    const [refused] = await db.rejected();
    assert.deepEqual([refused.ops[0].id, typeof refused.queuedAt], ["theirs", "number"]);
    assert.equal((await until(watch, (event) => event.kind === "undone")).entry, refused.entry);
    assert.equal(await db.discardRejected(refused.entry), 1);
    assert.deepEqual(ids(await site.admin.scan(ns).toArray()), ["mine/1", "tea"]);

    await db[Symbol.asyncDispose]();
    assert.ok((await watch.next()).done);
    await assert.rejects(db.get(ns, "tea"), { kind: "invalid", message: /closed/ });
  });

  test("another process takes an edge over, and its live query goes on", async () => {
    const ns = await site.namespace({ mode: "timestamp" });
    const source = `${OPENING}
      console.log((await db.put(ns, "before", 1)).outcome);
      process.stdin.resume();`;
    const owner = site.node(source, "shared", await site.ticket("shared"), ns);
    assert.equal(await owner.line(), "queued");
    const db = site.keep(await open(site.path("shared"), { timeout }));
    assert.equal(await db.isEmbedded(), false);
    const live = await db.live(ns);
    await owner.end();
    await eventually("it takes over", () => db.isEmbedded());
    await db.put(ns, "after", 1);
    assert.deepEqual(ids((await until(live, ({ items }) => items.length === 2)).items), ["after", "before"]);
    await db.close();
  });

  for (const [name, ending] of Object.entries({ itself: "", exit: "process.exit();" })) {
    test(`a program that ends by ${name} with its handle open keeps its buffered writes`, async () => {
      const ns = await site.namespace({ mode: "timestamp" });
      const source = `${OPENING}
        await db.watch(ns);
        await db.append(ns, "door", 1, { time: new Date(), id: "e", buffered: true });
        ${ending}`;
      await site.node(source, name, await site.ticket(name), ns).output();
      const db = site.keep(await open(site.path(name), { timeout }));
      assert.deepEqual(ids(await db.events(ns, "door").toArray()), ["e"]);
      await db.close();
    });
  }

  test("a program stays while it waits for a live query, and ends when it stops waiting", async () => {
    const ns = await site.namespace();
    const source = `${OPENING}
      for await (const { items } of db.live(ns)) {
        console.log(items.length);
        if (items.length > 0) break;
      }`;
    const program = site.node(source, "waiting", await site.ticket("waiting"), ns);
    assert.equal(await program.line(), "0");
    await site.admin.put(ns, "a", 1);
    assert.deepEqual(await program.output(), ["1"]);
  });

  test("a worker thread that is terminated as it waits hands its edge over", async () => {
    const ns = await site.namespace();
    const source = `
      const { parentPort, workerData: { url, folder, ticket, ns } } = require("node:worker_threads");
      import(url).then(async ({ open }) => {
        const db = await open(folder, { ticket, timeout: ${timeout} });
        await db.ready();
        for await (const { items } of db.live(ns)) parentPort.postMessage(items.length);
      });`;
    const [url, folder] = [import.meta.resolve("foreshore"), site.path("threads")];
    const workerData = { url, folder, ticket: await site.ticket("threads"), ns };
    const worker = new Worker(source, { eval: true, workerData });
    try {
      assert.deepEqual(await once(worker, "message"), [0]);
      const db = site.keep(await open(folder, { timeout }));
      assert.equal(await db.isEmbedded(), false);
      assert.deepEqual((await Promise.all([once(worker, "message"), db.put(ns, "a", 1)]))[0], [1]);
      await worker.terminate();
      await eventually("it takes over", () => db.isEmbedded());
      assert.equal((await db.get(ns, "a")).value, 1);
    } finally {
      await worker.terminate();
    }
  });

  test("a program outlives the only thread that loaded the module", async () => {
    const inWorker = `require("foreshore").connect("core").then((db) => db.status())`;
    const source = `
      import { once } from "node:events";
      import { Worker } from "node:worker_threads";
      for (const _ of [1, 2]) {
        const worker = new Worker(${JSON.stringify(inWorker)}, { eval: true, execArgv: [] });
        console.log(...(await once(worker, "exit")));
      }`;
    assert.deepEqual(await site.node(source).output(), ["0", "0"]);
  });
});
