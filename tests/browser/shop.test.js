// examples/shop, started as `./x shop` starts it and used as its README says.
// For the README's picture, run `FORESHORE_SHOP_PICTURE=docs/shop.png ./x browsertest shop`. It looks
// best with the fonts Inter and Charis SIL installed.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, readdirSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";

import { Browser, isBrowserNotice, program } from "./harness/browser.js";
import { eventually } from "./harness/index.js";

const START = join(import.meta.dirname, "../../examples/shop/start.js");
const WAIT_MS = 60_000;

/** One user's window. */
class Till {
  static async signIn(context, url, name) {
    const page = await context.newPage();
    await page.goto(url);
    await page.getByRole("button", { name: "Sign in" }).click();
    await page.locator("[name=login]").fill(name);
    await page.locator("[name=password]").fill("any");
    await page.getByRole("button", { name: "Sign-in" }).click();
    await page.getByRole("button", { name: "Continue" }).click();
    return new Till(page);
  }

  constructor(page) {
    this.page = page;
  }

  press(name) {
    return this.page.getByRole("button", { name }).click();
  }

  sell(product) {
    return this.press(new RegExp(`^Sell .* ${product}$`));
  }

  switchNetwork() {
    return this.page.getByRole("switch", { name: "Network" }).click();
  }

  async search(text) {
    const box = this.page.getByRole("searchbox");
    await box.selectText();
    await box.press("Backspace");
    await box.pressSequentially(text);
  }

  /** Waits until the page has all that `expected` names. Of the stock, that is the first rows. */
  shows(expected) {
    return eventually(async () => {
      const shown = await this.page.evaluate(readPage);
      shown.stock = shown.stock.slice(0, expected.stock?.length);
      assert.deepEqual(shown, { ...shown, alert: "", ...expected });
    });
  }
}

function readPage() {
  const text = (within, selector) => within.querySelector(selector)?.textContent.trim() ?? "";
  const rows = (list, read) => Array.from(document.querySelectorAll(`${list} li`), read);
  return {
    status: text(document, "[role=status]"),
    alert: text(document, "[role=alert]"),
    names: rows(".products", (row) => text(row, "h3")),
    stock: rows(".products", (row) => `${text(row, "h3")}: ${text(row, ".level")}`),
    sales: rows(".sales", (row) => `${text(row, ".state")}: ${text(row, "h3")}, ${text(row, "small").split(",")[0]}`),
  };
}

async function takePicture(context, tills, path) {
  const size = { width: 880, height: 712 };
  let windows = "";
  for (const { page } of tills) {
    await page.setViewportSize(size);
    await page.mouse.move(0, 0);
    const png = await page.screenshot({ animations: "disabled" });
    windows += `<img style="border-radius: 12px; box-shadow: 0 4px 16px #0004" src="data:image/png;base64,${png.toString("base64")}">`;
  }
  const page = await context.newPage();
  await page.setViewportSize({ width: 2 * size.width + 72, height: size.height + 48 });
  await page.setContent(`<body style="display: flex; gap: 24px; margin: 24px; background: #d5dfdb">${windows}`);
  await page.screenshot({ path });
}

const skip = !program && !process.env.CI && "the browser is not installed";

