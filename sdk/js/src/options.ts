// The options of each method. They are declared and checked in the Rust crate `foreshore-json`. An
// option that is undefined counts as absent, and one that is unknown is refused.

import type {
  AnyNamespaces,
  Duration,
  Filters,
  Integer,
  Key,
  Merge,
  Name,
  ParseDecimal,
  Role,
  Size,
  Time,
  Token,
  Vector,
} from "./values.js";

/** Every field may be left out, or be undefined. */
type Optional<T> = { [F in keyof T]?: T[F] | undefined };

/** Each of these may be one, or a list. */
type Names = string | readonly string[];

export type Abortable = Optional<{
  /** Stops the wait. A write that is aborted may still take effect. */
  signal: AbortSignal;
}>;

type Options<T> = Optional<T> & Abortable;

export type ConnectOptions = Options<{
  /** For each request with its retries, and for connecting to a remote node. By default, 10 seconds. */
  timeout: Duration;
}>;

export type LoginOptions = ConnectOptions &
  Optional<{
    /** A node to talk to, such as a nearby edge, in place of the ticket's core. */
    address: string;
  }>;

export type OpenOptions = ConnectOptions &
  Optional<{
    /** From `invite`. It is needed only the first time. */
    ticket: string;
    /** The cluster's URL, for a user's edge. It takes a `token` too. */
    url: string;
    token: Token;
    /** The token's `iss` and `sub`. With them, this user's edge opens without waiting for a token. */
    user: { issuer: string; subject: string };
    /** The scopes to keep. By default, all that the grant allows. */
    follow: Names;
    /** Further items to keep, by their values. */
    followWhere: Filters;
    /** Cores or relays, in order of preference. */
    upstreams: Names;
    memoryBudget: Size;
    /** The bound on queued and rejected writes together. */
    outboxLimit: Size;
  }>;

export type WipeOptions = Options<{
  /** Goes ahead though writes are pending or rejected, and loses them. */
  force: boolean;
}>;

export type SignOutOptions = Optional<{
  /** Removes all that the edge stores. It is true by default. */
  wipe: boolean;
  /** Goes ahead though writes are pending or rejected. With `wipe`, they are lost. */
  force: boolean;
}>;

/** A level, or a position to read nothing older than, or how far behind the core a read may be. */
export type Freshness = "local" | "latest" | { atLeast: string } | { maxStale: Duration };

export type GetOptions = Options<{ key: Key }>;

export type LimitOptions = Options<{ limit: Integer }>;

type Filter = {
  /** Only values that match, as in `"country = 'FR' and price < :most"`. */
  where: string;
  /** Values for the filter's `:names`. */
  params: Readonly<Record<string, unknown>>;
};

type Selection = Filter & {
  /** Only the record with exactly this id. */
  record: string;
  /** Only ids from this one on. */
  fromId: string;
  /** Only ids before this one. */
  toId: string;
  /** Only this key of each record. */
  key: Key;
  /** In each record, only keys from this one on. */
  from: Key;
  /** In each record, only keys before this one. */
  to: Key;
  reverse: boolean;
  /** Leaves out values and vectors. */
  keysOnly: boolean;
};

export type PlanOptions = Options<
  Selection & {
    /** Fields to sort by, as in `"category, price desc"`. */
    orderBy: Names;
    /** Returns only these fields of each value. */
    select: Names;
  }
>;

export type ScanOptions = PlanOptions & LimitOptions;

export type PageOptions = ScanOptions &
  Optional<{
    /** The `next` of the page before. */
    resume: string | null;
  }>;

export type AggregateOptions = Options<
  Selection & {
    /** The field of a statistic that names none. By default, the whole value. */
    field: string;
    /** As in `"shop, day(sold_at)"`. */
    groupBy: Names;
    /** The zone of the buckets, such as `"Europe/Paris"`. By default, UTC. */
    timeZone: string;
    /** Converts each result that has a fraction or an exponent, in place of rounding it. */
    parseDecimal: ParseDecimal;
    since: Time;
    until: Time;
  }
>;

export type EventOptions = LimitOptions &
  Optional<Filter & { since: Time; until: Time; oldestFirst: boolean }>;

export type SearchManyOptions = Options<
  Filter & {
    /** Words to find. A "quoted phrase" is required, and a final `*` makes a word a prefix. */
    text: string;
    /** How many items to find. */
    k: number;
    /** Which index, if the namespace has several of a kind. */
    index: string;
    /** Measures every item, and so misses none. */
    exact: boolean;
    /** How many candidates to keep. More is slower, and misses fewer. */
    effort: number;
    keysOnly: boolean;
  }
>;

export type SearchOptions = SearchManyOptions & Optional<{ vector: Vector }>;

export type WatchOptions = Options<{
  /** Starts with the commit after this position. */
  after: string;
  /** Starts with every item that the scope holds. */
  withState: boolean;
  /** Also gives what each put or delete replaced. */
  previous: boolean;
  keysOnly: boolean;
}>;

type ItemFields = {
  key: Key;
  /** Only if the item has this version. */
  ifVersion: string;
};

