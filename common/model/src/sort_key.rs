//! Sort keys: JSON values as bytes that compare as the values do, exactly.
//!
//! A key has a *part* for each field: a tag, a body, and the byte 1. The tag and the body use only
//! the bytes 2 to 254. So no part starts with another, and negating every byte of a part reverses
//! its order. No key has a zero, which is what ends it in an index entry or a page token.
//!
//! A text's body is its UTF-8, with 2 added to each byte. A number is written as `0.DIGITS` times a
//! power of ten, with no zero at either end of the digits. Its body is that exponent and then the
//! digits, both negated if the number is negative.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use crate::filter::{Field, SCALAR_TERMS, TEXT_BYTES, term};

const END: u8 = 1;

const NULL: u8 = 2;
const FALSE: u8 = 3;
const TRUE: u8 = 4;
const NEGATIVE: u8 = 5;
const ZERO: u8 = 6;
const POSITIVE: u8 = 7;
const TEXT: u8 = 8;
const LIST: u8 = 9;
const OBJECT: u8 = 10;

/// The exponents that take one byte, which is the exponent plus [`EXPONENT_BIAS`]. Any other is one
/// of two marks, and 20 digits.
const SMALL_EXPONENTS: RangeInclusive<i64> = -100..=100;
const EXPONENT_BIAS: i64 = 128;
const BELOW_SMALL: u8 = 3;
const ABOVE_SMALL: u8 = 250;
/// Follows a negative number's digits, so that -0.1 comes after -0.12.
const AFTER_DIGITS: u8 = 254;

/// The place of a value in an [`Order`](crate::Order). Keys of one order compare as their values do.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SortKey(#[doc(hidden)] pub Vec<u8>);

#[doc(hidden)]
impl SortKey {
    /// A part for each field.
    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        self.0.split_inclusive(|byte| *byte == END || *byte == END.wrapping_neg())
    }

    pub fn digest(&self) -> [u8; 32] {
        blake3::hash(&self.0).into()
    }
}

/// Turns an ascending part, or the start of one, into a descending one, or back.
pub fn invert(part: &mut [u8]) {
    part.iter_mut().for_each(|byte| *byte = byte.wrapping_neg());
}

/// Appends a field's ascending part.
pub(crate) fn push_part(key: &mut Vec<u8>, field: &Field) {
    match field {
        Field::Null => key.push(NULL),
        Field::Bool(truth) => key.push(if *truth { TRUE } else { FALSE }),
        Field::Integer(integer) => push_number(key, &integer.to_string()),
        Field::Decimal(_, text) => push_number(key, text),
        Field::Text(text) => {
            key.push(TEXT);
            key.extend(text.bytes().map(|byte| byte + 2));
        }
        Field::List(_) => key.push(LIST),
        Field::Object(_) => key.push(OBJECT),
    }
    key.push(END);
}

fn push_number(key: &mut Vec<u8>, text: &str) {
    const FARTHEST: i64 = 1 << 62;
    let (mantissa, power) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let overflow = if power.starts_with('-') { -FARTHEST } else { FARTHEST };
    let power = power.parse().unwrap_or(overflow).clamp(-FARTHEST, FARTHEST);
    let digits = || mantissa.bytes().filter(u8::is_ascii_digit);
    let Some(zeros) = digits().position(|digit| digit != b'0') else { return key.push(ZERO) };
    let whole = mantissa.bytes().take_while(|byte| *byte != b'.').filter(u8::is_ascii_digit);
    let exponent = power + whole.count() as i64 - zeros as i64;

    let is_negative = mantissa.starts_with('-');
    key.push(if is_negative { NEGATIVE } else { POSITIVE });
    let body = key.len();
    if SMALL_EXPONENTS.contains(&exponent) {
        key.push((exponent + EXPONENT_BIAS) as u8);
    } else {
        key.push(if exponent < 0 { BELOW_SMALL } else { ABOVE_SMALL });
        key.extend(format!("{:020}", exponent as u64).bytes());
    }
    key.extend(digits().skip(zeros));
    while key.pop_if(|digit| *digit == b'0').is_some() {}
    if is_negative {
        invert(&mut key[body..]);
        key.push(AFTER_DIGITS);
    }
}

