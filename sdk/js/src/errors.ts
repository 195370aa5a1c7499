// One class for each kind of error, grouped by what the caller should do about it.

export type ErrorKind =
  | "invalid"
  | "not_found"
  | "condition_failed"
  | "denied"
  | "expired"
  | "unavailable"
  | "outcome_unknown"
  | "history_lost"
  | "plugin"
  | "internal";

/** Any failure of Foreshore's. `kind` is its name in JSON and on the wire. */
export abstract class ForeshoreError extends Error {
  abstract readonly kind: ErrorKind;
}

/** The request is malformed or past a limit. Correct it. */
export class InvalidError extends ForeshoreError {
  override readonly name = "InvalidError";
  readonly kind = "invalid";
}

/** The namespace, index, plugin or function does not exist. */
export class NotFoundError extends ForeshoreError {
  override readonly name = "NotFoundError";
  readonly kind = "not_found";
}

/** A condition did not hold, or the name is taken. Nothing was written. */
export class ConditionFailedError extends ForeshoreError {
  override readonly name = "ConditionFailedError";
  readonly kind = "condition_failed";
}

/** The caller is unknown, or the request is outside its grant. */
export class DeniedError extends ForeshoreError {
  override readonly name = "DeniedError";
  readonly kind = "denied";
}

/** The token has expired, or its key was withdrawn. Nothing was written; get a fresh one. */
export class ExpiredError extends ForeshoreError {
  override readonly name = "ExpiredError";
  readonly kind = "expired";
}

/** The node could not serve the request in time. Nothing was written; try again. */
export class UnavailableError extends ForeshoreError {
  override readonly name = "UnavailableError";
  readonly kind = "unavailable";
}

/** The write may have taken effect. Repeat it with the same `requestId`, or read. */
export class OutcomeUnknownError extends ForeshoreError {
  override readonly name = "OutcomeUnknownError";
  readonly kind = "outcome_unknown";
}

/** The position has left the log, or the core's history. Start from the current state. */
export class HistoryLostError extends ForeshoreError {
  override readonly name = "HistoryLostError";
  readonly kind = "history_lost";
}

/** A plugin returned an error, trapped or passed a limit. Nothing was written. */
export class PluginError extends ForeshoreError {
  override readonly name = "PluginError";
  readonly kind = "plugin";
}

/** A disk or an invariant failed. */
export class InternalError extends ForeshoreError {
  override readonly name = "InternalError";
  readonly kind = "internal";
}

const BY_KIND: Record<ErrorKind, new (message: string) => ForeshoreError> = {
  invalid: InvalidError,
  not_found: NotFoundError,
  condition_failed: ConditionFailedError,
  denied: DeniedError,
  expired: ExpiredError,
  unavailable: UnavailableError,
  outcome_unknown: OutcomeUnknownError,
  history_lost: HistoryLostError,
  plugin: PluginError,
  internal: InternalError,
};

export function errorOfKind(kind: string, message: string): ForeshoreError {
  const known = Object.hasOwn(BY_KIND, kind) ? (kind as ErrorKind) : "internal";
  return new BY_KIND[known](message);
}
