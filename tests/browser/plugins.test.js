// Plugins on an edge in a browser: the core's own components, run offline and held to the same limits.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeEach, test } from "node:test";

import { withBrowser } from "./harness/index.js";

const built = (name) => join(process.env.FORESHORE_PLUGINS, `${name}.wasm`);

/** The counter, with one export's strings declared as Latin-1 or UTF-16. In ASCII, a core sees no change. */
function counterInAnotherEncoding() {
  const component = readFileSync(built("counter"));
  // Three options: memory 0, UTF-8, and a function that cleans up.
  const options = component.lastIndexOf(Buffer.from([3, 3, 0, 0, 5]));
  assert.notEqual(options, -1);
  component[options + 3] = 2;
  writeFileSync(join(folder, "latin.wasm"), component);
  return join(folder, "latin.wasm");
}

const deploy = (name, file) => core.run("plugin", "deploy", name, file, "--read", "*", "--write", "*");

let folder, core, page;

async function prepare(started, where) {
  [core, folder] = [started, where];
  for (const ns of ["products", "cities", "scratch"]) await core.run("ns", "create", ns);
  await core.run("ns", "create", "tasks", "--mode", "timestamp");
  for (const name of ["probe", "counter", "haversine"]) await deploy(name, built(name));
  await deploy("latin", counterInAnotherEncoding());
  await core.load("products", [
    { id: "a", name: "green tea", kind: "drink", price: 3 },
    { id: "b", name: "black tea", kind: "drink", price: 5 },
    { id: "c", name: "tea cake", kind: "food", price: 4 },
  ]);
  await core.run("index", "create", "products", "words", "--text", "name");
  await core.run("put", "tasks", "done", '{"locked":true}');
  await core.run("ns", "alter", "tasks", "--validator", "probe:guard");
  await core.run("put", "cities", "tokyo", "{}", "--vector", "[35.7,139.7]");
  await core.run("put", "cities", "honolulu", "{}", "--vector", "[21.3,-157.9]");
  await core.run("index", "create", "cities", "near", "--dim", "2", "--metric", "plugin:haversine");
  return ["--read", "*", "--write", "*", "--call", "*"];
}

/** Gives the call's result, or its error as a `kind` and a `message`. */
function call(...args) {
  const inPage = (args) => window.db.call(...args).catch(({ kind, message }) => ({ kind, message }));
  return page.evaluate(inPage, args);
}

const queue = (plugin, name, argument) => call(plugin, name, argument, { queue: true });

/** An item's value at the edge, and whether it is pending. */
function held(ns, id) {
  const inPage = ([ns, id]) => window.db.get(ns, id).then((item) => item && [item.value, item.pending]);
  return page.evaluate(inPage, [ns, id]);
}

const queued = () => page.evaluate(async () => (await window.db.outbox()).length);

async function goOnline() {
  core.link.restore();
  await page.evaluate(() => {
    // Spares the wait between attempts to connect.
    window.dispatchEvent(new Event("online"));
    return window.db.sync();
  });
}

