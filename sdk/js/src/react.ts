// A React hook for live queries. React is an optional peer, which only this file imports.

import { useEffect, useMemo, useState } from "react";

import type { Db } from "./db.js";
import { InvalidError } from "./errors.js";
import type { Item } from "./item.js";
import type { ScanOptions } from "./options.js";
import type { AnyNamespaces, Scope, ValueIn } from "./values.js";

export interface LiveQuery<T> {
  /** Undefined until this query's first result. An item that has not changed stays the same object. */
  items: Item<T>[] | undefined;
  /** Why the query has ended, if it has. There are then no items. */
  error: Error | undefined;
}

export type LiveQueryOptions = Omit<ScanOptions, "signal">;

const LOADING = { items: undefined, error: undefined };

/**
 * The result of a scan, kept current. The query starts again when its scope or options change, which are
 * compared by value. While `db` is undefined, it waits.
 */
export function useLiveQuery<N = AnyNamespaces, S extends Scope<N> = Scope<N>>(
  db: Db<N> | undefined,
  scope: S,
  options?: LiveQueryOptions,
): LiveQuery<ValueIn<N, S, never>> {
  // A view such as `db.reading("local")` is a new object in each render.
  const { backend, timeout, reading } = db?.["session"] ?? {};
  const key = JSON.stringify([scope, options, timeout, reading], comparable);
  const query = useMemo(() => ({ db, scope, options }), [backend, key]);
  const [shown, show] = useState<{ query: object; result: LiveQuery<ValueIn<N, S, never>> }>();

  useEffect(() => {
    const { db, scope, options } = query;
    if (!db) return;
    const stop = new AbortController();
    const follow = async () => {
      for await (const { items } of db.live(scope, { ...options, signal: stop.signal })) {
        show({ query, result: { items, error: undefined } });
      }
      // Or the page would go on showing the items of a user who has signed out.
      throw new InvalidError("the handle has been closed");
    };
    follow().catch((error: Error) => {
      if (!stop.signal.aborted) show({ query, result: { items: undefined, error } });
    });
    return () => stop.abort();
  }, [query]);

  return shown?.query === query ? shown.result : LOADING;
}

/** JSON refuses a bigint, and writes all sets alike. */
function comparable(_: string, value: unknown): unknown {
  if (value instanceof Set) return [...value];
  return typeof value === "bigint" ? { bigint: String(value) } : value;
}
