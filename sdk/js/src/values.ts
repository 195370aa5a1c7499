// The types that arguments and results share.

/** A `number` if that holds it exactly, and otherwise a `bigint`. */
export type Integer = number | bigint;

/** Microseconds since 1970. */
export type Micros = Integer;

/** A `Date`, RFC 3339, or microseconds since 1970. */
export type Time = Date | string | Micros;

/** Milliseconds, or text such as `"30d"`. */
export type Duration = number | string;

/** Bytes, or text such as `"64MiB"`. */
export type Size = Integer | string;

/** Text stands for its UTF-8. A key that is read is text, unless it is not valid UTF-8. */
export type Key = string | Uint8Array;

export type Vector = Float32Array | ArrayLike<number>;

/** Scopes, each with a filter. */
export type Filters = Readonly<Record<string, string>> | Iterable<readonly [string, string]>;

/** A JWT, or a function that is called for each fresh one. */
export type Token = string | (() => string | Promise<string>);

/** Converts the text of a number, so that it can keep all its digits. */
export type ParseDecimal = (digits: string) => unknown;

export type Role = "client" | "edge" | "core" | "admin";

/** JSON that no type describes. It is unchecked, as the result of `JSON.parse` is. */
// eslint-disable-next-line @typescript-eslint/no-explicit-any
export type Untyped = any;

/** The namespaces of a database that has been given no type. */
export type AnyNamespaces = Record<string, Untyped>;

/** The name of one of the namespaces `N`. */
export type Name<N> = keyof N & string;

/** A namespace, or a namespace and a prefix of its ids. */
export type Scope<N> = Name<N> | `${Name<N>}/${string}`;

/** The type of the values in a scope: `T` if the caller gave one, and otherwise as `N` has it. */
export type ValueIn<N, S extends string, T = never> = [T] extends [never]
  ? N[(S extends `${infer Namespace}/${string}` ? Namespace : S) & keyof N]
  : NoInfer<T>;

/** A merge patch of a `T`, in which `null` removes a field. */
export type Merge<T> = T extends readonly unknown[]
  ? T
  : T extends object
    ? { [F in keyof T]?: Merge<T[F]> | null }
    : T;
