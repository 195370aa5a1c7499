// Which store a user's edge has, and what it needs of the browser.
//
// A store is named after the application's name for it, the cluster and the user. So two users never
// meet in one store, even in two tabs at once.

import { InvalidError } from "../errors.js";
import type { User } from "./user.js";

/** Where common/storage keeps one file for each store. */
const FOLDER = "foreshore";

export function checkPage(): void {
  if (globalThis.isSecureContext === false) {
    throw new InvalidError(`Foreshore needs https or localhost, and this page is from ${location.origin}`);
  }
  if (!globalThis.Worker || !navigator.locks || !Promise.withResolvers || !AbortSignal.any) {
    throw new InvalidError("this browser is too old for Foreshore, or has workers or Web Locks turned off");
  }
}

const prefixOf = (name: string) => `${encodeURIComponent(name)}@`;

export async function storeOf(name: string, url: string, { issuer, subject }: User): Promise<string> {
  // A cluster's addresses may change, and its fingerprint does not. `ClusterUrl` allows these spellings.
  const fingerprint = url.replace(/\s/g, "").toLowerCase().split("/").findLast(Boolean);
  const whose = new TextEncoder().encode(JSON.stringify([fingerprint, issuer, subject]));
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", whose), 0, 16);
  return prefixOf(name) + Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** The stores that have this name, whoever's they are. */
export async function storesNamed(name: string): Promise<string[]> {
  const root = await navigator.storage.getDirectory().catch((error: unknown) => {
    throw new InvalidError(`the browser gives this page no storage: ${String(error)}`);
  });
  const stores = [];
  for await (const file of (await root.getDirectoryHandle(FOLDER, { create: true })).keys()) {
    stores.push(decodeURIComponent(file));
  }
  return stores.filter((store) => store.startsWith(prefixOf(name)));
}

/** Asks the browser not to evict the site's data. It may ask the user, so nothing waits for the answer. */
export function askToPersist(): void {
  // Only a window can ask.
  navigator.storage.persist?.().catch(() => {});
}
