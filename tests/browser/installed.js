// For `try-installs`: serves the page in the current folder in both of Vite's ways, with the Vite that is
// installed there, and has it write through an edge.

import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { join } from "node:path";

import { Browser } from "./harness/browser.js";
import { Core } from "./harness/core.js";

const [root, folder] = [process.cwd(), process.argv[2]];
const vite = await import(createRequire(join(root, "index.html")).resolve("vite"));
const loopback = { host: "127.0.0.1", port: 0 };

const core = await Core.start(folder, { hasLink: false });
await core.run("ns", "create", "notes", "--mode", "timestamp");
await core.trustIssuer("--read", "notes", "--write", "notes");
await vite.build({ logLevel: "error" });
const servers = [await vite.preview({ preview: loopback }), await (await vite.createServer({ server: loopback })).listen()];
const browser = await new Browser(folder).start();
try {
  for (const server of servers) {
    const page = await browser.context.newPage();
    await page.goto(server.resolvedUrls.local[0]);
    await page.evaluate((account) => globalThis.greet(...account), [core.url, core.token("reader")]);
    assert.equal(await core.run("get", "notes", "greeting"), '"hello"');
    await core.run("delete", "notes", "greeting");
  }
} finally {
  await browser.stop();
  for (const server of servers) await server.close();
  await core.stop();
}
