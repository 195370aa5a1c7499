//! The types that every part of Foreshore shares, and the rules that need no storage.
//!
//! A [`Namespace`] holds *records*, each named by an id. A record holds [`Item`]s, sorted by key. A
//! [`Write`] is a list of [`Op`]s, which the core decides and appends to its log as one *commit*. A
//! [`Position`] names a point in that log. An *edge* replicates the [`Scopes`] that it follows, and
//! every member is limited by its [`Grant`].
//!
//! A namespace's [`Mode`] says how writes are ordered: by the core, or by their timestamps, in
//! which case they can be made offline and merged in any order.
//!
//! The serde form of these types is the wire format and the catalog's stored format, so renaming a
//! field or a variant breaks compatibility. Nothing here reads a clock or draws a random number, and
//! the only I/O is finding a time zone that an aggregate names. The hidden modules are for
//! Foreshore's own crates, and are not part of its API.

#![warn(missing_docs)]

pub mod admin;
mod aggregate;
mod call;
pub mod catalog;
pub mod cluster;
#[doc(hidden)]
pub mod codec;
#[doc(hidden)]
pub mod commit;
mod delay;
mod error;
#[doc(hidden)]
pub mod feed;
mod field_check;
mod filter;
mod fleet;
mod grant;
mod index;
mod item;
#[doc(hidden)]
pub mod item_json;
#[doc(hidden)]
pub mod json;
#[doc(hidden)]
pub mod last_seen;
pub mod limits;
mod live;
#[doc(hidden)]
mod members;
#[doc(hidden)]
pub mod merge;
#[doc(hidden)]
pub mod msgpack;
mod namespace;
mod op;
mod order;
mod patch;
pub mod plugin;
mod position;
mod prefetch;
mod read;
mod restriction;
mod rows;
mod scope;
mod scope_codec;
mod search;
mod select;
mod series;
#[doc(hidden)]
pub mod session;
mod sink;
mod sort;
#[doc(hidden)]
pub mod sort_key;
#[doc(hidden)]
pub mod splice;
mod status;
#[doc(hidden)]
pub mod steps;
mod subscription;
mod template;
mod text_index;
mod time;
mod token;
pub mod units;
pub mod user;
mod validation;
pub mod verify;
mod watch;
mod write;

pub use aggregate::{Aggregate, Aggregated, Group, GroupBy, Measure, Statistic};
#[doc(hidden)]
pub use aggregate::{Aggregator, ItemHeader};
pub use call::{Call, CallOrigin, CallResult, QueuedCall};
pub use delay::{Delay, Delayed, DelayedId, DelayedPage, Scheduled, Task};
pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use field_check::{ItemSource, check_field, check_filter};
#[doc(hidden)]
pub use filter::{
    Equality, FilterParams, Lookup, MOST_RANGES, Mismatches, SCALAR_TERMS, SORTED, Span, UNINDEXED,
    term_len,
};
pub use filter::{FieldPath, Filter};
pub use fleet::{EdgeState, Fleet, MemberOrder, MemberPage, MemberQuery};
pub use grant::{Grant, Role, SharedGrant};
pub use index::{FieldIndex, Index, IndexStage, IndexStatus, Metric, VectorIndex};
pub use item::{Item, LargeValue, UploadId, Value, Vector};
#[doc(hidden)]
pub use live::LiveUpdate;
pub use live::{LiveChange, LiveResult};
pub use namespace::{Format, Mode, Namespace, Rule, Rules};
pub use op::{Condition, Delete, DeleteRange, Expiry, Op, Put};
pub use order::{Order, Plan, Sort, SortField};
pub use patch::{Addition, Patch};
pub use position::{Epoch, Position, Version};
#[doc(hidden)]
pub use prefetch::prefetch;
pub use read::{Get, Page, PageToken, Query, ReadLevel};
#[doc(hidden)]
pub use restriction::Restriction;
#[doc(hidden)]
pub use rows::Rows;
pub use rows::{FilteredScope, FilteredScopes};
pub use scope::{Scope, Scopes};
pub use search::{Found, Hit, Search};
pub use select::Select;
pub use series::{Append, Interval, SeriesEvent, event_keys_before, event_name};
pub use sink::{DeadLetter, NewSink, Sink, SinkStatus};
#[doc(hidden)]
pub use sort::sort_by;
pub use sort_key::SortKey;
#[doc(hidden)]
pub use status::FeedReport;
pub use status::{CopyStatus, Decided, MemberStatus, OutboxEntry, Report, Status, Transport};
pub use template::Claims;
pub use text_index::TextIndex;
#[doc(hidden)]
pub use text_index::TextReader;
pub use time::Timestamp;
pub use validation::{Schema, Violation, ViolationPage};
pub use watch::{Change, Changes, Event, Start, Values, Watch};
pub use write::{Outcome, Priority, Receipt, RequestId, Write};
