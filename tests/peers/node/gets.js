// Measures the JavaScript package against better-sqlite3.
//
// `gets.js EDGE bytes|json ROUNDS SECONDS` copies the edge's namespace `items` into SQLite, and reads
// both at random. Each side gives the application the value: as bytes, or parsed. It prints a line
// of JSON for each side in each round.

import assert from "node:assert/strict";
import { mkdtempSync, rmSync } from "node:fs";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { open } from "../../../sdk/js/dist/node.js";

const Sqlite = createRequire(join(process.env.FORESHORE_NODE_PEERS, "package.json"))("better-sqlite3");
const PRAGMAS = ["journal_mode = WAL", "mmap_size = 2147483648", "cache_size = -524288"];
const BATCH = 1_000;
/** A prime, so that steps of it visit every item before any twice. */
const STRIDE = 2_654_435_761n;

const [folder, form, rounds, seconds] = process.argv.slice(2);
const isJson = form === "json";
const scratch = mkdtempSync(join(tmpdir(), "foreshore-gets-"));
const edge = await open(folder);
const sqlite = new Sqlite(join(scratch, "items.db"));

/** Returns the ids, in a scattered order. */
async function copyItems() {
  for (const pragma of PRAGMAS) sqlite.pragma(pragma);
  sqlite.exec(`CREATE TABLE items (id TEXT PRIMARY KEY, value ${isJson ? "TEXT" : "BLOB"}) WITHOUT ROWID`);
  const insert = sqlite.prepare("INSERT INTO items VALUES (?, ?)");
  const ids = [];
  sqlite.exec("BEGIN");
  for await (const item of edge.scan("items")) {
    insert.run(item.id, isJson ? item.text : item.bytes);
    ids.push(item.id);
  }
  sqlite.exec("COMMIT");
  sqlite.pragma("wal_checkpoint(TRUNCATE)");
  // New strings, so that they lie in memory in the order in which they are asked for.
  return ids.map((_, n) => Buffer.from(ids[Number((BigInt(n) * STRIDE) % BigInt(ids.length))]).toString());
}

async function compare(ids) {
  const select = sqlite.prepare("SELECT value FROM items WHERE id = ?").pluck();
  const sides = {
    async Foreshore(some) {
      const values = [];
      for (const id of some) {
        const item = await edge.get("items", id);
        values.push(isJson ? item.value : item.bytes);
      }
      return values;
    },
    "better-sqlite3"(some) {
      return some.map((id) => (isJson ? JSON.parse(select.get(id)) : select.get(id)));
    },
  };
  // This also warms both.
  for (let first = 0; first < ids.length; first += BATCH) {
    const some = ids.slice(first, first + BATCH);
    const [ours, theirs] = [await sides.Foreshore(some), sides["better-sqlite3"](some)];
    if (isJson) assert.equal(JSON.stringify(ours), JSON.stringify(theirs));
    else assert.ok(theirs.every((bytes, at) => bytes.equals(ours[at])));
  }
  for (let round = 0; round < Number(rounds); round++) {
    for (const [name, read] of Object.entries(sides)) {
      const started = performance.now();
      const spent = () => (performance.now() - started) / 1000;
      let count = 0;
      while (spent() < Number(seconds)) {
        const first = count % ids.length;
        count += (await read(ids.slice(first, first + BATCH))).length;
      }
      console.log(JSON.stringify({ name, speed: count / spent() }));
    }
  }
}

try {
  await compare(await copyItems());
} finally {
  sqlite.close();
  await edge.close();
  rmSync(scratch, { recursive: true });
}
