// What a file of tests shares: a core, an application and a browser. Each test has a user of its own,
// who may write the ids that start with that user's name and a slash.

import assert from "node:assert/strict";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, afterEach, before, beforeEach, describe } from "node:test";
import { setTimeout as pause } from "node:timers/promises";

import { Browser, isBrowserNotice, isFirefox, program } from "./browser.js";
import { Core } from "./core.js";
import { install, serveBuild } from "./site.js";

/** Options for a test that needs Chromium's DevTools protocol. */
export const inChromium = { skip: isFirefox && "it needs Chromium" };

const WAIT_MS = 60_000;

/** Repeats `check` until it does not throw. */
export async function eventually(check) {
  for (const end = Date.now() + WAIT_MS; ; await pause(25)) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() > end) throw error;
    }
  }
}

/** Waits until `read`, which runs in the page, gives `expected`. */
export function shows(page, read, expected) {
  return eventually(async () => assert.deepEqual(await page.evaluate(read), expected));
}

class World {
  #users = 0;
  #pages = [];
  #faults = [];
  #sharesProcess;
  folder;
  core;
  site;
  browser;
  user;

  async start({ prepare, sharesProcess = true }) {
    this.#sharesProcess = sharesProcess;
    this.folder = mkdtempSync(join(tmpdir(), "foreshore-browser-"));
    const core = (this.core = await Core.start(this.folder));
    await core.run("ns", "create", "notes", "--mode", "timestamp");
    await core.run("ns", "create", "stock");
    const grant = (await prepare?.(core, this.folder)) ?? [];
    const own = ["notes/{sub}/", "stock/{sub}/"].flatMap((scope) => ["--read", scope, "--write", scope]);
    await core.trustIssuer(...own, ...grant);
    this.site = await serveBuild(install("app", join(this.folder, "app")));
    await this.startBrowser();
  }

  /** To compile the module is most of a test's time, and a process keeps the code while any worker has it. */
  async startBrowser() {
    this.browser = await new Browser(this.folder, { sharesProcess: this.#sharesProcess }).start();
    if (!this.#sharesProcess) return;
    const keeper = await this.browser.context.newPage();
    await keeper.goto(this.site.url);
    // It never gets a token, so its worker only loads the module.
    const load = (url) => void globalThis.foreshore.open("keeper", { url, token: () => new Promise(() => {}) });
    await keeper.evaluate(load, this.core.url);
  }

  beginTest() {
    this.user = `user${++this.#users}`;
  }

  /** A page that has opened nothing. Its globals are described in app/main.js. */
  async page({ user = this.user, url = this.site.url, context = this.browser.context } = {}) {
    const page = await context.newPage();
    this.#pages.push(page);
    page.on("pageerror", (error) => isBrowserNotice(error) || this.#faults.push(error));
    await page.goto(url);
    await this.#introduce(page, user);
    return page;
  }

  /** A page whose `db` is open, and has its first copy. */
  async tab(options) {
    const page = await this.page(options);
    await page.evaluate(() => globalThis.openEdge());
    return page;
  }

  async reload(page) {
    await page.reload();
    await this.#introduce(page, this.user);
    await page.evaluate(() => globalThis.openEdge());
  }

  #introduce(page, user) {
    const given = { url: this.core.url, token: this.core.token(user), user };
    return page.evaluate((given) => void Object.assign(globalThis, given), given);
  }

  goOffline() {
    this.core.link.cut();
  }

  /** Tells the pages too, as a browser would. */
  async goOnline(...pages) {
    this.core.link.restore();
    for (const page of pages) await page.evaluate(() => globalThis.dispatchEvent(new Event("online")));
  }

  /** The value that the core has for one of this user's ids. */
  async atCore(ns, id) {
    return JSON.parse(await this.core.run("get", ns, `${this.user}/${id}`));
  }

  putAtCore(ns, id, value) {
    return this.core.run("put", ns, `${this.user}/${id}`, JSON.stringify(value));
  }

  async endTest() {
    for (const page of this.#pages.splice(0)) await page.close();
    this.core.link.restore();
    assert.deepEqual(this.#faults.splice(0), []);
  }

  async stop() {
    await this.browser?.stop();
    await this.site?.close();
    await this.core?.stop();
    rmSync(this.folder, { recursive: true, maxRetries: 5 });
  }
}

/**
 * `options.prepare` is given the core and a folder, and may return further flags for the users' grant.
 * With `options.sharesProcess` false, each tab has a process of its own, which is slower.
 */
export function withBrowser(title, options, declare) {
  describe(title, { skip: !program && !process.env.CI && "the browser is not installed" }, () => {
    const world = new World();
    before(() => world.start(options));
    beforeEach(() => world.beginTest());
    afterEach(() => world.endTest());
    after(() => world.stop());
    declare(world);
  });
}
