//! Buckets of time, on the clock and the calendar of a zone.
//!
//! Times here are microseconds since 1970. An *instant* counts them in UTC, and a *local* time as
//! the zone's clock shows them. A bucket of whole days is known by the local time at which it
//! starts, so a day is a date however many hours it has. Any other is known by the instant at which
//! it starts, so an hour that the clock repeats is two buckets.

use std::ops::Range;

use jiff::SignedDuration;
use jiff::civil::{self, DateTime};
use jiff::fmt::temporal::{DateTimeParser, Pieces};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};

use crate::filter::Field;
use crate::units::{TimeUnit, parse_duration, parse_time};
use crate::{Error, Result};

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;
const WEEK: i64 = 7 * DAY;
const LONGEST: i64 = 3_660 * DAY;
const EPOCH: DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);
const FIRST_MONDAY: i64 = 4 * DAY;
/// The years 0 to 9999.
const CALENDAR: Range<i64> = -62_167_219_200 * SECOND..253_402_300_800 * SECOND;
/// The years 1973 to 5138. A number outside them is more likely to be in another unit.
const LIKELY_MICROS: Range<i128> = 10_i128.pow(14)..10_i128.pow(17);

const NOT_A_TIME: &str =
    "a time is written as in 2026-03-01T12:00:00Z or 2026-03-01, or is a number";
const NO_UNIT: &str = "give the unit of such numbers, s, ms, us or ns, as in `day(sold_at, ms)`";
const OUT_OF_RANGE: &str = "that is no time in the years 0 to 9999; check its unit";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Bucket {
    span: Span,
    /// What a time that is a number counts.
    unit: Option<TimeUnit>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Span {
    Micros(i64),
    Months(i8),
}

#[derive(Clone, Copy)]
enum Time {
    Instant(i64),
    Local(i64),
}

/// Finds a zone by its offset, or by its name in the system's database.
pub(super) fn find_zone(name: &str) -> Result<TimeZone> {
    let zone = match name {
        "UTC" => Ok(TimeZone::UTC),
        // Only for these, since it would take `UTC+2` for a POSIX rule: two hours behind UTC.
        _ if name.starts_with(['+', '-']) => DateTimeParser::new().parse_time_zone(name),
        _ => TimeZone::get(name),
    };
    zone.ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
        Error::invalid(format!(
            "the node knows no time zone {name:?}; use an offset like +05:30, or a name like \
             Europe/Paris, for which its system needs the tzdata package"
        ))
    })
}

impl Bucket {
    pub fn new(span: &str, unit: Option<TimeUnit>) -> Result<Self> {
        let span = match span {
            "minute" => Span::Micros(60 * SECOND),
            "hour" => Span::Micros(3_600 * SECOND),
            "day" => Span::Micros(DAY),
            "week" => Span::Micros(WEEK),
            "month" => Span::Months(1),
            "quarter" => Span::Months(3),
            "year" => Span::Months(12),
            length => Span::Micros(parse_length(length).ok_or_else(|| {
                Error::invalid(
                    "a bucket is a minute, hour, day, week, month, quarter or year, or a length \
                     such as 15m, from 1us to 3660d",
                )
            })?),
        };
        Ok(Self { span, unit })
    }

