//! The options of reads, writes, calls and watches.

use std::time::Duration;

use bytes::Bytes;
#[cfg(feature = "flags")]
use clap::builder::{OsStringValueParser, TypedValueParser};
#[cfg(feature = "flags")]
use foreshore_model::units::parse_duration;
use foreshore_model::units::{TimeUnit, parse_time};
use foreshore_model::{
    Addition, Aggregate, Call, Condition, Delay, Delete, DeleteRange, Error, Expiry, Filter,
    FilterParams, GroupBy, Interval, Op, Order, PageToken, Patch, Position, Put, Query, ReadLevel,
    RequestId, Result, Scope, Search, Select, Start, Timestamp, Values, Vector, Version, Watch,
    Write,
};

use super::params::{Level, Time};

options! {
    pub struct Freshness {
        /// How fresh to read [default: latest on a core, local on an edge]
        #[arg(value_name = "LEVEL")]
        read: Option<Level>,
        /// Read nothing older than this position
        #[arg(value_name = "POSITION")]
        at_least: Option<Position> [not read],
        /// Read all that the core had committed this long ago
        #[arg(value_name = "DURATION", value_parser = parse_duration)]
        max_stale: Option<Duration> [not read, at_least],
    }

    pub struct GetOptions {
        /// The item's key within the record [default: the empty key]
        #[arg(value_parser = any_bytes())]
        key: Option<Bytes>,
    }

    /// Which items of a scope a scan or an aggregate reads.
    pub struct SelectOptions {
        /// Only the record with exactly this id
        #[arg(value_name = "ID")]
        record: Option<String>,
        /// Only whole ids from this one on
        #[arg(value_name = "ID")]
        from_id: Option<String>,
        /// Only whole ids before this one
        #[arg(value_name = "ID")]
        to_id: Option<String>,
        /// Only this key of each record; repeatable
        #[arg(value_parser = any_bytes())]
        key: Vec<Bytes>,
        /// In each record, only keys from this one on
        #[arg(value_name = "KEY", value_parser = any_bytes())]
        from: Option<Bytes>,
        /// In each record, only keys before this one
        #[arg(value_name = "KEY", value_parser = any_bytes())]
        to: Option<Bytes>,
        /// Only values that match, as in "country = 'FR' and price < 20"
        #[arg(value_name = "FILTER")]
        r#where: Option<String>,
        /// Values for the filter's :names, as a JSON object or NAME=TEXT
        #[arg(visible_alias = "param", value_name = "JSON|NAME=TEXT")]
        params: Vec<FilterParams>,
    }

    /// The order of a scan's items, and what it returns of each.
    pub struct OrderOptions {
        /// Sort by these fields, as in "category, price desc" [default: by id and key]
        #[arg(value_name = "FIELD [desc],...")]
        order_by: Option<Order>,
        /// Return only these fields of each value
        #[arg(value_name = "FIELD,...")]
        select: Option<Select>,
    }

    pub struct ScanOptions {
        /// Go from the last item to the first
        reverse: bool,
        /// Leave out values and vectors
        keys_only: bool,
    }

    pub struct PageOptions {
        /// Stop after this many items
        #[arg(value_name = "N")]
        limit: Option<u64>,
        /// Go on where the same read stopped
        #[arg(value_name = "TOKEN", allow_hyphen_values = true)]
        resume: Option<PageToken>,
    }

    pub struct AggregateOptions {
        /// Compute for each group, as in "shop, day(sold_at)" or "15m(@time)"
        #[arg(value_name = "FIELD,...")]
        group_by: Option<GroupBy>,
        /// The zone of the buckets, such as Europe/Paris or +05:30 [default: UTC]
        #[arg(value_name = "ZONE", allow_hyphen_values = true)]
        time_zone: Option<String>,
        /// Only events, from this time on
        #[arg(value_name = "TIME")]
        since: Option<Time>,
        /// Only events, before this time
        #[arg(value_name = "TIME")]
        until: Option<Time>,
    }

    pub struct EventOptions {
        /// Only events from this time on
        #[arg(value_name = "TIME", visible_alias = "from")]
        since: Option<Time>,
        /// Only events before this time
        #[arg(value_name = "TIME", visible_alias = "to")]
        until: Option<Time>,
        /// Only values that match
        #[arg(value_name = "FILTER")]
        r#where: Option<String>,
        /// Values for the filter's :names, as a JSON object or NAME=TEXT
        #[arg(visible_alias = "param", value_name = "JSON|NAME=TEXT")]
        params: Vec<FilterParams>,
        /// Go forwards in time
        oldest_first: bool,
    }

    pub struct SearchOptions {
        /// Words to find; a "quoted phrase" is required, and a final * makes a word a prefix
        #[arg(value_name = "WORDS", allow_hyphen_values = true)]
        text: Option<String>,
        /// Which index, if the namespace has several of a kind; for a hybrid search, NAME or NAME,NAME
        #[arg(value_name = "NAME")]
        index: Option<String>,
        /// How many items to find
        #[arg(value_name = "N", default_value = text_of(Search::DEFAULT_K))]
        k: Option<u32>,
        /// Only items whose values match
        #[arg(value_name = "FILTER")]
        r#where: Option<String>,
        /// Values for the filter's :names, as a JSON object or NAME=TEXT
        #[arg(visible_alias = "param", value_name = "JSON|NAME=TEXT")]
        params: Vec<FilterParams>,
        /// Measure every item, and so miss none
        exact: bool,
        /// How many candidates to keep; more is slower, and misses fewer
        #[arg(value_name = "N", default_value = text_of(Search::DEFAULT_EFFORT), conflicts_with = "exact")]
        effort: Option<u32>,
        /// Leave out values and vectors
        #[arg(visible_alias = "ids-only")]
        keys_only: bool,
    }

    pub struct WatchOptions {
        /// Start with the commit after this position [default: the next commit]
        #[arg(value_name = "POSITION")]
        from: Option<Position>,
        /// Start with every item that the scope holds now
        with_state: bool [not from],
        /// Also show what each put or delete replaced
        previous: bool,
        /// Leave out values and vectors
        keys_only: bool,
    }

    pub struct PutOptions {
        /// The item's key within the record [default: the empty key]
        #[arg(value_parser = any_bytes())]
        key: Option<Bytes>,
        /// When the source knew this, as RFC 3339 or microseconds; for timestamp namespaces
        #[arg(value_name = "TIME")]
        timestamp: Option<Time>,
        /// How long the item lives, or `none` [default: the namespace's TTL]
        #[arg(value_name = "DURATION")]
        ttl: Option<Expiry>,
        /// Only if the item has this version
        #[arg(value_name = "VERSION")]
        if_version: Option<Version>,
        /// Only if there is no such item
        if_absent: bool [not if_version],
    }

    pub struct PatchOptions {
        /// The item's key within the record [default: the empty key]
        #[arg(value_parser = any_bytes())]
        key: Option<Bytes>,
        /// Add to the number in a field, as in count=-1; repeatable
        #[arg(value_name = "FIELD=NUMBER")]
        add: Vec<String>,
        /// Only if the item has this version
        #[arg(value_name = "VERSION")]
        if_version: Option<Version>,
        /// Fail if there is no such item, instead of creating it
        if_exists: bool,
        /// On an edge: answer at once, online or not, and have the core apply it later
        queue: bool,
    }

    pub struct DeleteOptions {
        /// The item's key within the record [default: the empty key]
        #[arg(value_parser = any_bytes())]
        key: Option<Bytes> [not from, to, all],
        /// Delete the keys from this one on
        #[arg(value_name = "KEY", value_parser = any_bytes())]
        from: Option<Bytes>,
        /// Delete the keys before this one
        #[arg(value_name = "KEY", value_parser = any_bytes())]
        to: Option<Bytes>,
        /// Delete the whole record
        all: bool [not from, to],
        /// When the source knew this, as RFC 3339 or microseconds; for timestamp namespaces
        #[arg(value_name = "TIME")]
        timestamp: Option<Time>,
        /// Only if the item has this version
        #[arg(value_name = "VERSION")]
        if_version: Option<Version> [not from, to, all],
    }

    pub struct WriteOptions {
        /// Names the write, so that running it again takes no effect
        #[arg(value_name = "ID")]
        request_id: Option<String>,
        /// On an edge, wait for the core's decision instead of answering `queued`
        wait: bool,
    }

    // The next three are groups of their own, because not every surface offers them on every write.
    pub struct Buffered {
        /// Be answered before it is durable, and so lose it if the node crashes
        #[arg(conflicts_with_all = ["wait", "delay", "at", "jitter", "request_id"])]
        buffered: bool,
    }

    pub struct Background {
        /// Yield to other writes, and be marked as a backfill for watchers and sinks
        background: bool,
    }

    pub struct Independent {
        /// Decide each line by itself, instead of all or none; --jitter then spreads them
        independent: bool,
    }

    pub struct CallOptions {
        /// Names the call, so that running it again gives the first result and takes no effect
        #[arg(value_name = "ID")]
        request_id: Option<String>,
        /// On an edge: answer with a tentative result, online or not, and run it on the core later
        queue: bool,
    }

    pub struct DelayOptions {
        /// Have the core do it this much later
        #[arg(value_name = "DURATION", value_parser = parse_duration)]
        delay: Option<Duration>,
        /// Have the core do it at this time
        #[arg(value_name = "TIME")]
        at: Option<Time> [not delay],
        /// Add a random time up to this
        #[arg(value_name = "DURATION", value_parser = parse_duration)]
        jitter: Option<Duration>,
    }
}

