use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

fn patched(value: Option<&str>, patch: &Patch) -> Result<String> {
    patch.validate()?;
    Ok(String::from_utf8(patch.apply(value.map(str::as_bytes))?.into()).unwrap())
}

fn merged(value: &str, merge: &str) -> String {
    patched(Some(value), &Patch::new("n", "i").merge(merge.to_owned())).unwrap()
}

fn added(value: &str, field: &str, by: &str) -> Result<String> {
    patched(Some(value), &Patch::new("n", "i").add(field, by))
}

#[test]
fn objects_merge_null_removes_and_anything_else_replaces() {
    for (value, merge, expected) in [
        (r#"{"a":1,"b":2}"#, r#"{"a":null,"c":3,"d":null}"#, r#"{"b":2,"c":3}"#),
        (r#"{"a":{"b":1,"c":2}}"#, r#"{"a":{"b":[null]}}"#, r#"{"a":{"b":[null],"c":2}}"#),
        (r#"{"a":[1],"b":null}"#, r#"{"a":{"x":{"y":null}}}"#, r#"{"a":{"x":{}},"b":null}"#),
        ("[1,2]", r#"{"a":1}"#, r#"{"a":1}"#),
        (r#"{"a":1}"#, " null\n", "null"),
        (r#"{"a":1,"b":2,"\u0061":3}"#, r#"{"a":null}"#, r#"{"b":2}"#),
        ("{}", r#"{"q\"":1}"#, r#"{"q\"":1}"#),
    ] {
        assert_eq!(merged(value, merge), expected);
    }
}

#[test]
fn what_is_not_patched_keeps_its_bytes_and_its_order() {
    let value = " {\n  \"z\": 1.10 ,\n  \"caf\\u00e9\" : [1e3, {}],\n  \"a\": {\"n\": 1}\n}\n";
    assert_eq!(merged(value, "{}"), value);
    assert_eq!(merged(value, r#"{"a":{"n":2}}"#), value.replace("\"n\": 1", "\"n\": 2"));
    assert_eq!(merged(value, r#"{"z":null}"#), value.replace("\"z\": 1.10 ,\n  ", ""));
    assert_eq!(added(value, "café[0]", "1").unwrap(), value.replace("1e3", "1001"));
}

#[test]
fn sums_are_exact_and_keep_their_decimal_places() {
    for (value, by, sum) in [
        ("0.1", "0.2", "0.3"),
        ("1.50", "+1", "2.50"),
        ("2.50", "-2.5", "0.00"),
        ("9007199254740993", "-2", "9007199254740991"),
        ("9223372036854775807", "1", "9223372036854775808"),
        ("18446744073709551615", "1e2", "18446744073709551715"),
        ("null", "-0.05", "-0.05"),
    ] {
        assert_eq!(added(value, "$", by).unwrap(), sum);
    }
}

#[test]
fn additions_follow_the_merge_and_create_what_is_missing() {
    let patch = Patch::new("n", "i").add("a", 1).add("b.c", 0.5).add("a", 1).merge(r#"{"a":5}"#);
    assert_eq!(patched(None, &patch).unwrap(), r#"{"a":7,"b":{"c":0.5}}"#);
    assert_eq!("'x=y' = -3".parse(), Ok(Addition { field: "'x=y'".into(), by: "-3".into() }));
}

#[test]
fn a_patch_that_cannot_be_applied_says_why() {
    let (value, deep) = (r#"{"s":"1","l":[1],"big":1e308}"#, ["a"; 101].join("."));
    for (field, by, words) in [
        ("s", "1", "cannot add to s: expected a number, and found a value of type text"),
        ("l.n", "1", "expected an object on its path, and found a value of type list"),
        ("l[1]", "1", "has no element 1"),
        ("gone[0]", "1", "expected a list"),
        ("big", "1e308", "beyond a 64-bit float"),
        ("big", "1e-900", "over 1000 digits"),
        ("n", "NaN", "`NaN` is not a number"),
        ("n", "1e999999999", "is not a number of up to"),
        (deep.as_str(), "1", "nesting depth"),
    ] {
        let error = added(value, field, by).unwrap_err();
        assert!(error.message().contains(words), "{field}: {error}");
    }
    let refusal = |patch: Patch| patched(Some(value), &patch).unwrap_err().to_string();
    assert!(refusal(Patch::new("n", "i")).contains("needs JSON to merge"));
    assert!(refusal(Patch::new("n", "i").merge("{")).contains(json::NOT_JSON));
    let nearly_full = json!({"pad": "x".repeat(limits::PATCHED.max - 16)}).to_string();
    assert!(refusal(Patch::new("n", "i").merge(nearly_full)).contains("over the limit"));
}

/// A merge patch on parsed values.
fn merge_parsed(target: &mut Value, patch: &Value) {
    let Value::Object(members) = patch else { return target.clone_from(patch) };
    if !target.is_object() {
        *target = json!({});
    }
    for (name, value) in members {
        if value.is_null() {
            target.as_object_mut().unwrap().remove(name);
        } else {
            merge_parsed(&mut target[name], value);
        }
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let scalar = prop::sample::select(vec![json!(null), json!(1), json!("\",}"), json!([null])]);
    scalar.prop_recursive(3, 24, 4, |inner| {
        let name = prop::sample::select(vec!["a", "b", "é", "\":"]).prop_map(String::from);
        prop::collection::vec((name, inner), 0..4)
            .prop_map(|members| Value::Object(members.into_iter().collect()))
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(500)
    })]

    #[test]
    fn merging_text_gives_what_merging_parsed_values_does(value in any_json(), patch in any_json()) {
        let mut expected = value.clone();
        merge_parsed(&mut expected, &patch);
        for [value, patch] in [[value.to_string(), format!("{patch:#}")], [format!("{value:#}"), patch.to_string()]] {
            let found: Value = serde_json::from_str(&merged(&value, &patch)).unwrap();
            prop_assert_eq!(&found, &expected);
        }
    }
}
