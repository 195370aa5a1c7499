//! Flags that several commands share. Those that HTTP and Python also take are declared in
//! [`foreshore_json::options`].

use clap::Args;
use foreshore::units::{TimeUnit, parse_time};
use foreshore::{Db, Result, Timestamp};
use foreshore_json::options::Freshness;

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
