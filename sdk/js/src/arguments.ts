// The forms that arguments may take, and the one form that the Rust code reads. An argument of the
// wrong type throws a `TypeError`.

import type { Field, Keywords } from "./backend.js";
import { InvalidError } from "./errors.js";
import { stringifyJson, tagOf } from "./json.js";

export type Given = Readonly<Record<string, unknown>>;

/** For each method, the kind of value that each of its options takes. */
export type OptionKinds = Record<string, Record<string, string>>;

function wrongType(what: string, expected: string, given: unknown): TypeError {
  const actual = given === null ? "null" : Array.isArray(given) ? "an array" : typeof given;
  return new TypeError(`${what} must be ${expected}, and not ${actual}`);
}

function isBytes(given: unknown): given is Uint8Array {
  return tagOf(given) === "Uint8Array";
}

function isIterable(given: unknown): given is Iterable<unknown> {
  return typeof given === "object" && given !== null && Symbol.iterator in given;
}

export function optional<T>(
  convert: (given: unknown, what: string) => T,
  given: unknown,
  what: string,
): T | undefined {
  return given === undefined || given === null ? undefined : convert(given, what);
}

export function text(given: unknown, what: string): string {
  if (typeof given !== "string") throw wrongType(what, "a string", given);
  return given;
}

export function record(given: unknown, what: string): Given {
  if (tagOf(given) !== "Object") throw wrongType(what, "a plain object", given);
  return given as Given;
}

export function boolean(given: unknown, what: string): string {
  if (typeof given !== "boolean") throw wrongType(what, "true or false", given);
  return String(given);
}

export function integer(given: unknown, what: string): string {
  if (typeof given === "bigint") return String(given);
  if (typeof given !== "number") throw wrongType(what, "an integer", given);
  if (!Number.isSafeInteger(given)) {
    throw new InvalidError(`${what} is ${given}, which is not an exact integer`);
  }
  return String(given);
}

export function size(given: unknown, what: string): string {
  return typeof given === "string" ? given : integer(given, what);
}

export function key(given: unknown, what: string): string | Uint8Array {
  if (typeof given === "string" || isBytes(given)) return given;
  throw wrongType(what, "a string or a Uint8Array", given);
}

export function time(given: unknown, what: string): string {
  if (tagOf(given) !== "Date") return typeof given === "string" ? given : integer(given, what);
  const date = given as Date;
  if (Number.isNaN(date.getTime())) throw new InvalidError(`${what} is an invalid date`);
  return date.toISOString();
}

export function duration(given: unknown, what: string): string {
  if (typeof given === "number") return `${given.toFixed(3)}ms`;
  if (typeof given !== "string") throw wrongType(what, "milliseconds or a string", given);
  return given;
}

/** Bytes are stored as they are, and anything else as JSON. */
export function value(given: unknown): string | Uint8Array {
  if (tagOf(given) === "ArrayBuffer") return new Uint8Array(given as ArrayBuffer);
  return isBytes(given) ? given : stringifyJson(given);
}

export function vector(given: unknown, what: string): Uint8Array {
  if (typeof given !== "object" || given === null || !("length" in given)) {
    throw wrongType(what, "an array of numbers", given);
  }
  const floats =
    tagOf(given) === "Float32Array"
      ? (given as Float32Array)
      : Float32Array.from(given as ArrayLike<unknown>, (component) => {
          if (typeof component !== "number") throw wrongType(`each of ${what}`, "a number", component);
          return component;
        });
  return new Uint8Array(floats.buffer, floats.byteOffset, floats.byteLength);
}

export function list(given: unknown, what: string): unknown[] {
  if (!isIterable(given)) throw wrongType(what, "an array", given);
  return [...given];
}

/** One name alone is not a list of its letters. */
export function names(given: unknown, what: string): string[] {
  if (typeof given === "string") return [given];
  return list(given, what).map((name) => text(name, `each of ${what}`));
}

