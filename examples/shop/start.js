// Starts a core with the shop's data and plugin, an identity provider and the page, and stops them
// all when it ends. `./x shop` builds what this needs, and runs it.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";

import { build, preview } from "vite";

import { networkSwitch } from "./network-switch.js";

const here = import.meta.dirname;
const folder = mkdtempSync(join(tmpdir(), "foreshore-shop-"));
const data = join(folder, "core");
const servers = [];

process.on("exit", () => {
  for (const server of servers) server.kill("SIGKILL");
  rmSync(folder, { recursive: true, maxRetries: 5 });
});
for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(signal, () => process.exit());

const core = await serve(/^http (\S+)/, "foreshore", "core", "--data", data, "--listen=127.0.0.1:0", "--http=127.0.0.1:0");
const issuer = `http://127.0.0.1:${await freePort()}`;

foreshore("ns", "create", "products");
foreshore("ns", "create", "sales");
foreshore("index", "create", "products", "words", "--text=name,notes", "--language=english");
foreshore("index", "create", "sales", "newest", "--field=time");
foreshore("import", "products", join(here, "products.csv"), "--id=id");
const plugin = join(process.env.FORESHORE_PLUGINS, "shop.wasm");
const read = ["--read=products", "--read=sales"];
foreshore("plugin", "deploy", "shop", plugin, ...read, "--write=products", "--write=sales", "--as-owner");

process.env.VITE_CLUSTER_URL = foreshore("cluster", "url");
process.env.VITE_ISSUER = issuer;
const site = {
  root: here,
  logLevel: "error",
  plugins: [networkSwitch(core)],
  // The package is linked from this checkout, and its hook must use the page's React.
  resolve: { dedupe: ["react"] },
  build: { outDir: join(folder, "site"), reportCompressedSize: false },
  preview: { host: "127.0.0.1" },
};
await build(site);
const [url] = (await preview(site)).resolvedUrls.local;

await serve(/^(ready)/, process.execPath, join(here, "../identity-provider/provider.js"), issuer, "300", url);
// Staff may write nothing themselves. They may only call the function that does.
foreshore("auth", "add", "staff", "--issuer", issuer, "--audience=shop", ...read, "--call=shop");

console.log(`Open ${url} in two windows, and sign in under two names. Ctrl-C stops it all.`);

/** Runs a command as the core's administrator, and returns what it prints. */
function foreshore(...words) {
  return execFileSync("foreshore", ["--node", data, ...words], { encoding: "utf8", stdio: "pipe" }).trim();
}

/** Starts a server, and waits for the line that says it is ready. If it ever ends, so does the shop. */
function serve(ready, ...command) {
  const server = spawn(command[0], command.slice(1));
  servers.push(server);
  let log = "";
  server.stderr.on("data", (text) => (log = (log + text).slice(-4000)));
  server.on("close", () => {
    console.error(`${command.join(" ")} has stopped:\n${log}`);
    process.exit(1);
  });
  return new Promise((resolve) => {
    createInterface(server.stdout).on("line", (line) => ready.test(line) && resolve(line.match(ready)[1]));
  });
}

async function freePort() {
  const probe = createServer().listen(0, "127.0.0.1");
  await once(probe, "listening");
  const { port } = probe.address();
  await once(probe.close(), "close");
  return port;
}
