// Opening a database on a backend, and calling the application's token callback for it.

import {
  duration,
  type Given,
  names,
  type OptionKinds,
  optional,
  pairs,
  record,
  refuseUnknown,
  size,
  text,
  withoutSignal,
} from "./arguments.js";
import type { Backend, Field } from "./backend.js";
import { Db } from "./db.js";
import { InvalidError } from "./errors.js";
import { Session } from "./session.js";
import type { Token } from "./values.js";
import { Reader } from "./wire.js";

/** The request that opens a database, which each backend answers in its own way. */
export interface Opening {
  method: string;
  args: Field[];
  token?: Token | undefined;
  /** Those that `args` has not taken: at most `timeout` and `signal`. */
  options: unknown;
}

/** The request `open`: a folder, and then what `Connection::read_edge_options` reads. */
export function openingEdge(folder: string, options: unknown): Opening {
  const given = record(options ?? {}, "the options");
  const { ticket, url, token, user, follow, followWhere, upstreams, ...others } = given;
  const { memoryBudget, outboxLimit, ...rest } = others;
  const isUsers = (url ?? token ?? user ?? undefined) !== undefined;
  if (isUsers && !(url && token)) throw new InvalidError("a user's edge takes both url and token");
  const args = [
    folder,
    ...signInFields(url, optional(record, user, "user")),
    optional(text, ticket, "ticket"),
    optional(names, follow, "follow"),
    pairs(followWhere ?? [], "followWhere").flat(),
    names(upstreams ?? [], "upstreams"),
    optional(size, memoryBudget, "memoryBudget"),
    optional(size, outboxLimit, "outboxLimit"),
  ];
  return { method: "open", args, token: optional(checkToken, token, "token"), options: rest };
}

/** The request `sign_in`, with what `Connection::read_sign_in` reads. */
export function openingClient(url: string, token: Token, options: unknown): Opening {
  const args = signInFields(text(url, "url"), undefined);
  return { method: "sign_in", args, token: checkToken(token), options };
}

function signInFields(url: unknown, user: Given | undefined): Field[] {
  const issuer = user && text(user.issuer, "user.issuer");
  return [optional(text, url, "url"), issuer, user && text(user.subject, "user.subject")];
}

function checkToken(token: unknown): Token {
  if (typeof token === "string" || typeof token === "function") return token as Token;
  throw new TypeError("token must be a string, or a function that returns one");
}

/** If it fails, it closes the backend. */
export async function openOn<N>(backend: Backend, opening: Opening): Promise<Db<N>> {
  try {
    const [{ timeout: given, ...rest }, signal] = withoutSignal(opening.options);
    refuseUnknown(rest);
    signal?.throwIfAborted();
    const timeout = optional(duration, given, "timeout");
    const opened = backend.request({ method: opening.method, args: opening.args, timeout }, signal);
    // It fails only if the backend does, and then so do the application's own requests.
    if (opening.token !== undefined) serveTokens(backend, opening.token).catch(() => {});
    Reader.of(await opened);
    const kinds = Reader.of(await backend.request({ method: "option_kinds", args: [] }));
    return new Db(new Session(backend, kinds.json() as OptionKinds, timeout, undefined));
  } catch (error) {
    await backend.close();
    throw error;
  }
}

/** Answers the Rust code's requests for a token, until it has no more. */
export async function serveTokens(backend: Pick<Backend, "request">, token: Token): Promise<void> {
  for (let count = 0; ; count++) {
    const number = String(count);
    const asked = await backend.request({ method: "token_request", args: [number], background: true });
    if (!Reader.of(asked).json()) return;
    // A call that never returns is given up, and must not hold up the next.
    callForToken(token)
      .then((answer) => backend.request({ method: "token", args: [number, ...answer] }))
      .catch(() => {});
  }
}

async function callForToken(token: Token): Promise<[succeeded: string, text: string]> {
  try {
    const given = typeof token === "string" ? token : await token();
    return ["true", text(given, "the callback's result").toWellFormed()];
  } catch (error) {
    return ["false", String(error).toWellFormed()];
  }
}
