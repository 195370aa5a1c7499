// JSON with exact integers. `JSON.parse` rounds those past 2^53, and `JSON.stringify` refuses a
// bigint. Before Node.js 21 neither can see or set a number's text. So such a number passes through
// them as a string with a random mark, which no data can hold by chance or by design.

import { InvalidError } from "./errors.js";
import type { ParseDecimal, Untyped } from "./values.js";

const MARK = crypto.getRandomValues(new Uint32Array(4)).join("_") + ":";
const MARKED = new RegExp(`"${MARK}([\\de.+-]+)"`, "g");
/** Every integer of fewer digits is safe. */
const LONG_DIGITS = 16;
const QUOTE_OR_NUMBER = /"|-?\d[\d.eE+-]*/g;
const DECIMAL = /[.eE]/;

/**
 * As `JSON.parse`, but an integer that a `number` cannot hold exactly becomes a `bigint`. If there is
 * a `parseDecimal`, it converts each number that has a fraction or an exponent.
 */
export function parseJson(text: string, parseDecimal?: ParseDecimal): Untyped {
  // First, so that marks go only into valid JSON, and no error shows one.
  const rounded: unknown = JSON.parse(text);
  return parseDecimal || hasLongDigits(text) ? parseExactly(text, rounded, parseDecimal) : rounded;
}

/** It steps by the length of such a run, and so is far quicker than a regular expression. */
function hasLongDigits(text: string): boolean {
  for (let last = LONG_DIGITS - 1; last < text.length; last += LONG_DIGITS) {
    const first = last - LONG_DIGITS + 1;
    while (last >= first && isDigit(text.charCodeAt(last))) last--;
    if (last < first) return true;
  }
  return false;
}

function isDigit(code: number): boolean {
  return code >= 0x30 && code <= 0x39;
}

function parseExactly(text: string, rounded: unknown, parseDecimal?: ParseDecimal): unknown {
  const isMarked = parseDecimal ? (it: string) => DECIMAL.test(it) || isUnsafe(it) : isUnsafe;
  const marked = markNumbers(text, isMarked);
  if (marked === undefined) return rounded;
  return JSON.parse(marked, (_, value: unknown) => {
    if (typeof value !== "string" || !value.startsWith(MARK)) return value;
    const digits = value.slice(MARK.length);
    return parseDecimal && DECIMAL.test(digits) ? parseDecimal(digits) : BigInt(digits);
  });
}

function isUnsafe(token: string): boolean {
  return !DECIMAL.test(token) && !Number.isSafeInteger(Number(token));
}

/** Undefined if no number is to be marked. */
function markNumbers(text: string, isMarked: (token: string) => boolean): string | undefined {
  let marked = "";
  let copied = 0;
  QUOTE_OR_NUMBER.lastIndex = 0;
  for (let found; (found = QUOTE_OR_NUMBER.exec(text)); ) {
    const [token] = found;
    if (token === '"') {
      QUOTE_OR_NUMBER.lastIndex = endOfString(text, found.index);
    } else if (isMarked(token)) {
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

/**
 * As `JSON.stringify`, but a `bigint` is written as a number, and a `Set` or a typed array as a list.
 * It refuses what that would silently lose: NaN, an infinity, an invalid date, a `Map` or a `Blob`.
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
      if (converted !== null && isOpaque(converted)) {
        throw new TypeError(`${tagOf(converted)} cannot be written as JSON`);
      }
  }
  return converted;
}

/** A built-in object keeps its content out of its properties, and would be written as `{}`. */
function isOpaque(given: object): boolean {
  if (Array.isArray(given) || tagOf(given) === "Object") return false;
  return given instanceof Map || Object.keys(given).length === 0;
}

/** A value's kind. Unlike `instanceof`, it holds where a test runner gives each file its own classes. */
export function tagOf(given: unknown): string {
  return Object.prototype.toString.call(given).slice("[object ".length, -1);
}

function unwritable(what: string): InvalidError {
  return new InvalidError(`${what} cannot be written as JSON`);
}
