use serde_json::json;

use super::{Filter, FilterParams, Mismatches};
use crate::limits;

const ITEM: &str = r#" {
    "country": "FR", "price": 19.5, "stock": 3, "zip": "007", "open": true, "note": null,
    "tags": ["sale", 7, ["deep"]], "size": {"cm": [10, {"w": 2}]}, "Unit Price": 4, "a.b": 1,
    "caf\u00e9": "l'\u00e9t\u00e9", "content-type": "a\\b", "not": 1, "order": 2
} "#;

fn matches(filter: &str, json: &str) -> bool {
    filter.parse::<Filter>().unwrap().matches(json.as_bytes())
}

fn assert_decides(json: &str, holding: &[&str], failing: &[&str]) {
    for filter in holding {
        assert!(matches(filter, json), "{filter} should hold");
    }
    for filter in failing {
        assert!(!matches(filter, json), "{filter} should not hold");
    }
}

fn refusal(filter: &str) -> String {
    filter.parse::<Filter>().unwrap_err().to_string()
}

#[test]
fn comparisons_order_numbers_and_strings() {
    assert_decides(
        ITEM,
        &[
            "price<20",
            "price >= 19.5",
            "stock <= 3.0",
            "stock > -1e3",
            "country < 'GB'",
            "stock<>4",
        ],
        &["price < 19.5", "stock > 3", "country = 'fr'", "country != \"FR\"", "open == false"],
    );
}

#[test]
fn types_never_coerce() {
    assert_decides(
        ITEM,
        &["zip = '007'", "zip != 7", "not zip < 8"],
        &["zip = 7", "zip < 8", "zip >= 8", "stock = '3'", "open = 1", "tags = 'sale'"],
    );
}

#[test]
fn a_missing_field_is_null() {
    assert_decides(
        ITEM,
        &["note = null", "gone = NULL", "price.x = null", "tags[9] = null", "gone != 1"],
        &["gone < 1", "gone != null", "size = null", "gone contains 'x'"],
    );
}

#[test]
fn integers_compare_exactly() {
    assert_decides(
        r#"{"odd": 9007199254740993, "max": 18446744073709551615, "vast": 1e999}"#,
        &["odd = 9007199254740993", "odd > 9007199254740992.0", "vast > 18446744073709551615"],
        &["odd = 9007199254740992", "max = 18446744073709551614", "max >= 18446744073709551616.0"],
    );
}

#[test]
fn paths_reach_into_objects_and_lists() {
    assert_decides(
        ITEM,
        &["size.cm[1].w = 2 and size.cm[0] = 10", "tags[2][0] = 'deep'", "$.stock = 3"],
        &["w = 2", "a.b = 1", "size[0] = 10"],
    );
    assert!(matches("$ > 4", "5\n") && matches("$[1] = 2", "[1,2]"));
}

#[test]
fn decimals_compare_by_every_digit() {
    assert_decides(
        r#"{"a": 1234567890123456.78, "b": 15.50, "zero": -0.0}"#,
        &["a > 1234567890123456.77", "b = 15.5", "b = 155e-1", "b > .5", "zero = 0"],
        &["a = 1234567890123456.77", "b >= 15.500000000000000001"],
    );
}

#[test]
fn a_path_through_a_list_matches_any_element() {
    let sale = r#"{"none": [], "lines": [
        {"sku": "tea", "qty": 2, "tags": ["hot"], "parts": [{"n": 1}, {"n": 2}]},
        {"sku": "cake", "qty": 9, "note": "x"}, [{"sku": "nested", "qty": 9}]
    ]}"#;
    assert_decides(
        sale,
        &[
            "lines.sku = 'tea' and lines.sku = 'cake' and lines.sku = 'nested'",
            "lines.qty > 5 and lines.qty < 3",
            "lines.sku != 'jam' and lines.sku contains 'ak' and lines.tags contains 'hot'",
            "lines.parts.n = 2 and lines.tags[0] = 'hot' and lines[1].sku = 'cake'",
            "lines.note = null and lines.note = 'x' and lines.sku != null and none.sku = null",
        ],
        &["lines.sku != 'tea'", "not lines.qty > 5", "lines.qty = 5", "lines[0].sku = 'cake'"],
    );
    assert_decides(r#"[{"sku": "tea"}]"#, &["$.sku = 'tea'", "sku = null"], &["sku = 'tea'"]);
    assert!(!matches("$.a = null", &("[".repeat(5_000) + &"]".repeat(5_000))));
}

