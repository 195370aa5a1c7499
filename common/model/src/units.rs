//! Durations, sizes and times as people write them.
//!
//! `jiff` parses dates, and `bytesize` parses sizes. Durations are parsed here: `jiff` refuses `1.5d` and
//! `30m1h`, `humantime` takes `1M` for a month and refuses `1.0001h`, and `fundu` needs more settings
//! than this has lines.

use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;

use crate::{Error, Result, Timestamp};

const SECOND: u128 = 1_000_000_000;
/// In nanoseconds, greatest first.
const DURATION_UNITS: [(&str, u128); 7] = [
    ("d", 86_400 * SECOND),
    ("h", 3_600 * SECOND),
    ("m", 60 * SECOND),
    ("s", SECOND),
    ("ms", 1_000_000),
    ("us", 1_000),
    ("ns", 1),
];
/// The longest duration, in nanoseconds: the range of a [`Timestamp`].
const LONGEST: u128 = i64::MAX as u128 * 1_000;

/// Digits, perhaps with a fraction. Floats would lose the last microseconds of a time.
struct Decimal<'a> {
    whole: &'a str,
    fraction: &'a str,
}

impl<'a> Decimal<'a> {
    /// Takes a number off the front of `text`.
    fn split(text: &'a str) -> Option<(Self, &'a str)> {
        let digits = |text: &'a str| {
            let len = text.bytes().take_while(u8::is_ascii_digit).count();
            (len > 0).then(|| text.split_at(len))
        };
        let (whole, rest) = digits(text)?;
        let (fraction, rest) = rest.strip_prefix('.').map_or(Some(("", rest)), digits)?;
        Some((Self { whole, fraction }, rest))
    }

    /// Rounds down, and saturates.
    fn times(&self, unit: u128) -> u128 {
        let carry = |carried, digit: u8| (carried + u128::from(digit - b'0') * unit) / 10;
        let whole = self.whole.parse().unwrap_or(u128::MAX);
        whole.saturating_mul(unit).saturating_add(self.fraction.bytes().rev().fold(0, carry))
    }
}

/// Reads `90s`, `30d`, `500ms`, `1.5h` or `1h30m`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let nanos = duration_nanos(text.trim()).ok_or_else(|| {
        Error::invalid(format!(
            "{text:?} is not a duration; give a number and one of ms, s, m, h, d or w, \
             as in 90s, 30d or 1h30m"
        ))
    })?;
    if nanos > LONGEST {
        return Err(Error::invalid(format!("the duration {text:?} is too long")));
    }
    Ok(Duration::from_nanos_u128(nanos))
}

fn duration_nanos(mut text: &str) -> Option<u128> {
    if text == "0" {
        return Some(0);
    }
    let mut total = 0u128;
    loop {
        let (number, rest) = Decimal::split(text)?;
        let rest = rest.trim_start();
        let (name, rest) = rest.split_at(rest.bytes().take_while(u8::is_ascii_alphabetic).count());
        let mut units = DURATION_UNITS.into_iter().chain([("w", 7 * 86_400 * SECOND)]);
        total = total.saturating_add(number.times(units.find(|unit| unit.0 == name)?.1));
        text = rest.trim_start();
        if text.is_empty() {
            return Some(total);
        }
    }
}

/// Writes a duration exactly, as [`parse_duration`] reads it.
pub fn format_duration(duration: Duration) -> String {
    let mut nanos = duration.as_nanos();
    let mut text = String::new();
    for (name, unit) in DURATION_UNITS {
        if nanos >= unit {
            text += &format!("{}{name}", nanos / unit);
            nanos %= unit;
        }
    }
    if text.is_empty() { "0s".into() } else { text }
}