impl Freshness {
    pub fn level(&self) -> Option<ReadLevel> {
        let named = self.read.map(|level| match level {
            Level::Local => ReadLevel::Local,
            Level::Latest => ReadLevel::Latest,
        });
        named.or(self.at_least.map(ReadLevel::AtLeast)).or(self.max_stale.map(ReadLevel::MaxStale))
    }
}

impl SelectOptions {
    pub fn query(self, scope: Scope) -> Result<Query> {
        let whole = match self.record {
            None => Query::scope(scope),
            Some(id) if scope.prefix().is_empty() => Query::record(scope.ns(), id),
            Some(_) => {
                return Err(Error::invalid("a record is a whole id, so name only the namespace"));
            }
        };
        let query = Query {
            from_id: self.from_id,
            to_id: self.to_id,
            keys: Some(self.key).filter(|keys| !keys.is_empty()),
            from: self.from.unwrap_or_default(),
            to: self.to,
            filter: Filter::from_options(self.r#where.as_deref(), &self.params)?,
            ..whole
        };
        query.validate().map(|()| query)
    }
}

impl OrderOptions {
    pub fn apply(self, query: Query) -> Query {
        Query { order_by: self.order_by, select: self.select, ..query }
    }
}

impl ScanOptions {
    pub fn apply(self, query: Query) -> Query {
        Query { reverse: self.reverse, keys_only: self.keys_only, ..query }
    }
}

impl PageOptions {
    pub fn apply(self, query: Query) -> Query {
        Query { limit: self.limit, resume: self.resume, ..query }
    }
}

impl AggregateOptions {
    pub fn apply(self, mut asked: Aggregate, unit: Option<TimeUnit>) -> Result<Aggregate> {
        let (since, until) = (resolve(self.since, unit)?, resolve(self.until, unit)?);
        if since.or(until).is_some() {
            asked.query = asked.query.during(Interval { since, until });
        }
        asked.group_by = self.group_by;
        // In a query string, the unescaped plus of an offset has become a space.
        asked.time_zone = self.time_zone.map(|zone| match zone.strip_prefix(' ') {
            Some(offset) => format!("+{offset}"),
            None => zone,
        });
        asked.validate().map(|()| asked)
    }
}

impl EventOptions {
    pub fn query(self, ns: &str, series: String, unit: Option<TimeUnit>) -> Result<Query> {
        let (since, until) = (resolve(self.since, unit)?, resolve(self.until, unit)?);
        let events = Query::events(ns, series, Interval { since, until });
        let filter = Filter::from_options(self.r#where.as_deref(), &self.params)?;
        Ok(Query { filter, reverse: !self.oldest_first, ..events })
    }
}

impl SearchOptions {
    pub fn search(self, scope: Scope, vectors: Vec<Vector>) -> Result<Search> {
        let mut search = Search::many(scope, vectors).k(self.k.unwrap_or(Search::DEFAULT_K));
        search.filter = Filter::from_options(self.r#where.as_deref(), &self.params)?;
        (search.text, search.index, search.effort) = (self.text, self.index, self.effort);
        (search.exact, search.keys_only) = (self.exact, self.keys_only);
        Ok(search)
    }
}

impl WatchOptions {
    /// `values` is which values the surface delivers, unless only keys are wanted.
    pub fn watch(self, scope: Scope, values: Values) -> Watch {
        let start =
            if self.with_state { Start::State } else { self.from.map_or(Start::Now, Start::After) };
        let values = if self.keys_only { Values::None } else { values };
        Watch { start, values, previous: self.previous, ..Watch::new(scope) }
    }
}

impl PutOptions {
    pub fn apply(self, put: Put, unit: Option<TimeUnit>) -> Result<Put> {
        let if_absent = self.if_absent.then_some(Condition::Absent);
        Ok(Put {
            key: self.key.unwrap_or_default(),
            timestamp: resolve(self.timestamp, unit)?,
            expiry: self.ttl,
            condition: self.if_version.map(Condition::Version).or(if_absent),
            ..put
        })
    }
}

impl PatchOptions {
    pub fn patch(self, ns: String, id: String, merge: Option<Bytes>) -> Result<Op> {
        let Self { key, add, if_version, if_exists, queue } = self;
        let add = add.iter().map(|text| text.parse()).collect::<Result<Vec<Addition>>>()?;
        let (key, condition) = (key.unwrap_or_default(), if_version.map(Condition::Version));
        let op = Op::from(Patch { ns, id, key, merge, add, condition, if_exists, queue });
        op.validate().map(|()| op)
    }
}

impl DeleteOptions {
    /// For options given as text, where an unset variable must not delete a whole record.
    pub fn refuse_empty_from(&self) -> Result<()> {
        if self.to.is_none() && self.from.as_ref().is_some_and(Bytes::is_empty) {
            return Err(Error::invalid("from is empty; to delete the whole record, give all"));
        }
        Ok(())
    }

