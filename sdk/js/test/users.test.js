// Administration, and users who sign in with tokens that the test signs.

import assert from "node:assert/strict";
import { generateKeyPairSync, sign } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { before, test } from "node:test";

import { ConditionFailedError, DeniedError, ExpiredError, open, signIn, wipe } from "foreshore";

import { eventually, ids, timeout, withSite } from "./site.js";

const ISSUER = "https://idp.invalid";
const { publicKey, privateKey } = generateKeyPairSync("ed25519");

function jwt(sub, claims) {
  const now = Math.floor(Date.now() / 1000);
  const body = { iss: ISSUER, aud: "app", sub, team: "red", iat: now, exp: now + 3600, ...claims };
  const parts = [{ alg: "EdDSA", kid: "a" }, body];
  const signed = parts.map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  return `${signed}.${sign(null, Buffer.from(signed), privateKey).toString("base64url")}`;
}

withSite("users and administration", (site) => {
  let url;
  before(async () => {
    await site.admin.createNamespace("notes", { mode: "timestamp" });
    for (const team of ["red", "blue"]) await site.admin.put("notes", team, { team });
    const jwks = { keys: [{ ...publicKey.export({ format: "jwk" }), kid: "a" }] };
    const own = { notes: "team = {team}" };
    const grant = { readWhere: own, writeWhere: own };
    await site.admin.addIssuer("idp", { issuer: ISSUER, audience: "app", jwks, ...grant });
    url = await site.admin.clusterUrl();
  });

  test("a user's callback is asked for each token", async () => {
    let team = "red";
    const db = site.keep(await signIn(url, async () => jwt("ann", { team }), { timeout }));
    assert.deepEqual(ids(await db.scan("notes").toArray()), ["red"]);
    team = "blue";
    await db.renewToken();
    assert.deepEqual(ids(await db.scan("notes").toArray()), ["blue"]);
    await assert.rejects(db.members(), DeniedError);
    await assert.rejects(signIn(url, jwt("ann", { iat: 1e9, exp: 1e9 + 60 })), ExpiredError);
  });

  test("a user's edge opens only for that user, until it is wiped", async () => {
    const folder = site.path("device");
    const openAs = async (token, more) => site.keep(await open(folder, { url, token, timeout, ...more }));
    const failing = () => Promise.reject(new Error("the provider is down"));
    let db = await openAs(jwt("ann"));
    await db.sync();
    await db.close();
    await assert.rejects(openAs(jwt("bob")), { kind: "denied", message: /another user/ });
    await assert.rejects(openAs(failing), { kind: "denied", message: /the provider is down/ });

    db = await openAs(failing, { user: { issuer: ISSUER, subject: "ann" } });
    await db.put("notes", "offline", { team: "red" });
    await assert.rejects(db.signOut(), ConditionFailedError);
    assert.deepEqual(ids(await db.scan("notes").toArray()), ["offline", "red"]);
    await db.close();
    await assert.rejects(wipe(folder), ConditionFailedError);
    await wipe(folder, { force: true });

    db = await openAs(jwt("bob", { team: "blue" }));
    await db.sync();
    assert.deepEqual(ids(await db.scan("notes").toArray()), ["blue"]);
    await db.signOut();
    await assert.rejects(db.status(), /closed/);
  });

  test("a signal ends the wait for a token, and a signed-in program ends by itself", async () => {
    const controller = new AbortController();
    const never = () => new Promise(() => controller.abort());
    await assert.rejects(signIn(url, never, { signal: controller.signal }), { name: "AbortError" });

    const source = `
      import { signIn } from "foreshore";
      const db = await signIn(process.argv[1], () => process.argv[2], { timeout: ${timeout} });
      console.log((await db.get("notes", "red")).text);`;
    assert.deepEqual(await site.node(source, url, jwt("ann")).output(), ['{"team":"red"}']);
  });

  test("a user is shut out and let back in", async () => {
    const { admin } = site;
    await admin.revokeUser("idp", "eve");
    const [issuer] = await admin.issuers();
    assert.deepEqual([issuer.revoked, issuer.grant.readWhere], [["eve"], [["notes", "team = {team}"]]]);
    await assert.rejects(signIn(url, jwt("eve")), DeniedError);
    await admin.reinstateUser("idp", "eve");
    await admin.removeIssuer("idp");
    assert.deepEqual(await admin.issuers(), []);
  });

  test("namespaces have rules and indexes, and a schema keeps its own names", async () => {
    const { admin } = site;
    const schema = { type: "object", properties: { in_stock: { type: "integer" } } };
    const ns = await site.namespace({ ttl: "1h" });
    await admin.put(ns, "tea", { in_stock: "3" });
    assert.deepEqual(ids(await admin.checkSchema(ns, { schema })), ["tea"]);
    await admin.alterNamespace(ns, { schema, ttl: null });
    const shown = await admin.namespace(ns);
    assert.deepEqual([shown.schema, shown.ttl, shown.requireTimestamp], [schema, null, false]);
    await admin.createIndex(ns, "by-stock", { field: "in_stock" });
    assert.deepEqual((await admin.indexes()).map((index) => index.name), ["by-stock"]);
    await admin.dropIndex(ns, "by-stock");
    await admin.dropNamespace(ns);
    assert.ok((await admin.namespaces()).every(({ name }) => name !== ns));
  });

  test("members are granted, listed and revoked", async () => {
    const { admin } = site;
    await admin.setSharedGrant("readers", { read: ["notes"] });
    const db = await site.client("app", { grant: "readers" });
    assert.ok(await db.reading({ atLeast: await admin.position() }).get("notes", "red"));
    assert.deepEqual(await admin.sharedGrants(), [await admin.sharedGrant("readers")]);
    await admin.setGrant("app", { write: "notes" });
    await assert.rejects(db.get("notes", "red"), DeniedError);
    await admin.removeSharedGrant("readers");

    const token = await admin.createToken("web", { read: "notes", expires: "never" });
    assert.notEqual(await admin.replaceToken("web", { overlap: 0 }), token);
    const [member] = await admin.members({ search: "web" });
    assert.deepEqual([member.bearer, member.sharedGrant, member.grant.read], [true, null, ["notes"]]);
    await admin.revoke("web");
    assert.deepEqual(await admin.members({ search: "web" }), []);
  });

  test("a sink's dead letters are listed, replayed and discarded", async (t) => {
    const { admin } = site;
    const server = createServer((_, response) => response.writeHead(500).end()).listen(0, "127.0.0.1");
    t.after(() => server.close().closeAllConnections());
    await once(server, "listening");
    const ns = await site.namespace();
    await admin.createSink("hook", ns, `http://127.0.0.1:${server.address().port}/`, { attempts: 1 });
    await admin.put(ns, "a", { snake_case: 1 });
    const letter = await eventually("it gives up", async () => (await admin.deadLetters("hook"))[0]);
    assert.match(JSON.stringify(letter.body), /"snake_case":1/);
    await admin.replaySink("hook");
    await admin.discardDeadLetters("hook");
    await admin.dropSink("hook");
    assert.deepEqual(await admin.sinks(), []);
  });
});
