// What a handle sends its requests through: a backend, with a timeout and a level of freshness.

import { type Given, keywords, type OptionKinds, refuseUnknown, withoutSignal } from "./arguments.js";
import type { Backend, Field, Keywords, Request } from "./backend.js";
import { Reader } from "./wire.js";

/** The fields of a report that hold the user's own JSON, whose names must stay as they are. */
const USERS_JSON = new Set(["argument", "body", "merge", "result", "schema"]);

export class Session {
  constructor(
    readonly backend: Backend,
    readonly kinds: OptionKinds,
    readonly timeout: string | undefined,
    readonly reading: Keywords | undefined,
  ) {}

  keywords(method: string, options: Given): Keywords {
    return keywords(this.kinds, method, options);
  }

  request(method: string, args: readonly Field[]): Request {
    return { method, args, timeout: this.timeout, reading: this.reading };
  }

  /** The reply itself, if the backend has it at once. */
  start(method: string, args: readonly Field[], signal?: AbortSignal): Uint8Array | Promise<Uint8Array> {
    signal?.throwIfAborted();
    return this.backend.request(this.request(method, args), signal);
  }

  async send(method: string, args: readonly Field[], signal?: AbortSignal): Promise<Reader> {
    return Reader.of(await this.start(method, args, signal));
  }

  /** For a request whose reply is JSON. */
  async json<T>(method: string, args: readonly Field[], signal?: AbortSignal): Promise<T> {
    return inCamelCase((await this.send(method, args, signal)).json()) as T;
  }

  /** Makes a request of the tables in sdk/bindings/src/requests.rs. */
  async call<T>(method: string, args: readonly Field[], options: unknown): Promise<T> {
    const [rest, signal] = withoutSignal(options);
    if (method in this.kinds) return this.json(method, [...args, this.keywords(method, rest)], signal);
    refuseUnknown(rest);
    return this.json(method, args, signal);
  }
}

function inCamelCase(report: unknown): unknown {
  if (Array.isArray(report)) return report.map(inCamelCase);
  if (typeof report !== "object" || report === null) return report;
  const renamed: Record<string, unknown> = {};
  for (const [name, field] of Object.entries(report)) {
    const camel = name.replace(/_([a-z])/g, (_, letter: string) => letter.toUpperCase());
    renamed[camel] = USERS_JSON.has(name) ? field : inCamelCase(field);
  }
  return renamed;
}
