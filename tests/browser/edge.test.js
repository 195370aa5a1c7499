// An edge in one tab: what it does offline, what it keeps, and how it fails.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { devtools, INSECURE_HOST } from "./harness/browser.js";
import { ISSUER } from "./harness/core.js";
import { eventually, inChromium, shows, withBrowser } from "./harness/index.js";
import { PACKAGE, serveSource } from "./harness/site.js";

const PRODUCTS = [
  { id: "kettle", title: "Steel kettle", price: 30, place: [0, 1] },
  { id: "shoes", title: "Shoes for running", price: 80, place: [5, 5] },
  { id: "tea", title: "Green tea", price: 3, place: [1, 0] },
];

async function prepare(core) {
  await core.run("ns", "create", "products");
  await core.load("products", PRODUCTS, "--vector", "place");
  await core.run("index", "create", "products", "by-price", "--field", "price");
  await core.run("index", "create", "products", "words", "--text", "title", "--language", "english");
  await core.run("index", "create", "products", "near", "--dim", "2", "--metric", "l2");
  const counter = join(process.env.FORESHORE_PLUGINS, "counter.wasm");
  await core.run("plugin", "deploy", "counter", counter, "--read", "stock", "--write", "stock");
  await core.run("ns", "create", "parts");
  await core.run("index", "create", "parts", "by-bin", "--field", "bin");
  return ["--read", "products", "--read", "parts/{sub}/", "--call", "counter"];
}

/** In the page: queues one of each kind, and gives what the call tentatively returned. */
async function queueOneOfEach() {
  await db.put("notes", own("note"), 2n ** 60n + 1n);
  await db.patch("stock", own("tea"), undefined, { add: { count: -1 }, queue: true });
  return (await db.call("counter", "add", { ns: "stock", id: own("sales"), by: 5 }, { queue: true })).result;
}

/** In the page. */
async function readOneOfEach() {
  const ids = [["notes", "note"], ["stock", "tea"], ["stock", "sales"]];
  const items = await Promise.all(ids.map(([ns, id]) => db.get(ns, own(id))));
  return items.map((item) => `${item.text} ${item.pending ? "pending" : "committed"}`);
}

const oneOfEach = (state) => ["1152921504606846977", '{"count":9}', "5"].map((text) => `${text} ${state}`);

test("tabs compare the package's own version", () => {
  const { version } = JSON.parse(readFileSync(join(PACKAGE, "package.json"), "utf8"));
  assert.ok(readFileSync(join(PACKAGE, "src/browser/messages.ts"), "utf8").includes(`RELEASE = "${version}"`));
});