withBrowser("plugins in a browser", { prepare }, (world) => {
  beforeEach(async () => {
    world.user = "ann";
    page = await world.tab();
    await goOnline();
  });

  test("a queued call has a tentative result offline, also after a reload, and converges with the core's", async () => {
    const visits = { ns: "stock", id: "visits" };
    core.link.cut();
    assert.equal((await queue("counter", "add", visits)).result, 1);
    await world.reload(page);
    assert.equal((await queue("counter", "add", visits)).result, 2);
    assert.deepEqual(await held("stock", "visits"), [2, true]);

    await core.run("call", "counter", "add", JSON.stringify({ ...visits, by: 10 }));
    await goOnline();
    assert.deepEqual(await held("stock", "visits"), [12, false]);
  });

  test("a function's refusal queues nothing, and the core's undoes a tentative call", async () => {
    const transfer = (amount) => queue("probe", "transfer", { ns: "stock", from: "ann", to: "bob", amount });
    await core.run("put", "stock", "ann", "5");
    await goOnline();
    core.link.cut();
    const refusal = await transfer(6);
    assert.equal(refusal.kind, "plugin");
    assert.match(refusal.message, /insufficient funds: ann holds 5/);
    assert.equal(await queued(), 0);

    assert.deepEqual((await transfer(4)).result, [1, 4]);
    await core.run("put", "stock", "ann", "3");
    await goOnline();
    assert.deepEqual([await held("stock", "ann"), await held("stock", "bob")], [[3, false], undefined]);
    const causes = await page.evaluate(async () => (await window.db.rejected()).map((it) => it.cause));
    assert.match(causes.join(), /ann holds 3/);
  });

  test("each kind of read answers offline as it does at the core", async () => {
    const cheap = { ns: "products", filter: "price < :most", params: { most: 5 } };
    core.link.cut();
    for (const [name, argument] of [
      ["get", { ns: "products", id: "a" }],
      ["scan", { ns: "products", filter: "price > 3", reverse: true, limit: 1 }],
      ["values", { ...cheap, from_id: "a", to_id: "d", order_by: "price desc", select: "name", limit: 2 }],
      ["aggregate", { ...cheap, statistics: "count, sum(price)", group_by: "kind" }],
      ["search", { ...cheap, text: "green tea", index: "words", limit: 1 }],
    ]) {
      const expected = JSON.parse(await core.run("call", "probe", name, JSON.stringify(argument)));
      assert.deepEqual((await call("probe", name, argument)).result, expected, name);
    }
    assert.equal((await call("probe", "claims")).result.sub, "ann");
  });

  test("each kind of write shows offline as the core then commits it", async () => {
    const ns = "scratch";
    const items = () => {
      const shown = ({ id, key, value, vector, expiresAt }) => [id, key, value, [...(vector ?? [])], !!expiresAt];
      return page.evaluate(`db.scan("scratch").toArray().then((items) => items.map(${shown}))`);
    };
    core.link.cut();
    for (const [name, argument] of [
      ...["a", "b", "c", "d"].map((key) => ["put", { ns, id: "é", key, value: { n: 1 } }]),
      ["put", { ns, id: "v", value: 1, vector: [1.5, -2], ttl_seconds: 3600 }],
      ["delete", { ns, id: "é", key: "a" }],
      ["delete_range", { ns, id: "é", from: "b", to: "d" }],
      ["patch", { ns, changes: [{ id: "é", key: "d", merge: { m: true }, add: [["n", "2"]], if_exists: true }] }],
    ]) {
      assert.equal((await queue("probe", name, argument)).outcome, "queued", name);
    }
    const expected = [
      ["v", "", 1, [1.5, -2], true],
      ["é", "d", { n: 3, m: true }, [], false],
    ];
    assert.deepEqual(await items(), expected);
    await goOnline();
    assert.deepEqual(await items(), expected);
  });

  test("a plugin that spins, hogs memory or traps fails its own call, and what was queued stays", async () => {
    const kept = { ns: "stock", id: "kept" };
    core.link.cut();
    await queue("counter", "add", kept);
    for (const [name, argument, cause] of [
      ["spin", null, /passed the time limit of 2s/],
      ["hog", null, /passed the limit of 67108864 bytes of memory/],
      ["write_then_trap", { ...kept, value: 9 }, /trapped after writing/],
    ]) {
      const { kind, message } = await queue("probe", name, argument);
      assert.equal(kind, "plugin", name);
      assert.match(message, cause);
    }
    assert.equal((await queue("counter", "add", kept)).result, 2);
    await goOnline();
    assert.deepEqual(await held("stock", "kept"), [2, false]);
  });

  test("a call that the browser cannot run is queued with no result, and the console says why", async () => {
    core.link.cut();
    for (const [plugin, name, argument, cause] of [
      ["latin", "add", { ns: "stock", id: "latin" }, "cannot run in this browser: it passes values with"],
      ["probe", "recurse", null, "this browser cannot run the plugin"],
    ]) {
      const warned = page.waitForEvent("console", (line) => line.text().includes(cause));
      const { outcome, result } = await queue(plugin, name, argument);
      assert.deepEqual([outcome, result], ["queued", undefined]);
      await warned;
    }
    assert.equal(await held("stock", "latin"), undefined);
    await goOnline();
    assert.deepEqual(await held("stock", "latin"), [1, false]);
  });

  test("a validator refuses a write offline", async () => {
    core.link.cut();
    const refusal = await page.evaluate(() => failure(db.put("tasks", "done", {})));
    assert.match(refusal, /may not change/);
    assert.equal(await queued(), 0);
  });

  test("a search by a plugin's metric works offline", async () => {
    core.link.cut();
    // Across the date line, so that no built-in metric gives this order.
    const inPage = async () => (await window.db.search("cities", { vector: [20, 179], k: 2 })).map((hit) => hit.id);
    assert.deepEqual(await page.evaluate(inPage), ["honolulu", "tokyo"]);
  });

  const skip = !process.env.FORESHORE_BROWSER_LANGUAGES && "a debug core takes minutes to compile it";

  for (const language of ["python", "javascript"]) {
    test(`a function in ${language} sells offline`, { skip }, async () => {
      await core.run("put", "stock", language, "3");
      await deploy(language, built(`${language}-function`));
      await goOnline();
      core.link.cut();
      assert.equal((await queue(language, "sell", { sku: language, count: 2 })).result, 1);
      assert.match((await queue(language, "sell", { sku: language, count: 2 })).message, /only 1 left/);
      await goOnline();
      assert.deepEqual(await held("stock", language), [1, false]);
    });
  }
});