type Stamped = {
  /** When the source knew this, for a timestamp namespace. */
  timestamp: Time;
};

export type PutFields = Optional<
  ItemFields &
    Stamped & {
      vector: Vector;
      /** How long the item lives, or `"none"`. By default, the namespace's. */
      ttl: Duration;
      ifAbsent: boolean;
    }
>;

export type PatchFields = Optional<
  ItemFields & {
    /** An amount to add to each field. As text, it keeps all its digits. */
    add: Readonly<Record<string, Integer | string>>;
    /** Fails if there is no such item, instead of creating it. */
    ifExists: boolean;
    /** On an edge: answers at once, online or not, and has the core apply it later. */
    queue: boolean;
  }
>;

export type DeleteFields = Optional<
  ItemFields &
    Stamped & {
      /** Deletes the record's keys from this one on. */
      from: Key;
      /** Deletes the record's keys before this one. */
      to: Key;
      /** Deletes the whole record. */
      all: boolean;
    }
>;

/** Together they name an event, so a repeat changes nothing. */
export type AppendFields = { time: Time; id: string };

/** One operation of a write. */
export type Op<N = AnyNamespaces> = {
  [S in Name<N>]:
    | ({ op: "put"; ns: S; id: string; value: N[S] | Uint8Array } & PutFields)
    | ({ op: "patch"; ns: S; id: string; merge?: Merge<N[S]> | undefined } & PatchFields)
    | ({ op: "delete"; ns: S; id: string } & DeleteFields)
    | ({ op: "append"; ns: S; series: string; value: N[S] | Uint8Array } & AppendFields);
}[Name<N>];

export type WriteOptions = Options<{
  /** Names the write, so that running it again takes no effect. */
  requestId: string;
  /** On an edge, waits for the core's decision instead of answering `queued`. */
  wait: boolean;
  /** Decides each operation by itself, instead of all or none. */
  independent: boolean;
  /** Yields to other writes, and is marked as a backfill. */
  background: boolean;
  /** Is answered before it is durable, and so is lost if the node crashes. */
  buffered: boolean;
}>;

export type CallOptions = Options<{
  /** Names the call, so that running it again gives the first result and takes no effect. */
  requestId: string;
  /** On an edge: answers with a tentative result, online or not, and runs it on the core later. */
  queue: boolean;
}>;

export type DelayCallOptions = Options<{
  after: Duration;
  at: Time;
  /** Adds a random time up to this. */
  jitter: Duration;
  requestId: string;
}>;

export type DelayOptions = DelayCallOptions & Pick<WriteOptions, "independent" | "background">;

export type DelayedOptions = LimitOptions & Optional<{ failed: boolean }>;

/** A JSON Schema, or its text. */
export type JsonSchema = object | boolean | string;

/** `null` removes a rule. */
export type Rules = Options<{
  ttl: Duration | null;
  retention: Duration | null;
  acceptWindow: Duration | null;
  purgeAfter: Duration | null;
  maxFuture: Duration;
  requireTimestamp: boolean;
  policy: string | null;
  schema: JsonSchema | null;
  validator: string | null;
}>;

export type NamespaceOptions = Rules &
  Optional<{ mode: "serial" | "timestamp"; format: "json" | "bytes" }>;

export type CheckSchemaOptions = LimitOptions & Optional<{ schema: JsonSchema }>;

/** Give a `field`, a `text`, or else a `dim` and a `metric`. */
export type IndexOptions = Options<{
  field: Names;
  text: Names;
  language: string;
  dim: number;
  metric: "cosine" | "dot" | "l2" | `plugin:${string}`;
  unquantised: boolean;
}>;

export type SinkOptions = Options<{ attempts: number; deadLimit: Size; allowHttp: boolean }>;

export type GrantOptions = Options<{
  read: Names;
  write: Names;
  call: Names;
  readWhere: Filters;
  writeWhere: Filters;
}>;

export type MemberGrantOptions = GrantOptions &
  Optional<{
    /** The name of a shared grant. */
    grant: string;
  }>;

export type InviteOptions = MemberGrantOptions &
  Optional<{ expires: Duration; uses: number; ephemeral: boolean; lapseAfter: Duration }>;

export type TokenOptions = MemberGrantOptions &
  Optional<{
    role: "client" | "admin";
    /** A duration, or `"never"`. By default, 90 days. */
    expires: Duration;
    /** Lets an administrator's token change members, grants, issuers and namespaces. No edge accepts it. */
    manage: boolean;
  }>;

export type ReplaceTokenOptions = Options<{ expires: Duration; overlap: Duration }>;

export type MemberListOptions = LimitOptions &
  Optional<{
    search: string;
    role: Role;
    grant: string;
    connected: boolean;
    state: "level" | "behind" | "silent" | "unknown";
    problem: boolean;
    rejected: boolean;
    order: "name" | "lag";
  }>;

export type IssuerOptions = GrantOptions & { issuer: string; audience: string } & Optional<{
    /** Its keys. Without these or `jwksUrl`, they are found by discovery. */
    jwks: object;
    jwksUrl: string;
  }>;