/// The exponent and the digits of a number's part. None for any other part.
fn number_in(part: &[u8]) -> Option<(i64, String)> {
    let body = match part {
        [POSITIVE, body @ .., END] => body.to_vec(),
        [NEGATIVE, body @ .., AFTER_DIGITS, END] => {
            body.iter().map(|it| it.wrapping_neg()).collect()
        }
        _ => return None,
    };
    let (exponent, digits) = match body.split_first()? {
        (&(BELOW_SMALL | ABOVE_SMALL), rest) => {
            let (exponent, digits) = rest.split_at_checked(20)?;
            (str::from_utf8(exponent).ok()?.parse::<u64>().ok()? as i64, digits)
        }
        (exponent, digits) => (i64::from(*exponent) - EXPONENT_BIAS, digits),
    };
    Some((exponent, String::from_utf8(digits.to_vec()).ok()?))
}

/// Whether this ascending part's value has a [term](term_of) that no other value for which this is
/// true has. The terms of such values are therefore in their exact order.
pub fn has_exact_term(part: &[u8]) -> bool {
    match part {
        [FALSE | TRUE | ZERO, END] => true,
        // A term ends at a zero byte.
        [TEXT, text @ .., END] => text.len() < TEXT_BYTES && !text.contains(&2),
        // A float tells apart all numbers of 15 digits, and all whole numbers below 9e15.
        _ => number_in(part).is_some_and(|(exponent, digits)| match digits.len() {
            ..=15 => SMALL_EXPONENTS.contains(&exponent),
            16 => exponent == 16 && !digits.starts_with('9'),
            _ => false,
        }),
    }
}

/// The term that an index of one field has for an ascending part, or what the terms start with of
/// the parts that start so. For a value with no term, bytes before or after those of all scalars.
pub fn term_of(part: &[u8]) -> Vec<u8> {
    let number = |sign: f64| {
        let parse =
            |(exponent, digits): (i64, String)| format!("0.{digits}e{exponent}").parse().ok();
        Field::Decimal(sign * number_in(part).and_then(parse).unwrap_or(f64::INFINITY), "".into())
    };
    let field = match part {
        [FALSE, ..] => Field::Bool(false),
        [TRUE, ..] => Field::Bool(true),
        [NEGATIVE, ..] => number(-1.0),
        [ZERO, ..] => Field::Integer(0),
        [POSITIVE, ..] => number(1.0),
        [TEXT, body @ ..] => {
            let text = Vec::from_iter(body.iter().map_while(|byte| byte.checked_sub(2)));
            Field::Text(String::from_utf8_lossy(&text).into_owned().into())
        }
        [LIST | OBJECT, ..] => return vec![SCALAR_TERMS.end],
        _ => Field::Null,
    };
    let mut term = term(&field, false).unwrap_or_else(|| vec![0]);
    if matches!(field, Field::Text(_)) && !part.ends_with(&[END]) {
        term.pop();
    }
    term
}

/// A point between values: just before, or just after, all whose ascending parts start so.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cut {
    pub start: Vec<u8>,
    pub is_after: bool,
}

impl Cut {
    pub(crate) fn compare(&self, other: &Self) -> Ordering {
        fn bytes(cut: &Cut) -> impl Iterator<Item = u8> {
            cut.start.iter().copied().chain([if cut.is_after { u8::MAX } else { 0 }])
        }
        bytes(self).cmp(bytes(other))
    }
}

/// The values between two points.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValueRange {
    pub low: Cut,
    pub high: Cut,
}

impl ValueRange {
    fn spanning(low: Vec<u8>, high: Vec<u8>) -> Self {
        Self { low: Cut { start: low, is_after: false }, high: Cut { start: high, is_after: true } }
    }

    pub(crate) fn only(value: &Field) -> Self {
        let mut part = Vec::new();
        push_part(&mut part, value);
        Self::spanning(part.clone(), part)
    }

    /// The texts that start with this one.
    pub(crate) fn starting_with(text: &Field) -> Self {
        let mut start = Self::only(text).low.start;
        start.pop();
        Self::spanning(start.clone(), start)
    }

