// What the package's types accept and refuse. `./x lint` checks it, and nothing runs it.

import { open } from "foreshore";

interface Product {
  name: string;
  pence: number;
}

await using db = await open<{ stock: Product; notes: string }>("edge-data");
await db.put("stock", "tea", { name: "Tea", pence: 240 });
for await (const item of db.scan("stock/t")) console.log(item.value.pence);

const is = <T>(value: T): T => value;

is<Product | undefined>((await db.get("stock", "tea"))?.value);
is<string[]>((await db.page("notes/a/b")).items.map((item) => item.value));
is<number>((await db.scan<{ n: number }>("stock", { select: "n" }).toArray())[0].value.n);
await db.patch("stock", "tea", { name: null }, { add: { pence: 1n }, ifVersion: undefined });
await db.write([
  { op: "put", ns: "notes", id: "a", value: "text" },
  { op: "delete", ns: "stock", id: "a", all: true },
]);

for await (const { items } of db.live("stock", { limit: 20 })) is<Product>(items[0].value);
await using watch = await db.reading("latest").watch("notes");
for await (const event of watch) {
  if (event.kind === "commit") is<string>(event.position);
  for (const change of event.changes) if (change.op === "put") is<string>(change.item.value);
}

// @ts-expect-error: there is no such namespace.
await db.get("stokc", "tea");
// @ts-expect-error: nor such a scope.
db.scan("stokc/t");
// @ts-expect-error: the value is of another namespace's type.
await db.put("stock", "tea", "text");
// @ts-expect-error: also in a batch.
await db.write([{ op: "put", ns: "stock", id: "a", value: "text" }]);
// @ts-expect-error: and in a patch.
await db.patch("stock", "tea", { pence: "240" });
// @ts-expect-error: there is no such option.
await db.put("notes", "a", "text", { ifAbsnet: true });
// @ts-expect-error: a result is not whatever it is assigned to.
is<{ value: number } | undefined>(await db.get("notes", "a"));
// @ts-expect-error: a search has the namespace's type too.
is<string>((await db.search("stock", { text: "tea" }))[0].value);

const untyped = await open("edge-data");
is<number>((await untyped.get("any", "a"))?.value.anything);
await untyped.patch("any", "a", { anything: 1 });
await untyped.write([{ op: "patch", ns: "any", id: "a", merge: { anything: 1 } }]);
// @ts-expect-error: a read's own type is checked.
is<string | undefined>((await untyped.get<Product>("any", "a"))?.value.pence);
