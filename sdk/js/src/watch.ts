// The steps of a watch, as `Reply::of_event` in sdk/bindings writes them.

import type { Keywords, Request } from "./backend.js";
import { UnavailableError } from "./errors.js";
import { Item, readOptionalItem } from "./item.js";
import type { Change, WatchEvent } from "./results.js";
import type { Session } from "./session.js";
import type { Source } from "./subscription.js";
import type { Integer } from "./values.js";
import type { Reader } from "./wire.js";

export class WatchSource<T> implements Source<WatchEvent<T>> {
  /** Undefined from the first part of the state until the position that follows the last. */
  #start: Keywords | undefined;
  readonly #otherOptions: Keywords;

  constructor(
    private readonly session: Session,
    private readonly scope: string,
    options: Keywords,
  ) {
    const isStart = ([name]: Keywords[number]) => name === "after" || name === "withState";
    this.#start = options.filter(isStart);
    this.#otherOptions = options.filter((option) => !isStart(option));
  }

  open(number: string): Request {
    if (!this.#start) throw new UnavailableError("the watch was interrupted partway through its state");
    return this.session.request("watch", [number, this.scope, [...this.#start, ...this.#otherOptions]]);
  }

  read(reply: Reader): WatchEvent<T> {
    const event = readEvent<T>(reply);
    if (event.kind === "state") this.#start = undefined;
    if (event.position !== undefined) this.#start = [["after", event.position]];
    return event;
  }
}

function readEvent<T>(reply: Reader): WatchEvent<T> {
  const changes = () => reply.list(() => readChange<T>(reply));
  const kind = reply.text() as WatchEvent["kind"];
  switch (kind) {
    case "state":
      return { kind, changes: changes() };
    case "commit":
      return {
        kind,
        position: reply.text(),
        time: reply.int64(),
        author: reply.text(),
        background: reply.byte() !== 0,
        changes: changes(),
      };
    case "progress":
      return { kind, position: reply.text(), changes: changes() };
    case "pending":
      return { kind, entry: reply.json() as Integer, changes: changes() };
    case "undone":
      return { kind, entry: reply.json() as Integer, cause: reply.text(), changes: changes() };
  }
}

function readChange<T>(reply: Reader): Change<T> {
  const op = reply.text() as Change["op"];
  const ns = reply.text();
  if (op === "put") {
    const item = new Item<T>(reply);
    const { id, key, timestamp } = item;
    return { op, ns, id, timestamp, key, item, previous: readOptionalItem(reply) };
  }
  const record = { ns, id: reply.text(), timestamp: reply.int64() };
  if (op === "delete") return { op, ...record, key: reply.key(), previous: readOptionalItem(reply) };
  return { op, ...record, from: reply.key(), to: reply.optional(() => reply.key()) };
}
