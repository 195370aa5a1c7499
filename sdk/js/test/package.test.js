// The manual's programs run as they are written, and the package agrees with the Rust code.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { test } from "node:test";

import * as foreshore from "foreshore";
import ts from "typescript";

import { PACKAGE, withSite } from "./site.js";

const read = (path) => readFileSync(join(PACKAGE, "../..", path), "utf8");

function snippets(page, language) {
  const fenced = new RegExp(`^\`\`\`${language}\n(.*?)^\`\`\``, "gms");
  const found = [...read(page).matchAll(fenced)].map((match) => match[1]);
  assert.notEqual(found.length, 0);
  return found;
}

/** For each method's declared options: their type, and the names in it that JavaScript handles itself. */
const TYPED = {
  scan: ["ScanOptions", "limit"],
  plan: ["PlanOptions"],
  aggregate: ["AggregateOptions", "field", "parseDecimal"],
  events: ["EventOptions", "limit"],
  search: ["SearchManyOptions"],
  watch: ["WatchOptions"],
  write: ["WriteOptions"],
  put: ["PutFields", "vector"],
  patch: ["PatchFields"],
  delete: ["DeleteFields"],
  call: ["CallOptions"],
  delay: ["DelayCallOptions", "requestId"],
  create_namespace: ["NamespaceOptions"],
  alter_namespace: ["Rules"],
  create_index: ["IndexOptions"],
  create_sink: ["SinkOptions"],
  invite: ["InviteOptions"],
  create_token: ["TokenOptions", "role"],
  replace_token: ["ReplaceTokenOptions"],
  members: ["MemberListOptions"],
  set_grant: ["MemberGrantOptions"],
  add_issuer: ["IssuerOptions", "issuer", "audience"],
  set_shared_grant: ["GrantOptions"],
};

test("require gives the same module as import", () => {
  assert.equal(createRequire(import.meta.url)("foreshore").ForeshoreError, foreshore.ForeshoreError);
});

test("the package has the command's version", () => {
  const { version } = JSON.parse(read("sdk/js/package.json"));
  const printed = execFileSync("foreshore", ["--version"], { encoding: "utf8" });
  assert.equal(printed.trim().split(" ").at(-1), version);
});

test("the guide's TypeScript is what the lint checks", () => {
  for (const shown of snippets("docs/guides/javascript.md", "ts")) {
    assert.ok(read("sdk/js/test/types/usage.ts").includes(shown), shown);
  }
});

withSite("the package", (site) => {
  test("the typed options are those that are declared", () => {
    const file = join(PACKAGE, "dist/options.d.ts");
    const options = { lib: ["lib.es5.d.ts"], types: [], module: ts.ModuleKind.NodeNext };
    const program = ts.createProgram([file], options);
    const checker = program.getTypeChecker();
    const exported = checker.getExportsOfModule(checker.getSymbolAtLocation(program.getSourceFile(file)));
    const { kinds } = site.admin.session;
    assert.deepEqual(Object.keys(kinds).sort(), [...Object.keys(TYPED), "reading"].sort());
    for (const [method, [type, ...own]] of Object.entries(TYPED)) {
      const fields = checker.getDeclaredTypeOfSymbol(exported.find((it) => it.name === type)).getProperties();
      const typed = fields.map((field) => field.name).filter((name) => name !== "signal");
      // A list of members is returned whole, so there is nothing to resume.
      const declared = Object.keys(kinds[method]).filter((name) => name !== "resume");
      assert.deepEqual(typed.sort(), [...declared, ...own].sort(), method);
    }
  });

  test("the reference names every method", () => {
    const page = read("docs/reference/javascript.md");
    const own = Object.getPrototypeOf(site.admin);
    const methods = [own, Object.getPrototypeOf(own)].flatMap((it) => Object.getOwnPropertyNames(it));
    const names = [...methods, ...Object.keys(foreshore)].filter((name) => name !== "constructor");
    assert.deepEqual(names.filter((name) => !new RegExp(`\`${name}[\`(]`).test(page)), []);
  });

  test("the README's program works as it is written", async () => {
    await site.admin.createNamespace("prices", { mode: "timestamp" });
    await site.admin.put("prices", "tea", { pence: 240 });
    const ticket = await site.ticket("shop", "edge", { read: "prices", write: "prices" });
    writeFileSync(site.path("ticket"), `${ticket}\n`);
    assert.deepEqual(await site.node(snippets("README.md", "js")[0]).output(), ["{ pence: 240 }"]);
  });

  test("the guide and the reference print what they show", async () => {
    site.deployCounter();
    await site.admin.createNamespace("stock");
    for (const page of ["docs/guides/javascript.md", "docs/reference/javascript.md"]) {
      const source = snippets(page, "js").join("\n");
      const shown = [...source.matchAll(/console\.log\(.*; \/\/ (.*)$/gm)].map((match) => match[1]);
      const prelude = `const ticket = ${JSON.stringify(await site.ticket(page.split("/")[1]))};\n`;
      assert.deepEqual(await site.node(prelude + source).output(), shown, page);
    }
  });
});