/// Reads `64MiB`, `1.5GB` or a bare number of bytes.
pub fn parse_size(text: &str) -> Result<u64> {
    let text = text.trim();
    // `bytesize` would guess at `1M`, and round `1.5`.
    let is_clear = text.ends_with(['B', 'b']) || text.bytes().all(|byte| byte.is_ascii_digit());
    match text.parse() {
        Ok(ByteSize(u64::MAX)) => Err(Error::invalid(format!("the size {text:?} is too large"))),
        Ok(ByteSize(bytes)) if is_clear => Ok(bytes),
        _ => Err(Error::invalid(format!(
            "{text:?} is not a size; give a number and one of B, KiB, MiB, GiB, TiB, \
             kB, MB, GB or TB, as in 64MiB"
        ))),
    }
}

/// Writes a size for people, to a tenth of its unit.
pub fn format_size(bytes: u64) -> String {
    // Not `bytesize`, which goes on to PiB and EiB: errors and docs name no unit above TiB.
    let units = [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    let (name, unit) = units.into_iter().find(|(_, unit)| bytes >= *unit).unwrap_or(("B", 1u64));
    let number = format!("{:.1}", bytes as f64 / unit as f64);
    format!("{}{name}", number.strip_suffix(".0").unwrap_or(&number))
}

/// What a time that is written as a number counts, since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeUnit {
    /// Written `s`.
    Seconds,
    /// Written `ms`.
    Millis,
    /// Written `us`.
    Micros,
    /// Written `ns`.
    Nanos,
}

impl TimeUnit {
    fn nanos(self) -> u128 {
        match self {
            Self::Seconds => SECOND,
            Self::Millis => 1_000_000,
            Self::Micros => 1_000,
            Self::Nanos => 1,
        }
    }
}

impl FromStr for TimeUnit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "s" => Ok(Self::Seconds),
            "ms" => Ok(Self::Millis),
            "us" => Ok(Self::Micros),
            "ns" => Ok(Self::Nanos),
            _ => Err(Error::invalid(format!("{text:?} is not a time unit; use s, ms, us or ns"))),
        }
    }
}

/// Reads RFC 3339, or a number of `unit`s since the Unix epoch.
///
/// With no unit, a number is microseconds. One that would be a likely date in another unit is
/// refused, because a write stamped in the wrong unit always loses, or always wins. Numbers too
/// small to be a date in any unit pass, so a counter can serve as a clock.
pub fn parse_time(text: &str, unit: Option<TimeUnit>) -> Result<Timestamp> {
    read_time(text, unit, |flag| format!("say which it is, as in --timestamp-unit {flag}"))
}

/// As [`parse_time`], for a caller who has no way to name a unit.
pub fn parse_plain_time(text: &str) -> Result<Timestamp> {
    read_time(text, None, |_| "convert it, or give a date and time with a zone".into())
}

fn read_time(text: &str, unit: Option<TimeUnit>, advice: fn(&str) -> String) -> Result<Timestamp> {
    let text = text.trim();
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
    let Some((number, "")) = Decimal::split(digits) else {
        return parse_rfc3339(text);
    };
    if unit.is_none() {
        check_is_micros(text, &number, advice)?;
    }
    let nanos = i128::try_from(number.times(unit.unwrap_or(TimeUnit::Micros).nanos())).ok();
    let micros = nanos.and_then(|nanos| (sign * nanos).div_euclid(1_000).try_into().ok());
    micros
        .map(Timestamp::from_micros)
        .ok_or_else(|| Error::invalid(format!("the time {text} is out of range; check its unit")))
}

fn check_is_micros(text: &str, number: &Decimal, advice: fn(&str) -> String) -> Result<()> {
    let (name, flag) = match number.times(1).checked_ilog10().unwrap_or(0) {
        8..11 => ("seconds", "s"),
        11..14 => ("milliseconds", "ms"),
        17.. => ("nanoseconds", "ns"),
        _ if number.fraction.bytes().any(|digit| digit != b'0') => ("seconds", "s"),
        _ => return Ok(()),
    };
    Err(Error::invalid(format!(
        "the time {text} looks like {name}, and times are microseconds; {}",
        advice(flag)
    )))
}

