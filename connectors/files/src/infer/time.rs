//! Converts the cells of the timestamp column to instants, or names the flag that is needed to.

use foreshore_model::{Timestamp, units};
use jiff::SignedDuration;
use jiff::civil::{self, Date, DateTime};
use jiff::tz::{AmbiguousOffset, TimeZone};

use crate::date::{DateOrder, DateParts, Zone};
use crate::error::RowError;
use crate::infer::Evidence;
use crate::options::{ClockChange, Epoch, Options};
use crate::text::{is_digits, shown};

/// The years 2000 to 2050 as a spreadsheet counts days.
const LIKELY_DAYS: std::ops::Range<f64> = 36_526.0..55_154.0;

pub struct Times {
    epoch: Option<Epoch>,
    stated: Option<DateOrder>,
    /// What the file's other dates show.
    inferred: Evidence<DateOrder>,
    zone: Option<TimeZone>,
    clock_change: Option<ClockChange>,
    /// Whether the times that are bare numbers are like `20260304`.
    are_compact: Evidence<bool>,
    /// Whether they are like `46085.43`.
    are_days: Evidence<bool>,
}

impl Times {
    pub fn new(options: &Options) -> Self {
        Self {
            epoch: options.timestamp_unit,
            stated: options.date_order,
            inferred: Evidence::None,
            zone: options.time_zone.clone(),
            clock_change: options.clock_change,
            are_compact: Evidence::None,
            are_days: Evidence::None,
        }
    }

    pub fn observe(&mut self, text: &str) {
        let text = text.trim();
        if let Some(days) = days(text) {
            self.are_compact.add([compact(text).is_some()]);
            self.are_days.add([LIKELY_DAYS.contains(&days)]);
        } else if let Some(parts) = DateParts::parse(text).filter(|parts| !parts.has_fixed_order())
        {
            let mut orders = Evidence::None;
            orders.add(parts.readings().map(|(order, _)| order));
            self.inferred.add(orders.answer());
        }
    }

    /// The order of day and month, if it was the file itself that showed it.
    pub fn inferred_order(&self) -> Option<DateOrder> {
        self.inferred.answer().filter(|_| self.stated.is_none())
    }

    pub fn read(&self, text: &str) -> Result<Timestamp, RowError> {
        let text = text.trim();
        let unreadable = || {
            RowError::new(format!(
                "{} is not a date or time; write it like 2026-03-04 or 2026-03-04T10:20:30Z",
                shown(text)
            ))
        };
        if let Some(days) = days(text) {
            return self.count(text, days)?.ok_or_else(unreadable);
        }
        if let Ok(time) = units::parse_time(text, None) {
            return Ok(time);
        }
        let Some(parts) = DateParts::parse(text) else {
            // jiff would drop a zone that is named in brackets.
            let local = text.parse().ok().filter(|_| !text.contains('['));
            return self.in_zone(local)?.ok_or_else(unreadable);
        };
        let local = self.date(text, &parts)?.ok_or_else(unreadable)?.to_datetime(parts.time);
        let time = match parts.zone {
            Zone::Absent => self.in_zone(Some(local))?,
            Zone::Offset(offset) => offset.to_timestamp(local).ok().map(micros),
            Zone::Abbreviation(name) => Some(self.abbreviated(local, name)?),
        };
        time.ok_or_else(unreadable)
    }

    fn count(&self, text: &str, days: f64) -> Result<Option<Timestamp>, RowError> {
        let text = &text.replace(',', ".");
        match self.epoch {
            Some(Epoch::Unix(unit)) => Ok(Some(units::parse_time(text, Some(unit))?)),
            Some(Epoch::Spreadsheet) => {
                // A spreadsheet keeps milliseconds; any finer digits are its rounding.
                let since = SignedDuration::from_millis((days * 86_400_000.0).round() as i64);
                let local = civil::datetime(1899, 12, 30, 0, 0, 0, 0).checked_add(since);
                self.in_zone(local.ok())
            }
            None if self.are_compact.answer() == Some(true) => self.in_zone(compact(text)),
            None if compact(text).is_some() => Err(RowError::ambiguous(format!(
                "{text} looks like a date, but other numbers in the column do not; correct \
                 those, or pass --timestamp-unit us if they are all counts"
            ))),
            None if self.are_days.answer() == Some(true) => Err(RowError::ambiguous(format!(
                "{text} looks like a spreadsheet's count of days; \
                 pass --timestamp-unit excel if it is, or --timestamp-unit us if it is not"
            ))),
            None => units::parse_time(text, None)
                .map(Some)
                .map_err(|error| RowError::ambiguous(error.message())),
        }
    }

