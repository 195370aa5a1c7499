//! Compares a case's actual results with the expected ones, and describes each difference.

use std::collections::BTreeMap;

use bytes::Bytes;
use foreshore::{Format, Result};
use serde_json::Value;

use super::cases::{ExpectedItem, ExpectedOutcome, Json};
use crate::output::escape;

/// How far a distance may be off, as a share of itself.
const TOLERANCE: f64 = 1e-4;

/// Values by namespace, id and key.
pub type Items = BTreeMap<(String, String, Bytes), Bytes>;

/// `outcome` holds the result of a call or a distance, and none for a compaction.
pub fn outcome(expected: &ExpectedOutcome, outcome: &Result<Option<Bytes>>) -> Option<String> {
    let met = match (expected, outcome) {
        (ExpectedOutcome::Success, Ok(_)) => true,
        (ExpectedOutcome::Result(Json(json)), Ok(Some(result))) => same(json, result, Format::Json),
        (ExpectedOutcome::Near(wanted), Ok(Some(result))) => serde_json::from_slice::<f64>(result)
            .is_ok_and(|got| (got - wanted).abs() <= TOLERANCE * wanted.abs().max(TOLERANCE)),
        (ExpectedOutcome::Error(words), Err(error)) => error.message().contains(words),
        _ => false,
    };
    let expected = match expected {
        ExpectedOutcome::Success => "success".into(),
        ExpectedOutcome::Result(Json(json)) => format!("the result {json}"),
        ExpectedOutcome::Near(number) => format!("the result {number}"),
        ExpectedOutcome::Error(words) => format!("an error with {words:?}"),
    };
    let got = match outcome {
        Ok(None) => "success".into(),
        Ok(Some(result)) => format!("the result {}", escape(result, &[])),
        Err(error) => format!("the error: {error}"),
    };
    (!met).then(|| format!("expected {expected}, got {got}"))
}

pub fn items(
    expected: &[ExpectedItem],
    mut found: Items,
    format: impl Fn(&str) -> Format,
) -> Vec<String> {
    let mut faults = Vec::new();
    let mut differs = |(ns, id, key): &(String, String, Bytes), expected: &str, got: &[u8]| {
        let key = if key.is_empty() { "".into() } else { format!(" key {}", escape(key, &[])) };
        faults.push(format!("{ns}/{id}{key}: expected {expected}, got {}", escape(got, &[])));
    };
    for ExpectedItem { ns, id, key, value } in expected {
        let place = (ns.clone(), id.clone(), key.clone().into());
        match found.remove(&place) {
            Some(got) if same(value, &got, format(ns)) => {}
            Some(got) => differs(&place, value, &got),
            None => differs(&place, value, b"no item"),
        }
    }
    found.iter().for_each(|(place, got)| differs(place, "no item", got));
    faults
}

/// In JSON, spacing and the order of fields do not count.
fn same(expected: &str, got: &[u8], format: Format) -> bool {
    let parse = |json| serde_json::from_slice::<Value>(json).ok();
    let expected = expected.as_bytes();
    expected == got
        || format == Format::Json && parse(got).is_some_and(|got| Some(got) == parse(expected))
}

#[cfg(test)]
mod tests {
    use foreshore::Error;

    use super::*;

    #[test]
    fn an_ending_is_met_only_by_its_own_kind_of_outcome() {
        let result = ExpectedOutcome::Result(Json(r#"{"a": 1, "b": 2}"#.into()));
        let endings = [ExpectedOutcome::Success, result, ExpectedOutcome::Error("sold out".into())];
        for (outcome, met) in [
            (Ok(Some(r#"{"b":2,"a":1}"#.into())), [true, true, false]),
            (Ok(Some(r#""sold out""#.into())), [true, false, false]),
            (Ok(None), [true, false, false]),
            (Err(Error::plugin("tea is sold out")), [false, false, true]),
            (Err(Error::plugin("no such product")), [false, false, false]),
        ] {
            assert_eq!(endings.each_ref().map(|it| super::outcome(it, &outcome).is_none()), met);
        }
    }

    #[test]
    fn a_distance_may_be_off_by_rounding_and_no_more() {
        let is_met = |got: &'static str| {
            super::outcome(&ExpectedOutcome::Near(-343.5), &Ok(Some(got.into()))).is_none()
        };
        assert_eq!(["-343.51", "-343.6", "343.5", "inf"].map(is_met), [true, false, false, false]);
    }

    #[test]
    fn changed_missing_and_extra_items_are_each_named() {
        let held = |(ns, id, value): (&str, &str, &str)| ExpectedItem {
            ns: ns.into(),
            id: id.into(),
            key: String::new(),
            value: value.into(),
        };
        let expected = [("json", "a", "[1, 2]"), ("bytes", "a", "[1, 2]"), ("json", "b", "1")];
        let found =
            [("json", "a", "", "[1,2]"), ("bytes", "a", "", "[1,2]"), ("json", "b", "k", "1")]
                .map(|(ns, id, key, value)| ((ns.into(), id.into(), key.into()), value.into()));
        let format = |ns: &str| if ns == "json" { Format::Json } else { Format::Bytes };
        assert_eq!(
            items(&expected.map(held), found.into(), format),
            [
                "bytes/a: expected [1, 2], got [1,2]",
                "json/b: expected 1, got no item",
                "json/b key k: expected no item, got 1",
            ]
        );
    }
}