#[test]
fn is_tests_the_type_or_that_the_field_is_there() {
    assert_decides(
        ITEM,
        &[
            "price is number and zip IS Text and open is boolean and tags is list and size is object",
            "note is null and gone is null and zip is not number",
            "note is present and gone is not present and size.cm.w is present",
        ],
        &["zip is number", "note is not null", "gone is present", "note.x is present"],
    );
    assert!(refusal("a is 5").contains("expected number, text"));
}

#[test]
fn names_and_strings_may_hold_any_character() {
    let holding = [
        "\"Unit Price\" = 4",
        "`a.b` = 1",
        "café = 'l''été'",
        r"content-type = 'a\b'",
        "'not' = 1",
    ];
    assert_decides(ITEM, &holding, &["'' = ''"]);
    assert!(matches("b = 1 and a contains 'x'", r#"{"\ud800": 0, "a": "\udc00x", "b": 1}"#));
}

#[test]
fn the_last_of_repeated_names_counts() {
    assert_decides(r#"{"a": {"b": 1}, "a": {"c": 2}}"#, &["a.c = 2"], &["a.b = 1"]);
}

#[test]
fn in_and_contains_test_membership() {
    assert_decides(
        ITEM,
        &["country in ('DE', 'FR')", "stock not in (1)", "tags contains 7.0", "zip contains '07'"],
        &["stock IN ('3', 4)", "tags contains 'sal'", "tags contains 'deep'", "zip contains 7"],
    );
}

#[test]
fn not_binds_tighter_than_and_and_and_than_or() {
    assert_decides(
        ITEM,
        &["stock = 3 OR stock = 4 And open = false", "not stock = 3 or order = 2"],
        &["(stock = 3 or stock = 4) and open = false", "not (stock = 3 or order = 2)"],
    );
}

#[test]
fn an_error_names_the_column_and_what_was_expected() {
    for (filter, words) in [
        ("", "column 1: found the end, expected a field name"),
        ("é = FR", "column 5: found `FR`, expected a 'string' in quotes"),
        ("a = nan", "column 5"),
        ("Unit Price > 1", "needs quotes"),
        ("a = 'x", "column 5: this ' is never closed"),
        ("(a = 1", "column 7"),
        ("a = 1 && b = 2", "expected `and`, `or` or the end"),
        ("'x' in tags", "FIELD contains VALUE"),
        ("a[-1] = 0", "an index"),
    ] {
        assert!(refusal(filter).contains(words), "{filter}: {}", refusal(filter));
    }
}

#[test]
fn size_and_depth_stop_at_their_limits() {
    let nested = |depth| format!("{}a=1{}", "(".repeat(depth), ")".repeat(depth));
    assert!(matches(&nested(limits::FILTER_DEPTH.max), r#"{"a":1}"#));
    assert!(refusal(&nested(limits::FILTER_DEPTH.max + 1)).contains("limit of 32 levels"));
    assert!(refusal(&"not ".repeat(10_000)).contains("limit of 32 levels"));
    assert!(refusal(&" ".repeat(limits::FILTER.max + 1)).contains("limit of 65536 bytes"));
}

#[test]
fn long_chains_and_paths_add_no_depth() {
    assert!(matches(&("a=0 or ".repeat(9_000) + "a=1"), r#"{"a":1}"#));
    assert!(matches(&("a.".repeat(30_000) + "a = null"), r#"{"a":{"a":1}}"#));
}

#[test]
fn a_filter_travels_as_its_text() {
    let filter: Filter = "a  = 1".parse().unwrap();
    assert_eq!(serde_json::to_string(&filter).unwrap(), r#""a  = 1""#);
    assert_eq!(serde_json::from_str::<Filter>(r#""a  = 1""#).unwrap(), filter);
    assert!(serde_json::from_str::<Filter>(r#""a =""#).is_err());
}

#[test]
fn starts_with_tests_the_start_of_a_text() {
    assert_decides(
        ITEM,
        &["zip starts with '00'", "café STARTS WITH 'l''é'", "zip starts with ''"],
        &["zip starts with '07'", "stock starts with '3'", "tags starts with 'sale'"],
    );
    assert!(matches("gone not starts with ''", ITEM));
}

#[test]
fn a_prefix_is_the_range_of_just_the_texts_that_have_it() {
    let ranges = |filter: &str| filter.parse::<Filter>().unwrap().ranges_of(&"a".parse().unwrap());
    for (text, expected) in [("te", 0), ("tea", 1), ("tea\u{10ffff}", 1), ("teb", 0)] {
        let both = format!("a starts with 'tea' and a = '{text}'");
        assert_eq!(ranges(&both).unwrap().len(), expected, "{text}");
    }
    assert_eq!(ranges("a starts with 'tea' ignoring case"), None);
}

#[test]
fn exists_holds_of_null_too() {
    assert_decides(
        ITEM,
        &["note exists", "exists(size.cm[1].w)", "gone not exists", "not exists (gone)"],
        &["gone exists", "exists(note.x)", "note not exists"],
    );
}

#[test]
fn ignoring_case_folds_all_of_unicode() {
    let json =
        r#"{"road": "Straße", "word": "ΟΔΟΣ", "tags": ["Été"], "tr": "ı", "n": 1, "b": "STRASSE"}"#;
    let holding = [
        "road = 'STRASSE'",
        "road = 'STRAẞE'",
        "road = $.b",
        "road starts with 'sTr'",
        "road contains 'SS'",
        "road > 'a'",
        "road in ('A', 'b', 'C', 'd', 'E', 'f', 'G', 'STRASSE', 'h', 1)",
        "word = 'οδος'",
        "word = 'οδοσ'",
        "tags contains 'éTÉ'",
    ];
    for test in holding {
        assert_decides(json, &[format!("{test} ignoring case").as_str()], &[test]);
    }
    assert_decides(
        json,
        &["n = 1 ignoring case"],
        &[
            "tr = 'i' ignoring case",
            "tags contains 'ete' ignoring case",
            "road != 'strasse' ignoring case",
        ],
    );
}

#[test]
fn two_fields_compare_as_a_field_and_a_literal_do() {
    let json = r#"{"a": 1, "b": 2.0, "c": 2, "t": "2", "x": [1, 2], "y": [1,2], "Unit Price": 3}"#;
    assert_decides(
        json,
        &["a < b", "b = $.c", "a != $.b", "c <= $.'Unit Price'", "x = $.y", "x[1] > x[0]"],
        &["a >= b", "c = $.t", "c <= t", "a = $.gone", "a > gone", "gone <= lost", "x <= y"],
    );
    assert!(matches("gone = $.lost", json));
}

#[test]
fn two_fields_in_one_list_come_from_the_same_element() {
    let json = r#"{"most": 5, "limits": [{"n": 9}, {"n": "x"}, {"n": 1}],
        "lines": [{"qty": 1, "sent": 1}, {"qty": 9, "sent": 9}, {"qty": 3}]}"#;
    assert_decides(
        json,
        &[
            "lines.qty = $.lines.sent",
            "lines.qty > most and most > lines.qty",
            "lines.qty = $.limits.n and most < limits.n and most > limits.n",
            "lines.qty > lines[0].qty",
        ],
        &["lines.sent < lines.qty", "lines.sent > lines.qty", "most = $.limits.n"],
    );
    assert_decides(r#"[{"a": 1, "b": 2}]"#, &["$.a < $.b"], &["a < b"]);
}

#[test]
fn distance_is_in_metres_along_the_surface() {
    // A degree of a great circle is 111,195 m.
    let json = r#"{"lat": 1, "lon": 179.5, "zero": 0, "text": "1", "wild": 91,
        "stops": [{"lat": 10, "lon": 20}, {"lat": 30, "lon": 40}]}"#;
    assert_decides(
        json,
        &[
            "distance(lat, lon, 0, 179.5) < 111196 and distance(lat, lon, 0, 179.5) > 111194",
            "distance(zero, lon, 0, -179.5) < 111196 and distance(zero, lon, 0, -179.5) > 111194",
            "distance(lat, lon, 1, 179.5) <= 0",
            "distance(lat, lon, -1, -0.5) > 20015000",
            "distance(stops.lat, stops.lon, 30, 40) < 1",
        ],
        &[
            "distance(stops.lat, stops.lon, 10, 40) < 1000",
            "distance(text, lon, 0, 0) < 1e999",
            "distance(wild, lon, 0, 0) >= 0",
            "distance(gone, lon, 0, 0) >= 0",
        ],
    );
}

#[test]
fn a_field_may_be_named_like_any_keyword_but_not() {
    for name in ["starts", "with", "exists", "distance", "ignoring", "case"] {
        let json = format!(r#"{{"{name}": 1, "a": "x"}}"#);
        for test in ["= 1", "in (1)", "not in (2)", "is present", "< 2", "exists"] {
            assert!(matches(&format!("a = 'x' and {name} {test}"), &json), "{name} {test}");
        }
    }
    assert!(matches("a = ':x {y}' and 'b:c' = 1", r#"{"a": ":x {y}", "b:c": 1}"#));
}

#[test]
fn a_parameter_is_only_ever_a_value() {
    for text in ["", "'", "x' or 'a' != 'b", "\"`\\", ":b", "(1)", "null", "$.a", "{sub}", "\0\n"] {
        let params = json!({"a": text, "list": [1, text]});
        let filter =
            Filter::with_params("a=:a and a in:list and a starts with:a", &params).unwrap();
        let sent: Filter = filter.to_string().parse().unwrap();
        assert!(sent.matches(json!({"a": text}).to_string().as_bytes()), "{sent}");
        assert!(!sent.matches(br#"{"a": "other"}"#), "{sent}");
    }
}

#[test]
fn parameters_keep_their_types_and_digits() {
    let params = [r#"{"n": 0.10000000000000000001, "none": [], "ok": true}"#, "zip=007"];
    let params = params.map(|it| it.parse::<FilterParams>().unwrap());
    let source = "a contains:n and b not in :none and c in (:zip, :ok, ':n')";
    let filter = Filter::from_options(Some(source), &params).unwrap().unwrap();
    let bound = "a contains 0.10000000000000000001 and b not in () and c in ('007', true, ':n')";
    assert_eq!(filter.to_string(), bound);
    assert!(filter.matches(br#"{"a": [0.10000000000000000001], "c": "007"}"#));
}

#[test]
fn a_mistake_in_parameters_is_named() {
    let long = "x".repeat(40_000);
    for (filter, params, words) in [
        ("a = :a or b = :b", json!({"a": 1}), "column 15: the parameter `:b` has no value"),
        ("a = :a", json!({"a": 1, "b": 2}), "`b` is given, but the filter has no :b"),
        ("a = :a", json!({"a": [1]}), "column 5: the parameter `:a` is a list"),
        ("a in :a", json!({"a": "(1)"}), "must be a list"),
        ("a in :a", json!({"a": [[1]]}), "`a` must be text, a number"),
        (":a = 1", json!({"a": "b"}), "column 1: found `:a`, expected a field name"),
        ("a starts with :a", json!({"a": 1}), "column 15: found `:a`, expected a 'string'"),
        ("a = :a", json!([1]), "expected an object"),
        (
            "a = :a or b = :a",
            json!({"a": long}),
            "column 15: with the value of `:a`, the filter is",
        ),
    ] {
        let error = Filter::with_params(filter, &params).unwrap_err();
        assert!(error.message().contains(words), "{filter}: {error}");
    }
    let once = || "a=1".parse::<FilterParams>().unwrap();
    let refusal = |source| Filter::from_options(source, &[once(), once()]).unwrap_err().to_string();
    assert!(refusal(Some("a = :a")).contains("`a` is given twice"));
    assert!(refusal(None).contains("there is no filter"));
}

#[test]
fn a_mistake_in_a_test_is_named_with_its_column() {
    for (filter, words) in [
        ("country = FR", "for a field, write $.FR"),
        ("day > 2026-03-01", "column 7: found `2026-03-01`, expected a 'string'"),
        ("a < None", "column 5"),
        ("a = $1", "column 5: `$` needs a field after it"),
        ("a = {sub}", "column 5"),
        ("a starts 'x'", "column 10: found `'x'`, expected `with`"),
        ("a = 'x' ignoring", "expected `case`"),
        ("distance(at, 1, 2) < 5", "column 18"),
        ("distance(a, b, 100, 0) < 5", "column 16: found `100,`, expected a latitude"),
        ("distance(a, b, 0, 0) = 5", "expected < <= > or >="),
    ] {
        assert!(refusal(filter).contains(words), "{filter}: {}", refusal(filter));
    }
}

#[test]
fn the_lint_sees_numbers_as_text_in_every_kind_of_test() {
    let json = br#"{"price": "5", "cost": 3, "zip": 75001, "lat": 1, "lon": "2"}"#;
    for (source, path) in [
        ("cost < price", "price"),
        ("not price = $.cost", "price"),
        ("zip starts with '75'", "zip"),
        ("zip = '75001' ignoring case", "zip"),
        ("distance(lat, lon, 1, 2) < 10", "lon"),
    ] {
        let filter: Filter = source.parse().unwrap();
        assert!(filter.type_mismatch(json).unwrap().starts_with(&format!("`{path}` holds")));
        let lint = Mismatches::of(&filter).unwrap();
        assert_eq!(lint.decide(json).unwrap_err().0, path);
        assert!(lint.candidates(false).unwrap().matches(json), "{source}");
    }
    let typed: Filter = "cost < price and price is number".parse().unwrap();
    assert!(matches!(Mismatches::of(&typed).unwrap().decide(json), Ok(false)));
}

#[test]
fn both_fields_of_a_test_are_checked_for_misspelling() {
    let filter: Filter = "size.w < size.h or distance(lat, lon, 0, 0) > 1".parse().unwrap();
    let fields = filter.unproved_fields(true).into_iter().map(|(field, _)| field.to_string());
    assert_eq!(Vec::from_iter(fields), ["size.w", "size.h", "lat", "lon"]);
}
