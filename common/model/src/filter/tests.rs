use super::Filter;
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
