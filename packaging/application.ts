// A program that depends on the npm package alone, for `try-installs`.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

import { InvalidError, open } from "foreshore";

async function main(): Promise<void> {
  await using db = await open<{ notes: string }>("edge", { ticket: readFileSync("ticket", "utf8") });
  await db.ready();
  await db.put("notes", "greeting", "hello", { wait: true });
  const greeting: string | undefined = (await db.get("notes", "greeting"))?.value;
  assert.equal(greeting, "hello");
  // @ts-expect-error: an id is a string.
  await assert.rejects(db.get("notes", 1), TypeError);
  await assert.rejects(db.put("notes", "", "hello"), InvalidError);
}

void main();
