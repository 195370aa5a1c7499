//! Flags that several commands share. Those that HTTP and Python also take are declared in
//! [`foreshore_json::options`].

use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use foreshore::units::{TimeUnit, parse_duration, parse_time};
use foreshore::{Db, Result, Scope, Scopes, Timestamp};
use foreshore_json::options::Freshness;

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
    pub timestamp_unit: Option<TimeUnit>,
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
pub struct FreshnessFlags {
    #[command(flatten)]
    options: Freshness,
}

impl FreshnessFlags {
    pub fn apply(&self, db: Db) -> Db {
        match self.options.level() {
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