fn parse_rfc3339(text: &str) -> Result<Timestamp> {
    if let Ok(time) = text.parse::<jiff::Timestamp>() {
        // jiff rounds towards zero, and a time before 1970 must not move forward.
        let rounded_up = time.subsec_nanosecond() % 1_000 < 0;
        return Ok(Timestamp::from_micros(time.as_microsecond() - i64::from(rounded_up)));
    }
    Err(Error::invalid(match text.parse::<jiff::civil::DateTime>() {
        Ok(local) => format!("{text:?} has no time zone; for UTC, write {local}Z"),
        Err(_) => format!(
            "{text:?} is not a time; use RFC 3339, as in 2026-03-01T12:00:00Z, or microseconds"
        ),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_add_up_their_parts() {
        for (text, millis) in [("90s", 90_000), ("1h 30m", 5_400_000), ("1.25s", 1_250), ("0", 0)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        assert_eq!(parse_duration("2w"), parse_duration("14d"));
    }

    #[test]
    fn a_duration_needs_a_known_unit_and_a_size_in_range() {
        for text in ["", "90", "s", "-1s", "1M", "1h30", "1.s", "1y", &("9".repeat(50) + "d")] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_formatted_duration_reads_back() {
        for text in ["0s", "500ms", "1m30s", "30d", "1d2h3m4s5ms6us7ns"] {
            assert_eq!(format_duration(parse_duration(text).unwrap()), text);
        }
    }

    #[test]
    fn sizes_are_binary_or_decimal_as_written() {
        for (text, bytes) in [("64MiB", 64 << 20), ("1 gb", 1_000_000_000), ("1.5KiB", 1_536)] {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        assert_eq!(parse_size("12"), Ok(12));
        for text in ["", "MiB", "1.5", "1M", "-1", "99999999TiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        assert_eq!([0, 1_536, 64 << 20].map(format_size), ["0B", "1.5KiB", "64MiB"]);
        assert_eq!([1_023, 1 << 30, 1 << 50].map(format_size), ["1023B", "1GiB", "1024TiB"]);
    }

    #[test]
    fn every_spelling_of_a_time_agrees() {
        let time = Ok(Timestamp::from_micros(1_700_000_000_250_000));
        assert_eq!(parse_time("2023-11-14T23:13:20.25+01:00", None), time);
        assert_eq!(parse_time("1700000000250000", None), time);
        for (text, unit) in
            [("1700000000.25", "s"), ("1700000000250", "ms"), ("1700000000250000999", "ns")]
        {
            assert_eq!(parse_time(text, unit.parse().ok()), time);
        }
    }

    #[test]
    fn times_before_the_epoch_round_down() {
        let time = Ok(Timestamp::from_micros(-1));
        assert_eq!(parse_time("-1", Some(TimeUnit::Nanos)), time);
        assert_eq!(parse_time("1969-12-31T23:59:59.9999999Z", None), time);
    }

    #[test]
    fn small_numbers_serve_as_a_logical_clock() {
        for micros in [0, 7, -7, 99_999_999] {
            assert_eq!(parse_time(&micros.to_string(), None), Ok(Timestamp::from_micros(micros)));
        }
    }

    #[test]
    fn a_doubtful_time_is_refused_with_the_remedy() {
        for (text, remedy) in [
            ("100000000", "--timestamp-unit s"),
            ("1.5", "--timestamp-unit s"),
            ("99999999999999", "--timestamp-unit ms"),
            ("100000000000000000", "--timestamp-unit ns"),
            ("2026-03-01", "2026-03-01T00:00:00Z"),
            ("yesterday", "RFC 3339"),
        ] {
            let error = parse_time(text, None).unwrap_err();
            assert!(error.message().contains(remedy), "{error}");
        }
        assert!(parse_time("1700000000250000", Some(TimeUnit::Seconds)).is_err());
    }
}
