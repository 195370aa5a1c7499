// Who is signing in. The page reads that from the token and checks no signature: only a node believes one.

import { text } from "../arguments.js";
import { DeniedError, InvalidError } from "../errors.js";
import type { Token } from "../values.js";

export interface User {
  issuer: string;
  subject: string;
}

export interface Identity {
  user: User;
  /** Gives only this user's tokens. It starts with the one that told who the user is. */
  nextToken: () => Promise<string>;
  /** Has it call the callback from now on. */
  dropFirstToken: () => void;
}

export async function tokenFrom(token: Token): Promise<string> {
  return text(typeof token === "string" ? token : await token(), "the callback's result");
}

export async function identify(token: Token, named: User | undefined): Promise<Identity> {
  let first = named ? undefined : await tokenFrom(token).catch(refuseToOpen);
  const user = named ?? userOf(first!);
  const nextToken = async () => {
    const given = first ?? (await tokenFrom(token));
    first = undefined;
    const { issuer, subject } = userOf(given);
    // The edge would refuse it too, but then no other tab would be asked.
    if (issuer !== user.issuer || subject !== user.subject) throw new DeniedError("it gave another user's token");
    return given;
  };
  return { user, nextToken, dropFirstToken: () => (first = undefined) };
}

function refuseToOpen(error: unknown): never {
  const advice = "to open offline, give a token that has expired, or name the user";
  throw new DeniedError(`the token callback failed (${String(error)}); ${advice}`, { cause: error });
}

/** No error quotes the token. */
function userOf(token: string): User {
  try {
    const payload = atob(token.split(".")[1]!.replaceAll("-", "+").replaceAll("_", "/"));
    const json = new TextDecoder().decode(Uint8Array.from(payload, (byte) => byte.charCodeAt(0)));
    const { iss, sub } = JSON.parse(json) as Record<string, unknown>;
    return { issuer: text(iss, "iss"), subject: text(sub, "sub") };
  } catch {
    throw new InvalidError(
      "the token is not a JWT with the claims iss and sub; an opaque access token will not do, " +
        "so ask the provider for one with an audience, or give the ID token",
    );
  }
}
