// The package in a browser.

import { onAbort } from "../abort.js";
import { boolean, refuseUnknown, text, withoutSignal } from "../arguments.js";
import type { Db } from "../db.js";
import { ConditionFailedError, errorOfKind, InternalError, InvalidError } from "../errors.js";
import { openingClient, openingEdge, openOn } from "../opening.js";
import type { ConnectOptions, OpenOptions, WipeOptions } from "../options.js";
import type { AnyNamespaces, Token } from "../values.js";
import { BrowserBackend } from "./backend.js";
import { EdgeWorker } from "./edge-worker.js";
import { withLock } from "./lock.js";
import { nameOf } from "./messages.js";
import { askToPersist, checkPage, storeOf, storesNamed } from "./store.js";
import { identify, tokenFrom } from "./user.js";

export * from "../api.js";

/** Long enough for a tab that is closing to let go of a store. */
const WIPE_WAIT_MS = 2000;

/** Opens the user's edge of this name, which all of the site's tabs share. It takes a `url` and a `token`. */
export async function open<N = AnyNamespaces>(name: string, options: OpenOptions): Promise<Db<N>> {
  const { token } = openingEdge(checkName(name), options);
  const [given, signal] = withoutSignal(options);
  if (token === undefined || given.ticket !== undefined) {
    throw new InvalidError("an edge in a browser signs in with url and token, and takes no ticket");
  }
  checkPage();
  // It loads while the token is fetched.
  const worker = new EdgeWorker();
  try {
    const identifying = identify(token, options.user ?? undefined);
    const { user, nextToken, dropFirstToken } = await unlessAborted(identifying, signal);
    const store = await storeOf(name, options.url!, user);
    const opening = { ...openingEdge(store, { ...options, user }), token: undefined };
    const db = await openOn<N>(new BrowserBackend(worker, store, nextToken), opening);
    dropFirstToken();
    askToPersist();
    return db;
  } catch (error) {
    worker.terminate();
    throw error;
  }
}

/** Connects as a user, and stores nothing. */
export async function signIn<N = AnyNamespaces>(
  url: string,
  token: Token,
  options?: ConnectOptions,
): Promise<Db<N>> {
  const opening = { ...openingClient(url, token, options), token: undefined };
  checkPage();
  return openOn(new BrowserBackend(new EdgeWorker(), undefined, () => tokenFrom(token)), opening);
}

/** Wipes every user's edge of this name. None may be open, and it refuses as `signOut` does. */
export async function wipe(name: string, options?: WipeOptions): Promise<void> {
  const [{ force, ...rest }, signal] = withoutSignal(options);
  refuseUnknown(rest);
  const isForced = boolean(force ?? false, "force") === "true";
  checkPage();
  for (const store of await storesNamed(checkName(name))) {
    signal?.throwIfAborted();
    const wait = AbortSignal.timeout(WIPE_WAIT_MS);
    try {
      await withLock(nameOf(store), wait, () => wipeStore(store, isForced));
    } catch (error) {
      if (error !== wait.reason) throw error;
      throw new ConditionFailedError(`the edge ${name} is open; sign out there, or close it first`);
    }
  }
}

async function wipeStore(store: string, force: boolean): Promise<void> {
  const worker = new EdgeWorker();
  worker.postMessage({ kind: "wipe", store, force });
  const farewell = await worker.farewell;
  if (farewell.kind !== "stopped") throw errorOfKind(...farewell.failure);
  if (farewell.fault !== undefined) throw new InternalError(farewell.fault);
}

function checkName(name: unknown): string {
  if (name === "") throw new InvalidError("the edge's name is empty");
  return text(name, "name");
}

function unlessAborted<T>(work: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  return new Promise((resolve, reject) => {
    const stopListening = signal && onAbort(signal, () => reject(signal.reason as Error));
    void work.then(resolve, reject).finally(stopListening);
    signal?.throwIfAborted();
  });
}