    /// The start of the bucket that a field's time is in, or else advice. None if the field is null
    /// or blank.
    pub fn start(self, field: &Field, zone: &TimeZone) -> Result<Option<i64>, &'static str> {
        let time = match field {
            Field::Null => return Ok(None),
            Field::Text(text) if text.trim().is_empty() => return Ok(None),
            Field::Text(text) => parse_text(text.trim()).ok_or(NOT_A_TIME)?,
            number => Time::Instant(self.read_number(number)?),
        };
        let local = || match time {
            Time::Instant(instant) => instant + offset_at(zone, instant),
            Time::Local(local) => local,
        };
        Ok(Some(match self.span {
            Span::Months(months) => {
                let date = to_civil(local()).date();
                let first = civil::date(date.year(), (date.month() - 1) / months * months + 1, 1);
                from_civil(first.into())
            }
            Span::Micros(length) if length % DAY == 0 => round_down(local(), length),
            Span::Micros(length) => {
                let instant = match time {
                    Time::Instant(instant) => instant,
                    Time::Local(local) => first_instant_at(zone, local),
                };
                let offset = offset_at(zone, instant);
                let start = round_down(instant + offset, length);
                let has_clock_changed = offset_at(zone, start - offset) != offset;
                if has_clock_changed { first_instant_at(zone, start) } else { start - offset }
            }
        }))
    }

    fn read_number(self, field: &Field) -> Result<i64, &'static str> {
        let micros = match (field, self.unit) {
            (Field::Integer(count), None) if LIKELY_MICROS.contains(count) => Some(*count as i64),
            (Field::Integer(_) | Field::Decimal(..), None) => return Err(NO_UNIT),
            (Field::Integer(count), Some(unit)) => {
                i64::try_from(*count).ok().and_then(|count| match unit {
                    TimeUnit::Seconds => count.checked_mul(SECOND),
                    TimeUnit::Millis => count.checked_mul(1_000),
                    TimeUnit::Micros => Some(count),
                    TimeUnit::Nanos => Some(count.div_euclid(1_000)),
                })
            }
            (Field::Decimal(_, digits), unit) => {
                let plain = match digits.contains(['e', 'E']) {
                    true => field.exact().map(|number| number.to_plain_string()),
                    false => None,
                };
                parse_time(plain.as_deref().unwrap_or(digits), unit).ok().map(|it| it.as_micros())
            }
            _ => return Err(NOT_A_TIME),
        };
        micros.filter(|micros| CALENDAR.contains(micros)).ok_or(OUT_OF_RANGE)
    }

    /// The first date of the bucket with this start, or else its first time in RFC 3339.
    pub fn label(self, start: i64, zone: &TimeZone) -> String {
        if !matches!(self.span, Span::Micros(length) if length % DAY != 0) {
            return to_civil(start).date().to_string();
        }
        let offset = offset_at(zone, start);
        // RFC 3339 has no way to write the seconds that some offsets had before 1972.
        if offset == 0 || offset % (60 * SECOND) != 0 {
            return format!("{}Z", to_civil(start));
        }
        let (sign, minutes) = (if offset < 0 { '-' } else { '+' }, offset.abs() / (60 * SECOND));
        format!("{}{sign}{:02}:{:02}", to_civil(start + offset), minutes / 60, minutes % 60)
    }
}

fn parse_length(text: &str) -> Option<i64> {
    let length = parse_duration(text).ok().filter(|it| it.subsec_nanos().is_multiple_of(1_000))?;
    i64::try_from(length.as_micros()).ok().filter(|micros| (1..=LONGEST).contains(micros))
}

/// A date or a time with no offset is local.
fn parse_text(text: &str) -> Option<Time> {
    let pieces = Pieces::parse(text).ok()?;
    let written = from_civil(pieces.date().to_datetime(pieces.time().unwrap_or_default()));
    match pieces.to_numeric_offset() {
        Some(offset) => Some(Time::Instant(written - in_micros(offset))),
        None => pieces.time_zone_annotation().is_none().then_some(Time::Local(written)),
    }
}

/// Weeks start on Mondays. Other lengths are counted from the start of 1970.
fn round_down(local: i64, length: i64) -> i64 {
    let origin = if length % WEEK == 0 { FIRST_MONDAY } else { 0 };
    local - (local - origin).rem_euclid(length)
}

fn to_civil(micros: i64) -> DateTime {
    EPOCH.saturating_add(SignedDuration::from_micros(micros))
}

fn from_civil(time: DateTime) -> i64 {
    let since = time.duration_since(EPOCH);
    since.as_secs() * SECOND + i64::from(since.subsec_nanos().div_euclid(1_000))
}

fn in_micros(offset: Offset) -> i64 {
    i64::from(offset.seconds()) * SECOND
}

fn offset_at(zone: &TimeZone, instant: i64) -> i64 {
    // jiff's instants end on the day before its calendar does.
    let instant = jiff::Timestamp::from_second(instant.div_euclid(SECOND));
    in_micros(zone.to_offset(instant.unwrap_or(jiff::Timestamp::MAX)))
}

