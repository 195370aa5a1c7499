//! Every limit on what a request may hold. `docs/reference/limits.md` lists the same numbers.

use std::time::Duration;

pub use crate::scope::SYSTEM_MARK;
use crate::{Error, Result};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// An upper bound that can name itself in an error.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// What is bounded, as an error names it.
    pub what: &'static str,
    /// What `max` counts.
    pub unit: &'static str,
    /// The most that is allowed.
    pub max: usize,
}

impl Limit {
    /// Refuses a size over the limit, as invalid.
    pub fn check(&self, size: usize) -> Result<()> {
        if size <= self.max { Ok(()) } else { Err(self.exceeded()) }
    }

    /// The error for a size over the limit.
    pub fn exceeded(&self) -> Error {
        let Self { what, unit, max } = self;
        Error::invalid(format!("{what} is over the limit of {max} {unit}"))
    }
}

macro_rules! limits {
    ($($(#[$doc:meta])* $name:ident = ($what:expr, $max:expr, $unit:expr);)*) => {
        $(#[doc = concat!("The ", $what, ", in ", $unit, ".\n")] $(#[$doc])* pub const $name: Limit = Limit { what: $what, unit: $unit, max: $max };)*
        /// Every limit that refuses a request.
        pub const ALL: &[Limit] = &[$($name),*];
    };
}

limits! {
    NAME = ("name", 64, "bytes");
    ID = ("record id", 4 * KIB, "bytes");
    KEY = ("item key", 4 * KIB, "bytes");
    VALUE = ("value", 256 * MIB, "bytes");
    /// Larger values travel, and are stored, in chunks of this size.
    CHUNK = ("value sent in one piece", MIB, "bytes");
    /// A merge patch, and a value before and after it is patched.
    PATCHED = ("patch or patched value", CHUNK.max, "bytes");
    ADDITIONS = ("list of additions in a patch", 1_000, "additions");
    VECTOR = ("vector", 16_384, "dimensions");
    JSON_DEPTH = ("JSON nesting depth", 100, "levels");
    BATCH_OPS = ("batch", 10_000, "operations");
    /// Values sent in chunks do not count.
    BATCH_BYTES = ("batch size", 8 * MIB, "bytes");
    /// Keeps a commit within one message of a feed, however many tombstones it splits.
    COMMIT = ("all that one write changes", 24 * MIB, "bytes");
    REQUEST = ("request", 12 * MIB, "bytes");
    KEYS = ("list of keys in a read", 10_000, "keys");
    FILTER = ("filter", 64 * KIB, "bytes");
    FILTER_DEPTH = ("filter nesting depth", 32, "levels");
    FIELD = ("path of a field", KIB, "bytes");
    ORDER = ("list of fields in an order or an index", 8, "fields");
    SELECT = ("list of selected fields", 100, "fields");
    TEXT_FIELDS = ("list of fields in a text index", 16, "fields");
    REQUEST_ID = ("request id", 256, "bytes");
    SCOPES = ("list of scopes", 1_000, "entries");
    /// For reading, and again for writing.
    FILTERED_SCOPES = ("list of scopes with filters", 256, "entries");
    /// An edge that comes to serve more asks for every member instead.
    SERVED = ("list of members to serve", 20_000, "names");
    CALL_BYTES = ("function argument or result", MIB, "bytes");
    PLUGIN = ("plugin", 64 * MIB, "bytes");
    PLUGIN_CONFIG = ("plugin config", 64 * KIB, "bytes");
    SCHEMA = ("schema", 64 * KIB, "bytes");
    SUBSCHEMAS = ("list of a schema's parts", 2_000, "subschemas");
    SCHEMA_VALUE = ("value under a schema", 8 * MIB, "bytes");
    SCHEMA_MEMORY = ("memory for a value that a schema checks", 32 * MIB, "bytes");
    SCHEMA_STEPS = ("work of checking a value against a schema", 4_000_000, "steps");
    /// Their keys, with [`ENVELOPE`] for each.
    VALIDATOR_READS = ("list of what validators read for one write", 4 * MIB, "bytes");
    INDEXES = ("list of indexes on a namespace", 16, "indexes");
    /// Their JSON, with [`ENVELOPE`] for each.
    DISTINCT = ("list of distinct values", 4 * MIB, "bytes");
    STATISTICS = ("list of statistics", 32, "statistics");
    GROUP_BY = ("list of terms to group by", 16, "terms");
    /// Their values and what their statistics keep, with [`ENVELOPE`] for each term and statistic.
    GROUPS = ("memory for the groups of an aggregate", 24 * MIB, "bytes");
    /// It applies to an item that is grouped by a list, or through one.
    GROUPED_VALUES = ("list of values that one item adds to groups", 100_000, "values");
    LIVE_ITEMS = ("result of a live query", 10_000, "items");
    /// Their ids, keys, values, vectors and sort keys, with [`ENVELOPE`] for each.
    LIVE_BYTES = ("size of a live query's result", 8 * MIB, "bytes");
    /// The newest, and those that it has replaced and that still work.
    TOKENS = ("list of a member's tokens", 8, "tokens");
    SINKS = ("list of sinks", 64, "sinks");
    URL = ("URL", 4 * KIB, "bytes");
    ISSUERS = ("list of issuers", 16, "issuers");
    /// It applies to a discovery document too.
    JWKS = ("JWKS", MIB, "bytes");
    ISSUER_KEYS = ("list of an issuer's keys", 32, "keys");
    REVOKED_USERS = ("list of an issuer's revoked users", 10_000, "subjects");
    JWT = ("user's token", 12 * KIB, "bytes");
    SUBJECT = ("user's subject", 255, "bytes");
    /// The number of queries, times `k`.
    HITS = ("search", 10_000, "hits");
    EFFORT = ("search effort", 10_000, "candidates");
    /// Standbys included.
    CORES = ("cluster", 9, "cores");
    RELAY_HOPS = ("chain of relays", 32, "hops");
}

/// A page ends with the item that takes it past this many bytes.
pub const PAGE_BYTES: usize = 256 * KIB;
/// The most bytes of a sort key in a page token, which has to fit in a URL.
pub const TOKEN_KEY_BYTES: usize = 1 << 10;
/// How much of the values that it replaces one commit keeps for watchers.
pub const PREVIOUS_BYTES: usize = 8 * MIB;
/// How long a node keeps a view for a reader that has stopped.
pub const VIEW_IDLE: Duration = Duration::from_secs(30);
/// How long a node keeps one view for any request.
pub const VIEW_AGE: Duration = Duration::from_hours(1);
/// How much of the replaced items a node recovers from its log, for a reader that has lost its view.
pub const REWOUND_BYTES: usize = 8 * MIB;
/// After this long, the changes of a write that have yet to be validated are refused.
pub const VALIDATION_TIME: Duration = Duration::from_secs(5);
/// How many of an item's words a text index reads.
pub const INDEXED_WORDS: usize = 1_000_000;
/// How many words of its text a keyword search uses.
pub const QUERY_WORDS: usize = 128;
/// What an item or operation weighs beyond its id, key, value and vector.
pub const ENVELOPE: usize = 96;

/// How long the outcome of a request with a generated id is kept.
pub const GENERATED_ID_WINDOW: Duration = Duration::from_mins(10);
/// How long the outcome of a request with the caller's own id is kept.
pub const NAMED_ID_WINDOW: Duration = Duration::from_hours(7 * 24);
/// The bytes of outcomes that are kept for the ids that one member generates in one minute.
pub const OUTCOME_BYTES_A_MINUTE: u64 = 512 << 20;
/// The bytes of outcomes that one member may add in a day with its own ids and its queued calls.
pub const OUTCOME_BYTES_A_DAY: u64 = 16 << 30;

/// Checks the name of a namespace, member or plugin.
pub fn check_name(kind: &str, name: &str) -> Result<()> {
    NAME.check(name.len()).map_err(|error| error.context(kind))?;
    let starts_well = name.starts_with(|c: char| c.is_alphanumeric() || c == '_');
    if starts_well && name.chars().all(|c| c.is_alphanumeric() || "_-.@".contains(c)) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{name:?} is not a {kind} name: use letters, digits and _, and after the first also - . @"
    )))
}
