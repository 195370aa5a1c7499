// An application that has installed the package, served by Vite with no configuration.

import { cpSync, mkdirSync, realpathSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import * as vite from "vite";

const TESTS = fileURLToPath(new URL("..", import.meta.url));
export const PACKAGE = join(TESTS, "../../sdk/js");
const LIBRARIES = ["react", "react-dom", "@sqlite.org/sqlite-wasm"];

/** Copies the application in a folder of tests/browser to `root`. */
export function install(application, root) {
  cpSync(join(TESTS, application), root, { recursive: true });
  writeFileSync(join(root, "package.json"), '{"type":"module"}');
  // A copy, since Vite takes a linked package for source, and does not pre-bundle it.
  for (const part of ["package.json", "dist"]) {
    const options = { recursive: true, filter: (path) => !path.endsWith(".node") };
    cpSync(join(PACKAGE, part), join(root, "node_modules/foreshore", part), options);
  }
  for (const library of LIBRARIES) {
    const link = join(root, "node_modules", library);
    mkdirSync(dirname(link), { recursive: true });
    symlinkSync(realpathSync(join(TESTS, "node_modules", library)), link);
  }
  return root;
}

const LOOPBACK = { host: "127.0.0.1", port: 0 };

function siteOf(server) {
  return { url: server.resolvedUrls.local[0], close: () => server.close() };
}

export async function serveBuild(root) {
  await vite.build({ root, logLevel: "error", build: { reportCompressedSize: false } });
  return siteOf(await vite.preview({ root, logLevel: "error", preview: { ...LOOPBACK, allowedHosts: true } }));
}

export async function serveSource(root) {
  const server = await vite.createServer({ root, logLevel: "error", server: LOOPBACK });
  return siteOf(await server.listen());
}
