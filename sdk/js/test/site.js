// Real nodes on loopback, and programs that use them. `./x test` builds the command and the package.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, rmSync, symlinkSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { after, before, describe } from "node:test";
import { setTimeout } from "node:timers/promises";
import { fileURLToPath } from "node:url";

import { connect, login, open } from "foreshore";

/** Generous, since only a failure reaches it. */
export const timeout = 60_000;
export const PACKAGE = fileURLToPath(new URL("..", import.meta.url));
const EVERYTHING = { read: "*", write: "*", call: "*" };

export async function eventually(what, check) {
  for (const deadline = Date.now() + timeout; ; await setTimeout(20)) {
    const found = await check();
    if (found) return found;
    assert.ok(Date.now() < deadline, `gave up waiting until ${what}`);
  }
}

export const ids = (items) => items.map((item) => item.id);

/** The first step of a subscription that passes the check. It leaves the subscription open. */
export async function until(subscription, check) {
  for (;;) {
    const { value, done } = await subscription.next();
    assert.ok(!done, "it ended first");
    if (check(value)) return value;
  }
}

/** A process that is spoken to in lines. */
class Child {
  #errors = "";

  constructor(program, args, cwd) {
    this.process = spawn(program, args, { cwd, env: { ...process.env, FORCE_COLOR: "0" } });
    this.process.stderr.on("data", (text) => (this.#errors += text));
    this.lines = createInterface(this.process.stdout)[Symbol.asyncIterator]();
    this.closed = once(this.process, "close");
  }

  async line() {
    const { value, done } = await this.lines.next();
    if (!done) return value;
    await this.closed;
    assert.fail(`it has ended: ${this.#errors}`);
  }

  ask(text) {
    this.process.stdin.write(`${text}\n`);
    return this.line();
  }

  /** Waits until it has ended well, by itself, and returns the rest of its lines. */
  async output() {
    const lines = [];
    for await (const line of this.lines) lines.push(line);
    assert.deepEqual(await this.closed, [0, null], this.#errors);
    return lines;
  }

  async end(signal = "SIGKILL") {
    this.process.kill(signal);
    await this.closed;
  }
}

/** A core, and all that joins it. Its folder has the package installed. */
class Site {
  #children = [];
  #handles = [];
  #address = "127.0.0.1:0";
  #names = 0;

  async start() {
    this.folder = mkdtempSync(join(tmpdir(), "foreshore-js-"));
    mkdirSync(this.path("node_modules"));
    symlinkSync(PACKAGE, this.path("node_modules/foreshore"));
    await this.startCore();
    this.admin = this.keep(await connect(this.path("core"), { timeout }));
  }

  async end() {
    await Promise.all(this.#handles.map((db) => db.close()));
    await Promise.all(this.#children.map((child) => child.end()));
    rmSync(this.folder, { recursive: true, force: true, maxRetries: 3 });
  }

  path(name) {
    return join(this.folder, name);
  }

  /** Closes the handle when the site ends. */
  keep(db) {
    this.#handles.push(db);
    return db;
  }

  /** On the port that it had before. */
  async startCore() {
    this.core = this.#spawn("foreshore", ["core", "--data", "core", "--listen", this.#address]);
    this.#address = (await this.core.line()).match(/^ready (\S+)/)[1];
  }

  /** Runs `work` with the core stopped. */
  async offline(work) {
    await this.core.end("SIGTERM");
    try {
      return await work();
    } finally {
      await this.startCore();
    }
  }

  command(...words) {
    const options = { cwd: this.folder, encoding: "utf8", timeout };
    return execFileSync("foreshore", ["--node", "core", ...words], options).trim();
  }

  deployCounter() {
    const counter = join(process.env.FORESHORE_PLUGINS, "counter.wasm");
    this.command("plugin", "deploy", "counter", counter, "--read=*", "--write=*");
  }

  /** Creates a namespace that no other test has, and returns its name. */
  async namespace(options) {
    const name = `ns${++this.#names}`;
    await this.admin.createNamespace(name, options);
    return name;
  }

  ticket(name, role = "edge", grant = EVERYTHING) {
    return this.admin.invite(name, role, grant);
  }

  async client(name, grant) {
    return this.keep(await login(await this.ticket(name, "client", grant), this.path(name), { timeout }));
  }

  async edge(name, options) {
    const ticket = await this.ticket(name);
    const db = this.keep(await open(this.path(name), { ticket, timeout, ...options }));
    await db.sync();
    return db;
  }

  /** Runs an ES module, which finds its arguments in `process.argv.slice(1)`. */
  node(source, ...args) {
    return this.#spawn(process.execPath, ["--input-type=module", "--eval", source, "--", ...args]);
  }

  #spawn(program, args) {
    this.#children.push(new Child(program, args, this.folder));
    return this.#children.at(-1);
  }
}

/** Declares tests that share one site. */
export function withSite(name, declare) {
  describe(name, () => {
    const site = new Site();
    before(() => site.start());
    after(() => site.end());
    declare(site);
  });
}
