// The backend in a browser. It keeps each request until it is answered, and sends it again if another
// worker takes over. A write carries an id made here, so the edge knows the repeat for what it is.

import { onAbort } from "../abort.js";
import type { Backend, Request } from "../backend.js";
import {
  errorOfKind,
  InternalError,
  InvalidError,
  OutcomeUnknownError,
  UnavailableError,
} from "../errors.js";
import { encode } from "../wire.js";
import type { EdgeWorker } from "./edge-worker.js";
import type { Call, Farewell, FromWorker, Port, Start, ToWorker } from "./messages.js";
import { type Client, Tab } from "./tab.js";

const OPENING = new Set(["open", "sign_in"]);
const TAKES_ID = new Set(["write", "call", "delay"]);
/** These change something too, and a repeat could change more. */
const UNREPEATABLE = new Set(["retry_rejected", "discard_rejected", "cancel_delayed"]);

const SUCCEEDED = Uint8Array.of(0);
const SUBSCRIPTION_ENDED = Uint8Array.of(0, 0);

const TICK_MS = 250;
const DEFAULT_TIMEOUT_MS = 10_000;
const UNIT_MS: Record<string, number> = { ms: 1, s: 1e3, m: 6e4, h: 36e5, d: 864e5, w: 6048e5 };

interface Pending {
  readonly request: Request;
  readonly call: Call;
  readonly resolve: (reply: Uint8Array) => void;
  readonly reject: (error: unknown) => void;
  stopListening?: (() => void) | undefined;
  wasSent: boolean;
  /** It was under way when a worker failed, so it may be the cause. */
  isSuspect: boolean;
  /** For how long no worker has been there to time it out. */
  unattendedMs: number;
}

export class BrowserBackend implements Backend, Client {
  readonly #store: string | undefined;
  readonly #token: () => Promise<string>;
  readonly #tab: Tab;
  /** In the order of the calls. */
  readonly #pending = new Map<number, Pending>();
  #count = 0;

  #opening: Uint8Array = new Uint8Array();
  #hasOpened = false;
  #storeId: string | undefined;
  #seen: string | undefined;
  #clock: number | undefined;

  #port: Port<ToWorker> | undefined;
  #isOwner = false;
  #isWelcome = false;
  #hasHeard = false;
  #ticker: ReturnType<typeof setInterval> | undefined;
  /** Why the last worker stopped, until another is running. */
  #problem: string | undefined;

  /** Set once the handle is at an end. It is null if the application closed it. */
  #end: Error | null | undefined;
  #closed: Promise<void> | undefined;

  /** Without a store, it is a client of a remote node. */
  constructor(worker: EdgeWorker, store: string | undefined, token: () => Promise<string>) {
    this.#store = store;
    this.#token = token;
    this.#tab = new Tab(this, worker);
  }

