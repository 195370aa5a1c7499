//! A filter and a value. The input's first line is the filter, and the rest is the value.

use foreshore_model::ErrorKind::Invalid;
use foreshore_model::item_json::compact;
use foreshore_model::{Filter, FilterParams, json, limits};

use crate::{Budget, Parser, accepted, first_line};

pub const FILTERS: Parser = Parser { seeds, check };

/// A step of a path can be two bytes, and is a node of a B-tree in memory.
const PARSING: Budget = Budget { fixed: 16 << 10, per_byte: 320 };
const MATCHING: Budget = Budget { fixed: 1 << 10, per_byte: 32 };

fn seeds() -> Vec<Vec<u8>> {
    let value = r#"{"country": "FR", "price": 19.5, "id": 9007199254740993, "ok": true,
        "tags": ["sale", 3, null], "size": {"w": [1e2, {"a b": "l'\u00e9t\u00e9"}]}}"#;
    let seeds = [
        ("country = 'FR' and price < 20 and tags contains 'sale'", value),
        ("not (id >= 9007199254740992.0 or ok != true) OR note == null", value),
        ("size.w[1].`a b` in ('l''été', -0.5, false) and tags not contains 3", value),
        ("$[0] <= \"b\" and $[1] not in (1, 2) and $[2] <> 1e6", r#"["a", "15", []]"#),
        ("size.w.`a b` is text and tags.x is not present", value),
        ("country starts with 'f' ignoring case and size.w exists and not exists(gone)", value),
        ("tags contains 'SALÉ' IGNORING CASE or id not in () or ok not exists", value),
        ("price < id and size.w[0] != $.size.w.`a b` and tags = $.tags ignoring case", value),
        ("distance(at.lat, at.lon, 48.85, -2.35) <= 5e5", r#"{"at": [{"lat": 49, "lon": 0.5}]}"#),
        ("a in:a and b contains:b", r#"{"a": ["x') or ('", 1E+2, null], "b": -1}"#),
        ("$ > 7", " 170141183460469231731687303715884105728 "),
    ];
    seeds.map(|(filter, value)| format!("{filter}\n{value}").into()).into()
}

fn check(input: &[u8]) -> bool {
    let (source, value) = first_line(input);
    let is_json = accepted(json::validate(value), Invalid).is_some();
    assert_eq!(accepted(json::validate_reader(value), Invalid).is_some(), is_json);
    let source = String::from_utf8_lossy(source);
    let is_bound = binds(&source, value);
    let Some(filter) = parse(&source) else { return is_bound };
    assert_eq!(filter.to_string(), source);

    let holds = MATCHING.hold(source.len() + value.len(), || filter.matches(value));
    if !is_json {
        return true;
    }
    let compacted = Vec::from_iter(compact(value));
    assert_eq!(filter.matches(&compacted), holds, "white space changes the answer");
    assert_eq!(filter.type_mismatch(&compacted), filter.type_mismatch(value));
    // The second has the same paths twice, and a further one that no test of the first may see.
    let negated = format!("not ({source})");
    let widened = format!("({source}) and ($[9].a = 0 or {source})");
    for (derived, expected) in [(negated, !holds), (widened, holds)] {
        match derived.parse::<Filter>() {
            Ok(filter) => assert_eq!(filter.matches(value), expected, "{derived}"),
            Err(error) => assert!(error.message().contains("over the limit"), "{derived}: {error}"),
        }
    }
    true
}

/// The value also serves as parameters. A filter that has been bound needs them no more.
fn binds(source: &str, params: &[u8]) -> bool {
    let params = accepted(String::from_utf8_lossy(params).parse::<FilterParams>(), Invalid);
    let bound = params.and_then(|it| accepted(Filter::from_options(Some(source), &[it]), Invalid));
    let Some(filter) = bound.flatten() else { return false };
    assert_eq!(filter.to_string().parse::<Filter>().unwrap(), filter);
    true
}

/// A refusal points into the filter.
fn parse(source: &str) -> Option<Filter> {
    let parsed = PARSING.hold(source.len(), || source.parse::<Filter>());
    if let Some(error) = parsed.as_ref().err().filter(|_| source.len() <= limits::FILTER.max) {
        let place = error.message().strip_prefix("the filter, at column ").unwrap();
        let column: usize = place.split(':').next().unwrap().parse().unwrap();
        assert!((1..=source.chars().count() + 1).contains(&column), "{error}");
    }
    accepted(parsed, Invalid)
}
