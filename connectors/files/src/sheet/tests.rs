use std::io::Cursor;

use foreshore_model::{Expiry, Mode, Namespace, Op, Put, Timestamp, Value};
use proptest::prelude::*;

use super::*;
use crate::error::silent;
use crate::{Options, Reader, Source};

fn item(id: &str, value: &str) -> Item {
    Item { id: id.into(), value: value.to_owned().into(), ..Item::default() }
}

/// The rows as another program reads them, with columns chosen by the first item.
fn exported(items: &[Item], format: Format) -> Vec<Vec<String>> {
    let (sheet, mut out) = (Sheet::fitting(&items[..1], format), Vec::new());
    sheet.write_header(&mut out);
    items.iter().for_each(|item| sheet.write_item(&mut out, item));
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(&out[..]);
    reader.deserialize().map(Result::unwrap).collect()
}

#[test]
fn fields_get_columns_and_the_rest_goes_in_value() {
    let items = [
        item("a", r#"{"id":7,"name":"x, \"y\"\n","tags":[1],"none":null}"#),
        item("b", r#"{"late":1.50,"name":"z"}"#),
        item("c", "-5"),
    ];
    let rows = exported(&items, Format::Json);
    let titles = "id key timestamp value.id name tags none value expires_at vector";
    assert_eq!(rows[0].join(" "), titles);
    assert_eq!(rows[1][3..8], ["7", "x, \"y\"\n", "[1]", "", r#"{"none":null}"#]);
    assert_eq!(rows[2][3..8], ["", "z", "", "", r#"{"late":1.50}"#]);
    assert_eq!(rows[3][3..8], ["", "", "", "", "-5"]);
}

#[test]
fn binary_times_and_vectors_are_spelled_out() {
    let item = Item {
        key: vec![0xff].into(),
        expires_at: Some(Timestamp::from_micros(1)),
        vector: Some([-0.5, 2.0][..].into()),
        ..item("a", "{}")
    };
    assert_eq!(
        exported(&[item], Format::Bytes)[1].join(" "),
        "a base64:/w== 1970-01-01T00:00:00Z {} 1970-01-01T00:00:00.000001Z [-0.5,2.0]"
    );
}

#[test]
fn formulas_are_neutralised_wherever_they_stand() {
    for text in ["=1+1", "+33 1", "-1+A1", "@SUM(A1)", " =1", "\t1", "-inf", "＝1"] {
        let rows =
            exported(&[item(text, &serde_json::json!({ text: text }).to_string())], Format::Json);
        assert_eq!([&rows[0][3], &rows[1][0], &rows[1][3]], [&format!("'{text}"); 3]);
    }
}

#[test]
fn negative_numbers_stay_numbers() {
    let rows = exported(&[item("-1", r#"{"a":-2.5e-3,"b":"-101.473911"}"#)], Format::Json);
    assert_eq!([&rows[1][0], &rows[1][3], &rows[1][4]], ["-1", "-2.5e-3", "-101.473911"]);
}

fn sheet_of(items: &[Item], format: Format) -> Vec<u8> {
    // As another program saves it again, with quotes of its own choice.
    let mut writer =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::Always).from_writer(Vec::new());
    exported(items, format).iter().for_each(|row| writer.write_record(row).unwrap());
    writer.into_inner().unwrap()
}

fn imported(file: Vec<u8>, format: Format, options: &Options) -> Vec<Put> {
    let (source, namespace) =
        (Source::pipe(Cursor::new(file)), Namespace::new("ns", Mode::Serial, format, 0));
    let mut reader = Reader::open(source, &namespace, options, &silent()).unwrap();
    reader.check(false).unwrap();
    let put = |(_, op): (_, Result<Op, _>)| match op.unwrap() {
        Op::Put(put) => put,
        other => panic!("{other:?} is no put"),
    };
    std::iter::from_fn(|| reader.next_op().unwrap()).map(put).collect()
}

fn parsed(put: &Put) -> serde_json::Value {
    let Value::Inline(value) = &put.value else { panic!("nothing was uploaded") };
    serde_json::from_slice(value).unwrap()
}

#[test]
fn an_export_imports_with_its_keys_times_and_vectors() {
    let (timestamp, expiry) = (Timestamp::from_micros(1_700_000_001), Timestamp::from_micros(9));
    for bytes in [&b"\xff\0"[..], b"base64:AA==", b"=1", b"'=1", b"", b" "] {
        let item = Item {
            id: "-a".into(),
            key: bytes.to_vec().into(),
            value: bytes.to_vec().into(),
            timestamp,
            expires_at: Some(expiry),
            vector: Some([0.1, -2e-30][..].into()),
            ..Item::default()
        };
        let put = Put::new("ns", "-a", bytes.to_vec()).key(bytes.to_vec()).restore(timestamp);
        assert_eq!(
            imported(sheet_of(&[item], Format::Bytes), Format::Bytes, &Options::default()),
            [put.expiry(Expiry::At(expiry)).vector(&[0.1, -2e-30])]
        );
    }
}

#[test]
fn fields_keep_their_types_when_the_id_is_named_or_a_cell_is_edited() {
    let items = [item("a", r#"{"zip":"90210","n":15.50,"tel":"+33"}"#), item("b", "{}")];
    let file = String::from_utf8(sheet_of(&items, Format::Json)).unwrap();
    let by_id = Options { id: vec!["id".into()], ..Options::default() };
    for options in [by_id, Options::default()] {
        let edited = file.replacen("90210", "10001", 1);
        let puts = imported(edited.into(), Format::Json, &options);
        let (a, b) = (parsed(&puts[0]), parsed(&puts[1]));
        assert_eq!(
            serde_json::json!([a["zip"], a["n"], a["tel"]]).to_string(),
            r#"["10001",15.5,"+33"]"#
        );
        assert_eq!(b.get("n"), None);
    }
}

fn any_json() -> impl Strategy<Value = serde_json::Value> {
    let text =
        "('|=|-|5|0|\\.|e|null|true|TRUE|\\[|\\]|\\{|\\}|\"|,| |\n|\r|id|value\\.|\u{feff}){0,3}";
    let scalar = prop_oneof![
        Just(serde_json::Value::Null),
        any::<bool>().prop_map_into(),
        any::<i64>().prop_map_into(),
        any::<f64>().prop_map_into(),
        text.prop_map_into(),
        text.prop_map_into(),
    ];
    scalar.prop_recursive(2, 12, 4, move |inner| {
        prop_oneof![
            1 => prop::collection::vec(inner.clone(), 0..3).prop_map_into(),
            4 => prop::collection::vec((text, inner), 0..5).prop_map(serde_json::Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(foreshore_state::conformance::seeded(1_000))]

    #[test]
    fn any_json_comes_back_equal(values in prop::collection::vec(any_json(), 1..4)) {
        let items = values.iter().enumerate().map(|(at, it)| item(&at.to_string(), &it.to_string()));
        let (items, mut written) = (Vec::from_iter(items), Vec::new());
        let sheet = Sheet::fitting(&items, Format::Json);
        sheet.write_header(&mut written);
        items.iter().for_each(|item| sheet.write_item(&mut written, item));
        for file in [written, sheet_of(&items, Format::Json)] {
            let puts = imported(file, Format::Json, &Options::default());
            prop_assert_eq!(&Vec::from_iter(puts.iter().map(parsed)), &values);
        }
    }
}
