// What wasm-bindgen makes of sdk/js/wasm, which describes each of these. A promise that rejects does so
// with a `Failure`.

export default function load(): Promise<unknown>;

export function initialise(onPanic: (message: string) => void): void;
export function noteResumed(): void;
export function wipe(store: string, force: boolean): Promise<void>;

export class Connection {
  constructor();
  open(request: Uint8Array, storeId: string | undefined): Promise<Database>;
  attach(database: Database, isOwner: boolean): void;
  start(
    number: number,
    request: Uint8Array,
    created?: number,
    nonce?: bigint,
    isRepeat?: boolean,
  ): Uint8Array | Promise<Uint8Array | undefined>;
  cancel(number: number): void;
  free(): void;
}

export class Database {
  storeId(): string | undefined;
  now(): number | undefined;
  seen(): string | undefined;
  saw(position: string): void;
  hasStopped(): boolean;
  fault(): Promise<string>;
  close(): Promise<void>;
}