    fn date(&self, text: &str, parts: &DateParts) -> Result<Option<Date>, RowError> {
        if let Some(order) =
            self.stated.or(self.inferred.answer()).filter(|_| !parts.has_fixed_order())
        {
            return parts.date(order).map(Some).ok_or_else(|| {
                let like =
                    if self.stated.is_some() { "--date-order says" } else { "the other rows are" };
                RowError::new(format!("{} is not a date when read as {like}", shown(text)))
            });
        }
        let mut readings = parts.readings();
        let Some((_, date)) = readings.next() else { return Ok(None) };
        match readings.find(|(_, other)| *other != date) {
            None => Ok(Some(date)),
            Some((_, other)) => Err(RowError::ambiguous(format!(
                "{} is ambiguous: it could be {} or {}; pass --date-order dmy, mdy or ymd",
                shown(text),
                date.strftime("%-d %B %Y"),
                other.strftime("%-d %B %Y"),
            ))),
        }
    }

    fn in_zone(&self, local: Option<DateTime>) -> Result<Option<Timestamp>, RowError> {
        let Some(local) = local else { return Ok(None) };
        let zone = self.zone.clone().unwrap_or(TimeZone::UTC);
        let offset = match zone.to_ambiguous_timestamp(local).offset() {
            AmbiguousOffset::Unambiguous { offset } => offset,
            AmbiguousOffset::Gap { before, after } | AmbiguousOffset::Fold { before, after } => {
                match self.clock_change {
                    Some(ClockChange::Before) => before,
                    Some(ClockChange::After) => after,
                    None => {
                        return Err(RowError::ambiguous(format!(
                            "a change of clocks repeats or skips {local}; pass --clock-change \
                             before to read it at {before}, or --clock-change after for {after}"
                        )));
                    }
                }
            }
        };
        Ok(offset.to_timestamp(local).ok().map(micros))
    }

    /// Accepts an abbreviation only if `--time-zone` used it at that time.
    fn abbreviated(&self, local: DateTime, name: &str) -> Result<Timestamp, RowError> {
        let time = self.zone.as_ref().and_then(|zone| {
            let times = zone.to_ambiguous_timestamp(local);
            let mut times = [times.earlier(), times.later()].into_iter().flatten();
            times.find(|time| zone.to_offset_info(*time).abbreviation() == name)
        });
        time.map(micros).ok_or_else(|| {
            RowError::ambiguous(format!(
                "the abbreviation {} does not say which zone is meant; \
                 pass one that used it on that day, as in --time-zone America/Chicago",
                shown(name)
            ))
        })
    }
}

fn micros(time: jiff::Timestamp) -> Timestamp {
    Timestamp::from_micros(time.as_microsecond())
}

/// Any bare number, with a point or a comma.
fn days(text: &str) -> Option<f64> {
    let digits = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = digits.split_once(['.', ',']).unwrap_or((digits, "0"));
    let is_number = [whole, fraction].iter().all(|part| !part.is_empty() && is_digits(part));
    is_number.then(|| text.replace(',', ".").parse().ok())?
}

