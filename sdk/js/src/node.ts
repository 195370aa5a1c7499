// The package in Node.js.

import { resolve } from "node:path";
import { fileURLToPath } from "node:url";

import { boolean, optional, record, refuseUnknown, text, withoutSignal } from "./arguments.js";
import type { Db } from "./db.js";
import { InvalidError } from "./errors.js";
import { NativeBackend } from "./native.js";
import { type Opening, openingClient, openingEdge, openOn } from "./opening.js";
import type { ConnectOptions, LoginOptions, OpenOptions, WipeOptions } from "./options.js";
import type { AnyNamespaces, Token } from "./values.js";
import { Reader } from "./wire.js";

export * from "./api.js";

/**
 * Runs an edge in this process, or attaches to the process or thread that runs it in `folder`. It
 * takes a `ticket` the first time, or a `url` and a `token` for a user's edge.
 */
export async function open<N = AnyNamespaces>(
  folder: string | URL,
  options?: OpenOptions,
): Promise<Db<N>> {
  return start(openingEdge(absolute(folder), options));
}

/** Connects as the member in `folder`: a profile from `login`, or a running node's folder. */
export async function connect<N = AnyNamespaces>(
  folder: string | URL,
  options?: ConnectOptions,
): Promise<Db<N>> {
  return start({ method: "connect", args: [absolute(folder)], options });
}

/** Redeems a ticket into the profile `folder`, and connects. */
export async function login<N = AnyNamespaces>(
  ticket: string,
  folder: string | URL,
  options?: LoginOptions,
): Promise<Db<N>> {
  const { address, ...rest } = record(options ?? {}, "the options");
  const args = [text(ticket, "ticket"), absolute(folder), optional(text, address, "address")];
  return start({ method: "login", args, options: rest });
}

/** Connects as a user, with nothing on disk. */
export async function signIn<N = AnyNamespaces>(
  url: string,
  token: Token,
  options?: ConnectOptions,
): Promise<Db<N>> {
  return start(openingClient(url, token, options));
}

/** Wipes a user's edge that is not running. It refuses as `signOut` does. */
export async function wipe(folder: string | URL, options?: WipeOptions): Promise<void> {
  const [{ force, ...rest }, signal] = withoutSignal(options);
  refuseUnknown(rest);
  signal?.throwIfAborted();
  const args = [absolute(folder), boolean(force ?? false, "force")];
  const backend = new NativeBackend();
  try {
    Reader.of(await backend.request({ method: "wipe", args }, signal));
  } finally {
    await backend.close();
  }
}

function start<N>(opening: Opening): Promise<Db<N>> {
  return openOn(new NativeBackend(), opening);
}

/** The program may change its directory long before it takes an edge over. */
function absolute(folder: string | URL): string {
  if (folder === "") throw new InvalidError("the folder's name is empty");
  return folder instanceof URL ? fileURLToPath(folder) : resolve(text(folder, "folder"));
}
