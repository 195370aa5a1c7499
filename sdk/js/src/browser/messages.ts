// What tabs and the worker say to each other.
//
// The worker's own tab posts to it directly. Any other says hello in the store's *lobby*, a broadcast
// channel that all hear, and then has a *link*: a broadcast channel for the two of them alone. So a
// request costs one message each way from any tab, and never waits for another tab's main thread.

import type { ErrorKind } from "../errors.js";

/** Requests are encoded for one release only, and a tab can outlive a deployment. */
export const RELEASE = "0.1.0";

/** The name of a store's lobby, and of the lock that its owner holds. */
export const nameOf = (store: string): string => `foreshore/${store}`;

export type Failure = [kind: ErrorKind, message: string];

/** A write's request id: the core's time in microseconds, and a random number. */
export type WriteId = [created: number, nonce: bigint];

/** Every release must keep these two as they are. */
export type InLobby =
  | { kind: "started" }
  /** The tab holds a lock of the link's name for as long as it is there. */
  | { kind: "hello"; link: string; release: string; seen: string | undefined };

/** What a tab needs in order to run the edge. */
export interface Start {
  /** The encoded request `open` or `sign_in`. */
  request: Uint8Array;
  /** That of the store which the tab has used so far, if any. No other will do. */
  storeId: string | undefined;
  seen: string | undefined;
}

/** `isRepeat` says that an earlier worker was sent this write, and so may have made it. */
export type Call = [number: number, request: Uint8Array, id?: WriteId, isRepeat?: boolean];

export type ToWorker =
  | Call
  | { kind: "cancel"; number: number }
  | { kind: "ping" }
  | { kind: "resumed" }
  | { kind: "token"; number: number; token?: string; problem?: string };

export type FromOwner =
  | ({ kind: "start"; store: string | undefined } & Start)
  | { kind: "wipe"; store: string; force: boolean }
  | { kind: "stop" };

/**
 * A request that had to wait may have shown a position that the edge has not reached. `seen` is that
 * position, or null if there is none, so that the next worker gives no older answer.
 */
export type Answer = [number: number, reply: Uint8Array, seen?: string | null];

export type FromWorker =
  | Answer
  /** `clock` is what to add to `Date.now()` for the core's time. Only an edge has one. */
  | { kind: "welcome"; storeId: string | undefined; clock: number | undefined }
  | { kind: "clock"; clock: number }
  | { kind: "pong" }
  | { kind: "token"; number: number }
  | Farewell;

/** The last message of a worker. */
export type Farewell =
  /** Another will take its place. */
  | { kind: "stopped"; fault?: string }
  /** For its owner: it could not start. */
  | { kind: "failed"; failure: Failure }
  /** The tab's handle is at an end. */
  | { kind: "ended"; failure: Failure };

export interface Port<Sent> {
  postMessage(message: Sent): void;
}
