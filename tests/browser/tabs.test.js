// Several tabs on one edge: takeovers, tokens and signing out.

import assert from "node:assert/strict";
import { test } from "node:test";

import { crash, freeze } from "./harness/browser.js";
import { eventually, inChromium, shows, withBrowser } from "./harness/index.js";

const isOwner = (page) => page.evaluate(() => db.isEmbedded());

/** What a trap in the module looks like to its worker. */
function trap(page) {
  return page.workers().at(-1).evaluate(() => {
    setTimeout(() => {
      throw new WebAssembly.RuntimeError("unreachable");
    });
  });
}

withBrowser("tabs", { sharesProcess: false }, (world) => {
  const twoTabs = async () => [await world.tab(), await world.tab()];

  test("they share one edge, also while the owner's page is busy", async () => {
    const [owner, other] = await twoTabs();
    assert.deepEqual([await isOwner(owner), await isOwner(other)], [true, false]);
    world.goOffline();
    await owner.evaluate(() => db.put("notes", own("a"), "queued"));
    // The owner's page runs nothing else until the other tab has had its answer.
    await owner.evaluate(() => {
      setTimeout(() => {
        while (!document.cookie.includes(`${user}=done`));
      });
    });
    const read = await other.evaluate(async () => {
      const { value } = await db.get("notes", own("a"));
      document.cookie = `${user}=done`;
      return value;
    });
    assert.equal(read, "queued");
  });

  const endings = [
    ["closes its handle", {}, (page) => page.evaluate(() => db.close())],
    ["closes", {}, (page) => page.close()],
    ["crashes", inChromium, crash],
    ["is frozen", inChromium, freeze],
    ["has its worker trap", inChromium, trap],
  ];
  for (const [ending, options, end] of endings) {
    test(`when the owner ${ending}, subscriptions go on and a write in flight counts once`, options, async () => {
      const [owner, other] = await twoTabs();
      await other.evaluate(async () => {
        const scope = `stock/${user}/`;
        await collect("lists", db.live(scope), (it) => it.items.map((item) => item.value.n));
        await collect("events", db.watch(scope), (it) => (it.kind === "commit" ? it.changes[0].item.value.n : it.kind));
      });
      await shows(other, () => globalThis.events[0], "progress");

      world.core.link.dropReplies();
      const written = other.evaluate(() => db.patch("stock", own("n"), undefined, { add: { n: 1 } }));
      await eventually(async () => assert.deepEqual(await world.atCore("stock", "n"), { n: 1 }));
      await end(owner);
      await world.goOnline();

      assert.equal((await written).outcome, "applied");
      assert.equal(await isOwner(other), true);
      assert.deepEqual(await world.atCore("stock", "n"), { n: 1 });
      await world.putAtCore("stock", "n", { n: 7 });
      await shows(other, () => globalThis.lists.at(-1), [7]);
      await shows(other, () => globalThis.events.filter((it) => it !== "progress"), [1, 7]);
    });
  }

  test("queued writes that stream through a takeover are each kept once", async () => {
    const [owner, other] = await twoTabs();
    world.goOffline();
    const sent = other.evaluate(async () => {
      const add = () => db.patch("stock", own("n"), undefined, { add: { n: 1 }, queue: true });
      for (globalThis.count = 0; !(await db.isEmbedded()); globalThis.count += 8) {
        await Promise.all(Array.from({ length: 8 }, add));
      }
      return globalThis.count;
    });
    await shows(other, () => globalThis.count > 0, true);
    await owner.close();
    const n = await sent;
    await world.goOnline(other);
    await other.evaluate(() => db.sync());
    assert.deepEqual(await world.atCore("stock", "n"), { n });
  });

  test("a write that the next owner cannot ask the core about is in doubt", async () => {
    const [owner, other] = await twoTabs();
    await other.evaluate(() => db.sync());
    world.core.link.dropReplies();
    const failed = other.evaluate(() => failure(db.put("stock", own("a"), 1)));
    await eventually(async () => assert.equal(await world.atCore("stock", "a"), 1));
    await owner.close();
    world.goOffline();
    assert.match(await failed, /^OutcomeUnknownError: the edge stopped before it answered; trying again/);
  });

  test("a frozen tab is passed over, and joins again when it resumes", inChromium, async () => {
    const [owner, frozen] = await twoTabs();
    const third = await world.tab();
    await frozen.evaluate(() => collect("lists", db.live(`notes/${user}/`), (it) => it.items.length));
    const resume = await freeze(frozen);
    await owner.close();
    await third.evaluate(() => db.put("notes", own("a"), 1));
    await resume();
    await shows(frozen, () => globalThis.lists.at(-1), 1);
    assert.equal(await isOwner(frozen), false);
  });

  test("a lock that a tab was granted as it froze is taken from it, and one tab keeps it", async () => {
    const [owner, frozen] = [await world.tab(), await world.page()];
    await frozen.evaluate(async () => {
      const { name } = (await navigator.locks.query()).held.find((lock) => /^foreshore\/[^/]+$/.test(lock.name));
      navigator.locks.request(name, () => new Promise(() => {})).catch(() => {});
    });
    const others = await twoTabs();
    await owner.close();
    const add = () => db.patch("stock", own("n"), undefined, { add: { n: 1 } });
    await Promise.all(others.map((page) => page.evaluate(add)));
    assert.deepEqual(await world.atCore("stock", "n"), { n: 2 });
    assert.deepEqual((await Promise.all(others.map(isOwner))).sort(), [false, true]);
  });

  test("a request that is under way at two traps fails, and the edge goes on", inChromium, async () => {
    const page = await world.tab();
    world.goOffline();
    const syncing = page.evaluate(() => failure(db.sync()));
    for (let traps = 0; traps < 2; traps++) {
      await page.evaluate(() => db.status());
      const restarted = page.waitForEvent("worker");
      await trap(page);
      await restarted;
    }
    assert.match(await syncing, /^InternalError: the edge stopped: .*unreachable/);
    assert.equal((await page.evaluate(() => db.put("notes", own("a"), 1))).outcome, "queued");
  });

  test("requests time out while the owner's worker is stalled, and a write is then in doubt", inChromium, async () => {
    const [owner, other] = await twoTabs();
    // It stands still for as long as its request is held.
    let hold;
    const held = new Promise((resolve) => (hold = resolve));
    await owner.route("**/held", (route) => hold(route));
    await owner.workers()[0].evaluate(() => {
      setTimeout(() => {
        const request = new XMLHttpRequest();
        request.open("GET", "/held", false);
        request.send();
      });
    });
    const route = await held;
    const [read, write] = await other.evaluate(() => {
      const hasty = db.withTimeout(500);
      return Promise.all([failure(hasty.get("notes", own("a"))), failure(hasty.put("notes", own("a"), 1))]);
    });
    await route.fulfill({ body: "" });
    assert.match(read, /^UnavailableError: .*does not answer/);
    assert.match(write, /^OutcomeUnknownError: /);
    assert.equal((await other.evaluate(() => db.put("notes", own("a"), 2))).outcome, "queued");
  });

  test("a token comes from whichever tab can give one", async () => {
    const [owner, wrong] = await twoTabs();
    const giver = await world.tab();
    await owner.evaluate(() => (globalThis.token = undefined));
    await wrong.evaluate((token) => (globalThis.token = token), world.core.token("someone-else"));
    await giver.evaluate((token) => (globalThis.token = token), world.core.token(world.user, 7200));
    await owner.evaluate(() => db.renewToken());
    assert.equal(await giver.evaluate(() => globalThis.tokenCalls), 2);
    await giver.close();
    assert.match(await owner.evaluate(() => failure(db.renewToken())), /the provider is down/);
  });

  test("each user has a store, and wiping takes them all once they are closed", async () => {
    const [ann, bob] = [await world.page(), await world.page({ user: "bob" })];
    for (const page of [ann, bob]) await page.evaluate(() => openEdge({ name: "both" }));
    world.goOffline();
    await ann.evaluate(() => db.put("notes", own("secret"), 1));
    assert.deepEqual(await bob.evaluate(async () => [await db.isEmbedded(), await db.outbox()]), [true, []]);
    const wipe = (options) => bob.evaluate((options) => failure(foreshore.wipe("both", options)), options);
    assert.match(await wipe(), /^ConditionFailedError: .*is open/);
    for (const page of [ann, bob]) await page.evaluate(() => db.close());
    assert.match(await wipe(), /^ConditionFailedError: .*pending/);
    assert.equal(await wipe({ force: true }), "it succeeded");
    assert.equal(await bob.evaluate(() => countStores("both")), 0);
  });

  test("signing out in any tab waits for pending writes, and then ends them all", async () => {
    const [owner, other] = [await world.page(), await world.page()];
    for (const page of [owner, other]) await page.evaluate(() => openEdge({ name: "leaving" }));
    await owner.evaluate(() => collect("lists", db.live(`notes/${user}/`), () => "a list"));
    world.goOffline();
    await owner.evaluate(() => db.put("notes", own("a"), 1));
    assert.match(await other.evaluate(() => failure(db.signOut())), /^ConditionFailedError: .*pending/);
    await world.goOnline(owner);
    await other.evaluate(() => db.sync().then(() => db.signOut()));
    assert.equal(await other.evaluate(() => countStores("leaving")), 0);
    await shows(owner, () => globalThis.lists.at(-1), "DeniedError: the user has signed out");
    assert.match(await owner.evaluate(() => failure(db.get("notes", own("a")))), /signed out/);
  });

  test("a tab that was frozen while its user signed out makes no new copy", inChromium, async () => {
    const [owner, frozen] = [await world.page(), await world.page()];
    for (const page of [owner, frozen]) await page.evaluate(() => openEdge({ name: "missed" }));
    const resume = await freeze(frozen);
    await owner.evaluate(() => db.signOut());
    await resume();
    assert.match(await frozen.evaluate(() => failure(db.status())), /^DeniedError: .*signed out/);
    assert.equal(await frozen.evaluate(() => countStores("missed")), 0);
  });
});
