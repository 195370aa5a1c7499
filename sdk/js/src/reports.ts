// Reports on nodes, members and the catalog. Each is what the command prints with `--json`, with
// its names in camel case. Lags are in seconds.

import type { Integer, Micros, Role, Untyped } from "./values.js";

export interface Status {
  name: string;
  role: Role;
  version: string;
  /** It is null until an edge has its first copy. */
  position: string | null;
  connected: boolean;
  upstream: string | null;
  /** How an edge reaches its upstream. */
  transport: "udp" | "websocket" | null;
  /** How this handle reaches a remote node. */
  clientTransport: "udp" | "websocket" | null;
  lag: number | null;
  pending: number;
  rejected: number;
  scopes: string[];
  filtered: [scope: string, filter: string][];
  copy: { rows: number; bytes: number; expectedBytes: number } | null;
  problem: string | null;
  fleet: Fleet | null;
}

/** Counts of a core's edges. */
export interface Fleet {
  edges: number;
  connected: number;
  level: number;
  behind: number;
  silent: number;
  unknown: number;
  withProblem: number;
  withRejected: number;
  pending: number;
  rejected: number;
  worstLag: number | null;
  unknownLags: number;
}

/** An operation that has yet to take effect. Bytes that are not text are in the field `...Base64`. */
export interface StoredOp {
  op: "put" | "patch" | "delete" | "delete_range";
  ns: string;
  id: string;
  timestamp?: Micros;
  key?: string;
  keyBase64?: string;
  /** As text, and not parsed. */
  value?: string;
  valueBase64?: string;
  vector?: number[];
  merge?: Untyped;
  add?: { field: string; by: string }[];
  from?: string;
  fromBase64?: string;
  to?: string;
  toBase64?: string;
}

/** A write or a call that has yet to take effect. */
export interface StoredWork {
  author: string;
  ops: StoredOp[];
  plugin?: string;
  function?: string;
  argument?: Untyped;
  /** Why it failed, if it did. */
  cause?: string;
}

export interface OutboxEntry extends StoredWork {
  entry: Integer;
  queuedAt: Micros;
}

export interface DelayedTask extends StoredWork {
  id: string;
  due: Micros;
}

export interface Namespace {
  name: string;
  mode: "serial" | "timestamp";
  format: "json" | "bytes";
  ttl: string | null;
  policy: string | null;
  schema: Untyped;
  validator: string | null;
  maxFuture: string;
  acceptWindow: string | null;
  purgeAfter: string | null;
  retention: string | null;
  requireTimestamp: boolean;
  horizon: Micros | null;
}

export interface Violation {
  id: string;
  key?: string;
  keyBase64?: string;
  cause: string;
}

export interface IndexStatus {
  ns: string;
  name: string;
  stage: "reading" | "building" | "ready" | "failed";
  problem: string | null;
  field?: string;
  text?: string[];
  language?: string;
  dim?: number;
  metric?: string;
  quantise?: boolean;
  items?: number;
  built?: number;
  unfit?: number;
}

export interface Grant {
  read: string[];
  write: string[];
  call: string[];
  readWhere?: [scope: string, filter: string][];
  writeWhere?: [scope: string, filter: string][];
}

export interface SharedGrant {
  name: string;
  grant: Grant;
  members: number;
  tickets: number;
}

export interface Member {
  name: string;
  role: Role;
  grant: Grant;
  sharedGrant: string | null;
  ephemeral: boolean;
  bearer: boolean;
  expiresAt: Micros | null;
  lastSeen: Micros | null;
  connected: boolean;
  state: "level" | "behind" | "silent" | "unknown" | null;
  lag: number | null;
  version: string | null;
  upstream: string | null;
  upstreamName: string | null;
  pending: number | null;
  rejected: number | null;
  problem: string | null;
}

export interface Issuer {
  name: string;
  issuer: string;
  audience: string;
  source: "discovery" | "url" | "fixed";
  jwksUrl: string | null;
  keys: { kid: string | null; alg: string }[];
  grant: Grant;
  revoked: string[];
  users: number;
  problem: string | null;
}

export interface Sink {
  name: string;
  scope: string;
  url: string;
  attempts: number;
  deadLimit: Integer;
  position: string;
  dead: number;
  deadBytes: number;
  replaying: boolean;
  gaps: number;
  problem: string | null;
}

export interface DeadLetter {
  number: Integer;
  id: string;
  time: Micros;
  cause: string;
  /** The message, as the endpoint would have had it. */
  body: Untyped;
}
