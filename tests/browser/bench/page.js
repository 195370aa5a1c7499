// Both sides as a page sees them. Each answers with ids and parsed values, through its worker.

import { open } from "foreshore";

import { categoryOf, idOf, ITEMS_A_CATEGORY, product, scatter } from "./products.js";

const TOP = 20;

async function openForeshore({ url, token }) {
  const db = await open("bench", { url, token, timeout: "10m" });
  const row = (item) => [item.id, item.value];
  const where = "category = :category";
  return {
    load: () => db.ready(),
    count: async () => (await db.aggregate("products", "count")).value,
    get: async (id) => row(await db.get("products", id)),
    async top(category) {
      const { items } = await db.page("products", { where, params: { category }, orderBy: "price", limit: TOP });
      return items.map(row);
    },
  };
}

async function openSqlite() {
  const worker = new Worker(new URL("./sqlite-worker.js", import.meta.url), { type: "module" });
  const waiting = new Map();
  let calls = 0;
  worker.onmessage = ({ data: [id, result, error] }) => {
    const { resolve, reject } = waiting.get(id);
    waiting.delete(id);
    if (error) reject(new Error(error));
    else resolve(result);
  };
  const call = (method, argument) =>
    new Promise((resolve, reject) => {
      waiting.set(++calls, { resolve, reject });
      worker.postMessage([calls, method, argument]);
    });
  await call("open");
  const row = ([id, text]) => [id, JSON.parse(text)];
  return {
    load: (rows) => call("insert", rows),
    count: () => call("count"),
    get: async (id) => row(await call("get", id)),
    top: async (category) => (await call("top", category)).map(row),
  };
}

const OPEN = { Foreshore: openForeshore, SQLite: openSqlite };

function check(isRight, what) {
  if (!isRight) throw new Error(`${what} is wrong`);
}

async function timed(work) {
  const start = performance.now();
  await work();
  return (performance.now() - start) / 1000;
}

/** Seconds for each call. */
async function timeEach(seconds, call) {
  let calls = 0;
  const end = performance.now() + seconds * 1000;
  const time = await timed(async () => {
    while (performance.now() < end) await call(calls++);
  });
  return time / calls;
}

Object.assign(globalThis, {
  /** From no store to one that has every item. Opening counts, since an edge starts to copy as it opens. */
  async firstCopy({ side, count, ...account }) {
    const rowOf = (_, n) => [idOf(n), JSON.stringify({ id: idOf(n), ...product(n, count) })];
    const rows = side === "SQLite" ? Array.from({ length: count }, rowOf) : undefined;
    let store;
    const copy = await timed(async () => {
      store = await OPEN[side](account);
      await store.load(rows);
    });
    check((await store.count()) === count, "the count");
    return { copy };
  },

  async reopenAndRead({ side, count, seconds, ...account }) {
    let store, first;
    const reopen = await timed(async () => {
      store = await OPEN[side](account);
      first = await store.top(categoryOf(0));
    });
    const get = async (turn) => {
      const n = scatter(turn, count);
      check((await store.get(idOf(n)))[1].price === product(n, count).price, "a price");
    };
    const top = async (turn) => {
      check((await store.top(categoryOf(turn % (count / ITEMS_A_CATEGORY)))).length === TOP, "a page");
    };
    // This brings every item into each side's cache, and lets the engine optimise each side's code.
    for (let n = 0; n < count; n += 500) {
      await Promise.all(Array.from({ length: 500 }, (_, more) => store.get(idOf(n + more))));
    }
    await timeEach(seconds, top);
    return { first, reopen, get: await timeEach(seconds, get), top: await timeEach(seconds, top) };
  },
});
