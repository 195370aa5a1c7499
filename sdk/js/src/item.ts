// An item. It keeps its place in the reply's bytes, and decodes each part when that is asked for.

import { InvalidError } from "./errors.js";
import { parseJson } from "./json.js";
import type { Key, Micros, Untyped } from "./values.js";
import { Reader } from "./wire.js";

const PENDING = 1;
const OMITTED = 2;
const EXPIRES = 4;
/** The flags and two times come before the id. */
const ID_OFFSET = 17;

/** A value as a read returns it, with its place in a namespace. */
export class Item<T = Untyped> {
  /** The id of its record. */
  readonly id: string;
  /** From the query, if a search found it by its vector. */
  declare readonly distance?: number;
  /** If a search with a text found it. More is better. */
  declare readonly score?: number;

  readonly #source: Uint8Array;
  readonly #start: number;
  readonly #valueStart: number;
  #value: T | undefined;
  #bytes: Uint8Array | undefined;
  #vector: Float32Array | undefined;

  /** @internal Steps over the item. `id` saves decoding one that is known. */
  constructor(reply: Reader, id?: string) {
    this.#source = reply.source;
    this.#start = reply.at;
    reply.at += ID_OFFSET;
    if (id !== undefined) reply.skip();
    this.id = id ?? reply.text();
    this.#valueStart = reply.skip().skip().at;
    reply.skip().skip();
  }

  /** Its key within the record. Most records have only the item with the empty key. */
  get key(): Key {
    return this.#from(ID_OFFSET).skip().key();
  }

  /** The value, parsed as JSON. It throws if the value is not JSON, and is undefined if `omitted`. */
  get value(): T {
    if (this.#value === undefined && !this.omitted) {
      try {
        this.#value = parseJson(this.#atValue().text()) as T;
      } catch (cause) {
        throw this.#isNot("JSON", cause);
      }
    }
    return this.#value as T;
  }

  /** The value as it is stored, as text. It keeps every digit of a decimal. */
  get text(): string {
    try {
      return this.#atValue().text();
    } catch (cause) {
      throw this.#isNot("text", cause);
    }
  }

  /** The value as it is stored. */
  get bytes(): Uint8Array {
    return (this.#bytes ??= this.#atValue().bytes());
  }

  get vector(): Float32Array | undefined {
    return (this.#vector ??= this.#atValue().skip().floats());
  }

  /** For `ifVersion`. */
  get version(): string {
    return this.#from(ID_OFFSET).skip().skip().text();
  }

  get timestamp(): Micros {
    return this.#from(1).int64();
  }

  get expiresAt(): Micros | undefined {
    return this.#has(EXPIRES) ? this.#from(9).int64() : undefined;
  }

  /** Written on this edge, and not yet decided by the core. */
  get pending(): boolean {
    return this.#has(PENDING);
  }

  /** The read left out the value and the vector. */
  get omitted(): boolean {
    return this.#has(OMITTED);
  }

  /** A plain object with the parts that it has. A value that is not JSON is given as `bytes`. */
  toJSON(): Record<string, unknown> {
    let content;
    try {
      content = { value: this.value };
    } catch {
      content = { bytes: this.bytes };
    }
    const { id, key, version, timestamp, expiresAt, distance, score } = this;
    const vector = this.vector && [...this.vector];
    const flags = { pending: this.pending || undefined, omitted: this.omitted || undefined };
    const all = { id, key, ...content, version, timestamp, expiresAt, vector, distance, score, ...flags };
    return Object.fromEntries(Object.entries(all).filter(([, part]) => part !== undefined));
  }

  /** @internal */
  [Symbol.for("nodejs.util.inspect.custom")](): unknown {
    return this.toJSON();
  }

  /** @internal It also keeps Vue from wrapping an item in a proxy, which has no private fields. */
  get [Symbol.toStringTag](): string {
    return "Item";
  }

  #from(offset: number): Reader {
    return new Reader(this.#source, this.#start + offset);
  }

  #atValue(): Reader {
    return new Reader(this.#source, this.#valueStart);
  }

  #has(flag: number): boolean {
    return (this.#source[this.#start]! & flag) !== 0;
  }

  #isNot(form: string, cause: unknown): InvalidError {
    const message = `the value of ${JSON.stringify(this.id)} is not ${form}; read its bytes`;
    return new InvalidError(message, { cause });
  }
}

export function readOptionalItem<T>(reply: Reader, id?: string): Item<T> | undefined {
  return reply.byte() === 0 ? undefined : new Item(reply, id);
}

export function readHit<T>(reply: Reader): Item<T> {
  const item = new Item<T>(reply);
  return Object.assign(item, { distance: reply.floats()?.[0], score: reply.floats()?.[0] });
}