/// A time that the clock skips is read as if the clock had not changed yet.
fn first_instant_at(zone: &TimeZone, local: i64) -> i64 {
    let (AmbiguousOffset::Unambiguous { offset }
    | AmbiguousOffset::Gap { before: offset, .. }
    | AmbiguousOffset::Fold { before: offset, .. }) =
        zone.to_ambiguous_timestamp(to_civil(local)).offset();
    local - in_micros(offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label(span: &str, unit: Option<TimeUnit>, json: &str, zone: &TimeZone) -> String {
        let bucket = Bucket::new(span, unit).unwrap();
        match bucket.start(&Field::read(json).unwrap(), zone) {
            Ok(start) => start.map_or("null".into(), |start| bucket.label(start, zone)),
            Err(advice) => advice.into(),
        }
    }

    #[test]
    fn buckets_follow_the_clock_of_a_zone_as_it_changes() {
        // In 2026 the clocks go forward on 29 March and back on 25 October, both at 01:00 UTC.
        let paris = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        for (span, time, expected) in [
            ("day", "2026-03-28T22:59:59.9999999Z", "2026-03-28"),
            ("day", "2026-03-28T23:00:00Z", "2026-03-29"),
            ("day", "2026-03-29T22:00:00Z", "2026-03-30"),
            ("24h", "2026-10-25T22:59:59Z", "2026-10-25"),
            ("day", "2026-03-01T23:30:00-05:00", "2026-03-02"),
            ("day", "2026-03-01 23:30", "2026-03-01"),
            ("day", "9999-12-31", "9999-12-31"),
            ("week", "2026-03-01", "2026-02-23"),
            ("week", "1969-12-31", "1969-12-29"),
            ("month", "2026-02-28T23:00:00Z", "2026-03-01"),
            ("quarter", "2026-06-30", "2026-04-01"),
            ("year", "2025-12-31T23:00:00Z", "2026-01-01"),
            ("15m", "2026-07-01T10:29:59Z", "2026-07-01T12:15:00+02:00"),
            ("hour", "2026-10-25T00:30:00Z", "2026-10-25T02:00:00+02:00"),
            ("hour", "2026-10-25T01:30:00Z", "2026-10-25T02:00:00+01:00"),
            ("hour", "2026-10-25T02:30", "2026-10-25T02:00:00+02:00"),
            ("6h", "2026-10-25T04:59:00Z", "2026-10-25T00:00:00+02:00"),
            ("6h", "2026-10-25T05:00:00Z", "2026-10-25T06:00:00+01:00"),
            ("2h", "2026-03-29T01:30:00Z", "2026-03-29T03:00:00+02:00"),
            ("day", " ", "null"),
            ("day", "1/3/2026", NOT_A_TIME),
            ("day", "2026-03-01T23:30[Asia/Tokyo]", NOT_A_TIME),
        ] {
            assert_eq!(label(span, None, &format!("{time:?}"), &paris), expected, "{span} {time}");
        }
        let in_zone = |zone| label("hour", None, "1772366400000000", &find_zone(zone).unwrap());
        assert_eq!(in_zone("+05:30"), "2026-03-01T17:00:00+05:30");
        assert_eq!(in_zone("-03:30"), "2026-03-01T08:00:00-03:30");
        assert_eq!(in_zone("UTC"), "2026-03-01T12:00:00Z");
        assert!(
            ["UTC+2", "Mars/Olympus", "Etc/Unknown", ""].iter().all(|it| find_zone(it).is_err())
        );
    }

    #[test]
    fn a_number_is_a_time_only_in_a_unit_that_is_given_or_certain() {
        for (json, unit, expected) in [
            ("1772366400", Some(TimeUnit::Seconds), "2026-03-01"),
            ("1772366400.25", Some(TimeUnit::Seconds), "2026-03-01"),
            ("1.7723664e12", Some(TimeUnit::Millis), "2026-03-01"),
            ("-1", Some(TimeUnit::Nanos), "1969-12-31"),
            ("1772366400000", Some(TimeUnit::Seconds), OUT_OF_RANGE),
            ("1772366400", None, NO_UNIT),
            ("1772366400000", None, NO_UNIT),
            ("20260301", None, NO_UNIT),
            ("true", None, NOT_A_TIME),
        ] {
            assert_eq!(label("day", unit, json, &TimeZone::UTC), expected, "{json}");
        }
    }
}
