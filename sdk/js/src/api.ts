// All that the package exports, in any runtime, but for the functions that open a database.

export type { Db } from "./db.js";
export {
  ConditionFailedError,
  DeniedError,
  type ErrorKind,
  ExpiredError,
  ForeshoreError,
  HistoryLostError,
  InternalError,
  InvalidError,
  NotFoundError,
  OutcomeUnknownError,
  PluginError,
  UnavailableError,
} from "./errors.js";
export type { Item } from "./item.js";
export { parseJson, stringifyJson } from "./json.js";
export type * from "./options.js";
export type { Scan } from "./pages.js";
export type * from "./reports.js";
export type * from "./results.js";
export type { Subscribing, Subscription } from "./subscription.js";
export type * from "./values.js";
