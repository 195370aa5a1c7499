// The backend in Node.js: the native module in sdk/js/native, which each thread loads for itself.

import { existsSync } from "node:fs";
import process from "node:process";
import { fileURLToPath } from "node:url";

import { onAbort } from "./abort.js";
import type { Backend, Request } from "./backend.js";
import { encode } from "./wire.js";

/** Its functions are described in host.rs. */
interface NativeModule {
  create(connection: number): void;
  release(connection: number): void;
  start(
    connection: number,
    number: number,
    request: Uint8Array,
    pool: Uint8Array,
    offset: number,
  ): number | ArrayBuffer | undefined;
  cancel(number: number): void;
  nextAnswered(): number | undefined;
  takeReply(): ArrayBuffer;
  keepAlive(requests: number): void;
  closeAll(): void;
}

// Small replies share a pool, as small Buffers do. To allocate for each would take longer than a get.
const POOL_BYTES = 8 * 1024;
const LEAST_ROOM = 1024;
let pool = new Uint8Array(POOL_BYTES);
let used = 0;

let loaded: NativeModule | undefined;
let connections = 0;
let nextRequest = 0;
const waiting = new Map<number, (reply: Uint8Array) => void>();
/** How many of those keep the event loop alive. */
let awaited = 0;

function load(): NativeModule {
  const platform = `${process.platform}-${process.arch}`;
  const path = fileURLToPath(new URL(`foreshore.${platform}.node`, import.meta.url));
  if (!existsSync(path)) {
    throw new Error(`${path} is missing; build the package on ${platform}, and do not bundle it`);
  }
  const module = { exports: { notified: () => collectReplies(native) } };
  process.dlopen(module, path);
  const native = module.exports as unknown as NativeModule;
  process.on("exit", () => native.closeAll());
  return native;
}

function collectReplies(native: NativeModule): void {
  for (let number; (number = native.nextAnswered()) !== undefined; ) {
    const reply = new Uint8Array(native.takeReply());
    waiting.get(number)?.(reply);
  }
}

export class NativeBackend implements Backend {
  readonly #native = (loaded ??= load());
  readonly #connection = ++connections;
  #closed: Promise<void> | undefined;

  constructor() {
    this.#native.create(this.#connection);
  }

  request(request: Request, signal?: AbortSignal): Uint8Array | Promise<Uint8Array> {
    if (POOL_BYTES - used < LEAST_ROOM) {
      pool = new Uint8Array(POOL_BYTES);
      used = 0;
    }
    const reply = this.#native.start(this.#connection, nextRequest, encode(request), pool, used);
    if (typeof reply === "number") return pool.subarray(used, (used += reply));
    return reply ? new Uint8Array(reply) : this.#wait(nextRequest++, request.background ? 0 : 1, signal);
  }

  close(): Promise<void> {
    return (this.#closed ??= (async () => {
      await this.request({ method: "close", args: [] });
      this.#native.release(this.#connection);
    })());
  }

  /** `weight` is what it adds to `awaited`. */
  #wait(number: number, weight: number, signal: AbortSignal | undefined): Promise<Uint8Array> {
    return new Promise((resolve, reject) => {
      const finish = () => {
        waiting.delete(number);
        stopListening?.();
        this.#native.keepAlive((awaited -= weight));
      };
      const stopListening =
        signal &&
        onAbort(signal, () => {
          finish();
          this.#native.cancel(number);
          reject(signal.reason as Error);
        });
      waiting.set(number, (reply) => {
        finish();
        resolve(reply);
      });
      this.#native.keepAlive((awaited += weight));
    });
  }
}