export function pairs(given: unknown, what: string): [string, string][] {
  const entries = isIterable(given) ? [...given] : Object.entries(record(given, what));
  return entries.map((entry) => {
    const pair = list(entry, `each of ${what}`);
    if (pair.length !== 2) throw new TypeError(`each of ${what} must be a scope and a filter`);
    return [text(pair[0], "a scope"), text(pair[1], "a filter")];
  });
}

/** A JSON Schema is given as itself, or as its text. */
export function schema(given: unknown): string {
  return typeof given === "string" ? given : stringifyJson(given);
}

/** Takes the signal out of a method's options. */
export function withoutSignal(options: unknown): [rest: Given, signal: AbortSignal | undefined] {
  const { signal, ...rest } = optional(record, options, "the options") ?? {};
  if (signal === undefined || signal === null) return [rest, undefined];
  if (typeof signal !== "object" || !("throwIfAborted" in signal)) {
    throw wrongType("signal", "an AbortSignal", signal);
  }
  return [rest, signal as AbortSignal];
}

/** For the options that are left once the known ones have been taken. One may be a misspelt condition. */
export function refuseUnknown(rest: Given): void {
  for (const name in rest) throw unknownOption(name);
}

function unknownOption(name: string): TypeError {
  return new TypeError(`there is no option ${JSON.stringify(name)} here`);
}

const CONVERTERS: Record<string, (given: unknown, what: string) => string | Uint8Array> = {
  switch: boolean,
  integer,
  size,
  text,
  key,
  time,
  duration,
  fields: (given, what) => names(given, what).join(","),
  object: (given, what) => stringifyJson(record(given, what)),
  pairs: (given, what) => JSON.stringify(pairs(given, what)),
};

/** Converts the options of one of the methods in sdk/bindings/src/keywords.rs. */
export function keywords(all: OptionKinds, method: string, options: Given): Keywords {
  const kinds = all[method]!;
  return Object.entries(options).flatMap(([name, given]): Keywords => {
    if (!Object.hasOwn(kinds, name)) throw unknownOption(name);
    if (given === undefined || given === null) return [];
    const kind = kinds[name]!;
    if (kind === "texts") return names(given, name).map((one) => [name, one]);
    return [[name, CONVERTERS[kind]!(given, name)]];
  });
}

/** In the rules of a namespace, null removes one, where for any other option it means absent. */
export function rules(given: Given): Given {
  const entries = Object.entries(given).map(([name, rule]): [string, unknown] => {
    if (rule === null) return [name, "none"];
    return [name, name === "schema" ? optional(schema, rule, name) : rule];
  });
  return Object.fromEntries(entries);
}

/** One operation of a write, as `read_op` in sdk/bindings/src/javascript/data.rs reads it. */
export function operation(kinds: OptionKinds, given: unknown): Field {
  const { op, ns, id, ...fields } = record(given, "an operation");
  const head = [text(op, "op"), text(ns, "ns")];
  switch (op) {
    case "put": {
      const { value: stored, vector: components, ...rest } = fields;
      const content = [value(stored), optional(vector, components, "vector")];
      return [...head, text(id, "id"), ...content, keywords(kinds, op, rest)];
    }
    case "patch": {
      const { merge, add, ...rest } = fields;
      const options = keywords(kinds, op, { ...rest, add: optional(additions, add, "add") });
      return [...head, text(id, "id"), optional(value, merge, "merge"), options];
    }
    case "delete":
      return [...head, text(id, "id"), keywords(kinds, op, fields)];
    case "append": {
      const { series, time: at, value: stored, ...rest } = fields;
      refuseUnknown(rest);
      return [...head, text(series, "series"), time(at, "time"), text(id, "id"), value(stored)];
    }
    default:
      throw new TypeError('op must be "put", "patch", "delete" or "append"');
  }
}

function additions(given: unknown, what: string): string[] {
  return Object.entries(record(given, what)).map(([field, amount]) => {
    const isAmount = ["number", "bigint", "string"].includes(typeof amount);
    if (!isAmount) throw wrongType(`the amount to add to ${field}`, "a number", amount);
    return `${field}=${String(amount)}`;
  });
}
