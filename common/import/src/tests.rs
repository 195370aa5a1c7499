use std::cell::Cell;
use std::io::{Cursor, Write};

use clap::Parser;
use foreshore_model::item_json::write_item;
use foreshore_model::{Delete, Expiry, Format, Item, Mode, Put, Timestamp, Value};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: Options,
}

/// Flags are split at ` --` and then at the first space.
fn open(file: impl Read + 'static, flags: &str) -> Result<Reader> {
    let flags =
        flags.split("--").skip(1).map(|flag| format!("--{}", flag.trim().replacen(' ', "=", 1)));
    let options = Command::parse_from(["import".into()].into_iter().chain(flags)).options;
    let namespace = Namespace::new("ns", Mode::Timestamp, Format::Json, 0);
    Reader::open(file, &namespace, &options, &(Rc::new(drop) as Notify))
}

fn rows(file: impl AsRef<[u8]>, flags: &str) -> Result<Vec<(Origin, Result<Op>)>> {
    let mut reader = open(Cursor::new(file.as_ref().to_vec()), flags)?;
    reader.check_unambiguous()?;
    std::iter::from_fn(|| reader.next_op().transpose()).collect()
}

fn ops(file: impl AsRef<[u8]>, flags: &str) -> Vec<Op> {
    rows(file, flags).unwrap().into_iter().map(|(_, op)| op.unwrap()).collect()
}

fn values(file: impl AsRef<[u8]>, flags: &str) -> Vec<String> {
    let value = |op| match op {
        Op::Put(Put { value: Value::Inline(value), .. }) => {
            String::from_utf8(value.into()).unwrap()
        }
        other => panic!("{other:?} is no put"),
    };
    ops(file, flags).into_iter().map(value).collect()
}

