use serde_json::{Value, json};

use super::*;

fn compiled(schema: &Value) -> Compiled {
    Compiled::new(&schema.to_string()).unwrap()
}

fn refusal(schema: &Compiled, json: &str) -> String {
    schema.check(json.as_bytes()).unwrap_err().message().into()
}

#[test]
fn a_refusal_names_the_field_and_the_rule_and_quotes_no_value() {
    let schema = compiled(&json!({
        "type": "object",
        "required": ["title"],
        "additionalProperties": false,
        "properties": {
            "title": {"type": "string", "pattern": r"^\w+$"},
            "mail": {"format": "email"},
            "size": {"anyOf": [{"$ref": "#/$defs/size"}, {"type": "null"}]},
            "tags": {"items": {"type": "string"}},
        },
        "$defs": {"size": {"type": "object", "properties": {"width": {"minimum": 1}}}},
    }));
    schema.check(br#"{"title":"tea","mail":"a@b.example","size":null,"tags":["x"]}"#).unwrap();
    for (value, field, rule) in [
        ("{}", "missing properties 'title'", "#/required"),
        (r#"{"title":7}"#, "field title: want string", "#/properties/title/type"),
        (r#"{"title":"a secret"}"#, "field title: does not match", "/title/pattern"),
        (r#"{"title":"a","mail":"secret"}"#, "field mail: is not a valid email", "/mail/format"),
        (r#"{"title":"a","size":{"width":0}}"#, "field size.width: must be", "/width/minimum"),
        (r#"{"title":"a","tags":["x",2]}"#, "field tags[1]: want string", "/items/type"),
        (r#"{"title":"a","extra":"secret"}"#, "'extra' not allowed", "#/additionalProperties"),
        (r#"{"title":7,"title":"a"}"#, r#"field "title""#, "given twice"),
    ] {
        let said = refusal(&schema, value);
        assert!(said.contains(field) && said.contains(rule) && !said.contains("secret"), "{said}");
    }
}

#[test]
fn a_multiple_of_a_decimal_fraction_is_exact_wherever_the_keyword_is() {
    let cents = compiled(&json!({"multipleOf": 0.01}));
    let nickels = compiled(&json!({"multipleOf": 0.05, "format": "double", "allOf": [true]}));
    let others = compiled(&json!({"not": {"multipleOf": 0.3}}));
    for n in 0..2_000 {
        let price = format!("-{}.{:02}", n / 100, n % 100);
        cents.check(price.as_bytes()).unwrap();
        assert!(cents.check(format!("{price}1").as_bytes()).is_err(), "{price}");
        assert_eq!(nickels.check(price.as_bytes()).is_ok(), n % 5 == 0, "{price}");
        assert_eq!(others.check(price.as_bytes()).is_ok(), n % 30 != 0, "{price}");
    }
    for right in ["0", "1200", "18446744073709551615", "1e308", r#""text""#] {
        nickels.check(right.as_bytes()).unwrap();
    }
    others.check(b"1e308").unwrap();

    let data = json!({"multipleOf": 0.01});
    let fields = compiled(&json!({"properties": {"price": data, "rule": {"const": data}}}));
    fields.check(br#"{"price":19.99,"rule":{"multipleOf":0.01}}"#).unwrap();
    assert_eq!(
        refusal(&fields, r#"{"price":19.999}"#),
        "field price: must be a multiple of 0.01 (rule #/properties/price/multipleOf)"
    );
}

#[test]
fn a_schema_that_names_a_file_is_refused_even_if_the_file_is_a_schema() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("other.json");
    std::fs::write(&path, r#"{"$schema":"https://json-schema.org/draft/2020-12/schema"}"#).unwrap();
    for keyword in ["$ref", "$schema"] {
        let schema = json!({keyword: format!("file://{}", path.display())});
        let error = Compiled::new(&schema.to_string()).err().unwrap();
        assert!(error.message().contains("fetches nothing"), "{error}");
    }
    compiled(&json!({"$schema": "http://json-schema.org/draft-07/schema#", "$id": "note.json"}));
}

#[test]
fn a_reference_finds_an_anchor_or_a_nested_id_by_the_rules_of_its_draft() {
    let draft = |number: u8| format!("http://json-schema.org/draft-0{number}/schema#");
    let repeated = json!({"$id": "N", "type": "integer"});
    for mut schema in [
        json!({"items": {"$ref": "#n"}, "$defs": {"a/b c%": {"$anchor": "n", "type": "integer"}}}),
        json!({"items": {"$ref": "N"}, "properties": {"a": repeated, "b": repeated}}),
        // A bundle. Within a part that has an id, pointers and anchors are that part's own.
        json!({
            "$id": "https://shop.example/v1/list",
            "items": {"$ref": "/v1/parts/count#n"},
            "$defs": {
                "n": {"$anchor": "n", "type": "string"},
                "count": {
                    "$schema": "https://json-schema.org/draft/2020-12/schema",
                    "$id": "parts/count",
                    "allOf": [{"$anchor": "n", "$ref": "#/other/n"}],
                    "other": {"n": {"$ref": "#/$defs/n"}},
                    "$defs": {"n": {"type": "integer"}},
                },
            },
        }),
        json!({
            "$schema": draft(7),
            "items": {"$id": "ignored/beside/a/reference", "$ref": "#n"},
            "definitions": {"a": {"$id": "#n", "type": "integer"}},
        }),
        json!({
            "$schema": draft(4),
            "items": {"$ref": "n.json"},
            "definitions": {"a": {"id": "n.json", "type": "integer"}},
        }),
    ] {
        schema["type"] = json!("array");
        let checker = compiled(&schema);
        checker.check(b"[1]").unwrap();
        assert!(refusal(&checker, r#"["a"]"#).contains("want integer"), "{schema}");
    }

    let data = compiled(&json!({"items": {"const": {"$id": "a", "$ref": "b"}}}));
    data.check(br#"[{"$id":"a","$ref":"b"}]"#).unwrap();
    let branch = json!({"items": {"$ref": "#top"}});
    let exponential = compiled(&json!({"$anchor": "top", "allOf": [branch, branch]}));
    assert!(refusal(&exponential, &("[".repeat(60) + &"]".repeat(60))).contains("steps"));
}

#[test]
fn a_schema_that_is_wrong_or_cannot_be_bounded_is_refused_with_the_cause() {
    let twice = |n: usize| json!({"allOf": vec![json!({"$ref": format!("#/$defs/{}", n + 1)}); 2]});
    let mut doubling = serde_json::Map::from_iter((0..40).map(|n| (n.to_string(), twice(n))));
    doubling.insert("40".into(), json!(true));
    let fractions = Vec::from_iter((1..=17).map(|n| json!({"multipleOf": f64::from(n) / 1e3})));
    for (schema, cause) in [
        (json!({"properties": {"a": {"minimum": "1"}}}), "field properties.a.minimum"),
        (json!({"$ref": "#/$defs/gone"}), "is not a pointer"),
        (json!({"items": {"not": {"$ref": "#/items"}}}), "circle"),
        (json!({"$defs": doubling}), "too often"),
        (json!({"$dynamicRef": "#a"}), "not supported"),
        (json!({"$ref": "#gone"}), "is not a pointer"),
        (json!({"$defs": {"a": {"$id": "a.json", "not": {"$ref": "a.json"}}}}), "circle"),
        (json!({"anyOf": [{"$anchor": "a"}, {"$anchor": "a", "type": "null"}]}), "two different"),
        (json!({"not": {"$schema": "http://json-schema.org/draft-04/schema#"}}), "another draft"),
        (json!({"pattern": "(?=a)"}), "look-around"),
        (json!({"pattern": "(a{100}){100}"}), "size of its patterns"),
        (json!({"multipleOf": -0.01}), "field multipleOf"),
        (json!({"anyOf": fractions}), "fractions in multipleOf"),
        (json!({"anyOf": vec![true; 3_000]}), "subschemas"),
    ] {
        let error = Compiled::new(&schema.to_string()).err().unwrap();
        assert!(error.message().contains(cause), "{cause}: {error}");
    }
}

#[test]
fn a_value_that_would_take_too_long_or_too_much_memory_is_refused_unchecked() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    let branch = json!({"items": {"$ref": "#"}});
    let exponential = compiled(&json!({"allOf": [branch, branch]}));
    exponential.check(nested(5).as_bytes()).unwrap();
    assert!(refusal(&exponential, &nested(60)).contains("steps"));
    compiled(&branch).check(nested(100).as_bytes()).unwrap();

    let long = json!("a".repeat(1 << 20)).to_string();
    compiled(&json!({"pattern": "^(a+)+$"})).check(long.as_bytes()).unwrap();
    assert!(refusal(&compiled(&json!({"pattern": "a.{1000}b"})), &long).contains("steps"));

    let objects = json!(vec![json!({"": 0}); 100_000]).to_string();
    assert!(refusal(&compiled(&json!(true)), &objects).contains("memory"));
}

#[test]
fn a_check_takes_its_cost_from_the_steps_that_it_is_given() {
    let (schema, mut steps) = (compiled(&json!({"items": {"type": "integer"}})), 100);
    assert_eq!(schema.check_within(b"[1,2]", &mut steps), Some(Ok(())));
    assert!(steps < 100);
    assert_eq!(schema.check_within(json!(vec![1; 20]).to_string().as_bytes(), &mut steps), None);
}
