// The steps of a live query. The list is kept here, and only its changes cross from Rust.

import type { Field, Request } from "./backend.js";
import { Item } from "./item.js";
import type { LiveChange, LiveResult } from "./results.js";
import type { Session } from "./session.js";
import type { Source } from "./subscription.js";
import type { Reader } from "./wire.js";

export class LiveSource<T> implements Source<LiveResult<T>> {
  readonly #items: Item<T>[] = [];
  /** The next step inserts a whole result. */
  #isStarting = true;

  constructor(
    private readonly session: Session,
    private readonly args: Field[],
  ) {}

  open(number: string): Request {
    this.#isStarting = true;
    return this.session.request("live", [number, ...this.args]);
  }

  read(reply: Reader): LiveResult<T> {
    const position = reply.text();
    const removed = this.#isStarting ? this.#removeAll() : [];
    this.#isStarting = false;
    const changes = removed.concat(reply.list(() => this.#apply(reply)));
    return { items: [...this.#items], changes, position };
  }

  #removeAll(): LiveChange<T>[] {
    const items = this.#items.splice(0);
    return items.map((item, index): LiveChange<T> => ({ op: "remove", index, item })).reverse();
  }

  #apply(reply: Reader): LiveChange<T> {
    const op = reply.text() as LiveChange["op"];
    const index = reply.uint32();
    if (op === "remove") return { op, index, item: this.#items.splice(index, 1)[0]! };
    if (op === "move") {
      const fromIndex = reply.uint32();
      const item = new Item<T>(reply);
      this.#items.splice(fromIndex, 1);
      this.#items.splice(index, 0, item);
      return { op, index, item, fromIndex };
    }
    const item = new Item<T>(reply);
    this.#items.splice(index, op === "update" ? 1 : 0, item);
    return { op, index, item };
  }
}
