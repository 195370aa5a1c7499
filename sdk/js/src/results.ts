// What reads, writes and calls give back.

import type { ForeshoreError } from "./errors.js";
import type { Item } from "./item.js";
import type { Integer, Key, Micros, Untyped } from "./values.js";

export type Outcome = "applied" | "superseded" | "queued" | "buffered" | "rejected";

/** The answer to a write. */
export interface Receipt {
  /** That of the first operation to take effect, if any did. */
  outcome: Outcome;
  outcomes: Outcome[];
  /** A read at or beyond this shows the write. For a queued one, where the edge stood. */
  position: string;
  /** The operations of an independent write that were refused. */
  rejected: { index: number; error: ForeshoreError }[];
  /** The write's own, or the winner's if it was superseded. */
  timestamp?: Micros;
  version?: string;
  /** The outbox entry that holds a queued write. */
  entry?: Integer;
}

/** The answer to a call. A queued one is tentative, and has no result if the edge lacks the data. */
export type CallResult<R = Untyped> =
  | { outcome: "applied"; position: string; result: R; entry?: undefined }
  | { outcome: "queued"; position: string; result?: R; entry: Integer };

/** Some of a scan's items. */
export interface Page<T = Untyped> {
  items: Item<T>[];
  /** The `resume` of the page after it, if there is one. It is safe in a URL. */
  next: string | undefined;
}

/** An event of a series. */
export interface SeriesEvent<T = Untyped> {
  time: Micros;
  id: string;
  item: Item<T>;
}

/** The answer to an aggregate. For a list of statistics, each value is a list. */
export interface Aggregated<V = Untyped> {
  /** It is null if there is a `groupBy`. */
  value: V;
  /** In ascending order. Each `group` has a value for each term of `groupBy`. */
  groups: { group: Untyped[]; value: V }[];
  matched: number;
  index: string | null;
  position: string;
}

/** How a node would answer a scan. */
export interface Plan {
  index: string | null;
  sort?: "index" | "index_prefix" | "top_k";
}

/** Says that the core has a delayed task, durably. */
export interface Scheduled {
  id: string;
  /** No part of it runs before this. */
  due: Micros;
}

/** What happened to one item, or to a record's keys from `from` up to but without `to`. */
export type Change<T = Untyped> = { ns: string; id: string; timestamp: Micros } & (
  | { op: "put"; key: Key; item: Item<T>; previous: Item<T> | undefined }
  | { op: "delete"; key: Key; previous: Item<T> | undefined }
  | { op: "delete_range"; from: Key; to: Key | undefined }
);

/**
 * One step of a watch. `position` is where to resume `after`, once the event has been dealt with.
 * `pending` and `undone` are an edge's queued and refused writes.
 */
export type WatchEvent<T = Untyped> = { changes: Change<T>[] } & (
  | { kind: "state"; position?: undefined }
  | { kind: "commit"; position: string; time: Micros; author: string; background: boolean }
  | { kind: "progress"; position: string }
  | { kind: "pending"; position?: undefined; entry: Integer }
  | { kind: "undone"; position?: undefined; entry: Integer; cause: string }
);

/**
 * One step in changing a list. Its indexes are in the list as the steps before have left it. A move
 * takes the item from `fromIndex`, and then inserts it at `index`.
 */
export type LiveChange<T = Untyped> = { index: number; item: Item<T> } & (
  | { op: "insert" | "update" | "remove" }
  | { op: "move"; fromIndex: number }
);

/** A live query's result at one moment, and how it differs from the one before. */
export interface LiveResult<T = Untyped> {
  /** A new array each time, in which an item that has not changed is the same object. */
  items: Item<T>[];
  /** Applied in order, they turn the previous items into these. At first they insert them all. */
  changes: LiveChange<T>[];
  position: string;
}
