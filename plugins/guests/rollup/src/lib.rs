//! Folds old numbers into their count, sum, minimum and maximum for each interval.
//!
//! An item belongs to the interval of its timestamp. One that arrives after its interval has been
//! folded is added to the summary. Items that hold no number are left alone.

mod config;
mod summary;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::{Occupied, Vacant};

use foreshore_plugin::{Entry, Record, Result, Timestamp};
use serde_json::{Number, Value};

use self::config::Config;
use self::summary::Summary;

const SUMMARY_PREFIX: &str = "rollup/";

/// How many items, or bytes of them, are collected before they are summarised.
const BATCH_ITEMS: usize = 128;
const BATCH_BYTES: u64 = 256 << 10;
/// How many intervals one call folds, which bounds its memory. The next call goes on.
const INTERVALS: usize = 100_000;

fn rollup(record: &Record, config: Config) -> Result<()> {
    let horizon = record.horizon().ok_or(
        "a timestamp namespace can be rolled up only below its horizon; \
         give it one with `ns alter NS --purge-after DURATION`",
    )?;
    // A summary depends on nothing but the items that go into it.
    record.tolerate_puts();
    let (now, interval) = (record.time(), &config.interval);
    let wait = config.after.0.max(now.saturating_sub(horizon));
    let mut folding =
        Folding { record, config: &config, totals: BTreeMap::new(), batch: Batch::default() };
    for item in record.items().filter(|item| !item.key.starts_with(SUMMARY_PREFIX.as_bytes())) {
        let Some(number) = number_in(&item, config.field.as_deref()) else { continue };
        let start = interval.start_of(item.timestamp);
        match start.saturating_add(interval.micros).saturating_add(wait) {
            ripe if ripe > now => record.look_again_at(ripe),
            _ => folding.add(start, item, number)?,
        }
    }
    folding.hand_over()
}

fn number_in(item: &Entry, field: Option<&str>) -> Option<Number> {
    let value: Value = serde_json::from_slice(item.value.as_ref()?).ok()?;
    let mut path = field.into_iter().flat_map(|field| field.split('.'));
    path.try_fold(&value, Value::get)?.as_number().cloned()
}

struct Folding<'a> {
    record: &'a Record,
    config: &'a Config,
    /// By the start of the interval. Kept for the whole call, since reads do not show decisions.
    totals: BTreeMap<Timestamp, Summary>,
    batch: Batch,
}

/// The items that are in the totals and still in the record.
#[derive(Default)]
struct Batch {
    keys: BTreeMap<Timestamp, Vec<Vec<u8>>>,
    items: usize,
    bytes: u64,
}

impl Folding<'_> {
    fn add(&mut self, start: Timestamp, item: Entry, number: Number) -> Result<()> {
        let (record, is_full) = (self.record, self.totals.len() >= INTERVALS);
        let mut summary = Summary::of(number);
        match self.totals.entry(start) {
            Occupied(mut total) => total.get_mut().add(summary)?,
            Vacant(_) if is_full => {
                record.look_again_at(record.time());
                return Ok(());
            }
            Vacant(place) => {
                if let Some(earlier) = record.get(self.config.interval.key(start)) {
                    // Only if someone has written or deleted the summary lately.
                    if let Some(early) = record.horizon().filter(|it| *it <= earlier.timestamp) {
                        record
                            .look_again_at(record.time().saturating_add(earlier.timestamp - early));
                        return Ok(());
                    }
                    summary.add(earlier.json()?)?;
                }
                place.insert(summary);
            }
        }
        let batch = &mut self.batch;
        (batch.items, batch.bytes) =
            (batch.items + 1, batch.bytes + item.key.len() as u64 + item.size);
        batch.keys.entry(start).or_default().push(item.key);
        if batch.items < BATCH_ITEMS && batch.bytes < BATCH_BYTES {
            Ok(())
        } else {
            self.hand_over()
        }
    }

    fn hand_over(&mut self) -> Result<()> {
        for (start, keys) in std::mem::take(&mut self.batch).keys {
            let total = serde_json::to_vec(&self.totals[&start])?;
            self.record.summarise(&keys, self.config.interval.key(start), total);
        }
        Ok(())
    }
}

foreshore_plugin::policy!(rollup);

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Timestamp = 3_600_000_000;
    const HOURLY: &str = r#"{"interval":"1h","after":"1d"}"#;

    fn record(items: &[(&str, &str, Timestamp)], now: Timestamp) -> Record {
        let add = |record: Record, &(key, value, at)| record.with_item(key, value, at);
        items.iter().fold(Record::in_memory([]).with_time(now), add)
    }

    fn rolled(record: &Record, config: &str) -> Vec<String> {
        rollup(record, serde_json::from_str(config).unwrap()).unwrap();
        record.compacted()
    }

    #[test]
    fn whole_old_intervals_are_folded_and_the_next_is_waited_for() {
        let items = [
            ("a", "-2", -1),
            ("b", "4", 0),
            ("c", "0.5", HOUR - 1),
            ("d", "7", HOUR),
            ("e", "{}", 0),
        ];
        let record = record(&items, 26 * HOUR - 1);
        assert_eq!(
            rolled(&record, HOURLY),
            [
                "d=7",
                "e={}",
                r#"rollup/1h/1969-12-31T23:00:00Z={"count":1,"sum":-2,"min":-2,"max":-2}"#,
                r#"rollup/1h/1970-01-01T00:00:00Z={"count":2,"sum":4.5,"min":0.5,"max":4}"#,
            ]
        );
        assert_eq!(record.next_look(), Some(26 * HOUR));
    }

    #[test]
    fn a_straggler_joins_its_summary_and_large_integers_stay_exact() {
        let key = "rollup/1h/1970-01-01T00:00:00Z";
        let earlier =
            r#"{"count":1,"sum":9007199254740992,"min":9007199254740992,"max":9007199254740992}"#;
        let record =
            record(&[(key, earlier, 0), ("z", r#"{"a":{"n":9007199254740993}}"#, 1)], 2 * HOUR);
        let total =
            r#"{"count":2,"sum":18014398509481985,"min":9007199254740992,"max":9007199254740993}"#;
        let config = r#"{"interval":"1h","after":"0s","field":"a.n"}"#;
        assert_eq!(rolled(&record, config), [format!("{key}={total}")]);
    }

    #[test]
    fn nothing_above_the_horizon_is_folded() {
        let record = record(&[("a", "1", 0)], 100 * HOUR).with_horizon(Some(HOUR - 1));
        assert_eq!(rolled(&record, HOURLY), ["a=1"]);
        assert_eq!(record.next_look(), Some(100 * HOUR + 1));
        let error = rollup(&record.with_horizon(None), serde_json::from_str(HOURLY).unwrap());
        assert!(error.unwrap_err().to_string().contains("--purge-after"));
    }

    #[test]
    fn an_interval_must_have_one_length_above_zero() {
        for interval in ["0s", "-1h", "1mo", "60", "hourly"] {
            let config = HOURLY.replace("1h", interval);
            assert!(serde_json::from_str::<Config>(&config).is_err(), "{interval}");
        }
    }
}