/// Each row's id, or `!` and the line of a bad one.
fn outline(file: impl AsRef<[u8]>, flags: &str) -> String {
    let row = |(origin, op): (Origin, Result<Op>)| {
        op.map_or(format!("!{}", origin.line), |op| op.id().into())
    };
    rows(file, flags).unwrap().into_iter().map(row).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_refused(file: impl AsRef<[u8]>, flags: &str, words: &str) {
    let error =
        rows(file, flags).and_then(|rows| rows.into_iter().try_for_each(|row| row.1.map(drop)));
    let error = error.unwrap_err();
    assert!(error.message().contains(words), "{error}");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

fn western(text: &str) -> Vec<u8> {
    encoding_rs::WINDOWS_1252.encode(text).0.into()
}

const CLEAN: &str = "sku,shop name,price\n007,Café €,1234.5\nNA,\"a, \"\"b\"\"\",-3\n";
const FLAGS: &str = "--id sku --number price";

#[test]
fn cells_are_stored_as_the_strings_they_were() {
    assert_eq!(
        values(CLEAN, FLAGS),
        [
            r#"{"sku":"007","shop name":"Café €","price":1234.5}"#,
            r#"{"sku":"NA","shop name":"a, \"b\"","price":-3}"#
        ]
    );
    assert_eq!(
        values("id,a,b,c\n9007199254740993, x ,\"1\r\n2\",\n", "--id id"),
        [r#"{"id":"9007199254740993","a":" x ","b":"1\r\n2","c":""}"#]
    );
}

#[test]
fn any_encoding_gives_the_same_items() {
    let marked = format!("\u{feff}{CLEAN}");
    let (head, tail) = CLEAN.as_bytes().split_at(30);
    for file in [
        marked.clone().into_bytes(),
        western(CLEAN),
        utf16(CLEAN, u16::to_le_bytes),
        utf16(CLEAN, u16::to_be_bytes),
        utf16(&marked, u16::to_be_bytes),
        gzip(&utf16(&marked, u16::to_le_bytes)),
        [gzip(head), gzip(tail)].concat(),
    ] {
        assert_eq!(ops(&file, FLAGS), ops(CLEAN, FLAGS), "{file:?}");
    }
}

#[test]
fn any_layout_gives_the_same_items() {
    for file in [
        &CLEAN.replace('\n', "\r\n"),
        &CLEAN.replace('\n', "\r"),
        CLEAN.trim_end(),
        &CLEAN.replace('\n', ",,\n"),
        &CLEAN.replace('\n', "\n\n  \n,,\n"),
        &CLEAN.replace("5\n", "5,\n").replace("3\n", "3,\n"),
        &CLEAN.replace("sku,shop name,price", "SKU ,Shop  Name , PRICE"),
        &CLEAN.replace("\nNA", "\n\u{feff}sku,shop name,price\nNA"),
        &format!("Stock report,,\n,,\n{CLEAN}"),
        &format!("# \"Exported\nsku\nSKU:,all\nDetails,,Values\n{CLEAN}"),
        &format!("```csv\n{CLEAN}```\n"),
        &format!("{CLEAN}\x1a"),
        "sku, shop name, price\n007, Café €, 1234.5\nNA, \"a, \"\"b\"\"\" , -3\n",
        "sku;shop name;price\n007;Café €;1.234,5\nNA;\"a, \"\"b\"\"\";-3\n",
        "sku\tshop name\tprice\n007\tCafé €\t1,234.5\nNA\ta, \"b\"\t(3)\n",
        "sep=^\r\nsku^shop name^price\n007^Café €^1234.5\nNA^a, \"b\"^-3\n",
        "\"sku\"|\"shop name\"|\"price\"\n\"007\"|\"Café €\"|\"1234.5\"\nNA|a, \"b\"|-3\n",
    ] {
        assert_eq!(ops(file, FLAGS), ops(CLEAN, FLAGS), "{file:?}");
    }
}

#[test]
fn the_encoding_is_settled_by_the_first_accent_however_late() {
    let file = format!("id,a\n{}z,Zoë\n", format!("a,{}\n", "x".repeat(999)).repeat(1_500));
    for file in [western(&file), file.into_bytes()] {
        assert_eq!(values(file, "--id id").last().unwrap(), r#"{"id":"z","a":"Zoë"}"#);
    }
}

#[test]
fn text_is_never_garbled_in_silence() {
    assert_eq!(
        outline(["id\né\n".as_bytes(), b"\xe9\n", "ü\n".as_bytes()].concat(), "--id id"),
        "é !3 ü"
    );
    let russian = encoding_rs::WINDOWS_1251.encode("id\nМосква\n").0;
    assert_refused(&russian, "--id id", "--encoding");
    assert_eq!(outline(&russian, "--id id --encoding windows-1251"), "Москва");
}

#[test]
fn files_of_other_kinds_are_named() {
    assert_refused(b"PK\x03\x04....", FLAGS, "Excel workbook");
    assert_refused(&gzip(CLEAN.as_bytes())[..30], FLAGS, "cut short");
    assert_refused(r#"{"data":[{"sku":1}]}"#, FLAGS, "jq");
}

#[test]
fn a_file_with_no_rows_is_no_error() {
    for file in ["", "\u{feff}\r\n", "sku,price\n", "[]", " [\n]\n"] {
        assert_eq!(ops(file, FLAGS), [], "{file:?}");
    }
}

#[test]
fn every_column_gets_a_name_of_its_own() {
    let file = ",ID,t,T,Note,Note,\n0,a,1,2,3,4,\n";
    assert_eq!(
        values(file, "--id id"),
        [r#"{"column_1":"0","id":"a","t":"1","T":"2","note":"3","note_2":"4"}"#]
    );
    assert_eq!(values("Part No.\n1\n", "--id part_no --keep-case"), [r#"{"Part No.":"1"}"#]);
    assert_eq!(values("1;2\n", "--id b --columns a,b"), [r#"{"a":"1","b":"2"}"#]);
}

#[test]
fn without_a_header_the_columns_settle_the_delimiter_or_the_user_is_asked() {
    assert_refused("A;1,5\nB;2,5\n", "--id a --columns a,b", "--delimiter");
    assert_eq!(values("A;1,5,0\n", "--id a --columns a,b"), [r#"{"a":"A","b":"1,5,0"}"#]);
}

#[test]
fn a_wrong_column_name_is_answered_with_the_right_ones() {
    for flags in ["", "--id code", "--id sku --key code", "--id sku --delete-when code = 1"] {
        assert_refused(format!("Title\n{CLEAN}"), flags, r#""sku", "shop name", "price""#);
    }
    assert_refused(r#"{"sku":1}"#, "--id code", r#"the first has "sku""#);
    assert_refused(r#"{"id":"a","value":1,"note":2}"#, "", "--id");
}

#[test]
fn a_bad_row_costs_only_itself_and_knows_its_line() {
    let file = "id,a\r\n1,\"x\r\ny\"\r\n\r\n2\r\n3,x,y\r\n4,\"open\r\n5,x\r\n,x\r\n6,\"x\"\r\n7,\"a \"b\" c\"\r\n8,\"end";
    assert_eq!(outline(file, "--id id"), "1 !5 !6 !7 5 !9 6 !11 !12");
    assert_eq!(values("id,a\n2\n", "--id id --pad-rows"), [r#"{"id":"2","a":""}"#]);
}

#[test]
fn quotes_in_ordinary_text_are_kept() {
    assert_eq!(outline("id\n5\" nail\n\"Jaws\" poster\n", "--id id"), "5\" nail \"Jaws\" poster");
    assert_eq!(outline("id\n\"a\n\"b\"\n", "--id id --no-quotes"), "\"a \"b\"");
}

/// Good rows without end, counting the bytes that are taken.
struct Endless(&'static [u8], Rc<Cell<usize>>);

impl Read for Endless {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let len = (&self.0[self.1.get() % self.0.len()..]).read(buffer)?;
        self.1.set(self.1.get() + len);
        Ok(len)
    }
}

#[test]
fn an_unclosed_row_does_not_swallow_the_file() {
    for (start, row, most) in [
        ("id,a\n1,\"open\n", "2,the quick brown fox jumps over the lazy dog\n", 20 << 20),
        ("{\"id\":1,\"a\":[\n", "{\"id\":2}\n", 2 << 20),
        ("{\"id\":1,\"a\":\"open\n", "{\"id\":2}\n", 2 << 20),
    ] {
        let taken = Rc::default();
        let file = Cursor::new(start).chain(Endless(row.as_bytes(), Rc::clone(&taken)));
        let mut reader = open(file, "--id id").unwrap();
        assert!(reader.next_op().unwrap().unwrap().1.is_err());
        assert_eq!(reader.next_op().unwrap().unwrap().1.unwrap().id(), "2");
        assert!(taken.get() < most, "{} bytes for {start:?}", taken.get());
    }
}

#[test]
fn a_last_row_of_totals_is_asked_about() {
    let file = "id,a,n\nTotal,,1\nb,x,2\nTotal,,3\n,,\n";
    assert_refused(file, "--id id", "line 4: the last row");
    assert_eq!(outline(file, "--id id --totals skip"), "Total b");
    assert_eq!(outline(file, "--id id --totals keep"), "Total b Total");
    assert_eq!(outline("id,n\nTotal,3\n", "--id id"), "Total");
}

#[test]
fn an_ambiguous_row_is_refused_before_any_is_read() {
    let file = "id,at,n\na,2026-01-01,1\nb,03/04/2026,\"1,234\"\n";
    assert_refused(file, "--id id --timestamp at", "line 3: column \"at\": \"03/04/2026\"");
    assert_refused(file, "--id id --number n", "--decimal");
    let op = &ops(file, "--id id --timestamp at --date-order dmy")[1];
    assert_eq!(op.timestamp().unwrap().to_string(), "2026-04-03T00:00:00Z");
}

#[test]
fn flags_pick_the_id_key_and_vector_from_either_kind_of_row() {
    for (file, vector) in [
        ("shop,sku,k,x,y\n 1 ,007,a,0.5,-2\n", "x,y"),
        ("shop,sku,k,v\n1,007,a,\"[0.5, -2]\"\n", "v"),
        (r#"{"shop":1,"SKU":"007","k":"a","v":[0.5,-2]}"#, "v"),
        (r#"{"shop":1,"sku":"007","k":"a","at":{"x":0.5,"y":"-2"}}"#, "at.x,at.y"),
    ] {
        let [Op::Put(put)] = &ops(file, &format!("--id shop,sku --key k --vector {vector}"))[..]
        else {
            panic!("one put from {file}")
        };
        assert_eq!((&*put.id, &*put.key), ("1/007", &b"a"[..]));
        assert_eq!(put.vector, Some([0.5, -2.0][..].into()));
    }
    assert_eq!(outline("id,x,y\na,,\nb,1,\nc,1,1e39\n", "--id id --vector x,y"), "a !3 !4");
    assert_refused("id,v\na,[1. nan]\n", "--id id --vector v", "item \"a\": component 2 is NaN");
    assert_refused("id,x\na,inf\n", "--id id --vector x", "item \"a\": column \"x\"");
}

#[test]
fn blanks_and_named_words_in_a_number_column_are_null() {
    let file = "id,n\na,\nb,NA\n";
    assert_refused(file, "--id id --number n", "--null");
    assert_eq!(
        values(file, "--id id --number n --null NA"),
        [r#"{"id":"a","n":null}"#, r#"{"id":"b","n":null}"#]
    );
}

#[test]
fn a_filter_sees_cells_in_its_own_terms() {
    let file = "id,at,In Stock,Gone,Op,Note,n\na,5,0,TRUE,D,,oops\nb,6,2,no,U,x,1\n";
    for filter in [
        "'In Stock' = 0",
        "not (in_stock >= 0.5)",
        "Gone = true",
        "OP != 'U' and op in ('D', 'and')",
        "note = null or id = 'it''s'",
    ] {
        let ops = ops(file, &format!("--id id --timestamp at --number n --delete-when {filter}"));
        assert_eq!(
            ops[0],
            Delete::new("ns", "a").timestamp(Timestamp::from_micros(5)).into(),
            "{filter}"
        );
        assert!(matches!(ops[1], Op::Put(_)), "{filter}");
    }
    let ops = ops(r#"{"id":"a","x":{"gone":true}}"#, "--id id --delete-when x.gone = true");
    assert_eq!(ops, [Delete::new("ns", "a").into()]);
}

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
fn an_array_that_is_cut_short_gives_its_rows_and_then_fails() {
    for file in ["[{\"id\":1},\n", "[{\"id\":1},\n{\"id\":"] {
        let mut reader = open(file.as_bytes(), "--id id").unwrap();
        assert_eq!(reader.next_op().unwrap().unwrap().1.unwrap().id(), "1");
        assert!(reader.next_op().unwrap_err().message().starts_with("line 2"));
    }
}

#[test]
fn rows_that_straddle_the_window_are_whole() {
    let numbers = "-1.5e+3,".repeat(400_000);
    let row = format!(r#"{{"id":"é","n":[{numbers}0]}}"#);
    assert_eq!(values(format!("[{row},{row}]"), "--id id"), [&*row, &*row]);
    let cell = "\"\"é\r\n".repeat(400_000);
    assert_eq!(outline(format!("id,a\r\n1,\"{cell}\"\r\n2\r\n"), "--id id"), "1 !400003");
}

#[test]
fn progress_follows_the_rows_and_not_the_reading_ahead() {
    let text = format!("id\n{}", "row\n".repeat(1_000));
    for file in [text.clone().into_bytes(), gzip(&utf16(&text, u16::to_le_bytes))] {
        let halfway = rows(&file, "--id id").unwrap()[499].0.end;
        assert!(halfway.abs_diff(file.len() as u64 / 2) <= 2, "{halfway} of {}", file.len());
    }
}

#[test]
fn exported_items_are_restored_with_their_times() {
    let (timestamp, expiry) = (Timestamp::from_micros(1_700_000_000), Timestamp::from_micros(9));
    let lasting = Item {
        id: "a".into(),
        key: vec![0xff].into(),
        value: " null\n".into(),
        timestamp,
        ..Item::default()
    };
    let expiring =
        Item { expires_at: Some(expiry), vector: Some([0.1][..].into()), ..lasting.clone() };
    let mut file = Vec::new();
    for item in [lasting, expiring] {
        write_item(&mut file, &item, Format::Json);
        file.push(b'\n');
    }
    let put = Put::new("ns", "a", " null\n").key(vec![0xff]).restore(timestamp);
    let expected =
        [put.clone().expiry(Expiry::Never), put.expiry(Expiry::At(expiry)).vector(&[0.1])];
    assert_eq!(ops(file, ""), expected.map(Op::from));
}

#[test]
fn items_written_by_hand_get_the_namespaces_ttl_and_the_unit_check() {
    assert_eq!(ops(r#"{"id":"a","value":1}"#, ""), [Put::new("ns", "a", "1").into()]);
    assert_refused(r#"{"id":"a","value":1,"timestamp":1700000000}"#, "", "--timestamp-unit s");
    assert_refused(r#"{"id":"a","value":1,"expires_at":1900000000}"#, "", "--timestamp-unit s");
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn what_a_csv_library_writes_is_read_back(
        cells in prop::collection::vec(prop::array::uniform2("[a,;\t\"\r\n é{#]{0,6}"), 1..6),
        delimiter in prop::sample::select(&b",;\t"[..]),
    ) {
        let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
        writer.write_record(["a", "b", "id"]).unwrap();
        cells.iter().for_each(|[a, b]| writer.write_record([a, b, "1"]).unwrap());
        let expected = cells.iter().map(|[a, b]| serde_json::json!({"a": a, "b": b, "id": "1"}).to_string());
        prop_assert_eq!(values(writer.into_inner().unwrap(), "--id id"), expected.collect::<Vec<_>>());
    }

    #[test]
    fn any_text_is_read_to_its_end_with_lines_in_order(
        start in prop::sample::select(&["id,at,n\n", "{\"id\":1,\"at\":1}\n", "[{\"id\":1,\"at\":1},"][..]),
        rest in "[\\[\\]{}\",:\r\n 01/.é\\\\#T+-]{0,60}",
    ) {
        let file = format!("{start}{rest}");
        let mut reader = open(Cursor::new(file.clone()), "--id id --timestamp at --number n").unwrap();
        let rows = std::iter::from_fn(|| reader.next_op().ok()?).take(file.len());
        let lines: Vec<_> = rows.map(|(origin, _)| origin.line).collect();
        prop_assert!(lines.len() < file.len() && lines.is_sorted());
    }
}
