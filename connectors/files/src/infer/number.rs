//! Numbers as people and spreadsheets write them.
//!
//! A number is rewritten as JSON digit by digit, never through a float, so none is rounded.

use crate::error::RowError;
use crate::infer::Evidence;
use crate::options::{Decimal, Options};
use crate::text::{is_digits, shown};

const CURRENCIES: [char; 7] = ['$', '€', '£', '¥', '₹', '₩', '₽'];
/// Characters that separate thousands with either decimal mark.
const GROUP_SEPARATORS: [char; 6] = [' ', '\u{a0}', '\u{2009}', '\u{202f}', '\'', '’'];

/// Reads the columns that a flag says are numeric.
pub struct Numbers {
    stated: Option<Decimal>,
    /// What the other numbers in those columns show.
    inferred: Evidence<Decimal>,
    /// Whether, without evidence, the point in `1.234` is a decimal point.
    pub presume_point: bool,
    nulls: Vec<String>,
}

impl Numbers {
    pub fn new(options: &Options) -> Self {
        Self {
            stated: options.decimal,
            inferred: Evidence::None,
            presume_point: true,
            nulls: options.null.clone(),
        }
    }

    pub fn observe(&mut self, text: &str) {
        self.inferred.add(implied_mark(text));
    }

    /// Whether the file itself has shown that it writes decimal commas.
    pub fn infers_comma(&self) -> bool {
        self.stated.is_none() && self.inferred.answer() == Some(Decimal::Comma)
    }

    pub fn is_null(&self, text: &str) -> bool {
        let text = text.trim();
        text.is_empty() || self.nulls.iter().any(|null| null == text)
    }

    /// The number in JSON's spelling, or `None` for a blank.
    pub fn read(&self, text: &str) -> Result<Option<String>, RowError> {
        let text = text.trim();
        if self.is_null(text) {
            return Ok(None);
        }
        let unreadable = |with: &str| {
            RowError::new(format!(
                "{} is not a number{with}; correct it, or pass it to --null if it means no value",
                shown(text)
            ))
        };
        if let Some(mark) = self.stated {
            return to_json_number(text, mark)
                .map(Some)
                .ok_or_else(|| unreadable(" with that --decimal"));
        }
        match (to_json_number(text, Decimal::Point), to_json_number(text, Decimal::Comma)) {
            (Some(point), Some(comma)) if point != comma => match self.inferred {
                Evidence::Unanimous(Decimal::Point) => Ok(Some(point)),
                Evidence::Unanimous(Decimal::Comma) => Ok(Some(comma)),
                Evidence::None if self.presume_point && text.contains('.') => Ok(Some(point)),
                _ => Err(ambiguous(text)),
            },
            (point, comma) => point.or(comma).map(Some).ok_or_else(|| unreadable("")),
        }
    }
}

/// The error for a number whose value depends on the decimal mark.
pub fn ambiguous(text: &str) -> RowError {
    let [point, comma] = readings(text).map(Option::unwrap_or_default);
    RowError::ambiguous(format!(
        "{} could be {point} or {comma}; \
         pass --decimal point for the first or --decimal comma for the second",
        shown(text)
    ))
}

/// The number with a decimal point, and with a decimal comma.
pub fn readings(text: &str) -> [Option<String>; 2] {
    [Decimal::Point, Decimal::Comma].map(|mark| to_json_number(text, mark))
}

/// The only decimal mark with which this is a number.
pub fn implied_mark(text: &str) -> Option<Decimal> {
    match readings(text) {
        [Some(_), None] => Some(Decimal::Point),
        [None, Some(_)] => Some(Decimal::Comma),
        _ => None,
    }
}

pub fn to_json_number(text: &str, mark: Decimal) -> Option<String> {
    if text.contains(|c| to_halfwidth(c) != c) {
        return to_json_number(&String::from_iter(text.chars().map(to_halfwidth)), mark);
    }
    let (negative, text) = unsigned(text);
    let (decimal, thousands) = if mark == Decimal::Point { ('.', ',') } else { (',', '.') };
    let (digits, exponent) = text.split_at(text.find(['e', 'E']).unwrap_or(text.len()));
    let (whole, fraction) = digits.split_once(decimal).unwrap_or((digits, ""));
    let whole = ungrouped(whole, thousands)?;
    if !is_digits(fraction) || whole.len() + fraction.len() == 0 {
        return None;
    }
    let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty());
    let sign = if negative { "-" } else { "" };
    let point = if fraction.is_empty() { "" } else { "." };
    let number = [sign, whole.unwrap_or("0"), point, fraction, exponent].concat();
    (exponent.is_empty() || number.parse().is_ok_and(f64::is_finite)).then_some(number)
}

