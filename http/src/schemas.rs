//! The shapes of JSON bodies and replies, for the OpenAPI description.
//!
//! Replies are not serialised from these types, because stored values are spliced in as text (see
//! `foreshore_json`). Instead, the tests check every reply that they get against them.

#![allow(dead_code, reason = "only the schemas of these types are used")]

use std::collections::HashMap;

use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

/// Fields before a `;` are always present, and an `Option` among them may be null. Fields after it
/// may be absent.
macro_rules! objects {
    ($($name:ident {
        $($(#[doc = $help:tt])? $field:ident: $type:ty),*
        $(; $($(#[doc = $optional_help:tt])? $optional:ident: $optional_type:ty),*)?
    })*) => {$(
        #[derive(Serialize, ToSchema)]
        pub(crate) struct $name {
            $($(#[doc = $help])? #[schema(required = true)] $field: $type,)*
            $($($(#[doc = $optional_help])? #[schema(required = false)] $optional: $optional_type,)*)?
        }
    )*};
}

macro_rules! words {
    ($($name:ident: $($word:ident)*;)*) => {$(
        #[derive(Serialize, ToSchema)]
        #[serde(rename_all = "snake_case")]
        enum $name { $($word),* }
    )*};
}

words! {
    ErrorKind: Invalid NotFound ConditionFailed Denied Expired Unavailable OutcomeUnknown HistoryLost Plugin Internal;
    Outcome: Applied Superseded Queued Buffered Rejected;
    CallOutcome: Applied Queued;
    DelayOutcome: Delayed;
    OperationKind: Put Patch Delete;
    Priority: Foreground Background;
    NodeRole: Core Edge;
    MemberRole: Client Edge Core Admin;
    TokenRole: Client;
    EdgeState: Level Behind Silent Unknown;
    CoreStanding: Leader Voter Joining Standby;
    Mode: Serial Timestamp;
    Format: Json Bytes;
    Sort: Index IndexPrefix TopK;
    IndexStage: Reading Building Ready Failed;
    PluginKind: Function Policy Metric;
    KeySource: Discovery Url Fixed;
    HealthStatus: Ok;
    ReadyStatus: Ready;
}

/// Any JSON
#[derive(Serialize, ToSchema)]
pub(crate) struct AnyJson(Value);

#[derive(Serialize, ToSchema)]
#[schema(value_type = Object)]
pub(crate) struct AnyObject(Value);

/// Microseconds since 1970, or RFC 3339
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Time {
    Micros(i64),
    Text(String),
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub(crate) enum Written {
    Now(Receipt),
    Later(Scheduled),
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub(crate) enum Called {
    Now(CallResult),
    Later(Scheduled),
}

objects! {
    Error { error: Cause }
    Cause { kind: ErrorKind, message: String }

    Item {
        id: String, timestamp: i64, version: String;
        key: String,
        /// In place of a key that is not text
        key_base64: String,
        /// The JSON itself, or in a namespace of bytes, text
        value: Value,
        /// In place of bytes that are not text
        value_base64: String,
        /// The exact text of JSON that had to be compacted
        value_text: String,
        expires_at: i64, vector: Vec<f32>,
        /// Queued on this edge
        pending: bool,
        /// The value is left out; /v1/values has it
        omitted: bool,
        /// In a search, if the item was found by its vector
        distance: f32,
        /// In a search with a text; more is better
        score: f32,
        /// In a get, where it was read
        position: String
    }
    ItemPage {
        items: Vec<Item>, next: Option<String>, position: String,
        /// The field index that served the filter or the order
        index: Option<String>;
        /// How the items were put in the order of `order_by`
        sort: Sort
    }
    SinkTarget { scope: String, url: String }
    QueryVector { ; vector: Vec<f32> }
    Hits {
        hits: Vec<Item>, position: String,
        /// The field index that served the filter
        field_index: Option<String>
    }
    Aggregated {
        value: Value, matched: u64, position: String,
        /// Always 0: a value of the wrong type is an error
        skipped: u64,
        /// The field index that served the filter
        index: Option<String>;
        /// With `group_by`, in ascending order. The `value` beside them is then null
        groups: Vec<AggregateGroup>
    }
    AggregateGroup {
        /// The value of each term of `group_by`
        group: Vec<Value>,
        /// For several statistics, a list
        value: Value
    }

    Event {
        series: String, id: String, time: i64;
        timestamp: i64, version: String, key: String, key_base64: String, value: Value,
        value_base64: String, value_text: String, expires_at: i64, vector: Vec<f32>, pending: bool,
        omitted: bool
    }
    EventPage { events: Vec<Event>, next: Option<String>, index: Option<String>, position: String }
    NewEvent { time: Time, id: String; value: Value, value_base64: String, value_text: String }
    NewEvents { events: Vec<NewEvent> }

    Batch { ops: Vec<Operation>; independent: bool, priority: Priority }
    Operation {
        ns: String, id: String;
        op: OperationKind, key: String, key_base64: String, value: Value, value_base64: String,
        value_text: String, vector: Vec<f32>, timestamp: Time, ttl: String, expires_at: Time,
        if_version: String, if_absent: bool, from: String, to: String, all: bool,
        /// For a patch: a JSON merge patch
        merge: Value,
        /// For a patch: the amount to add to each field
        add: AnyObject,
        if_exists: bool, queue: bool
    }
    Receipt {
        outcome: Outcome, outcomes: Vec<Outcome>, position: String;
        timestamp: i64, version: String, rejected: Vec<Rejection>,
        /// The outbox entry of a queued write
        entry: u64
    }
    Rejection { index: u64, kind: ErrorKind, message: String }
    CallResult { outcome: CallOutcome, position: String; result: Value, entry: u64 }

    Scheduled { outcome: DelayOutcome, id: String, due: i64, position: String }
    Delayed {
        id: String, due: i64, author: String, ops: Vec<AnyObject>;
        plugin: String, function: String, argument: Value, cause: String
    }
    DelayedPage { tasks: Vec<Delayed>, next: Option<String> }
    Cancelled { cancelled: u64 }

    Committed { position: String }
    Changed { name: String, position: String }
    SinkCreated { position: String, secret: String }
    Sink {
        name: String, scope: String, url: String, attempts: u32, dead_limit: u64, position: String,
        dead: u64, dead_bytes: u64, replaying: bool, gaps: u64, problem: Option<String>
    }
    Sinks { sinks: Vec<Sink> }
    DeadLetter { number: u64, id: String, time: i64, cause: String, body: AnyObject }
    DeadLetters { letters: Vec<DeadLetter> }

    Status {
        name: String, role: NodeRole, version: String, position: Option<String>, connected: bool,
        upstream: Option<String>, pending: u64, rejected: u64, copy: Option<CopyProgress>,
        disk: Option<Disk>, problem: Option<String>, fleet: Option<Fleet>,
        /// What carries an edge's connection to its upstream: udp or websocket
        transport: Option<String>,
        /// Null over HTTP; other clients say here what carries their own connection
        client_transport: Option<String>,
        /// Seconds
        lag: Option<f64>,
        /// Written as in a grant
        scopes: Vec<String>,
        /// What an edge holds besides: pairs of a scope and a filter
        filtered: Vec<Vec<String>>
    }
    Fleet {
        edges: u64, connected: u64, level: u64, behind: u64, silent: u64, unknown: u64,
        with_problem: u64, with_rejected: u64, pending: u64, rejected: u64,
        /// The greatest that is known, in seconds
        worst_lag: Option<f64>,
        /// How many edges have a lag that is not known
        unknown_lags: u64
    }
    CopyProgress { rows: u64, bytes: u64, expected_bytes: u64 }
    Disk { free: Option<u64>, parts: HashMap<String, u64>, namespaces: HashMap<String, u64> }
    Synced {
        position: String,
        /// How many rejected writes the edge holds
        rejected: u64
    }
    Namespace {
        name: String, mode: Mode, format: Format, ttl: Option<String>, policy: Option<String>,
        max_future: String, accept_window: Option<String>, purge_after: Option<String>,
        require_timestamp: bool, horizon: Option<i64>, retention: Option<String>,
        validator: Option<String>,
        /// A JSON Schema, or null
        schema: Value
    }
    Violation { id: String, cause: String; key: String, key_base64: String }
    ViolationPage { violations: Vec<Violation>, next: Option<String> }
    Namespaces { namespaces: Vec<Namespace> }
    Index {
        ns: String, name: String, stage: IndexStage, problem: Option<String>;
        dim: u32, metric: String, quantise: bool, items: u64, built: u64, unfit: u64, field: String,
        text: Vec<String>, language: String
    }
    Indexes { indexes: Vec<Index> }
    Plugin {
        name: String, kind: PluginKind, hash: String, functions: Vec<String>, read: Vec<String>,
        write: Vec<String>, as_owner: bool, config: Option<String>, deployed_at: i64,
        replaced: Vec<String>, calls: Option<u64>, errors: Option<u64>, seconds: Option<f64>
    }
    Plugins { plugins: Vec<Plugin> }
    Grant {
        read: Vec<String>, write: Vec<String>, call: Vec<String>;
        /// Pairs of a scope and a filter
        read_where: Vec<Vec<String>>,
        write_where: Vec<Vec<String>>
    }
    Member {
        name: String, role: MemberRole, grant: Grant, ephemeral: bool, last_seen: Option<i64>,
        version: Option<String>, upstream: Option<String>, upstream_name: Option<String>,
        pending: Option<u64>, rejected: Option<u64>, problem: Option<String>, connected: bool,
        state: Option<EdgeState>, shared_grant: Option<String>,
        /// It has a bearer token, and not a certificate
        bearer: bool,
        /// That token may change members, issuers and namespaces
        manages: bool,
        /// When its newest token expires
        expires_at: Option<i64>,
        /// Seconds
        lag: Option<f64>
    }
    Members { members: Vec<Member>, next: Option<String> }
    SharedGrant { name: String, grant: Grant, members: u64, tickets: u64 }
    SharedGrants { grants: Vec<SharedGrant> }
    Invitee { role: MemberRole }
    ClusterUrl { url: String }
    Ticket { ticket: String }
    Bearer { ; role: TokenRole }
    Token { token: String }
    Provider {
        /// Exactly the `iss` of its tokens
        issuer: String,
        /// What the `aud` of a token must be, or hold
        audience: String
    }
    Issuer {
        name: String, issuer: String, audience: String, source: KeySource, jwks_url: Option<String>,
        keys: Vec<IssuerKey>, grant: Grant, users: UserCounts, problem: Option<String>,
        /// The subjects that are shut out
        revoked: Vec<String>
    }
    IssuerKey { kid: Option<String>, alg: String }
    UserCounts { level: u64, behind: u64, pending: u64, rejected: u64 }
    Issuers { issuers: Vec<Issuer> }
    Core {
        name: String, address: String, standing: CoreStanding, position: Option<String>,
        version: Option<String>, problem: Option<String>
    }
    Cores { cores: Vec<Core> }
    OutboxEntry {
        entry: u64, author: String, queued_at: i64, ops: Vec<AnyObject>;
        plugin: String, function: String, argument: Value, cause: String
    }
    Outbox { entries: Vec<OutboxEntry> }
    Health { status: HealthStatus }
    Readiness { status: ReadyStatus }
}