/// `20260304` or `20260304102030`.
fn compact(text: &str) -> Option<DateTime> {
    let is_shaped = is_digits(text) && [8, 14].contains(&text.len());
    let (date, time) = text.split_at_checked(8).filter(|_| is_shaped)?;
    let local: DateTime = format!("{date}T{time:0<6}").parse().ok()?;
    (1970..2100).contains(&local.year()).then_some(local)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_with(options: &Options, column: &[&str]) -> Result<String, RowError> {
        let mut times = Times::new(options);
        column.iter().for_each(|text| times.observe(text));
        times.read(column[0]).map(|time| time.to_string())
    }

    fn read(column: &[&str]) -> Result<String, RowError> {
        read_with(&Options::default(), column)
    }

    #[test]
    fn the_usual_spellings_of_a_day_agree() {
        for text in [
            "2026-03-14",
            "2026/3/14",
            "2026.03.14",
            "20260314",
            "14.03.2026",
            "14.3.26",
            "14/03/2026",
            "14-03-2026",
            "3/14/2026",
            "3/14/26",
            "14 Mar 2026",
            "14-MAR-26",
            "March 14th, 2026",
            "Saturday, 14 March 2026",
            "2026年3月14日",
            " 2026-Mar-14 ",
        ] {
            assert_eq!(read(&[text]), Ok("2026-03-14T00:00:00Z".into()), "{text}");
        }
    }

    #[test]
    fn the_usual_spellings_of_an_instant_agree() {
        for text in [
            "2026-03-14T15:09:00Z",
            "2026-03-14 15:09",
            "2026-03-14T15:09:00.000",
            "20260314T150900",
            "20260314150900",
            "2026-03-14T20:39:00+05:30",
            "2026-03-14 16:09:00 +0100",
            "2026-03-14 15:09:00 UTC",
            "2026-03-14 16:09:00 +0100 CET",
            "3/14/2026 3:09 PM",
            "Mar 14, 2026 at 3:09\u{202f}pm",
            "14.03.2026, 15:09:00",
            "Sat, 14 Mar 2026 10:09:00 -0500",
            "Sat Mar 14 15:09:00 UTC 2026",
            "Sat Mar 14 2026 16:09:00 GMT+0100 (Central European Time)",
            "1773500940000000",
        ] {
            assert_eq!(read(&[text]), Ok("2026-03-14T15:09:00Z".into()), "{text}");
        }
        assert_eq!(read(&["3/14/2026 12:00:01.25 AM"]), Ok("2026-03-14T00:00:01.25Z".into()));
    }

    #[test]
    fn what_is_no_time_is_refused() {
        for text in [
            "",
            "soon",
            "2026-02-30",
            "31/31/2026",
            "10:20",
            "3/14",
            "2026-03-14 25:00",
            "3/14/26 13:00 PM",
            "é:é",
        ] {
            assert!(read(&[text]).is_err_and(|error| !error.ambiguous), "{text}");
        }
    }

    #[test]
    fn other_rows_settle_the_order_of_a_date() {
        assert_eq!(read(&["03/04/2026", "13/04/2026"]), Ok("2026-04-03T00:00:00Z".into()));
        assert_eq!(read(&["03/04/2026", "04/13/2026"]), Ok("2026-03-04T00:00:00Z".into()));
        assert_eq!(read(&["03/03/2026"]), Ok("2026-03-03T00:00:00Z".into()));
    }

    #[test]
    fn doubt_names_the_flag_that_settles_it() {
        for (column, flag) in [
            (&["03/04/2026"][..], "--date-order"),
            (&["03/04/2026", "2026-04-13", "13 Apr 2026"], "--date-order"),
            (&["03/04/2026", "13/04/2026", "04/13/2026"], "--date-order"),
            (&["26-03-14"], "--date-order"),
            (&["1773500940"], "--timestamp-unit s"),
            (&["46095.5"], "--timestamp-unit excel"),
            (&["46095.5", "n/a"], "--timestamp-unit excel"),
            (&["20260314", "20261345"], "--timestamp-unit us"),
            (&["2026-03-14 10:09 CDT"], "--time-zone"),
        ] {
            let error = read(column).unwrap_err();
            assert!(error.ambiguous && error.why.contains(flag), "{error:?}");
        }
    }

    #[test]
    fn flags_settle_it() {
        let options = Options {
            date_order: Some(DateOrder::Mdy),
            timestamp_unit: Some(Epoch::Spreadsheet),
            time_zone: TimeZone::posix("CST6CDT,M3.2.0,M11.1.0").ok(),
            ..Options::default()
        };
        for (text, time) in [
            ("03/04/2026", "2026-03-04T06:00:00Z"),
            ("2026-07-04", "2026-07-04T05:00:00Z"),
            ("46085,4309027778", "2026-03-04T16:20:30Z"),
            ("2026-11-01 1:30 CDT", "2026-11-01T06:30:00Z"),
            ("2026-11-01 1:30 CST", "2026-11-01T07:30:00Z"),
        ] {
            assert_eq!(read_with(&options, &[text]), Ok(time.into()), "{text}");
        }
        assert!(read_with(&options, &["13/04/2026"]).is_err());
    }

    #[test]
    fn a_time_at_a_change_of_clocks_needs_a_flag() {
        let time_zone = TimeZone::posix("CST6CDT,M3.2.0,M11.1.0").ok();
        for (text, before, after) in [
            ("2026-11-01 1:30", "2026-11-01T06:30:00Z", "2026-11-01T07:30:00Z"),
            ("2026-03-08 2:30", "2026-03-08T08:30:00Z", "2026-03-08T07:30:00Z"),
        ] {
            let read = |clock_change| {
                let time_zone = time_zone.clone();
                read_with(&Options { time_zone, clock_change, ..Options::default() }, &[text])
            };
            assert!(read(None).is_err_and(|it| it.ambiguous && it.why.contains("--clock-change")));
            assert_eq!(read(Some(ClockChange::Before)), Ok(before.into()));
            assert_eq!(read(Some(ClockChange::After)), Ok(after.into()));
        }
    }

    #[test]
    fn a_counter_serves_as_a_clock() {
        assert_eq!(read(&["46095", "7"]), Ok("1970-01-01T00:00:00.046095Z".into()));
    }
}