test("the shop sells offline from two windows, which then converge", { skip }, async (t) => {
  const folder = mkdtempSync(join(tmpdir(), "foreshore-shop-test-"));
  const TMPDIR = join(folder, "tmp");
  mkdirSync(TMPDIR);
  const shop = spawn(process.execPath, [START], { env: { ...process.env, TMPDIR }, stdio: ["ignore", "pipe", "inherit"] });
  const ended = once(shop, "exit");
  const browser = new Browser(folder, { sharesProcess: true });
  t.after(async () => {
    shop.kill();
    await Promise.all([ended, browser.context?.close()]);
    rmSync(folder, { recursive: true, maxRetries: 5 });
  });
  const { value: line } = await createInterface(shop.stdout)[Symbol.asyncIterator]().next();
  const [url] = line?.match(/http:\S+/) ?? assert.fail("the shop did not start");

  const { context } = await browser.start();
  const [faults, origins] = [[], new Set()];
  context.setDefaultTimeout(WAIT_MS);
  context.on("weberror", (fault) => isBrowserNotice(fault.error()) || faults.push(fault.error()));
  context.on("response", (response) => origins.add(new URL(response.url()).origin));
  const ann = await Till.signIn(context, url, "ann");
  const bob = await Till.signIn(context, url, "bob");
  const both = (expected) => Promise.all([ann.shows(expected), bob.shows(expected)]);

  // A sale in one window moves its product up the list in the other.
  const scarce = ["Heather honey: 1 left", "Marmalade: 3 left"];
  await both({ status: "Online", stock: [...scarce, "Lapsang souchong: 7 left", "Sencha: 7 left"], sales: [] });
  await ann.sell("Sencha");
  const first = "Committed: Sencha, ann";
  await both({ status: "Online", stock: [...scarce, "Sencha: 6 left", "Lapsang souchong: 7 left"], sales: [first] });

  // Both go offline, and each sells a marmalade and the last honey.
  for (const [till, name] of [[ann, "ann"], [bob, "bob"]]) {
    await till.switchNetwork();
    await till.shows({ status: "Offline" });
    await till.sell("Marmalade");
    await till.shows({ status: "Offline · 1 sale pending" });
    await till.sell("Heather honey");
    await till.shows({ sales: [`Pending: Heather honey, ${name}`, `Pending: Marmalade, ${name}`, first] });
  }
  const tentative = {
    status: "Offline · 2 sales pending",
    stock: ["Heather honey: Sold out pending", "Marmalade: 2 left pending"],
  };
  await both(tentative);

  // Offline, the sales outlast a reload and a try at signing out, and searching and ordering work.
  await bob.page.reload();
  await bob.shows(tentative);
  await bob.press("Sign out");
  await bob.page.getByRole("alert").getByText(/pending/).waitFor();
  await bob.press("Close");
  await bob.search("berg");
  await bob.shows({ names: ["Earl Grey"] });
  await bob.search("oranges");
  await bob.shows({ names: ["Marmalade"], stock: ["Marmalade: 2 left pending"] });
  await bob.search("");
  await bob.page.getByRole("combobox").selectOption({ label: "Price" });
  await bob.shows({ stock: ["Marmalade: 2 left pending", "Assam breakfast: 24 left"] });
  await bob.page.getByRole("combobox").selectOption({ label: "Fewest left" });

  // Ann is back first, so the honey is hers. Both marmalades count.
  const anns = ["Committed: Heather honey, ann", "Committed: Marmalade, ann", first];
  await ann.switchNetwork();
  await ann.shows({ status: "Online", stock: ["Heather honey: Sold out", "Marmalade: 2 left"], sales: anns });
  await bob.shows(tentative);
  await bob.switchNetwork();
  const stock = ["Heather honey: Sold out", "Marmalade: 1 left", "Sencha: 6 left"];
  const sales = ["Committed: Marmalade, bob", ...anns];
  await ann.shows({ status: "Online", stock, sales });
  const refusal = "Refused: Heather honey is sold out, You";
  await bob.shows({ status: "Online · 1 sale refused", stock, sales: [refusal, ...sales] });

  if (process.env.FORESHORE_SHOP_PICTURE) {
    await ann.switchNetwork();
    await ann.shows({ status: "Offline" });
    for (const product of ["Earl Grey", "Sencha"]) await ann.sell(product);
    await ann.shows({ status: "Offline · 2 sales pending" });
    await takePicture(context, [ann, bob], process.env.FORESHORE_SHOP_PICTURE);
  }

  await bob.page.setViewportSize({ width: 390, height: 800 });
  assert.ok(await bob.page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), "it fits a phone");
  await bob.press("Dismiss");
  await bob.shows({ status: "Online", sales });
  await bob.press("Sign out");
  await bob.page.getByRole("button", { name: "Sign in" }).waitFor();
  assert.deepEqual(faults, []);

  // Ctrl-C leaves no file, and neither the page nor the provider answers.
  const isShops = (name) => name.startsWith("foreshore-shop-");
  assert.equal(readdirSync(TMPDIR).filter(isShops).length, 1);
  shop.kill("SIGINT");
  assert.deepEqual(await ended, [0, null]);
  assert.deepEqual(readdirSync(TMPDIR).filter(isShops), []);
  const servers = [...origins].filter((origin) => origin.startsWith("http://127.0.0.1:"));
  assert.equal(servers.length, 2);
  for (const origin of servers) await eventually(() => assert.rejects(fetch(origin)));
});
