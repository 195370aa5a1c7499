// The worker's side: it runs the module, and serves its own tab and any other that says hello.

import type { Request } from "../backend.js";
import { serveTokens } from "../opening.js";
import { encode, Reader } from "../wire.js";
import {
  type Call,
  type Failure,
  type Farewell,
  type FromOwner,
  type FromWorker,
  type InLobby,
  nameOf,
  type Port,
  RELEASE,
  type Start,
  type ToWorker,
} from "./messages.js";
import load, { Connection, type Database, initialise, noteResumed, wipe } from "./module/foreshore.js";
import { askInTurn } from "./token-sources.js";

/** How often the edge's clock is compared with the one that tabs were given, and how far it may be off. */
const CLOCK_MS = 1000;

/** How long a busy tab may take to hear that its user has signed out. */
const DISMISSAL_MS = 1000;

const SIGN_OUT = "sign_out";

type Reply = ReturnType<Connection["start"]>;

/** One tab. */
interface Guest {
  readonly port: Port<FromWorker>;
  readonly seen: string | undefined;
  connection?: Connection | undefined;
  /** Resolves when a tab other than the owner has ended its link. */
  gone?: Promise<void>;
  readonly tokenRequests: Map<number, PromiseWithResolvers<string>>;
}

export class Host {
  readonly #loaded = load().then(() => initialise((message) => this.crash(message)));
  readonly #owner: Guest;
  readonly #guests = new Set<Guest>();
  /** The tab that made the latest request, which is asked for a token first. */
  #latest: Guest;
  #database: Database | undefined;
  #lobby: BroadcastChannel | undefined;
  #clock: number | undefined;
  #lastToken: string | undefined;
  #tokenRequests = 0;
  #signingOut: Promise<void> | undefined;
  #isStopping = false;
  #hasEnded = false;

  constructor(owner: Port<FromWorker>) {
    this.#owner = this.#latest = { port: owner, seen: undefined, tokenRequests: new Map() };
    // It is reported to whoever needs the module.
    this.#loaded.catch(() => {});
  }

  /** A message from the worker's own tab. */
  receive(message: ToWorker | FromOwner): void {
    if (Array.isArray(message)) this.#call(this.#owner, message);
    else if (message.kind === "start") this.#attempt(this.#start(message.store, message));
    else if (message.kind === "wipe") this.#attempt(this.#wipe(message.store, message.force));
    else if (message.kind === "stop") void this.#stop({ kind: "stopped" });
    else this.#handle(this.#owner, message);
  }

  /** Ends at once, and runs no more of the module. */
  crash(cause: string): void {
    if (this.#hasEnded) return;
    const fault = `a bug in Foreshore, or a lack of memory: ${cause}`;
    console.error(`The edge has stopped on ${fault}`);
    this.#end(this.#database ? { kind: "stopped", fault } : { kind: "failed", failure: ["internal", fault] });
  }

  #attempt(work: Promise<void>): void {
    work.catch((thrown: unknown) => {
      if (Array.isArray(thrown)) this.#end({ kind: "failed", failure: thrown as Failure });
      else this.crash(String(thrown));
    });
  }