    /// The values of the same type that compare with `value` as `accepts` wants. It accepts either
    /// the lesser ones or the greater ones.
    pub(crate) fn beside(value: &Field, accepts: fn(Ordering) -> bool) -> Self {
        let (start, is_inclusive) = (Self::only(value).low.start, accepts(Ordering::Equal));
        let mut range = match start[0] {
            FALSE | TRUE => Self::spanning(vec![FALSE], vec![TRUE]),
            NEGATIVE | ZERO | POSITIVE => Self::spanning(vec![NEGATIVE], vec![POSITIVE]),
            tag => Self::spanning(vec![tag], vec![tag]),
        };
        if accepts(Ordering::Less) {
            range.high = Cut { start, is_after: is_inclusive };
        } else {
            range.low = Cut { start, is_after: !is_inclusive };
        }
        range
    }

    /// The part of its one value, if it has only one.
    pub fn only_part(&self) -> Option<&[u8]> {
        let Self { low, high } = self;
        (low.start == high.start && low.start.ends_with(&[END])).then_some(&low.start[..])
    }

    /// None if they have no value in common.
    pub(crate) fn intersection(&self, other: &Self) -> Option<Self> {
        let low = std::cmp::max_by(&self.low, &other.low, |a, b| a.compare(b));
        let high = std::cmp::min_by(&self.high, &other.high, |a, b| a.compare(b));
        low.compare(high).is_lt().then(|| Self { low: low.clone(), high: high.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ascending. Those in one list are equal.
    const VALUES: &[&[&str]] = &[
        &["null"],
        &["false"],
        &["true"],
        &["-1e999999"],
        &["-1e200"],
        &["-9007199254740993"],
        &["-9007199254740992"],
        &["-10", "-1e1", "-10.00"],
        &["-0.12"],
        &["-0.1"],
        &["-1e-200"],
        &["0", "-0", "0.0", "-0e7"],
        &["1e-999999"],
        &["1e-200"],
        &["0.05", "5E-2"],
        &["0.1"],
        &["0.10000000000000000001"],
        &["1", "1.0", "0.1e+1", "100e-2"],
        &["9"],
        &["10"],
        &["1798761600000001"],
        &["9007199254740992"],
        &["9007199254740993", "9007199254740993.0"],
        &["1000000000000000000000000000000000000000000000001"],
        &["1e200"],
        &["1e999999"],
        &[r#""""#],
        &[r#""\u0000""#],
        &[r#""1""#],
        &[r#""a""#, r#""\u0061""#],
        &[r#""a\u0000""#],
        &[r#""ab""#],
        &[r#""é""#],
        &[r#""🌊""#],
        &["[]", "[2]"],
        &["{}", r#"{"a":1}"#],
    ];

    /// Each value's rank, its field and its part.
    fn parts() -> Vec<(usize, Field<'static>, Vec<u8>)> {
        let ranked = VALUES.iter().enumerate();
        let values = ranked.flat_map(|(rank, equal)| equal.iter().map(move |json| (rank, *json)));
        let read = |(rank, json): (usize, &'static str)| {
            let (field, mut part) = (Field::read(json).unwrap(), Vec::new());
            push_part(&mut part, &field);
            (rank, field, part)
        };
        values.map(read).collect()
    }

    #[test]
    fn parts_compare_as_their_values_do_either_way() {
        let parts = parts();
        for (rank, field, part) in &parts {
            let mut inverted = part.clone();
            invert(&mut inverted);
            let both = SortKey([&part[..], &inverted[..]].concat());
            assert!(both.parts().eq([&part[..], &inverted[..]]) && !both.0.contains(&0));
            for (other_rank, other_field, other) in &parts {
                assert_eq!(part.cmp(other), rank.cmp(other_rank), "{field:?} {other_field:?}");
                let mut other = other.clone();
                invert(&mut other);
                assert_eq!(inverted.cmp(&other), other_rank.cmp(rank));
            }
        }
    }

    #[test]
    fn a_part_gives_its_values_term_and_exact_terms_are_distinct() {
        let parts = parts();
        for (_, field, part) in &parts {
            assert!(term(field, false).is_none_or(|term| term == term_of(part)), "{field:?}");
        }
        assert!(parts.iter().map(|(.., part)| term_of(part)).is_sorted());
        let exact = Vec::from_iter(parts.iter().filter(|(.., part)| has_exact_term(part)));
        assert!(exact.len() > 20);
        assert!(exact.is_sorted_by(|a, b| a.0 == b.0 || term_of(&a.2) < term_of(&b.2)));
    }
}
