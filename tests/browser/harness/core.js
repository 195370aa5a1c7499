// A real core that trusts a test issuer, and that a browser reaches through a link which can be cut.

import { execFile, spawn } from "node:child_process";
import { generateKeyPairSync, sign } from "node:crypto";
import { once } from "node:events";
import { openSync, readFileSync, writeFileSync } from "node:fs";
import { connect, createServer } from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { promisify } from "node:util";

export const ISSUER = "https://issuer.test";

/** A TCP relay on loopback. */
class Link {
  #sockets = new Set();
  #isCut = false;
  #dropsReplies = false;
  #server = createServer({ noDelay: true }, (near) => this.#relay(near));
  target;

  async listen() {
    await once(this.#server.listen(0, "127.0.0.1"), "listening");
    return this.#server.address().port;
  }

  #relay(near) {
    if (this.#isCut) return near.destroy();
    const far = connect({ port: this.target, host: "127.0.0.1", noDelay: true });
    near.pipe(far);
    far.on("data", (bytes) => this.#dropsReplies || near.write(bytes));
    for (const socket of [near, far]) {
      this.#sockets.add(socket);
      socket.on("error", () => {});
      socket.on("close", () => {
        this.#sockets.delete(socket);
        near.destroy();
        far.destroy();
      });
    }
  }

  cut() {
    this.#isCut = true;
    for (const socket of this.#sockets) socket.destroy();
  }

  /** The core still gets what is sent to it. */
  dropReplies() {
    this.#dropsReplies = true;
  }

  restore() {
    if (this.#dropsReplies) this.cut();
    this.#isCut = this.#dropsReplies = false;
  }

  close() {
    this.cut();
    this.#server.close();
  }
}

export class Core {
  #keys = generateKeyPairSync("ed25519");
  #folder;
  #process;
  link;
  /** The cluster's URL. */
  url;

  /** Without `hasLink`, browsers connect straight to the core. */
  static async start(folder, { hasLink = true } = {}) {
    const core = new Core();
    await core.#start(folder, hasLink);
    return core;
  }

  async #start(folder, hasLink) {
    this.#folder = folder;
    const words = ["core", "--data", "core", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"];
    if (hasLink) {
      this.link = new Link();
      words.push("--advertise", `ws://127.0.0.1:${await this.link.listen()}`);
    }
    const log = join(folder, "core.log");
    const stdio = ["ignore", "pipe", openSync(log, "a")];
    this.#process = spawn("foreshore", words, { cwd: folder, stdio });
    process.on("exit", () => this.#process.kill("SIGKILL"));
    const lines = createInterface(this.#process.stdout)[Symbol.asyncIterator]();
    await lines.next();
    const { value: http } = await lines.next();
    if (!http) throw new Error(`the core did not start: ${readFileSync(log, "utf8")}`);
    if (hasLink) this.link.target = new URL(http.split(" ")[1]).port;
    this.url = await this.run("cluster", "url");
  }

  /** Runs a command as the administrator, and returns what it prints. */
  async run(...words) {
    const command = ["--node", "core", ...words];
    const { stdout } = await promisify(execFile)("foreshore", command, { cwd: this.#folder });
    return stdout.trim();
  }

  /** Imports rows that each have an `id`. */
  async load(ns, rows, ...flags) {
    const lines = rows.map((row) => JSON.stringify(row)).join("\n");
    writeFileSync(join(this.#folder, "rows.jsonl"), lines);
    await this.run("import", ns, "rows.jsonl", "--id", "id", ...flags);
  }

  /** Gives the issuer's users the grant that the flags describe. */
  async trustIssuer(...grant) {
    const key = { ...this.#keys.publicKey.export({ format: "jwk" }), kid: "key" };
    writeFileSync(join(this.#folder, "jwks.json"), JSON.stringify({ keys: [key] }));
    const issuer = ["--issuer", ISSUER, "--audience", "tests", "--jwks", "jwks.json"];
    await this.run("auth", "add", "idp", ...issuer, ...grant);
  }

  token(subject, seconds = 3600) {
    const exp = Math.ceil(Date.now() / 1000) + seconds;
    const signed = [
      { alg: "EdDSA", kid: "key" },
      { iss: ISSUER, aud: "tests", sub: subject, exp },
    ]
      .map((part) => Buffer.from(JSON.stringify(part)).toString("base64url"))
      .join(".");
    const signature = sign(null, Buffer.from(signed), this.#keys.privateKey);
    return `${signed}.${signature.toString("base64url")}`;
  }

  async stop() {
    this.link?.close();
    if (this.#process.kill("SIGKILL")) await once(this.#process, "exit");
  }
}
