// The bytes of requests and replies. The other end, which describes them, is
// sdk/bindings/src/javascript.

import type { Field, Request } from "./backend.js";
import { errorOfKind, InvalidError } from "./errors.js";
import { parseJson } from "./json.js";
import type { Integer, Key, Untyped } from "./values.js";

const ABSENT = 0xffff_ffff;
const SCRATCH_BYTES = 16 * 1024;
/** Up to this length, a loop converts ASCII faster than a call out of JavaScript does. */
const SHORT_TEXT = 48;
const NO_KEYWORDS: Field = [];

const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

const scratch = new Uint8Array(SCRATCH_BYTES);
let out = scratch;
let end = 0;

/** The bytes are valid only until the next call. */
export function encode(request: Request): Uint8Array {
  end = 0;
  try {
    write(request.method);
    write(request.timeout);
    write(request.reading ?? NO_KEYWORDS);
    for (const field of request.args) write(field);
    return out.subarray(0, end);
  } finally {
    out = scratch;
  }
}

function write(field: Field): void {
  if (typeof field === "string") {
    writeText(field);
  } else if (field === undefined) {
    writeHeader(ABSENT, 0);
  } else if (ArrayBuffer.isView(field)) {
    writeBytes(field);
  } else {
    writeHeader(field.length, 0);
    for (const element of field) write(element);
  }
}

/** Also makes room for `following` bytes. */
function writeHeader(header: number, following: number): void {
  if (end + 4 + following > out.length) {
    const larger = new Uint8Array(Math.max(2 * out.length, end + following + SCRATCH_BYTES));
    larger.set(out.subarray(0, end));
    out = larger;
  }
  out[end++] = header;
  out[end++] = header >>> 8;
  out[end++] = header >>> 16;
  out[end++] = header >>> 24;
}

function writeBytes(bytes: Uint8Array): void {
  writeHeader(bytes.length, bytes.length);
  out.set(bytes, end);
  end += bytes.length;
}

function writeText(text: string): void {
  if (text.length <= SHORT_TEXT) {
    writeHeader(text.length, text.length);
    let seen = 0;
    for (let at = 0; at < text.length; at++) seen |= out[end + at] = text.charCodeAt(at);
    if (seen < 0x80) {
      end += text.length;
      return;
    }
    end -= 4;
  }
  // The encoder would replace the half, and so give two ids the same bytes.
  if (!text.isWellFormed()) throw new InvalidError("text cannot hold half of a surrogate pair");
  writeBytes(encoder.encode(text));
}

/** Reads the fields of a reply in order. */
export class Reader {
  constructor(
    readonly source: Uint8Array,
    public at: number,
  ) {}

  /** Throws the error that the reply holds, if it does. */
  static of(reply: Uint8Array): Reader {
    const reader = new Reader(reply, 1);
    if (reply[0] !== 0) throw errorOfKind(reader.text(), reader.text());
    return reader;
  }

  byte(): number {
    return this.source[this.at++]!;
  }

  uint32(): number {
    return (this.byte() | (this.byte() << 8) | (this.byte() << 16) | (this.byte() << 24)) >>> 0;
  }

  int64(): Integer {
    const low = this.uint32();
    const high = this.uint32() | 0;
    const number = high * 2 ** 32 + low;
    return Number.isSafeInteger(number) ? number : (BigInt(high) << 32n) + BigInt(low);
  }

  /** Steps over a field of bytes. */
  skip(): this {
    const length = this.uint32();
    if (length !== ABSENT) this.at += length;
    return this;
  }

  /** Reads the next field with `read`, unless it is absent. */
  optional<T>(read: () => T): T | undefined {
    if (this.uint32() === ABSENT) return undefined;
    this.at -= 4;
    return read();
  }

  /** A copy, since the reply's memory holds other things too. */
  bytes(): Uint8Array<ArrayBuffer> {
    const length = this.uint32();
    return this.source.slice(this.at, (this.at += length));
  }

  /** Throws a `TypeError` if it is not UTF-8. */
  text(): string {
    const length = this.uint32();
    return length === 0 ? "" : decoder.decode(this.source.subarray(this.at, (this.at += length)));
  }

  key(): Key {
    const start = this.at;
    try {
      return this.text();
    } catch {
      this.at = start;
      return this.bytes();
    }
  }

  floats(): Float32Array | undefined {
    return this.optional(() => new Float32Array(this.bytes().buffer));
  }

  json(): Untyped {
    return parseJson(this.text());
  }

  list<T>(read: () => T): T[] {
    const list = [];
    for (let left = this.uint32(); left > 0; left--) list.push(read());
    return list;
  }
}