    pub fn op(self, ns: String, id: String, unit: Option<TimeUnit>) -> Result<Op> {
        let Self { key, from, to, all, timestamp, if_version } = self;
        let (timestamp, condition) =
            (resolve(timestamp, unit)?, if_version.map(Condition::Version));
        Ok(if all || from.is_some() || to.is_some() {
            DeleteRange { ns, id, from: from.unwrap_or_default(), to, timestamp }.into()
        } else {
            Delete { ns, id, key: key.unwrap_or_default(), timestamp, condition }.into()
        })
    }
}

impl WriteOptions {
    pub fn apply(self, write: Write) -> Write {
        Write { request: self.request_id.map(RequestId::Named), wait: self.wait, ..write }
    }
}

impl Background {
    pub fn apply(self, write: Write) -> Write {
        if self.background { write.background() } else { write }
    }
}

impl CallOptions {
    pub fn apply(self, call: Call) -> Call {
        Call { request: self.request_id.map(RequestId::Named), queue: self.queue, ..call }
    }
}

impl DelayOptions {
    /// None if the work is to be done at once.
    pub fn delay(self, unit: Option<TimeUnit>) -> Result<Option<Delay>> {
        Ok(Delay::if_any(resolve(self.at, unit)?, self.delay, self.jitter))
    }
}

fn resolve(time: Option<Time>, unit: Option<TimeUnit>) -> Result<Option<Timestamp>> {
    let resolve = |time| match time {
        Time::Parsed(time) => Ok(time),
        Time::Text(text) => parse_time(&text, unit),
    };
    time.map(resolve).transpose()
}

/// A key is any bytes, text or not.
#[cfg(feature = "flags")]
fn any_bytes() -> impl TypedValueParser<Value = Bytes> {
    OsStringValueParser::new().map(|key| key.into_encoded_bytes().into())
}

/// clap takes a default only as static text. This runs a few times in a process.
#[cfg(feature = "flags")]
fn text_of(number: u32) -> &'static str {
    number.to_string().leak()
}
