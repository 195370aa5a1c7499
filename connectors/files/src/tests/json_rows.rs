//! JSON Lines and JSON arrays.

use super::*;

#[test]
fn json_rows_are_stored_as_written() {
    let row = r#"{"z": 1.10, "id": 18446744073709551615, "a": "\u00e9 ]"}"#;
    assert_eq!(values(row, "--id id"), [row]);
    assert_eq!(outline(row, "--id id"), "18446744073709551615");
    assert_eq!(
        values(r#"{"b":"2,5","id":1, "a":"007"}"#, "--id id --number a,b"),
        [r#"{"b":2.5,"id":1, "a":7}"#]
    );
}

#[test]
fn json_in_any_layout_gives_the_same_items() {
    let (a, b) = (r#"{"id":"a","n":[1,2]}"#, r#"{"id":"b c"}"#);
    for file in [
        format!("{a}\r\n\r\n{b}"),
        format!("{a}\r{b}\r"),
        format!("{a}{b}"),
        format!("[{a},{b}]"),
        format!("// saved today\n[\n  {a},\n  {b},\n]\n"),
        format!("```json\n[{a}]\n\u{feff}[{b}]\n```"),
        "[\r\n {\r\n  \"id\": \"a\",\r\n  \"n\": [ 1, 2 ]\r\n },\r\n {\r\n  \"id\": \"b c\"\r\n }\r\n]".into(),
    ] {
        assert_eq!(values(&file, "--id id"), [a, b], "{file:?}");
    }
    assert_eq!(outline("[id],[n]\na,1\n", "--id id"), "a");
}

#[test]
fn a_bad_json_row_costs_only_itself() {
    let lines = "oops\n{\"id\":1}\n{\"id\":2\n{\"id\":3}\n[4]\n{\"id\":null}\n{\"id\":5}}\n{\n\"id\":NaN\n}\n{\"id\":6}\n{\"id";
    assert_eq!(outline(lines, "--id id"), "!1 1 !3 3 !5 !6 !7 !8 6 !12");
    assert_eq!(
        outline("[{\"id\":1},\n{\"id\":2,\"n\":NaN},\n7,oops,{\"id\":3}]", "--id id"),
        "1 !2 !3 !3 3"
    );
}

#[test]
fn syntax_from_another_language_is_named() {
    for (value, cause) in [
        ("NaN", "no NaN"),
        ("-Infinity", "no NaN or Infinity"),
        ("None", "Python"),
        ("'a'", "double quotes"),
        ("1, ", "no comma before"),
        ("[1,]", "no comma before"),
    ] {
        assert_refused(format!(r#"{{"id":1,"n":{value}}}"#), "--id id", cause);
        assert_refused(format!("[{{\n\"id\":1,\n\"n\":{value}\n}}]"), "--id id", cause);
    }
}

#[test]
fn an_array_that_is_cut_short_gives_no_rows() {
    for file in ["[{\"id\":1},\n", "[{\"id\":1},\n{\"id\":"] {
        assert_stopped(file, "--id id", 2, "cut short");
    }
}
