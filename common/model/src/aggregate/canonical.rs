//! One JSON text for all the values that a filter takes as equal, and the order of such values.

use std::cmp::Ordering;

use bigdecimal::BigDecimal;

use crate::filter::Field;
use crate::item_json::{compact, write_json};

/// Whatever has up to this many digits could be a [`Field::Integer`], and is written as one is.
const PLAIN_DIGITS: u32 = i128::MAX.ilog10();

pub(super) fn as_json(field: &Field) -> String {
    match field {
        Field::Null => "null".into(),
        Field::Bool(truth) => truth.to_string(),
        Field::Integer(integer) => integer.to_string(),
        Field::Decimal(_, text) => {
            field.exact().map_or_else(|| text.to_string(), |number| decimal_json(&number))
        }
        Field::Text(text) => serde_json::Value::from(&**text).to_string(),
        Field::List(json) | Field::Object(json) => {
            String::from_utf8_lossy(&Vec::from_iter(compact(json.as_bytes()))).into()
        }
    }
}

/// Appends [`as_json`] of a stored field. The usual ones need no allocation.
#[inline]
pub(super) fn push_json(out: &mut Vec<u8>, field: &Field) {
    match field {
        Field::Null => out.extend_from_slice(b"null"),
        Field::Bool(truth) => write_json(out, truth),
        Field::Integer(integer) if i64::try_from(*integer).is_ok() => {
            write_json(out, &(*integer as i64));
        }
        Field::Decimal(_, text)
            if text.len() <= PLAIN_DIGITS as usize && !text.contains(['e', 'E']) =>
        {
            // A short number with no exponent that is not an integer has a point.
            let trimmed = text.trim_end_matches('0').trim_end_matches('.');
            out.extend_from_slice(if trimmed == "-0" { "0" } else { trimmed }.as_bytes());
        }
        Field::Text(text) => write_json(out, &**text),
        _ => out.extend_from_slice(as_json(field).as_bytes()),
    }
}

pub(super) fn decimal_json(number: &BigDecimal) -> String {
    let number = number.normalized();
    if number.fractional_digit_count().abs() <= i64::from(PLAIN_DIGITS) {
        number.to_plain_string()
    } else {
        number.to_scientific_notation()
    }
}

/// Null, booleans, numbers, text, lists and then objects.
pub(super) fn order(ours: &Field, theirs: &Field) -> Ordering {
    ours.compare(theirs).unwrap_or_else(|| ours.kind().cmp(&theirs.kind()))
}
