// Reads and writes, by each way in.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { before, describe, test } from "node:test";
import { inspect } from "node:util";

import { ConditionFailedError, InvalidError, NotFoundError, PluginError } from "foreshore";

import { eventually, ids, until, withSite } from "./site.js";

const NOON = new Date("2025-03-01T12:00:00Z");
const micros = (date) => date.getTime() * 1000;
const range = (count) => Array.from({ length: count }, (_, n) => n);
const padded = (n) => String(n).padStart(4, "0");

withSite("data", (site) => {
  describe("remote", () => declare(site, () => site.client("client")));
  describe("embedded", () => declare(site, () => site.edge("edge")));
});

function declare(site, opening) {
  let db;
  before(async () => (db = await opening()));

  async function namespace(options) {
    const ns = await site.namespace(options);
    await db.sync();
    return ns;
  }

  test("values come back as they were written", async () => {
    const ns = await namespace();
    const value = { naïve: [1, 2.5, null], big: 2n ** 64n - 1n, text: "\ufeff'\"\0😀" };
    const key = Uint8Array.of(255, 0);
    const receipt = await db.put(ns, "a/é", value, { key, ttl: 3_600_000 });
    const item = await db.get(ns, "a/é", { key });
    assert.deepEqual([receipt.outcome, item.id, item.key, item.value], ["applied", "a/é", key, value]);
    assert.deepEqual([item.version, item.expiresAt], [receipt.version, item.timestamp + 3_600_000_000]);
    assert.match(site.command("scan", ns, "--json"), /"big":18446744073709551615/);
    assert.match(inspect(item), /big: 18446744073709551615n/);
    assert.equal(await db.get(ns, "a/é"), undefined);

    await db.put(ns, "nothing", null);
    assert.equal((await db.get(ns, "nothing")).value, null);
  });

  test("bytes of any size stay as they are, whatever is read or changed afterwards", async () => {
    const ns = await namespace({ format: "bytes" });
    const values = [0, 100, 900, 7_000, 9_000, 3 << 20].map((size) => new Uint8Array(randomBytes(size)));
    for (const [n, value] of values.entries()) {
      const given = value.slice();
      const writing = db.put(ns, padded(n), given);
      given.fill(0);
      await writing;
    }
    await db.sync();
    const items = [];
    for (const n of range(5 * values.length)) items.push(await db.get(ns, padded(n % values.length)));
    items.forEach((item, n) => assert.deepEqual(item.bytes, values[n % values.length]));
    assert.throws(() => items[1].value, { kind: "invalid", message: /not JSON; read its bytes/ });
  });

  test("a scan goes through its pages and stops at its limit", async () => {
    const ns = await namespace();
    const all = range(1_000).map(padded);
    await db.write(all.map((id, n) => ({ op: "put", ns, id, value: { n, pad: "x".repeat(500) } })));
    const scan = async (scope, options) => ids(await db.scan(scope, options).toArray());
    assert.deepEqual(await scan(ns), all);
    assert.deepEqual(await scan(ns, { limit: 700 }), all.slice(0, 700));
    assert.deepEqual(await scan(ns, { limit: 0 }), []);
    const some = { where: "n in :some", params: { some: new Set([97, 99n, 500]) }, reverse: true };
    assert.deepEqual(await scan(`${ns}/00`, some), ["0099", "0097"]);

    const options = { orderBy: ["n desc"], select: "n", limit: 2 };
    const first = await db.page(ns, options);
    const second = await db.page(ns, { ...options, resume: first.next });
    const values = [...first.items, ...second.items].map((item) => item.value);
    assert.deepEqual(values, [{ n: 999 }, { n: 998 }, { n: 997 }, { n: 996 }]);
    assert.deepEqual(await db.explain(ns, { orderBy: "n" }), { index: null, sort: "top_k" });
    const [bare] = (await db.page(ns, { keysOnly: true, limit: 1 })).items;
    assert.deepEqual([bare.omitted, bare.value], [true, undefined]);
  });

  test("a batch is whole unless it is independent", async () => {
    const ns = await namespace();
    const keys = async () => (await db.scan(ns, { record: "r" }).toArray()).map((item) => item.key);
    await db.write([..."abcd"].map((key) => ({ op: "put", ns, id: "r", key, value: 0 })));
    const ops = [
      { op: "delete", ns, id: "r", from: "b", to: "d" },
      { op: "put", ns, id: "r", key: "a", value: 1, ifAbsent: true },
    ];
    await assert.rejects(db.write(ops), ConditionFailedError);
    assert.deepEqual(await keys(), [..."abcd"]);
    const { outcomes, rejected } = await db.write(ops, { independent: true });
    assert.deepEqual([outcomes, rejected[0].index], [["applied", "rejected"], 1]);
    assert.ok(rejected[0].error instanceof ConditionFailedError);
    assert.deepEqual(await keys(), ["a", "d"]);
    await assert.rejects(db.delete(ns, "r", { from: "" }), /give all/);
    await db.delete(ns, "r", { all: true });
    assert.deepEqual(await keys(), []);
  });

  test("a late write loses, and a time is exact", async () => {
    const ns = await namespace({ mode: "timestamp" });
    await db.put(ns, "n", "new", { timestamp: NOON, wait: true });
    const late = await db.put(ns, "n", "old", { timestamp: "2025-03-01T11:00:00Z", wait: true });
    assert.deepEqual([late.outcome, late.timestamp], ["superseded", micros(NOON)]);
    await assert.rejects(db.put(ns, "n", 1, { timestamp: NOON.getTime() }), /looks like milliseconds/);

    const timestamp = -(2n ** 53n) - 1n;
    assert.equal((await db.put(ns, "ancient", 1, { timestamp, wait: true })).timestamp, timestamp);
    assert.equal((await db.get(ns, "ancient")).timestamp, timestamp);
  });

  test("patches and totals keep every digit", async () => {
    const ns = await namespace();
    await db.put(ns, "a", { shop: "north", n: 2n ** 62n, old: 0 });
    for (const amount of [1n, 1n]) {
      await db.patch(ns, "a", { old: null }, { add: { n: amount, price: "2.50" }, requestId: ns });
    }
    const item = await db.get(ns, "a");
    assert.deepEqual(item.value, { shop: "north", n: 2n ** 62n + 1n, price: 2.5 });
    assert.match(item.text, /"price":2\.50/);

    await db.patch(ns, "b", { shop: "east", n: 1 }, { add: { price: "12345678901234567.89" } });
    assert.equal((await db.aggregate(ns, "sum(n)")).value, 2n ** 62n + 2n);
    const exact = await db.aggregate(ns, "sum", { field: "price", parseDecimal: String });
    assert.equal(exact.value, "12345678901234570.39");
    assert.deepEqual((await db.aggregate(ns, ["count"], { groupBy: "shop" })).groups, [
      { group: ["east"], value: [1] },
      { group: ["north"], value: [1] },
    ]);
  });

  test("a call with a request id runs once, and can be delayed", async () => {
    site.deployCounter();
    const ns = await namespace();
    const add = { ns, id: "tea", by: 2n ** 60n + 1n };
    const results = [];
    for (const name of "aab") {
      results.push((await db.call("counter", "add", add, { requestId: ns + name })).result);
    }
    assert.deepEqual(results, [add.by, add.by, 2n * add.by]);
    await assert.rejects(db.call("counter", "add", "nonsense"), PluginError);

    const far = await db.delayCall("counter", "add", add, { at: new Date("2100-01-01") });
    await db.delay([{ op: "put", ns, id: "soon", value: 1 }], { after: 10 });
    await eventually("it has run", () => db.get(ns, "soon"));
    const [task] = await db.delayed();
    assert.deepEqual([task.id, task.due, task.argument], [far.id, far.due, add]);
    assert.equal(await db.cancelDelayed(far.id), 1);
  });

  test("a series is read by time, newest first", async () => {
    const ns = await namespace({ mode: "timestamp" });
    const at = (minute) => new Date(NOON.getTime() + minute * 60_000);
    for (const n of [2, 0, 1]) await db.append(ns, "door", { n }, { time: at(n), id: `e${n}`, wait: true });
    const events = await db.events(ns, "door", { since: at(1) }).toArray();
    assert.deepEqual(
      events.map(({ id, time, item }) => [id, time, item.value.n]),
      [2, 1].map((n) => [`e${n}`, micros(at(n)), n]),
    );
  });

  test("items are found by text, by vector and by both", async () => {
    const ns = await namespace();
    await site.admin.createIndex(ns, "words", { text: ["name"] });
    await site.admin.createIndex(ns, "near", { dim: 2, metric: "l2" });
    await db.put(ns, "green", { name: "green tea" }, { vector: [0, 1] });
    await db.put(ns, "black", { name: "black tea" }, { vector: Float32Array.of(9, 1, 0).subarray(1) });
    await db.sync();
    await db.waitForIndexes(ns);
    const [near] = await db.search(ns, { vector: [1, 0], k: 1 });
    assert.deepEqual([near.id, near.distance, near.score], ["black", 0, undefined]);
    assert.deepEqual(near.vector, Float32Array.of(1, 0));
    const [worded] = await db.search(ns, { text: "GREEN" });
    assert.deepEqual([worded.id, worded.distance, worded.score > 0], ["green", undefined, true]);
    assert.equal((await db.search(ns, { text: "green", vector: [1, 0] }))[0].id, "green");
    const many = await db.searchMany(ns, [Float64Array.of(0, 1), [1, 0]], { k: 1 });
    assert.deepEqual(many.map(ids), [["green"], ["black"]]);
    await assert.rejects(db.search(ns, { vector: [NaN, 0] }), /NaN/);
  });

  test("a watch resumes with no gap, and ends when it is closed", async () => {
    const ns = await namespace();
    await db.put(ns, "a", 1);
    const watch = await db.watch(ns, { withState: true, previous: true });
    assert.deepEqual(ids((await watch.next()).value.changes), ["a"]);
    await site.admin.put(ns, "a", 2);
    const commit = await until(watch, (event) => event.kind === "commit");
    assert.deepEqual([commit.changes[0].item.value, commit.changes[0].previous.value], [2, 1]);
    const rest = until(watch, () => false);
    await Promise.all([assert.rejects(rest, /ended first/), watch.close()]);

    await site.admin.delete(ns, "a");
    for await (const { changes } of db.watch(ns, { after: commit.position })) {
      if (changes.length === 0) continue;
      assert.deepEqual([changes[0].op, changes[0].id, changes[0].key], ["delete", "a", ""]);
      break;
    }
  });

  test("each step of a live query has the whole list, and the changes to it", async () => {
    const ns = await namespace();
    for (const [id, price] of Object.entries({ tea: 3, jam: 5, cake: 9 })) await db.put(ns, id, { price });
    const live = await db.live(ns, { where: "price < 10", orderBy: "price", limit: 2 });
    const next = async () => (await live.next()).value;
    const steps = ({ changes }) => changes.map((it) => `${it.op} ${it.item.id} ${it.index}`);
    const first = await next();
    assert.deepEqual(steps(first), ["insert tea 0", "insert jam 1"]);
    await db.put(ns, "jam", { price: 1 });
    const moved = await next();
    assert.deepEqual([steps(moved), moved.changes[0].fromIndex], [["move jam 0"], 1]);
    assert.equal(moved.items[1], first.items[0]);
    await db.put(ns, "tea", { price: 4 });
    assert.deepEqual(steps(await next()), ["update tea 1"]);
    await db.delete(ns, "jam");
    const last = await next();
    assert.deepEqual(steps(last), ["remove jam 0", "insert cake 1"]);
    assert.deepEqual([...ids(first.items), ...ids(last.items)], ["tea", "jam", "tea", "cake"]);
    await live[Symbol.asyncDispose]();
    assert.ok((await live.next()).done);
  });

  test("a signal ends a subscription with its reason", async () => {
    const [ns, controller] = [await namespace(), new AbortController()];
    const live = await db.live(ns, { signal: controller.signal });
    await live.next();
    const waiting = live.next();
    controller.abort(new Error("enough"));
    await assert.rejects(waiting, /enough/);
    await assert.rejects(db.put(ns, "a", 1, { signal: controller.signal }), /enough/);
    assert.equal(await db.get(ns, "a"), undefined);
  });

  test("many requests overlap, and each gets its own reply", async () => {
    const ns = await namespace();
    await Promise.all(range(300).map((n) => db.put(ns, padded(n), n)));
    const latest = db.reading("latest");
    const items = await Promise.all(range(300).map((n) => latest.get(ns, padded(n))));
    assert.deepEqual(items.map((item) => item.value), range(300));
  });

  test("a wrong argument names its cause, and writes nothing", async () => {
    const ns = await namespace();
    const { version } = await db.put(ns, "a", 1);
    const both = { ifVersion: version, ifAbsent: true };
    for (const [kind, cause, attempt] of [
      [TypeError, /id must be a string/, () => db.get(ns, 7)],
      [TypeError, /options must be a plain object/, () => db.get(ns, "a", "key")],
      [TypeError, /no option "if_absent"/, () => db.put(ns, "a", 2, { if_absent: true })],
      [TypeError, /no option "id"/, () => db.put(ns, "b", 2, { id: "a" })],
      [TypeError, /ifAbsent must be true or false/, () => db.put(ns, "a", 2, { ifAbsent: "" })],
      [TypeError, /undefined cannot be written/, () => db.put(ns, "a")],
      [InvalidError, /ifVersion and ifAbsent/, () => db.put(ns, "a", 2, both)],
      [InvalidError, /surrogate/, () => db.put(ns, "\ud800", 2)],
      [InvalidError, /not a duration/, () => db.put(ns, "a", 2, { ttl: -1 })],
      [InvalidError, /-1 is not one/, () => db.scan(ns, { limit: -1 }).toArray()],
      [NotFoundError, /nowhere/, () => db.get("nowhere", "a")],
    ]) {
      await assert.rejects(attempt, (error) => error instanceof kind && cause.test(error.message));
    }
    const items = await db.scan(ns).toArray();
    assert.deepEqual(items.map((item) => item.version), [version]);
  });
}