withBrowser("an edge in a browser", { prepare }, (world) => {
  async function checkDelivered(page) {
    assert.deepEqual(await page.evaluate(readOneOfEach), oneOfEach("pending"));
    await world.goOnline(page);
    await page.evaluate(() => db.sync());
    assert.deepEqual(await page.evaluate(readOneOfEach), oneOfEach("committed"));
    assert.deepEqual(await world.atCore("stock", "tea"), { count: 9 });
    assert.equal(await world.atCore("stock", "sales"), 5);
  }

  test("it asks for persistent storage, and needs no cross-origin isolation", async () => {
    const page = await world.page();
    const seen = await page.evaluate(async () => {
      let asked = 0;
      const persist = navigator.storage.persist.bind(navigator.storage);
      navigator.storage.persist = () => (asked++, persist());
      await openEdge();
      return [asked, crossOriginIsolated, (await db.status()).transport, globalThis.tokenCalls];
    });
    assert.deepEqual(seen, [1, false, "websocket", 1]);
  });

  test("a first copy has every index entry, though they do not fit in memory together", async () => {
    const parts = Array.from({ length: 3000 }, (_, n) => ({ id: `${world.user}/${1e4 + n}`, bin: n % 3 }));
    await world.core.load("parts", parts);
    const page = await world.page();
    await page.evaluate(() => openEdge({ memoryBudget: "1MiB" }));
    world.goOffline();
    const found = await page.evaluate(async () => {
      const scope = `parts/${user}/`;
      const inBin = (bin) => db.scan(scope, { where: `bin = ${bin}` }).toArray();
      const bins = await Promise.all([0, 1, 2].map(inBin));
      return [(await db.explain(scope, { where: "bin = 0" })).index, ...bins.map((bin) => bin.length)];
    });
    assert.deepEqual(found, ["by-bin", 1000, 1000, 1000]);
  });

  test("after a reload offline it reads, orders, searches and keeps a query live", async () => {
    const page = await world.tab();
    world.goOffline();
    await world.reload(page);
    const found = await page.evaluate(async () => {
      const ids = (items) => items.map((item) => item.id);
      await db.waitForIndexes("products");
      await collect("lists", db.live(`notes/${user}/`, { orderBy: "n desc" }), (it) => it.items.map((item) => item.value.n));
      await db.write([1, 2].map((n) => ({ op: "put", ns: "notes", id: own(n), value: { n } })));
      return {
        get: (await db.get("products", "tea")).value.price,
        missing: await db.get("products", "coffee"),
        dearest: ids(await db.scan("products", { orderBy: "price desc", limit: 2 }).toArray()),
        words: ids(await db.search("products", { text: "run" })),
        nearest: ids(await db.search("products", { vector: [1, 0.1], k: 2 })),
        connected: (await db.status()).connected,
      };
    });
    assert.deepEqual(found, {
      get: 3,
      missing: undefined,
      dearest: ["shoes", "kettle"],
      words: ["shoes"],
      nearest: ["tea", "kettle"],
      connected: false,
    });
    await shows(page, () => globalThis.lists, [[], [2, 1]]);
  });

  test("a write, a patch and a call stay queued across a reload, and count once", async () => {
    await world.putAtCore("stock", "tea", { count: 10 });
    const page = await world.tab();
    world.goOffline();
    assert.equal(await page.evaluate(queueOneOfEach), 5);
    await world.reload(page);
    await checkDelivered(page);
  });

  test("they stay queued across a killed browser too", async () => {
    await world.putAtCore("stock", "tea", { count: 10 });
    const page = await world.tab();
    world.goOffline();
    await page.evaluate(queueOneOfEach);
    await world.browser.kill();
    await world.startBrowser();
    await checkDelivered(await world.tab());
  });

  test("offline it opens for a named user or with an expired token, and otherwise says how", async () => {
    const page = await world.tab();
    world.goOffline();
    const [refusal, ...prices] = await page.evaluate(
      async ([issuer, expired]) => {
        const price = async (options) => {
          await db.close();
          await openEdge(options);
          return (await db.get("products", "tea")).value.price;
        };
        globalThis.token = undefined;
        return [await failure(price()), await price({ user: { issuer, subject: user } }), await price({ token: expired })];
      },
      [ISSUER, world.core.token(world.user, -600)],
    );
    assert.match(refusal, /^DeniedError: .*the provider is down.*name the user/);
    assert.deepEqual(prices, [3, 3]);
  });

  test("what cannot be opened is refused with the cause, and leaves no store", async () => {
    const page = await world.page();
    const forged = `${world.core.token(world.user).split(".", 2).join(".")}.${world.core.token("other").split(".")[2]}`;
    const [ticket, opaque, scope, signature, stores] = await page.evaluate(async (forged) => {
      const open = (options) => failure(openEdge({ name: "refused", ...options }));
      const refusals = [];
      for (const options of [{ ticket: "t" }, { token: "SECRET" }, { follow: "not a scope" }, { token: forged }]) {
        refusals.push(await open(options));
      }
      return [...refusals, await countStores("refused")];
    }, forged);
    assert.match(ticket, /^InvalidError: .*no ticket/);
    assert.match(opaque, /^InvalidError: the token is not a JWT(?!.*SECRET)/);
    assert.match(scope, /^InvalidError: /);
    assert.match(signature, /^DeniedError: .*sign in online/);
    assert.equal(stores, 0);
  });

  test("an insecure origin is refused", async () => {
    const page = await world.page({ url: world.site.url.replace("127.0.0.1", INSECURE_HOST) });
    assert.match(await page.evaluate(() => failure(openEdge())), /^InvalidError: .*https or localhost/);
  });

  test("a private window gets a copy of its own", inChromium, async () => {
    const page = await world.tab();
    await page.evaluate(() => db.put("notes", own("note"), "from outside", { wait: true }));
    const context = await world.browser.privateWindow();
    const hidden = await world.tab({ context });
    const seen = await hidden.evaluate(async () => [await db.isEmbedded(), (await db.get("notes", own("note"))).value]);
    assert.deepEqual(seen, [true, "from outside"]);
    await context.close();
  });

  test("a browser that withholds storage is named as the cause, and a client needs none", inChromium, async () => {
    const page = await world.page();
    // As some do in a private window. The worker is loaded while the callback waits.
    const loaded = page.waitForEvent("worker");
    const refusal = page.evaluate(() => {
      const given = new Promise((resolve) => (globalThis.giveToken = () => resolve(token)));
      return failure(openEdge({ token: () => given }));
    });
    await (await loaded).evaluate(() => {
      navigator.storage.getDirectory = () => Promise.reject(new DOMException("not here", "SecurityError"));
    });
    await page.evaluate(() => globalThis.giveToken());
    assert.match(await refusal, /^InvalidError: .*no storage.*private window/);
    const price = await page.evaluate(async () => {
      const client = await foreshore.signIn(url, token);
      return (await client.get("products", "tea")).value.price;
    });
    assert.equal(price, 3);
  });

  for (const [what, storageTypes] of [["a site's files", "file_systems"], ["all of a site's data", "all"]]) {
    test(`clearing ${what} ends the handle, and the store opens again as a fresh copy`, inChromium, async () => {
      const page = await world.tab();
      await page.evaluate(() => collect("lists", db.live("products"), (it) => it.items.length));
      const origin = new URL(world.site.url).origin;
      await devtools(page, "Storage.clearDataForOrigin", { origin, storageTypes });
      await shows(page, () => globalThis.lists.length, 2);
      const [before, ending] = await page.evaluate(() => globalThis.lists);
      assert.equal(before, PRODUCTS.length);
      assert.match(ending, /^DeniedError: .*cleared/);
      assert.match(await page.evaluate(() => failure(db.get("products", "tea"))), /cleared/);
      await page.evaluate(() => openEdge());
      assert.equal(await page.evaluate(async () => (await db.scan("products").toArray()).length), PRODUCTS.length);
    });
  }

  test("a write just after the store is cleared is not acknowledged", inChromium, async () => {
    const page = await world.tab();
    world.goOffline();
    const origin = new URL(world.site.url).origin;
    await devtools(page, "Storage.clearDataForOrigin", { origin, storageTypes: "all" });
    assert.match(await page.evaluate(() => failure(db.put("notes", own("lost"), 1))), /cleared/);
  });

  test("a full store refuses writes, and keeps each one that it took", inChromium, async () => {
    const page = await world.tab();
    world.goOffline();
    const origin = new URL(world.site.url).origin;
    const session = await page.context().newCDPSession(page);
    const { usage } = await session.send("Storage.getUsageAndQuota", { origin });
    await session.send("Storage.overrideQuotaForOrigin", { origin, quotaSize: usage + 1e6 });
    const [taken, refusal] = await page.evaluate(async () => {
      // Random, so that nothing compresses it.
      const value = () => crypto.getRandomValues(new Uint32Array(16_000)).join();
      for (let n = 0; ; n++) {
        const outcome = await failure(db.put("notes", own(n), value()));
        if (outcome !== "it succeeded") return [n, outcome];
      }
    });
    assert.match(refusal, /storage for this site is full/);
    await session.send("Storage.overrideQuotaForOrigin", { origin });
    await eventually(() => page.evaluate(() => db.put("notes", own("after"), 1)));
    const ids = await page.evaluate(async () => (await db.scan(`notes/${user}/`).toArray()).map((item) => item.id));
    const wanted = [...Array(taken).keys(), "after"].map((id) => `${world.user}/${id}`);
    assert.deepEqual(wanted.filter((id) => !ids.includes(id)), []);
  });

  test("the React hook follows a query, and never shows another's result", async () => {
    const page = await world.tab();
    const text = () => document.querySelector("main").textContent;
    assert.equal(await page.evaluate(() => render({ orderBy: "price" })), "loading");
    await page.evaluate(() => db.put("notes", own("a"), { price: 2 }));
    await world.putAtCore("notes", "b", { price: 1 });
    await shows(page, text, "1 2");
    assert.equal(await page.evaluate(() => render({ orderBy: "price" })), "1 2");
    assert.equal(await page.evaluate(() => render({ orderBy: "price desc" })), "loading");
    await shows(page, text, "2 1");
    await page.evaluate(() => render({ where: "price <" }));
    await shows(page, text, "InvalidError");
    for (const price of [1, 2]) {
      await page.evaluate((it) => render({ where: "price in :some", params: { some: new Set([it]) } }), price);
      await shows(page, text, String(price));
    }
    await page.evaluate(() => db.close());
    await shows(page, text, "InvalidError");
  });

  test("Vite's dev server pre-bundles the package, and it works", async () => {
    const root = join(world.folder, "app");
    const site = await serveSource(root);
    try {
      const page = await world.tab({ url: site.url });
      assert.equal(await page.evaluate(async () => (await db.get("products", "tea")).value.price), 3);
      await eventually(() => assert.ok(readFileSync(join(root, "node_modules/.vite/deps/foreshore.js"))));
      await page.close();
    } finally {
      await site.close();
    }
  });
});
