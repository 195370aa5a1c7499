// Keeps a tab connected to the one worker that runs a store's edge.
//
// Every tab queues for the store's Web Lock, and whoever holds it is the *owner*, and runs the worker.
// The browser frees the lock when that tab closes or crashes. A frozen tab would keep it, and its worker
// would keep the store's file, so a tab gives up both, and its place in the queue, just before it freezes.

import { EdgeWorker, isFarewell } from "./edge-worker.js";
import { onNetworkHint, whileActive } from "./lifecycle.js";
import { withLock } from "./lock.js";
import {
  type Farewell,
  type FromWorker,
  type InLobby,
  nameOf,
  type Port,
  RELEASE,
  type Start,
  type ToWorker,
} from "./messages.js";

/** The pause before a tab runs the edge again doubles between these, until a run outlasts the longer. */
const SHORTEST_PAUSE_MS = 50;
const LONGEST_PAUSE_MS = 5000;

/** The user of a tab's connections. Each `connected` is followed by one `disconnected`. */
export interface Client {
  start(): Start;
  connected(port: Port<ToWorker>, isOwner: boolean): void;
  receive(message: Exclude<FromWorker, Farewell>): void;
  disconnected(farewell: Farewell): void;
}

export class Tab {
  readonly #client: Client;
  readonly #closed = new AbortController();
  /** Loaded ahead, so that a takeover is quick and needs no network. */
  #spare: EdgeWorker | undefined;
  #running: EdgeWorker | undefined;
  /** Ends the link to another tab's worker. */
  #unlink: ((farewell?: Farewell) => void) | undefined;
  /** Resolves once the lock is no longer held or asked for. */
  #turn: Promise<unknown> | undefined;

  constructor(client: Client, worker: EdgeWorker) {
    this.#client = client;
    this.#spare = worker;
  }

  /** Shares a store's edge with the other tabs. */
  share(store: string): void {
    whileActive(this.#closed.signal, (active) => {
      const lobby = new BroadcastChannel(nameOf(store));
      lobby.onmessage = ({ data }: MessageEvent<InLobby>) => {
        if (data.kind === "started" && !this.#running) this.#link(lobby);
      };
      active.addEventListener("abort", () => {
        this.#unlink?.();
        lobby.close();
      });
      void this.#repeat(active, () => {
        if (!this.#unlink) this.#link(lobby);
        return withLock(nameOf(store), active, (stolen) => this.#run(store, AbortSignal.any([active, stolen])));
      });
    });
  }

  /** Runs a client that has no store, for this tab alone. */
  runAlone(): void {
    const { signal } = this.#closed;
    void this.#repeat(signal, () => this.#run(undefined, signal));
  }

  /** With `isGentle`, an owner first lets its edge close. */
  async close(isGentle: boolean): Promise<void> {
    if (isGentle) {
      this.#running?.postMessage({ kind: "stop" });
      await this.#running?.farewell;
    }
    this.#closed.abort();
    this.#spare?.terminate();
    await this.#turn;
  }

  async #repeat(active: AbortSignal, takeTurn: () => Promise<void>): Promise<void> {
    for (let pause = SHORTEST_PAUSE_MS; !active.aborted; pause = Math.min(2 * pause, LONGEST_PAUSE_MS)) {
      const began = performance.now();
      await (this.#turn = (async () => {
        this.#spare ??= new EdgeWorker();
        await takeTurn();
      })().catch((error: unknown) => {
        if (active.aborted) return;
        const message = `the browser refuses this page a lock or a worker: ${String(error)}`;
        this.#client.disconnected({ kind: "ended", failure: ["invalid", message] });
      }));
      if (performance.now() - began > LONGEST_PAUSE_MS) pause = SHORTEST_PAUSE_MS;
      await new Promise((resume) => setTimeout(resume, pause));
    }
  }

  async #run(store: string | undefined, active: AbortSignal): Promise<void> {
    if (active.aborted) return;
    this.#unlink?.();
    const worker = (this.#running = this.#spare ?? new EdgeWorker());
    this.#spare = undefined;
    const run = new AbortController();
    active.addEventListener("abort", () => worker.terminate(), { signal: run.signal });
    onNetworkHint(run.signal, () => worker.postMessage({ kind: "resumed" }));
    worker.onMessage = (message) => this.#client.receive(message);
    worker.postMessage({ kind: "start", store, ...this.#client.start() });
    this.#client.connected(worker, true);
    const farewell = await worker.farewell;
    run.abort();
    this.#running = undefined;
    this.#client.disconnected(farewell);
  }

  /** Says hello to whichever worker is listening. If none is, the next one says that it has started. */
  #link(lobby: BroadcastChannel): void {
    this.#unlink?.();
    const link = `${lobby.name}/${crypto.randomUUID()}`;
    const channel = new BroadcastChannel(link);
    const { promise: unlinked, resolve: release } = Promise.withResolvers<void>();
    const unlink = (this.#unlink = (farewell = { kind: "stopped" }) => {
      this.#unlink = undefined;
      channel.close();
      release();
      this.#client.disconnected(farewell);
    });
    channel.onmessage = ({ data }: MessageEvent<FromWorker>) => {
      if (isFarewell(data)) unlink(data);
      else this.#client.receive(data);
    };
    this.#client.connected(channel, false);
    const hello = () => {
      const { seen } = this.#client.start();
      if (this.#unlink === unlink) lobby.postMessage({ kind: "hello", link, release: RELEASE, seen } satisfies InLobby);
      return unlinked;
    };
    // A page that is refused this lock is refused the store's too, and that is reported.
    navigator.locks.request(link, hello).catch(() => {});
  }
}
