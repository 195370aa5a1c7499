//! Events. A series is a record of a timestamp namespace, and an event is an item of it.
//!
//! The item's key is the event's time and id, as in `2026-03-01T12:00:00.000000Z/login-7`, and its
//! timestamp is that time. So events sort by time, and the merge rule makes a repeat harmless.

use std::ops::Range;

use bytes::Bytes;

use crate::{Error, Item, Op, Put, Query, Result, Timestamp, Write};

/// The years 0 to 9998, which have four digits and so sort as text.
const TIMES: Range<i64> = -62_167_219_200_000_000..253_370_764_800_000_000;
const TIME_LEN: usize = "2026-03-01T12:00:00.000000Z".len();

/// The keys of the events at `time` start with this.
fn time_key(time: Timestamp) -> String {
    let time = jiff::Timestamp::from_microsecond(time.as_micros().clamp(TIMES.start, TIMES.end));
    format!("{:.6}", time.expect("it is within the calendar"))
}

/// The keys of all events before `time`.
#[doc(hidden)]
pub fn event_keys_before(time: Timestamp) -> Range<Bytes> {
    time_key(Timestamp::MIN).into()..time_key(time).into()
}

/// Adds an event to a series. It is an operation of a [`Write`], like the put that it stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Append(Put);

impl Append {
    /// The `time` and the `id` together name the event, so a repeat must have the same of both.
    pub fn new(
        ns: impl Into<String>,
        series: impl Into<String>,
        (time, id): (Timestamp, &str),
        value: impl Into<Bytes>,
    ) -> Result<Self> {
        if !TIMES.contains(&time.as_micros()) {
            return Err(Error::invalid(format!(
                "an event's time is in the years 0 to 9998, and {time} is not; times are microseconds"
            )));
        }
        Ok(Self(Put::new(ns, series, value).key(time_key(time) + "/" + id).timestamp(time)))
    }
}

impl From<Append> for Op {
    fn from(append: Append) -> Self {
        append.0.into()
    }
}

impl From<Append> for Write {
    fn from(append: Append) -> Self {
        append.0.into()
    }
}

/// A range of time in a series. The default is unbounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interval {
    /// Inclusive.
    pub since: Option<Timestamp>,
    /// Exclusive.
    pub until: Option<Timestamp>,
}

impl Query {
    /// The events of a series in an interval, newest first. Filters, limits and pages work on it
    /// as on any query, and [`SeriesEvent::of`] reads its items.
    pub fn events(ns: impl Into<String>, series: impl Into<String>, interval: Interval) -> Self {
        Self::record(ns, series).during(interval).reverse()
    }

    /// In each record, only the events of an interval. It narrows any range of keys given before.
    pub fn during(self, interval: Interval) -> Self {
        let since = Bytes::from(time_key(interval.since.unwrap_or(Timestamp::MIN)));
        let until = Bytes::from(time_key(interval.until.unwrap_or(Timestamp::MAX)));
        let to = self.to.into_iter().chain([until]).min();
        Self { from: self.from.max(since), to, events_only: true, ..self }
    }
}

/// An event, as it is read back.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SeriesEvent {
    /// When it happened.
    pub time: Timestamp,
    /// The id that it was appended with.
    pub id: String,
    /// The item that holds it, whose `id` is the series and whose `value` is the event's.
    pub item: Item,
}

impl SeriesEvent {
    /// None for an item that is not an event.
    pub fn of(item: Item) -> Option<Self> {
        let (time, id) = event_name(&item.key)?;
        Some(Self { time, id: id.into(), item })
    }
}

/// The time and id in the key of an event.
#[doc(hidden)]
pub fn event_name(key: &[u8]) -> Option<(Timestamp, &str)> {
    let (time, rest) = str::from_utf8(key).ok()?.split_at_checked(TIME_LEN)?;
    let time = Timestamp::from_micros(time.parse::<jiff::Timestamp>().ok()?.as_microsecond());
    Some((time, rest.strip_prefix('/')?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(micros: i64, id: &str) -> Result<Bytes> {
        Append::new("n", "s", (Timestamp::from_micros(micros), id), "1").map(|it| it.0.key)
    }

    #[test]
    fn keys_sort_by_time_and_read_back() {
        let times = [TIMES.start, -1_000_001, -1, 0, 1, 10, 1_000_000, TIMES.end - 1];
        let keys = times.map(|time| key(time, "é/z").unwrap());
        assert!(keys.is_sorted_by(|a, b| a < b));
        assert_eq!(keys[4], "1970-01-01T00:00:00.000001Z/é/z");
        for (time, key) in times.into_iter().zip(keys) {
            let before = |micros| event_keys_before(Timestamp::from_micros(micros)).contains(&key);
            assert_eq!([before(time), before(time + 1), before(i64::MAX)], [false, true, true]);
            let event = SeriesEvent::of(Item { key, ..Item::default() }).unwrap();
            assert_eq!((event.time.as_micros(), &*event.id), (time, "é/z"));
        }
        assert!(key(TIMES.start - 1, "").is_err() && key(TIMES.end, "").is_err());
    }
}
