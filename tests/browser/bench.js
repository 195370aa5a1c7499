// Measures an edge against SQLite's WebAssembly build, for tests/bench/src/benchmarks/browser.rs.
// It takes a number of items, of rounds, and of seconds for each timing, and prints lines of JSON.

import assert from "node:assert/strict";
import { mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { brotliCompressSync, gzipSync } from "node:zlib";

import { idOf, product } from "./bench/products.js";
import { Browser } from "./harness/browser.js";
import { Core } from "./harness/core.js";
import { install, serveBuild } from "./harness/site.js";

const [count, rounds, seconds] = process.argv.slice(2).map(Number);
const folder = mkdtempSync(join(tmpdir(), "foreshore-browser-"));
const report = (name, figures) => console.log(JSON.stringify({ name, ...figures }));

/** All that an application's build has, when it does no more than open an edge. */
async function weigh() {
  const root = install("../../packaging/page", join(folder, "page"));
  await (await serveBuild(root)).close();
  const assets = join(root, "dist/assets");
  const files = readdirSync(assets).map((name) => readFileSync(join(assets, name)));
  const total = (compress) => files.reduce((sum, file) => sum + compress(file).length, 0);
  report("Foreshore", { brotli: total(brotliCompressSync), gzip: total((file) => gzipSync(file, { level: 9 })) });
}

/** In a new profile. The store is reopened after a reload, with the page's files in the browser's cache. */
async function measure(core, site, side) {
  const browser = await new Browser(mkdtempSync(join(folder, "browser-"))).start();
  try {
    const given = { side, count, seconds, url: core.url, token: core.token("reader") };
    const page = await browser.context.newPage();
    await page.goto(site.url);
    const copy = await page.evaluate((given) => globalThis.firstCopy(given), given);
    await page.reload();
    const { first, ...reads } = await page.evaluate((given) => globalThis.reopenAndRead(given), given);
    report(side, { ...copy, ...reads });
    return first;
  } finally {
    await browser.stop();
  }
}

const core = await Core.start(folder, { hasLink: false });
const site = await serveBuild(install("bench", join(folder, "bench")));
try {
  await weigh();
  await core.run("ns", "create", "products");
  await core.run("index", "create", "products", "by-price", "--field", "category,price");
  await core.load("products", Array.from({ length: count }, (_, n) => ({ id: idOf(n), ...product(n, count) })));
  await core.run("index", "wait", "products");
  await core.trustIssuer("--read", "products");
  for (let round = 0; round < rounds; round++) {
    assert.deepEqual(await measure(core, site, "Foreshore"), await measure(core, site, "SQLite"));
  }
} finally {
  await site.close();
  await core.stop();
  rmSync(folder, { recursive: true, maxRetries: 5 });
}
