//! Splits a written date into its parts, without deciding what `03/04/2026` means.
//!
//! jiff validates the parts and does all calendar and zone arithmetic. Its `strptime` needs the
//! format in advance, whereas a file may combine any order, separator, weekday, clock and zone
//! style.

use clap::ValueEnum;
use jiff::civil::{Date, Time};
use jiff::tz::Offset;

use crate::text::is_digits;

const MONTHS: &str =
    "january february march april may june july august september october november december";
const WEEKDAYS: &str = "monday tuesday wednesday thursday friday saturday sunday";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum DateOrder {
    Dmy,
    Mdy,
    Ymd,
}

pub struct DateParts<'a> {
    numbers: [&'a str; 3],
    /// The orders that the spelling allows.
    orders: &'static [DateOrder],
    pub time: Time,
    pub zone: Zone<'a>,
}

pub enum Zone<'a> {
    Absent,
    Offset(Offset),
    /// Such as IST, which is in India, Ireland and Israel.
    Abbreviation(&'a str),
}

impl<'a> DateParts<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        // JavaScript ends a date with the zone's name in brackets.
        let text = text.split_once(" (").map_or(text, |(text, _)| text);
        let clock = text.find(':').map_or(text.len(), |colon| {
            text[..colon].trim_end_matches(|c: char| c.is_ascii_digit()).len()
        });
        let (date, clock) = text.split_at(clock);
        let date = date
            .strip_suffix('T')
            .filter(|date| !date.ends_with(char::is_alphabetic))
            .unwrap_or(date);
        let (time, rest) = if clock.is_empty() { (Time::midnight(), "") } else { time(clock)? };
        // `date` prints the year last of all.
        let (zone_text, year) = match rest.rsplit_once(' ').unwrap_or(("", rest)) {
            (zone, year) if year.len() == 4 && is_digits(year) => (zone, Some(year)),
            _ => (rest, None),
        };
        let words = date.split([' ', '\u{a0}', '/', '-', '.', ',', '年', '月', '日']).chain(year);
        let is_noise =
            |word: &&str| word.is_empty() || *word == "at" || named(WEEKDAYS, word).is_some();
        let words: Vec<_> = words.filter(|word| !is_noise(word)).map(without_ordinal).collect();
        let (numbers, orders) = possible_orders(words.try_into().ok()?, date)?;
        Some(Self { numbers, orders, time, zone: zone(zone_text.trim())? })
    }

    /// Each order that gives a valid date, with that date.
    pub fn readings(&self) -> impl Iterator<Item = (DateOrder, Date)> {
        self.orders.iter().filter_map(|order| Some((*order, self.date(*order)?)))
    }

    /// Whether a four-digit year in front or a month's name fixes the order.
    pub fn has_fixed_order(&self) -> bool {
        self.numbers[0].len() == 4 || !self.numbers.iter().all(|number| is_digits(number))
    }

    pub fn date(&self, order: DateOrder) -> Option<Date> {
        let [year, month, day] = match (order, self.numbers) {
            (DateOrder::Dmy, [day, month, year])
            | (DateOrder::Mdy, [month, day, year])
            | (DateOrder::Ymd, [year, month, day]) => [year, month, day],
        };
        let year = match (year.len(), number(year)?) {
            (4, year) => year,
            (2, year @ 69..) => 1900 + year,
            (2, year) => 2000 + year,
            _ => return None,
        };
        let month = named(MONTHS, month).map_or_else(|| number(month), |at| Some(at as i8 + 1))?;
        Date::new(year, month, number(day)?).ok()
    }
}