/// Maps a full-width character, as East Asian keyboards type them, to ASCII.
fn to_halfwidth(c: char) -> char {
    if ('！'..='～').contains(&c) {
        char::from((c as u32 - '！' as u32) as u8 + b'!')
    } else {
        c
    }
}

/// Takes off a currency and one sign: `-1`, `+1`, `−1`, `1-` or `(1)`.
fn unsigned(text: &str) -> (bool, &str) {
    let bare =
        |text| str::trim_matches(text, |c: char| c.is_whitespace() || CURRENCIES.contains(&c));
    let text = bare(text);
    let negative = (text.strip_prefix(['-', '−']))
        .or_else(|| text.strip_suffix(['-', '−']))
        .or_else(|| text.strip_prefix('(')?.strip_suffix(')'));
    let digits = bare(negative.or_else(|| text.strip_prefix('+')).unwrap_or(text));
    (negative.is_some(), digits)
}

/// Removes the separators from digits grouped in threes, or in the Indian style of `12,34,567`.
fn ungrouped(whole: &str, thousands: char) -> Option<String> {
    let Some(gap) = whole.chars().find(|c| !c.is_ascii_digit()) else { return Some(whole.into()) };
    let groups: Vec<_> = whole.split(gap).collect();
    let [first, middle @ .., last] = &groups[..] else { return None };
    let all_of = |len| middle.iter().all(|group| group.len() == len);
    let is_grouped = (gap == thousands || GROUP_SEPARATORS.contains(&gap))
        && (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && (all_of(3) || (gap == ',' && all_of(2)))
        && last.len() == 3;
    Some(groups.concat()).filter(|digits| is_grouped && is_digits(digits))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, delimiter: u8, sample: &[&str]) -> Result<Option<String>, RowError> {
        let mut numbers = Numbers::new(&Options::default());
        numbers.presume_point = delimiter != b';';
        sample.iter().for_each(|text| numbers.observe(text));
        numbers.read(text)
    }

    #[test]
    fn every_digit_is_kept() {
        for text in ["18446744073709551615", "-9007199254740993", "0.10", "1.2345E+03", "1e-7"] {
            assert_eq!(read(text, b',', &[]), Ok(Some(text.into())));
        }
    }

    #[test]
    fn plain_spellings_need_no_flag() {
        for (text, number) in [
            (" +007 ", "7"),
            (".5", "0.5"),
            ("5.", "5"),
            ("12,5", "12.5"),
            ("0,125", "0.125"),
            ("1,234.5", "1234.5"),
            ("1.234.567", "1234567"),
            ("1\u{202f}234,50 €", "1234.50"),
            ("1'234", "1234"),
            ("12,34,567", "1234567"),
            ("−3", "-3"),
            ("3-", "-3"),
            ("－１２．５", "-12.5"),
            ("($3.25)", "-3.25"),
            ("$-3.25", "-3.25"),
        ] {
            assert_eq!(read(text, b';', &[]), Ok(Some(number.into())), "{text}");
        }
    }

    #[test]
    fn what_is_not_a_number_is_refused() {
        for text in
            ["NA", "NaN", "inf", "-", "$", ".", "1e", "1e999", "5%", "--1", "1 2", "1.2.3", "0x1"]
        {
            assert!(read(text, b',', &[]).is_err_and(|error| !error.ambiguous), "{text}");
        }
    }

    #[test]
    fn other_numbers_settle_the_mark_or_it_is_asked_for() {
        assert_eq!(read("1.234", b',', &[]), Ok(Some("1.234".into())));
        assert_eq!(read("1.234", b';', &["2,5"]), Ok(Some("1234".into())));
        assert_eq!(read("1,234", b';', &["2,5"]), Ok(Some("1.234".into())));
        assert_eq!(read("1,234", b',', &["2.5"]), Ok(Some("1234".into())));
        let mixed = ["2.5", "2,5"];
        for (text, delimiter, sample) in
            [("1,234", b',', &[][..]), ("1.234", b';', &[]), ("1.234", b',', &mixed)]
        {
            assert!(read(text, delimiter, sample).is_err_and(|error| error.ambiguous), "{text}");
        }
    }

    #[test]
    fn a_stated_mark_is_held_to() {
        let options = Options { decimal: Some(Decimal::Comma), ..Options::default() };
        let mut numbers = Numbers::new(&options);
        numbers.observe("2.5");
        assert_eq!(numbers.read("1.234"), Ok(Some("1234".into())));
        assert_eq!(numbers.read("12"), Ok(Some("12".into())));
        assert!(numbers.read("2.5").is_err());
    }
}