  #module(): Promise<void> {
    return this.#loaded.catch((error: unknown) => {
      // eslint-disable-next-line @typescript-eslint/only-throw-error -- as the module does
      throw ["unavailable", `the WebAssembly module did not load: ${String(error)}`] satisfies Failure;
    });
  }

  async #wipe(store: string, force: boolean): Promise<void> {
    await this.#module();
    await wipe(store, force);
    this.#end({ kind: "stopped" });
  }

  async #start(store: string | undefined, { request, storeId, seen }: Start): Promise<void> {
    this.#guests.add(this.#owner);
    if (store !== undefined) this.#listen(store);
    await this.#module();
    const opener = new Connection();
    const opening = opener.open(request, storeId);
    // None of these requests is ever cancelled, so they can all have one number.
    const backend = { request: async (it: Request) => (await opener.start(0, encode(it)))! };
    void serveTokens(backend, () => this.#askForToken());
    const database = (this.#database = await opening);
    if (seen !== undefined) database.saw(seen);
    this.#checkClock();
    setInterval(() => this.#checkClock(), CLOCK_MS);
    for (const guest of this.#guests) this.#welcome(guest, database);
    const fault = await database.fault();
    console.error(`The edge has stopped: ${fault}`);
    await this.#stop({ kind: "stopped", fault });
  }

  #listen(store: string): void {
    this.#lobby = new BroadcastChannel(nameOf(store));
    this.#lobby.onmessage = ({ data }: MessageEvent<InLobby>) => {
      if (data.kind === "hello") this.#admit(data);
    };
    this.#lobby.postMessage({ kind: "started" } satisfies InLobby);
  }

  #admit({ link, release, seen }: InLobby & { kind: "hello" }): void {
    const port = new BroadcastChannel(link);
    if (release !== RELEASE) {
      const message = `another tab runs this edge with Foreshore ${RELEASE}, and this has ${release}; reload both`;
      port.postMessage({ kind: "ended", failure: ["invalid", message] } satisfies Farewell);
      return port.close();
    }
    const guest: Guest = { port, seen, tokenRequests: new Map() };
    this.#guests.add(guest);
    port.onmessage = ({ data }: MessageEvent<ToWorker>) => this.#handle(guest, data);
    // The lock is granted when the tab has gone, however it went.
    guest.gone = navigator.locks.request(link, () => {
      port.close();
      this.#guests.delete(guest);
      guest.connection?.free();
      guest.connection = undefined;
      for (const { reject } of guest.tokenRequests.values()) reject("its tab has closed");
    });
    if (this.#database) this.#welcome(guest, this.#database);
  }

  #welcome(guest: Guest, database: Database): void {
    if (guest.seen !== undefined) database.saw(guest.seen);
    guest.connection = new Connection();
    guest.connection.attach(database, guest === this.#owner);
    guest.port.postMessage({ kind: "welcome", storeId: database.storeId(), clock: this.#clock });
  }

  #handle(guest: Guest, message: ToWorker): void {
    if (Array.isArray(message)) {
      this.#call(guest, message);
    } else if (message.kind === "cancel") {
      guest.connection?.cancel(message.number);
    } else if (message.kind === "ping") {
      this.#tell(guest, { kind: "pong" });
    } else if (message.kind === "resumed") {
      if (this.#database) noteResumed();
    } else {
      const asked = guest.tokenRequests.get(message.number);
      guest.tokenRequests.delete(message.number);
      if (message.token === undefined) asked?.reject(message.problem);
      else asked?.resolve(message.token);
    }
  }

  #call(guest: Guest, [number, request, id, isRepeat]: Call): void {
    if (this.#isStopping || !guest.connection) return;
    this.#latest = guest;
    const reply = guest.connection.start(number, request, id?.[0], id?.[1], isRepeat);
    if (isSignOut(request)) this.#signingOut = this.#finishSignOut(guest, number, reply);
    else if (reply instanceof Uint8Array && !this.#signingOut) guest.port.postMessage([number, reply]);
    else void this.#answerLater(guest, number, reply);
  }

  async #answerLater(guest: Guest, number: number, reply: Reply): Promise<void> {
    const bytes = await reply;
    // Otherwise a tab would be told only that the edge is stopping, and not why.
    while (this.#signingOut) await this.#signingOut;
    // The requests of an edge that has failed are repeated at the next.
    if (!bytes || this.#isStopping || this.#database!.hasStopped()) return;
    this.#tell(guest, [number, bytes, this.#database!.seen() ?? null]);
  }

  /** Signing out ends every tab's handle. If it stops the edge and then fails, the edge starts again. */
  async #finishSignOut(guest: Guest, number: number, reply: Reply): Promise<void> {
    const bytes = await reply;
    const answer = () => bytes && this.#tell(guest, [number, bytes]);
    if (bytes?.[0] === 0) {
      await this.#stop({ kind: "ended", failure: ["denied", "the user has signed out"] }, answer);
    } else {
      answer();
      if (this.#database!.hasStopped()) await this.#stop({ kind: "stopped" });
    }
    this.#signingOut = undefined;
  }

  #tell(guest: Guest, message: FromWorker): void {
    if (this.#guests.has(guest)) guest.port.postMessage(message);
  }

  async #askForToken(): Promise<string> {
    const guests = [...new Set([this.#latest, ...this.#guests])];
    const sources = guests.map((guest) => () => {
      const [number, asked] = [this.#tokenRequests++, Promise.withResolvers<string>()];
      if (this.#guests.has(guest)) guest.tokenRequests.set(number, asked);
      else asked.reject("its tab has closed");
      this.#tell(guest, { kind: "token", number });
      return asked.promise;
    });
    return (this.#lastToken = await askInTurn(sources, this.#lastToken));
  }

  #checkClock(): void {
    const now = this.#database?.now();
    if (now === undefined) return;
    const clock = Math.round(now - Date.now());
    if (this.#clock !== undefined && Math.abs(clock - this.#clock) < CLOCK_MS) return;
    this.#clock = clock;
    for (const guest of this.#guests) this.#tell(guest, { kind: "clock", clock });
  }

  /** From here on nothing is answered, so each tab repeats at the next worker what it has not heard of. */
  async #stop(farewell: Farewell, whenClosed?: () => void): Promise<void> {
    if (this.#isStopping) return;
    this.#isStopping = true;
    this.#lobby?.close();
    await this.#database?.close();
    whenClosed?.();
    if (farewell.kind === "ended") await this.#dismissOthers(farewell);
    this.#end(farewell);
  }

  /** The store's lock can overtake a message, and a tab that got it first would start the edge again. */
  async #dismissOthers(farewell: Farewell): Promise<void> {
    const others = [...this.#guests].filter((guest) => guest !== this.#owner);
    for (const guest of others) this.#tell(guest, farewell);
    const tooLate = new Promise((resolve) => setTimeout(resolve, DISMISSAL_MS));
    await Promise.race([Promise.all(others.map((guest) => guest.gone!)), tooLate]);
  }

  /** The owner is told last, since it then terminates the worker. */
  #end(farewell: Farewell): void {
    if (this.#hasEnded) return;
    this.#hasEnded = this.#isStopping = true;
    // Another tab may succeed in starting, with its own options.
    const toOthers: Farewell = farewell.kind === "failed" ? { kind: "stopped" } : farewell;
    for (const guest of this.#guests) if (guest !== this.#owner) this.#tell(guest, toOthers);
    this.#owner.port.postMessage(farewell);
    close();
  }
}

/** A request starts with its method. The length alone rules out a get. */
function isSignOut(request: Uint8Array): boolean {
  return request[0] === SIGN_OUT.length && new Reader(request, 0).text() === SIGN_OUT;
}
