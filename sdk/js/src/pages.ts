// Reading a scan a page at a time.

import { integer, optional } from "./arguments.js";
import type { Field } from "./backend.js";
import type { Session } from "./session.js";
import type { Reader } from "./wire.js";

/** The results of a scan, fetched as they are needed. It can be read once. */
export interface Scan<T> extends AsyncIterableIterator<T> {
  /** Reads all that is left. */
  toArray(): Promise<T[]>;
}

/** @internal */
export interface Paging<T> {
  method: string;
  args: Field[];
  limit: unknown;
  resume?: string | undefined;
  signal: AbortSignal | undefined;
  read: (reply: Reader) => T;
}

/** @internal A page may have fewer items than the limit, and still a next page. */
export async function* pages<T>(
  session: Session,
  { method, args, limit, resume, signal, read }: Paging<T>,
): AsyncGenerator<{ items: T[]; next: string | undefined }> {
  const most = optional(integer, limit, "limit");
  let left = most === undefined ? undefined : BigInt(most);
  while (left !== 0n) {
    const reply = await session.send(method, [...args, left?.toString(), resume], signal);
    const items = reply.list(() => read(reply));
    resume = reply.optional(() => reply.text());
    yield { items, next: resume };
    if (resume === undefined) return;
    if (left !== undefined) left -= BigInt(items.length);
  }
}

/** @internal */
export function scan<T>(session: Session, paging: Paging<T>): Scan<T> {
  async function* each(): AsyncGenerator<T> {
    for await (const { items } of pages(session, paging)) {
      for (const item of items) {
        paging.signal?.throwIfAborted();
        yield item;
      }
    }
  }
  const items = each();
  async function toArray(): Promise<T[]> {
    const all = [];
    for await (const item of items) all.push(item);
    return all;
  }
  return Object.assign(items, { toArray });
}