fn possible_orders<'a>(
    words: [&'a str; 3],
    date: &str,
) -> Option<([&'a str; 3], &'static [DateOrder])> {
    use DateOrder::{Dmy, Mdy, Ymd};
    let orders: &[_] = match words.map(is_digits) {
        [true, _, true] if words[0].len() == 4 => &[Ymd],
        [true, false, true] => &[Dmy],
        [false, true, true] => &[Mdy],
        // Dates with dots have the day first.
        [true, true, true] if date.contains('.') => &[Dmy],
        [true, true, true] if date.contains('-') => &[Dmy, Mdy, Ymd],
        [true, true, true] => &[Dmy, Mdy],
        _ => return None,
    };
    Some((words, orders))
}

/// Reads `9:05`, `09:05:30.25` or `9:05 PM` off the front of `text`.
fn time(text: &str) -> Option<(Time, &str)> {
    let is_clock = |c: char| c.is_ascii_digit() || ":.,".contains(c);
    let (clock, rest) = text.split_at(text.find(|c| !is_clock(c)).unwrap_or(text.len()));
    let (clock, fraction) = clock.split_once(['.', ',']).unwrap_or((clock, ""));
    let (hour, minute, second) = match clock.split(':').collect::<Vec<_>>()[..] {
        [hour, minute] if fraction.is_empty() => (hour, minute, "0"),
        [hour, minute, second] => (hour, minute, second),
        _ => return None,
    };
    let rest = rest.trim_start();
    let half =
        [("am", 0), ("pm", 12), ("a.m.", 0), ("p.m.", 12)].into_iter().find_map(|(name, hours)| {
            let (start, rest) = rest.split_at_checked(name.len())?;
            start.eq_ignore_ascii_case(name).then_some((hours, rest))
        });
    let (hour, rest) = match (number::<i8>(hour)?, half) {
        (hour @ 0..=12, Some((hours, rest))) => (hour % 12 + hours, rest),
        (hour, None) => (hour, rest),
        _ => return None,
    };
    let nanos = number(&format!("{fraction:0<9.9}"))?;
    Some((Time::new(hour, number(minute)?, number(second)?, nanos).ok()?, rest))
}

fn zone(text: &str) -> Option<Zone<'_>> {
    // Go prints an abbreviation after the offset.
    match parse_offset(text)
        .or_else(|| parse_offset(text.split_once(' ')?.0).filter(|_| text.starts_with(['+', '-'])))
    {
        Some(offset) => Some(Zone::Offset(offset)),
        None if text.is_empty() => Some(Zone::Absent),
        None => text.chars().all(|c| c.is_ascii_uppercase()).then_some(Zone::Abbreviation(text)),
    }
}

/// Reads `Z`, `UTC`, `+05:30`, `-0400` or `GMT+1`.
pub fn parse_offset(text: &str) -> Option<Offset> {
    let upper = text.to_ascii_uppercase();
    let signed = ["UTC", "GMT", "Z"].iter().find_map(|name| upper.strip_prefix(name));
    if signed == Some("") {
        return Some(Offset::UTC);
    }
    let (sign, digits) = signed.unwrap_or(&upper).trim_start().split_at_checked(1)?;
    let (hours, minutes) = match digits.split_once(':') {
        Some(parts) => parts,
        None if digits.len() == 4 => digits.split_at_checked(2)?,
        None => (digits, "0"),
    };
    let (hours @ 0..24, minutes @ 0..60) = (number::<i32>(hours)?, number::<i32>(minutes)?) else {
        return None;
    };
    let sign = [("+", 60), ("-", -60)].into_iter().find(|(text, _)| *text == sign)?.1;
    Offset::from_seconds(sign * (60 * hours + minutes)).ok()
}

fn number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| is_digits(text))
}

/// Finds a name by three or more of its first letters.
fn named(names: &str, word: &str) -> Option<usize> {
    let starts =
        |name: &str| name.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word));
    names.split(' ').position(starts).filter(|_| word.len() >= 3)
}

fn without_ordinal(word: &str) -> &str {
    let number = ["st", "nd", "rd", "th"].iter().find_map(|suffix| word.strip_suffix(suffix));
    number.filter(|number| is_digits(number)).unwrap_or(word)
}
