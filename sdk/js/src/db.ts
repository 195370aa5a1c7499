// The handle: its reads, its writes, and the state of its edge.

/// <reference lib="esnext.disposable" preserve="true" />

import {
  boolean,
  duration,
  type Given,
  integer,
  key,
  list,
  names,
  operation,
  optional,
  record,
  refuseUnknown,
  text,
  value,
  vector,
  withoutSignal,
} from "./arguments.js";
import type { Field } from "./backend.js";
import { Catalog } from "./catalog.js";
import { errorOfKind, InvalidError } from "./errors.js";
import { Item, readHit, readOptionalItem } from "./item.js";
import { parseJson } from "./json.js";
import { LiveSource } from "./live.js";
import type {
  Abortable,
  AggregateOptions,
  AppendFields,
  CallOptions,
  DelayCallOptions,
  DelayedOptions,
  DelayOptions,
  DeleteFields,
  EventOptions,
  Freshness,
  GetOptions,
  Op,
  PageOptions,
  PatchFields,
  PlanOptions,
  PutFields,
  ScanOptions,
  SearchManyOptions,
  SearchOptions,
  SignOutOptions,
  WatchOptions,
  WriteOptions,
} from "./options.js";
import { pages, type Paging, type Scan, scan } from "./pages.js";
import type { DelayedTask, OutboxEntry, Status } from "./reports.js";
import type {
  Aggregated,
  CallResult,
  LiveResult,
  Page,
  Plan,
  Receipt,
  Scheduled,
  SeriesEvent,
  WatchEvent,
} from "./results.js";
import { Session } from "./session.js";
import { type Subscribing, Subscription } from "./subscription.js";
import type {
  AnyNamespaces,
  Duration,
  Integer,
  Merge,
  Name,
  ParseDecimal,
  Scope,
  Untyped,
  ValueIn,
  Vector,
} from "./values.js";
import { WatchSource } from "./watch.js";
import { Reader } from "./wire.js";

const DEFAULT_PAGE = 100;

/**
 * A handle on a node. It reads its own writes, and never an older state than it has seen. Requests
 * are retried until their timeout, and a retried write takes effect at most once.
 *
 * `N` gives the type of each namespace's values, as in `Db<{ stock: Product }>`. A read can also name
 * its own, as in `db.get<Product>("stock", "tea")`. Nothing checks those types as the program runs.
 */
export class Db<N = AnyNamespaces> extends Catalog implements AsyncDisposable {
  /** Reads one item. Most records have only the item with the empty key, which is the default. */
  async get<T = never, S extends Name<N> = Name<N>>(
    ns: S,
    id: string,
    options?: GetOptions,
  ): Promise<Item<ValueIn<N, S, T>> | undefined> {
    const args: Field[] = [text(ns, "ns"), text(id, "id"), ""];
    let signal;
    if (options !== undefined) {
      const [{ key: given, ...rest }, abort] = withoutSignal(options);
      refuseUnknown(rest);
      args[2] = key(given ?? "", "key");
      signal = abort;
    }
    const reply = this.session.start("get", args, signal);
    return readOptionalItem(Reader.of(ArrayBuffer.isView(reply) ? reply : await reply), id);
  }

