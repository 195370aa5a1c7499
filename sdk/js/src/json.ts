// JSON with exact integers. `JSON.parse` rounds those past 2^53, and `JSON.stringify` refuses a
// bigint. Before Node.js 21 neither can see or set a number's text. So such a number passes through
// them as a string with a random mark, which no data can hold by chance or by design.

import { InvalidError } from "./errors.js";
import type { Untyped } from "./values.js";

const MARK = crypto.getRandomValues(new Uint32Array(4)).join("_") + ":";
const MARKED = new RegExp(`"${MARK}([^"]+)"`, "g");
/** Every integer of fewer digits is safe. */
const LONG_DIGITS = /\d{16}/;
const QUOTE_OR_NUMBER = /"|-?\d[\d.eE+-]*/g;
const LONG_INTEGER = /^-?[1-9]\d{15,}$/;

/** As `JSON.parse`, but an integer that a `number` cannot hold exactly becomes a `bigint`. */
export function parseJson(text: string): Untyped {
  const marked = LONG_DIGITS.test(text) ? markLongIntegers(text) : undefined;
  return marked === undefined ? JSON.parse(text) : JSON.parse(marked, revive);
}

/** Undefined if all its integers are safe. */
function markLongIntegers(text: string): string | undefined {
  let marked = "";
  let copied = 0;
  QUOTE_OR_NUMBER.lastIndex = 0;
  for (let found; (found = QUOTE_OR_NUMBER.exec(text)); ) {
    const [token] = found;
    if (token === '"') {
      QUOTE_OR_NUMBER.lastIndex = endOfString(text, found.index);
    } else if (LONG_INTEGER.test(token) && !Number.isSafeInteger(Number(token))) {
      marked += `${text.slice(copied, found.index)}"${MARK}${token}"`;
      copied = QUOTE_OR_NUMBER.lastIndex;
    }
  }
  return copied === 0 ? undefined : marked + text.slice(copied);
}

/** By hand, since a regular expression runs out of stack on a long string. */
function endOfString(text: string, start: number): number {
  let at = start + 1;
  while (at < text.length && text[at] !== '"') at += text[at] === "\\" ? 2 : 1;
  return at + 1;
}

function revive(name: string, value: unknown): unknown {
  if (name.startsWith(MARK)) throw new SyntaxError("a number cannot be the name of a field");
  const isMarked = typeof value === "string" && value.startsWith(MARK);
  return isMarked ? BigInt(value.slice(MARK.length)) : value;
}

/**
 * As `JSON.stringify`, but a `bigint` is written as a number, and a `Set` or a typed array as a list.
 * It refuses what that would silently lose: NaN, an infinity, an invalid date or a `Map`.
 */
export function stringifyJson(value: unknown): string {
  const text = JSON.stringify(value, replace) as string | undefined;
  if (text === undefined) throw new TypeError(`${typeof value} cannot be written as JSON`);
  return text.includes(MARK) ? text.replace(MARKED, "$1") : text;
}

function replace(this: Record<string, unknown>, name: string, converted: unknown): unknown {
  // As it was before `toJSON`, which a Buffer has, and which programs often give to bigints.
  const given = this[name];
  if (typeof given === "bigint") return MARK + given;
  if (ArrayBuffer.isView(given) && "length" in given) return Array.from(given as Uint8Array);
  if (converted === null && given instanceof Date) throw unwritable("an invalid date");
  switch (typeof converted) {
    case "bigint":
      return MARK + converted;
    case "number":
      if (!Number.isFinite(converted)) throw unwritable(String(converted));
      // In plain digits it would be read back as a bigint.
      return Math.abs(converted) > Number.MAX_SAFE_INTEGER ? MARK + converted.toExponential() : converted;
    case "object":
      if (converted instanceof Set) return [...converted];
      for (const opaque of [Map, Promise, ArrayBuffer, DataView]) {
        if (converted instanceof opaque) throw new TypeError(`${opaque.name} cannot be written as JSON`);
      }
  }
  return converted;
}

function unwritable(what: string): InvalidError {
  return new InvalidError(`${what} cannot be written as JSON`);
}