  request(request: Request, signal?: AbortSignal): Promise<Uint8Array> {
    return new Promise((resolve, reject) => {
      const call: Call = [this.#count++, encode(request).slice()];
      const pending: Pending = { request, call, resolve, reject, wasSent: false, isSuspect: false, unattendedMs: 0 };
      if (this.#end !== undefined) return this.#answerAtEnd(pending);
      this.#pending.set(call[0], pending);
      pending.stopListening = signal && onAbort(signal, () => this.#fail(pending, signal.reason));
      this.#ticker ??= setInterval(() => this.#tick(), TICK_MS);
      if (this.#isWelcome) this.#send(pending);
      else if (OPENING.has(request.method)) this.#open(call[1]);
    });
  }

  close(): Promise<void> {
    return this.#finish(null);
  }

  start(): Start {
    return { request: this.#opening, storeId: this.#storeId, seen: this.#seen };
  }

  connected(port: Port<ToWorker>, isOwner: boolean): void {
    this.#port = port;
    this.#isOwner = isOwner;
  }

  receive(message: Exclude<FromWorker, Farewell>): void {
    this.#hasHeard = true;
    if (Array.isArray(message)) {
      const [number, reply, seen] = message;
      if (seen !== undefined) this.#seen = seen ?? undefined;
      this.#take(number)?.resolve(reply);
    } else if (message.kind === "welcome") {
      this.#welcome(message.storeId, message.clock);
    } else if (message.kind === "clock") {
      this.#clock = message.clock;
    } else if (message.kind === "token") {
      void this.#giveToken(message.number);
    }
  }

  disconnected(farewell: Farewell): void {
    const wasWelcome = this.#isWelcome;
    this.#port = undefined;
    this.#isWelcome = this.#isOwner = false;
    if (farewell.kind !== "stopped") {
      const [kind, message] = farewell.failure;
      const mayPass = farewell.kind === "failed" && this.#hasOpened && kind !== "denied" && kind !== "invalid";
      if (mayPass) this.#problem = message;
      else void this.#finish(errorOfKind(kind, message));
      return;
    }
    const { fault } = farewell;
    this.#problem = fault ?? this.#problem;
    if (!wasWelcome) return;
    for (const pending of this.#pending.values()) {
      if (!isRepeatable(pending) || (fault !== undefined && pending.isSuspect)) {
        this.#giveUp(pending, new InternalError(`the edge stopped: ${fault ?? "its tab has gone"}`));
      }
      pending.isSuspect ||= fault !== undefined;
    }
  }

  #open(request: Uint8Array): void {
    this.#opening = request;
    if (this.#store === undefined) this.#tab.runAlone();
    else this.#tab.share(this.#store);
  }

  #welcome(storeId: string | undefined, clock: number | undefined): void {
    // Its writes and entry numbers would mean nothing in another store.
    if (this.#hasOpened && storeId !== this.#storeId) {
      const message = "the edge's store has been replaced, after signing out or clearing; open it again";
      return void this.#finish(errorOfKind("denied", message));
    }
    this.#storeId = storeId;
    this.#clock = clock;
    this.#problem = undefined;
    this.#hasOpened = this.#isWelcome = true;
    for (const pending of this.#pending.values()) {
      if (OPENING.has(pending.request.method)) this.#answer(pending, SUCCEEDED);
      else this.#send(pending);
    }
  }

  #send(pending: Pending): void {
    if (this.#clock !== undefined && TAKES_ID.has(pending.request.method)) {
      const nonce = crypto.getRandomValues(new BigUint64Array(1))[0]!;
      pending.call[2] ??= [(Date.now() + this.#clock) * 1000, nonce];
      pending.call[3] = pending.wasSent;
    }
    pending.wasSent = true;
    this.#port?.postMessage(pending.call);
  }

  async #giveToken(number: number): Promise<void> {
    const port = this.#port;
    const answer = await this.#token().then(
      (token) => ({ token }),
      (error: unknown) => ({ problem: error instanceof Error ? error.message : String(error) }),
    );
    if (port === this.#port) port?.postMessage({ kind: "token", number, ...answer });
  }

  /**
   * A worker times out its own requests. This does it for those that have none, or whose worker has been
   * suspended without notice. It counts ticks, so that time in which this tab was asleep does not count.
   */
  #tick(): void {
    const isAttended = this.#isOwner || this.#hasHeard;
    if (!isAttended) this.#port?.postMessage({ kind: "ping" });
    this.#hasHeard = false;
    let isNeeded = false;
    for (const pending of this.#pending.values()) {
      const { method, timeout } = pending.request;
      // A subscription waits for as long as it takes.
      if (method === "next") continue;
      isNeeded = true;
      const isServed = isAttended && (this.#isWelcome || !this.#hasOpened);
      pending.unattendedMs = isServed ? 0 : pending.unattendedMs + TICK_MS;
      // The ping has a tick in which to be answered.
      if (pending.unattendedMs > TICK_MS && pending.unattendedMs >= milliseconds(timeout)) {
        const cause = this.#problem ?? "the tab that runs it does not answer";
        this.#giveUp(pending, new UnavailableError(`the edge is not running: ${cause}`));
      }
    }
    if (isNeeded) return;
    clearInterval(this.#ticker);
    this.#ticker = undefined;
  }

  #take(number: number): Pending | undefined {
    const pending = this.#pending.get(number);
    this.#pending.delete(number);
    pending?.stopListening?.();
    return pending;
  }

  #answer({ call: [number], resolve }: Pending, reply: Uint8Array): void {
    this.#take(number);
    resolve(reply);
  }

  #fail({ call: [number], reject }: Pending, error: unknown): void {
    this.#take(number);
    if (this.#isWelcome) this.#port?.postMessage({ kind: "cancel", number });
    reject(error);
  }

  /** A change that a worker has been sent may have been made. */
  #giveUp(pending: Pending, error: Error): void {
    const { method } = pending.request;
    if (method === "unsubscribe") return this.#answer(pending, SUCCEEDED);
    const isInDoubt = pending.wasSent && (TAKES_ID.has(method) || UNREPEATABLE.has(method));
    this.#fail(pending, isInDoubt ? new OutcomeUnknownError(error.message) : error);
  }

  #finish(end: Error | null): Promise<void> {
    if (this.#end !== undefined) return Promise.resolve(this.#closed);
    this.#end = end;
    for (const pending of this.#pending.values()) this.#answerAtEnd(pending);
    return (this.#closed = this.#tab.close(this.#isWelcome));
  }

  #answerAtEnd(pending: Pending): void {
    if (pending.request.method === "next" && !this.#end) this.#answer(pending, SUBSCRIPTION_ENDED);
    else this.#giveUp(pending, this.#end ?? new InvalidError("the handle has been closed"));
  }
}

function isRepeatable({ request: { method }, call }: Pending): boolean {
  return TAKES_ID.has(method) ? call[2] !== undefined : !UNREPEATABLE.has(method);
}

/** Only the worker checks a duration, so this reads what it can. */
function milliseconds(duration = ""): number {
  let total = 0;
  for (const [, amount, unit] of duration.matchAll(/([\d.]+) *(ms|[smhdw])/g)) {
    total += Number(amount) * UNIT_MS[unit!]!;
  }
  return total || DEFAULT_TIMEOUT_MS;
}
