// The boundary between the API and whatever runs Foreshore's Rust code: a native module in Node.js,
// or a worker in a browser. Requests and replies are plain data, so they survive structured cloning.

/** Text, bytes, nothing, or a list of fields. */
export type Field = string | Uint8Array | undefined | readonly Field[];

/** Named options, as sdk/bindings/src/keywords.rs reads them. */
export type Keywords = readonly (readonly [name: string, value: string | Uint8Array])[];

export interface Request {
  /** Its name in sdk/bindings, or in the backend's own code for opening a database. */
  readonly method: string;
  readonly args: readonly Field[];
  readonly timeout?: string | undefined;
  readonly reading?: Keywords | undefined;
  /** Nobody waits for it, so it must not keep the program running. */
  readonly background?: boolean;
}

/** One connection to the Rust code. It has at most one database. */
export interface Backend {
  /**
   * Starts requests in the order of the calls, and copies each before it returns. The reply's bytes
   * must never change. A failed request has a reply too, unless it could not reach the Rust code, and
   * then the promise rejects. If the signal aborts, the request is cancelled and the promise rejects
   * with its reason.
   */
  request(request: Request, signal?: AbortSignal): Uint8Array | Promise<Uint8Array>;

  /** Closes the database. It may be called again, and later requests must still be answered. */
  close(): Promise<void>;
}
