// An open watch or live query. It asks for one step at a time, so a slow reader needs no queue.
//
// It is not an async generator, since one of those cannot be ended while it waits.

/// <reference lib="esnext.disposable" preserve="true" />

import { onAbort } from "./abort.js";
import type { Backend, Request } from "./backend.js";
import { Reader } from "./wire.js";

const ENDED = 0;
/** The backend has a new connection, as when another tab has taken the edge over. */
const UNKNOWN = 1;

/** @internal */
export interface Source<T> {
  /** The request that opens it under this number, or opens it again where it had got to. */
  open(number: string): Request;
  read(reply: Reader): T;
}

/** Await it to have the subscription in place, or loop over it directly. */
export type Subscribing<T> = Promise<Subscription<T>> & AsyncIterable<T> & AsyncDisposable;

let subscriptions = 0;

/** The steps of a watch or a live query, until it is closed. Leaving a loop over it closes it. */
export class Subscription<T> implements AsyncIterableIterator<T>, AsyncDisposable {
  readonly #backend: Backend;
  readonly #source: Source<T>;
  readonly #signal: AbortSignal | undefined;
  readonly #stopListening: (() => void) | undefined;
  readonly #number = String(++subscriptions);
  /** The latest call of `next`, which the one after it waits for. */
  #turn: Promise<unknown> = Promise.resolve();
  #received: T | undefined;
  #isClosed = false;

  private constructor(backend: Backend, source: Source<T>, signal: AbortSignal | undefined) {
    this.#backend = backend;
    this.#source = source;
    this.#signal = signal;
    this.#stopListening = signal && onAbort(signal, () => void this.close());
  }

  /** @internal */
  static open<T>(backend: Backend, source: Source<T>, signal?: AbortSignal): Subscribing<T> {
    const opened = (async () => {
      signal?.throwIfAborted();
      const subscription = new Subscription(backend, source, signal);
      await subscription.#receive(source.open(subscription.#number));
      signal?.throwIfAborted();
      return subscription;
    })();
    const iterator: AsyncIterator<T> = {
      next: async () => (await opened).next(),
      return: async () => (await opened).return(),
    };
    return Object.assign(opened, {
      [Symbol.asyncIterator]: () => iterator,
      [Symbol.asyncDispose]: () => opened.then((it) => it.close(), ignore),
    });
  }

  next(): Promise<IteratorResult<T, undefined>> {
    const step = this.#turn.then(() => this.#step());
    this.#turn = step.then(ignore, ignore);
    return step;
  }

  async return(): Promise<IteratorResult<T, undefined>> {
    await this.close();
    return { done: true, value: undefined };
  }

  /** Ends it, and any loop over it. */
  async close(): Promise<void> {
    if (this.#isClosed) return;
    this.#isClosed = true;
    this.#stopListening?.();
    await this.#backend.request({ method: "unsubscribe", args: [this.#number] });
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #step(): Promise<IteratorResult<T, undefined>> {
    if (this.#received === undefined && !this.#isClosed) {
      await this.#receive({ method: "next", args: [this.#number] });
    }
    this.#signal?.throwIfAborted();
    const value = this.#received;
    this.#received = undefined;
    return this.#isClosed ? { done: true, value: undefined } : { done: false, value: value! };
  }

  /** An error closes the subscription. */
  async #receive(request: Request): Promise<void> {
    try {
      const reply = Reader.of(await this.#backend.request(request));
      const step = reply.byte();
      if (step === ENDED || this.#isClosed) await this.close();
      else if (step === UNKNOWN) await this.#receive(this.#source.open(this.#number));
      else this.#received = this.#source.read(reply);
    } catch (error) {
      await this.close();
      throw error;
    }
  }
}

function ignore(): void {}
