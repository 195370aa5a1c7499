//! Flags, and kinds of value, that several commands share.

use std::time::Duration;

use bytes::Bytes;
use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use foreshore::units::{TimeUnit, parse_duration, parse_time};
use foreshore::{Db, Position, ReadLevel, Result, Scope, Scopes, Timestamp};

/// A key is any bytes, text or not.
pub fn key() -> impl TypedValueParser<Value = Bytes> {
    OsStringValueParser::new().map(|key| key.into_encoded_bytes().into())
}

/// One of two values, each by its name.
pub fn either<T>(names: [&'static str; 2], values: [T; 2]) -> impl TypedValueParser<Value = T>
where
    T: Copy + Send + Sync + 'static,
{
    PossibleValuesParser::new(names).map(move |name| values[usize::from(name == names[1])])
}

/// A duration, or `none` for no bound.
#[derive(Clone, Copy)]
pub struct Bound(pub Option<Duration>);

impl std::str::FromStr for Bound {
    type Err = foreshore::Error;

    fn from_str(text: &str) -> Result<Self> {
        (text != "none").then(|| parse_duration(text)).transpose().map(Self)
    }
}

#[derive(Args, Default)]
pub struct UnitFlag {
    /// What a time given as a number counts [default: us]
    #[arg(long, value_name = "s|ms|us|ns")]
    timestamp_unit: Option<TimeUnit>,
}

impl UnitFlag {
    pub fn time(&self, text: Option<&str>) -> Result<Option<Timestamp>> {
        text.map(|text| self.read(text)).transpose()
    }

    pub fn read(&self, text: &str) -> Result<Timestamp> {
        parse_time(text, self.timestamp_unit)
    }
}

#[derive(Args)]
#[group(multiple = false)]
pub struct FreshnessFlags {
    /// How fresh to read [default: latest on a core, local on an edge]
    #[arg(long, value_name = "LEVEL")]
    read: Option<Level>,
    /// Read nothing older than this position
    #[arg(long, value_name = "POSITION")]
    at_least: Option<Position>,
    /// Read all that the core had committed this long ago
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_stale: Option<Duration>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Level {
    Local,
    Latest,
}

impl FreshnessFlags {
    pub fn apply(&self, db: Db) -> Db {
        let named = self.read.map(|level| match level {
            Level::Local => ReadLevel::Local,
            Level::Latest => ReadLevel::Latest,
        });
        let bounded =
            self.at_least.map(ReadLevel::AtLeast).or(self.max_stale.map(ReadLevel::MaxStale));
        match named.or(bounded) {
            Some(level) => db.with_read_level(level),
            None => db,
        }
    }
}

#[derive(Args)]
pub struct AccessFlags {
    /// May read NS; NS/ID, which is that record and all under ID/; 'NS/PREFIX*'; or '*' for every
    /// namespace; repeatable
    #[arg(long, value_name = "SCOPE")]
    read: Vec<Scope>,
    /// May write this scope, which does not imply reading it; repeatable
    #[arg(long, value_name = "SCOPE")]
    write: Vec<Scope>,
}

impl AccessFlags {
    /// What may be read and what may be written.
    pub fn into_scopes(self) -> (Scopes, Scopes) {
        (self.read.into(), self.write.into())
    }
}