  /** The items of `NS` or `NS/ID-PREFIX`, in order. Later pages may see later commits. */
  scan<T = never, S extends Scope<N> = Scope<N>>(
    scope: S,
    options?: ScanOptions,
  ): Scan<Item<ValueIn<N, S, T>>> {
    return scan(this.session, this.#paging<ValueIn<N, S, T>>(scope, options));
  }

  /** The next `limit` items of a scan, by default 100. To go on, pass its `next` as `resume`. */
  async page<T = never, S extends Scope<N> = Scope<N>>(
    scope: S,
    options?: PageOptions,
  ): Promise<Page<ValueIn<N, S, T>>> {
    const { resume, limit, ...rest } = record(options ?? {}, "the options");
    const paging = this.#paging<ValueIn<N, S, T>>(scope, { ...rest, limit: limit ?? DEFAULT_PAGE });
    paging.resume = optional(text, resume, "resume") || undefined;
    let whole: Page<ValueIn<N, S, T>> = { items: [], next: paging.resume };
    for await (const { items, next } of pages(this.session, paging)) {
      whole = { items: whole.items.concat(items), next };
    }
    return whole;
  }

  /** Follows the result of a scan. Each step has the whole list, and the changes to it. */
  live<T = never, S extends Scope<N> = Scope<N>>(
    scope: S,
    options?: ScanOptions,
  ): Subscribing<LiveResult<ValueIn<N, S, T>>> {
    const { args, limit, signal } = this.#paging(scope, options);
    const bounded = [...args, optional(integer, limit, "limit")];
    const source = new LiveSource<ValueIn<N, S, T>>(this.session, bounded);
    return Subscription.open(this.session.backend, source, signal);
  }

  /** Follows a scope, in order and with no gap. Once it has been awaited, it misses no later write. */
  watch<T = never, S extends Scope<N> = Scope<N>>(
    scope: S,
    options?: WatchOptions,
  ): Subscribing<WatchEvent<ValueIn<N, S, T>>> {
    const [rest, signal] = withoutSignal(options);
    const keywords = this.session.keywords("watch", rest);
    const source = new WatchSource<ValueIn<N, S, T>>(this.session, text(scope, "scope"), keywords);
    return Subscription.open(this.session.backend, source, signal);
  }

  /**
   * The items nearest to a `vector`, each with its `distance`, or that best match a `text`, each with
   * its `score`. With both, those that rank best in the two together. Best first.
   */
  async search<T = never, S extends Scope<N> = Scope<N>>(
    scope: S,
    options: SearchOptions,
  ): Promise<Item<ValueIn<N, S, T>>[]> {
    const { vector: query, ...rest } = record(options, "the options");
    const vectors = query === undefined || query === null ? [] : [query as Vector];
    return (await this.searchMany<T, S>(scope, vectors, rest))[0]!;
  }

  /** As `search`, for each of several vectors, all at one position. */
  async searchMany<T = never, S extends Scope<N> = Scope<N>>(
    scope: S,
    vectors: Iterable<Vector>,
    options?: SearchManyOptions,
  ): Promise<Item<ValueIn<N, S, T>>[][]> {
    const [rest, signal] = withoutSignal(options);
    const queries = list(vectors, "vectors").map((query) => vector(query, "a vector"));
    const args = [text(scope, "scope"), queries, this.session.keywords("search", rest)];
    const reply = await this.session.send("search", args, signal);
    return reply.list(() => reply.list(() => readHit<ValueIn<N, S, T>>(reply)));
  }

  /**
   * Computes `count`, or the `distinct`, `sum`, `avg`, `min` or `max` of a field, as in `"sum(total)"`.
   * A list of statistics gives a list of values. With `groupBy`, the values are in `groups`.
   */
  async aggregate<V = Untyped>(
    scope: Scope<N>,
    statistic: string | readonly string[],
    options?: AggregateOptions,
  ): Promise<Aggregated<V>> {
    const [{ field, parseDecimal, ...rest }, signal] = withoutSignal(options);
    const statistics = names(statistic, "statistic");
    const asked = [text(scope, "scope"), statistics.join(","), optional(text, field, "field")];
    const args = [...asked, this.session.keywords("aggregate", rest)];
    const reply = await this.session.send("aggregate", args, signal);
    type Answer = Omit<Aggregated<V>, "groups"> & Partial<Aggregated<V>>;
    const done = parseJson(reply.text(), parseDecimal as ParseDecimal | undefined) as Answer;
    // The node gives a list only for several statistics.
    const isListOfOne = typeof statistic !== "string" && statistics.length === 1;
    const shaped = (given: V) => (isListOfOne ? ([given] as V) : given);
    return {
      value: done.groups ? done.value : shaped(done.value),
      groups: done.groups?.map(({ group, value }) => ({ group, value: shaped(value) })) ?? [],
      matched: done.matched,
      index: done.index,
      position: done.position,
    };
  }

  /** The index that a scan would use, if any, and how it would sort. */
  async explain(scope: Scope<N>, options?: PlanOptions): Promise<Plan> {
    return this.session.call("plan", [text(scope, "scope")], options);
  }

  /** A series' events from `since` up to but without `until`, newest first. */
  events<T = never, S extends Name<N> = Name<N>>(
    ns: S,
    series: string,
    options?: EventOptions,
  ): Scan<SeriesEvent<ValueIn<N, S, T>>> {
    const [{ limit, ...rest }, signal] = withoutSignal(options);
    const args = [text(ns, "ns"), text(series, "series"), this.session.keywords("events", rest)];
    const read = (reply: Reader) => {
      return { time: reply.int64(), id: reply.text(), item: new Item<ValueIn<N, S, T>>(reply) };
    };
    return scan(this.session, { method: "events", args, limit, signal, read });
  }

  /** Sets one item. A `Uint8Array` is stored as it is, and any other value as JSON. */
  async put<S extends Name<N>>(
    ns: S,
    id: string,
    value: N[S] | Uint8Array,
    options?: PutFields & WriteOptions,
  ): Promise<Receipt> {
    return this.#writeOne({ op: "put", ns, id, value }, options);
  }

  /** Merges JSON into an item, where `null` removes a field, and then adds to its numbers. */
  async patch<S extends Name<N>>(
    ns: S,
    id: string,
    merge: Merge<N[S]> | undefined,
    options?: PatchFields & WriteOptions,
  ): Promise<Receipt> {
    return this.#writeOne({ op: "patch", ns, id, merge }, options);
  }

  /** Deletes one item, or a range of a record's keys, or with `all` the whole record. */
  async delete(ns: Name<N>, id: string, options?: DeleteFields & WriteOptions): Promise<Receipt> {
    return this.#writeOne({ op: "delete", ns, id }, options);
  }

  /** Adds an event to a series. */
  async append<S extends Name<N>>(
    ns: S,
    series: string,
    value: N[S] | Uint8Array,
    options: AppendFields & WriteOptions,
  ): Promise<Receipt> {
    return this.#writeOne({ op: "append", ns, series, value }, options);
  }

  /** Applies operations in order and, unless they are `independent`, all or none. */
  async write(ops: Iterable<Op<N>>, options?: WriteOptions): Promise<Receipt> {
    const [rest, signal] = withoutSignal(options);
    type Answer = Omit<Receipt, "rejected"> & {
      rejected?: { index: number; kind: string; message: string }[];
    };
    const answer = await this.session.json<Answer>("write", this.#writeFields(ops, rest), signal);
    const rejected = (answer.rejected ?? []).map(({ index, kind, message }) => {
      return { index, error: errorOfKind(kind, message) };
    });
    return { ...answer, rejected };
  }

  /** Runs a plugin's function as one transaction; with `queue`, also on an offline edge. */
  async call<R = Untyped>(
    plugin: string,
    name: string,
    argument?: unknown,
    options?: CallOptions,
  ): Promise<CallResult<R>> {
    const [rest, signal] = withoutSignal(options);
    return this.session.json("call", this.#callFields(plugin, name, argument, rest), signal);
  }

  /** Has the core make a write later. `jitter` spreads the records of an independent one. */
  async delay(ops: Iterable<Op<N>>, options: DelayOptions): Promise<Scheduled> {
    const [{ requestId, independent, background, ...when }, signal] = withoutSignal(options);
    const write = this.#writeFields(ops, { requestId, independent, background });
    return this.#delay(["write", ...write], when, signal);
  }

  /** Has the core run a function later. */
  async delayCall(
    plugin: string,
    name: string,
    argument: unknown,
    options: DelayCallOptions,
  ): Promise<Scheduled> {
    const [{ requestId, ...when }, signal] = withoutSignal(options);
    const call = this.#callFields(plugin, name, argument, { requestId });
    return this.#delay(["call", ...call], when, signal);
  }

  /** The tasks that wait to run, soonest first, or those that have `failed`. */
  async delayed(options?: DelayedOptions): Promise<DelayedTask[]> {
    const { failed, limit, ...rest } = record(options ?? {}, "the options");
    const args = [boolean(failed ?? false, "failed"), optional(integer, limit, "limit")];
    return this.session.call("delayed", args, rest);
  }

  /** Cancels the parts of a task that have not run. Returns how many there were. */
  async cancelDelayed(id: string, options?: Abortable): Promise<number> {
    return this.session.call("cancel_delayed", [text(id, "id")], options);
  }

  /** Waits for an edge's first copy. One that has had it is ready at once, online or not. */
  async ready(options?: Abortable): Promise<void> {
    await this.session.call("ready", [], options);
  }

  /** Waits until an edge's queued writes are decided, and it has caught up. Returns its position. */
  async sync(options?: Abortable): Promise<string> {
    return this.session.call("sync", [], options);
  }

  /** The node's position, lag, outbox and any problem. */
  async status(options?: Abortable): Promise<Status> {
    return this.session.call("status", [], options);
  }

  /** The writes and calls that wait for the core, oldest first. */
  async outbox(options?: Abortable): Promise<OutboxEntry[]> {
    return this.session.call("outbox", [], options);
  }

  /** The entries that the core refused, each with its `cause`. */
  async rejected(options?: Abortable): Promise<OutboxEntry[]> {
    return this.session.call("rejected", [], options);
  }

  /** Queues one rejected entry again, or all of them. Returns how many. */
  async retryRejected(entry?: Integer, options?: Abortable): Promise<number> {
    return this.session.call("retry_rejected", [optional(integer, entry, "entry")], options);
  }

  /** Forgets one rejected entry, or all of them. Returns how many. */
  async discardRejected(entry?: Integer, options?: Abortable): Promise<number> {
    return this.session.call("discard_rejected", [optional(integer, entry, "entry")], options);
  }

  /** The newest position that this handle has seen, for another's `reading({ atLeast })`. */
  async position(): Promise<string | undefined> {
    return (await this.session.json<string | null>("position", [])) ?? undefined;
  }

  /** Whether this handle runs the edge just now, and so reads without a round trip. */
  async isEmbedded(): Promise<boolean> {
    return this.session.json("is_embedded", []);
  }

  /** A view of this handle whose requests, retries included, get this long each. */
  withTimeout(timeout: Duration): Db<N> {
    const { backend, kinds, reading } = this.session;
    return new Db(new Session(backend, kinds, duration(timeout, "timeout"), reading));
  }

  /** A view of this handle whose reads are this fresh. */
  reading(freshness: Freshness): Db<N> {
    const given = typeof freshness === "string" ? { level: freshness } : record(freshness, "freshness");
    const reading = this.session.keywords("reading", given);
    if (reading.length !== 1) throw new InvalidError("give one of a level, atLeast and maxStale");
    const { backend, kinds, timeout } = this.session;
    return new Db(new Session(backend, kinds, timeout, reading));
  }

  /** Calls the token callback now, and has the node go by the new token's claims. */
  async renewToken(options?: Abortable): Promise<void> {
    await this.session.call("renew_token", [], options);
  }

  /** Closes the handle, and wipes an edge. While writes are pending it fails, unless forced. */
  async signOut(options?: SignOutOptions): Promise<void> {
    const { wipe, force, ...rest } = record(options ?? {}, "the options");
    refuseUnknown(rest);
    const args = [boolean(wipe ?? true, "wipe"), boolean(force ?? false, "force")];
    await this.session.send("sign_out", args);
    await this.close();
  }

  /** Ends the connection, or stops the edge. Its views, watches and live queries end with it. */
  close(): Promise<void> {
    return this.session.backend.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** @internal As for an item. */
  get [Symbol.toStringTag](): string {
    return "Db";
  }

  #paging<T>(scope: string, options: unknown): Paging<Item<T>> {
    const [{ limit, ...rest }, signal] = withoutSignal(options);
    const args = [text(scope, "scope"), this.session.keywords("scan", rest)];
    return { method: "page", args, limit, signal, read: (reply) => new Item(reply) };
  }

  /** Divides the options between the write and its one operation. */
  #writeOne(op: Given, options: unknown): Promise<Receipt> {
    const [fields, forWrite]: [Record<string, unknown>, Record<string, unknown>] = [{ ...op }, {}];
    for (const [name, given] of Object.entries(record(options ?? {}, "the options"))) {
      if (name in op) refuseUnknown({ [name]: given });
      const isForWrite = name === "signal" || name in this.session.kinds.write!;
      (isForWrite ? forWrite : fields)[name] = given;
    }
    return this.write([fields as Op<N>], forWrite);
  }

  #writeFields(ops: unknown, options: Given): Field[] {
    const operations = list(ops, "ops").map((op) => operation(this.session.kinds, op));
    return [operations, this.session.keywords("write", options)];
  }

  #callFields(plugin: string, name: string, argument: unknown, options: Given): Field[] {
    const keywords = this.session.keywords("call", options);
    return [text(plugin, "plugin"), text(name, "the function"), value(argument ?? null), keywords];
  }

  async #delay(task: Field[], when: Given, signal: AbortSignal | undefined): Promise<Scheduled> {
    const args = [...task, this.session.keywords("delay", when)];
    const { id, due } = await this.session.json<Scheduled>("delay", args, signal);
    return { id, due };
  }
}
