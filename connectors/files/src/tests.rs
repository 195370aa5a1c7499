use std::cell::Cell;
use std::io::{Cursor, Read, Write};
use std::rc::Rc;

use clap::Parser;
use foreshore_model::item_json::write_item;
use foreshore_model::{
    Delete, Expiry, Format, Item, Mode, Namespace, Op, Put, Result, Timestamp, Value,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::error::silent;
use crate::reader::Rows;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: Options,
}

/// Flags are split at ` --` and then at the first space.
fn options(flags: &str) -> Options {
    let flags =
        flags.split("--").skip(1).map(|flag| format!("--{}", flag.trim().replacen(' ', "=", 1)));
    Command::parse_from(["import".into()].into_iter().chain(flags)).options
}

fn open(file: impl AsRef<[u8]>, flags: &str) -> Result<Reader> {
    let namespace = Namespace::new("ns", Mode::Timestamp, Format::Json, 0);
    let source = Source::pipe(Cursor::new(file.as_ref().to_vec()));
    Reader::open(source, &namespace, &options(flags), &silent())
}

fn rows(file: impl AsRef<[u8]>, flags: &str) -> Result<Vec<(Origin, Result<Op>)>> {
    let mut reader = open(file, flags)?;
    reader.check(false)?;
    std::iter::from_fn(|| reader.next_op().transpose()).collect()
}

/// The import fails before it gives any row.
#[track_caller]
fn assert_stopped(file: impl AsRef<[u8]>, flags: &str, line: u64, flag: &str) {
    let error = open(file, flags).and_then(|reader| reader.check(false)).unwrap_err().to_string();
    assert!(error.starts_with(&format!("line {line}: ")) && error.contains(flag), "{error}");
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
fn cells_of_text_are_stored_as_they_were() {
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
fn any_marked_encoding_gives_the_same_items() {
    let marked = format!("\u{feff}{CLEAN}");
    let (head, tail) = CLEAN.as_bytes().split_at(30);
    for file in [
        marked.clone().into_bytes(),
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
        &format!("# \"Exported\nStock\nSKU:,all\n{CLEAN}"),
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
fn any_other_encoding_is_refused_however_late_until_it_is_named() {
    let rows = String::from_iter((0..1_500).map(|id| format!("{id},{}\n", "x".repeat(999))));
    let late = western(&format!("id,a\n{rows}z,Zoë\n"));
    assert_stopped(&late, "--id id", 1_502, "--encoding");
    assert_eq!(values(late, "--id id --encoding cp1252")[1_500], r#"{"id":"z","a":"Zoë"}"#);

    assert_stopped(western("Title\nid,café\n1,x\n"), "--id id", 2, "--encoding");
    assert_stopped(western("{\"id\":1}\n{\"id\":\"é\"}"), "--id id", 2, "--encoding");
    for (order, name) in
        [(u16::to_le_bytes as fn(_) -> _, "utf-16le"), (u16::to_be_bytes, "utf-16be")]
    {
        assert_stopped(utf16("id\na\n", order), "--id id", 1, "--encoding");
        assert_eq!(outline(utf16("id\na\n", order), &format!("--id id --encoding {name}")), "a");
    }
}

#[test]
fn bytes_that_do_not_fit_the_encoding_are_never_stored() {
    let marked = utf16("\u{feff}id\na\nb", u16::to_le_bytes);
    for (file, flags) in [
        (b"\xef\xbb\xbfid\na\nb\xe9\n".to_vec(), "--id id"),
        (b"id\na\nb\xe9\n".to_vec(), "--id id --encoding utf-8"),
        (b"id\na\nb\x82".to_vec(), "--id id --encoding shift_jis"),
        ([&marked[..], b"\x00\xd8\n\0"].concat(), "--id id"),
        ([&marked[..], b"c"].concat(), "--id id"),
    ] {
        assert_stopped(&file, flags, 3, "--encoding");
        let mut reader = open(&file, flags).unwrap();
        reader.check(true).unwrap();
        assert!(reader.next_op().unwrap().unwrap().1.is_ok());
        assert!(reader.next_op().unwrap().unwrap().1.is_err());
    }
    assert_eq!(outline("id\n\u{fffd}\n", "--id id"), "\u{fffd}");
}

#[test]
fn characters_that_straddle_the_pieces_are_whole() {
    let cell = "a€😀".repeat(50_000);
    let file = utf16(&format!("\u{feff}id,a\n1,{cell}\n"), u16::to_le_bytes);
    assert!(values(file, "--id id") == [format!(r#"{{"id":"1","a":"{cell}"}}"#)]);
}

#[test]
fn rows_above_the_header_are_never_skipped_unasked() {
    for (above, lines) in [
        ("id,a\nr1,1\n", 2),
        ("id\r\nr1\r\n", 2),
        ("id;a\nr1;1\n\n", 3),
        ("code,a\nr1,1\n", 2),
        ("#1001,1,2\n", 1),
        ("r1,\"1,2\n", 1),
    ] {
        let file = format!("{above}id,a,b\nr2,1,2\nr3,1,2\n");
        assert_stopped(&file, "--id id", lines + 1, &format!("--skip-lines {lines} "));
        assert_eq!(outline(&file, &format!("--id id --skip-lines {lines}")), "r2 r3");
    }
    assert_stopped("a\nid\nz\n", "--id id", 2, "--skip-lines 1");
}

#[test]
fn a_second_header_is_not_taken_for_a_row() {
    for header in ["id,b,a", "b,a,id", "ID,A,B", "id,x,y", "id,a", "ID,x,y", " Id ,x"] {
        let file = format!("id,a,b\nr1,1,2\n{header}\nr2,3,4\n");
        assert_stopped(file, "--id id", 3, "--header-rows");
    }
    assert_stopped("id\na\nid\nb\n", "--id id", 3, "--header-rows");
    assert_eq!(outline("id\na\nID\nb\n", "--id id --header-rows skip"), "a b");
    assert_eq!(outline("id,a\nid,Indonesian\n", "--id id --header-rows keep"), "id");
    assert_stopped("sku,price\na,5\nSKU,Stock\nb,7\n", "--id sku", 3, "--header-rows");
    assert_stopped("kód,cena\na,5\nKÓD,Sklad\nb,7\n", "--id kód", 3, "--header-rows");
    assert_eq!(outline("id,state\nID,Idaho\n7,id\n", "--id id --header-rows keep"), "ID 7");
    assert_eq!(outline("id,state\n6,ID\n7,id\n", "--id id"), "6 7");
}

#[test]
fn stray_quotes_do_not_hide_the_rows_between_them() {
    for delimiter in ["\t", ",", ";"] {
        let file = "id|title\n1|\"big\n2|plain, I think\n3|15\"\n".replace('|', delimiter);
        assert_stopped(&file, "--id id", 2, "--no-quotes");
        assert_eq!(outline(&file, "--id id --quotes"), "1");
    }
    assert_eq!(outline("id\tt\n1\t\"big\n2\tx\n3\t15\"\n", "--id id --no-quotes"), "1 2 3");
    assert_eq!(outline("id,at\n1,\"12 Main St\nSpringfield, IL\"\n", "--id id"), "1");
    assert_eq!(outline("text,id\n\"Hello, you\n\",1\n", "--id id"), "1");
}

#[test]
fn rows_that_would_overwrite_each_other_are_refused() {
    let file = "shop,sku,at\nnorth,tea,3\nnorth,jam,3\nsouth,tea,9\nsouth,jam,3\n";
    assert_stopped(file, "--id sku", 4, "as line 2");
    assert_stopped(file, "--id sku --timestamp at", 5, "--allow-repeats");
    assert_stopped("a,b\nx/y,z\nx,y/z\n", "--id a,b", 3, "--key");
    assert_stopped("{\"id\":1}\n{\"id\":\"1\"}", "--id id", 2, "--key");
    assert_stopped(
        "{\"id\":\"a\",\"value\":1}\n{\"id\":\"a\",\"value\":2}",
        "",
        2,
        "--allow-repeats",
    );
    assert!(open(file, "--id sku").unwrap().check(true).is_err());

    let repeated = |file, flags| open(file, flags).unwrap().check(false).unwrap();
    assert_eq!(repeated(file, "--id sku --key shop"), 0);
    assert_eq!(repeated(file, "--id sku --allow-repeats"), 2);
    assert_eq!(repeated("id,n\na,1\na,1\n", "--id id"), 1);
    assert_eq!(repeated("id,at\na,2\na,1\n", "--id id --timestamp at"), 1);
}

/// The JSON that each of these cells becomes, when they make a column.
fn column(title: &str, cells: &[&str], delimiter: char, flags: &str) -> String {
    let rows = cells.iter().enumerate().map(|(at, cell)| format!("r{at}{delimiter}\"{cell}\"\n"));
    let file = format!("sku{delimiter}{title}\n{}", String::from_iter(rows));
    let last =
        |value: &String| value.rsplit_once("\":").unwrap().1.trim_end_matches('}').to_owned();
    Vec::from_iter(values(file, &format!("--id sku {flags}")).iter().map(last)).join(" ")
}

#[test]
fn a_column_of_plain_numbers_is_numbers_with_every_digit() {
    let cells = ["5", "15.50", "-0.5", "0", "18446744073709551617", "1e-7", "1.2E3", "1.234"];
    assert_eq!(column("n", &cells, ',', ""), cells.join(" "));
    assert_eq!(column("n", &[" 5 ", "", "NA"], ',', "--null NA"), "5 null null");
    assert_eq!(column("paid", &["1.234"], ',', ""), "1.234");
    assert_eq!(column("n", &["", ""], ',', ""), r#""" """#);
}

#[test]
fn one_cell_that_is_no_plain_number_keeps_its_column_text() {
    for cell in ["01234", "+336", "12E3", "1.5e999", "NA", "1,5", "$5", "1.2.3", "5.", "-", "١"] {
        assert_eq!(column("n", &["5", cell, "7"], ',', ""), format!(r#""5" "{cell}" "7""#));
    }
    let rows = String::from_iter((0..150_000).map(|id| format!("{id},90210,1\n")));
    let mut reader = open(format!("id,zip,n\n{rows}z,01234,2\n"), "--id id").unwrap();
    let first = Put::new("ns", "0", r#"{"id":"0","zip":"90210","n":1}"#);
    assert_eq!(reader.next_op().unwrap().unwrap().1, Ok(first.into()));
    assert_eq!(reader.mixed_columns().unwrap(), "\"zip\"");
}

#[test]
fn ids_stay_text_unless_a_flag_says_otherwise() {
    for title in ["id", "user_id", "Order ID", "shopId"] {
        assert_eq!(column(title, &["7"], ',', ""), "\"7\"");
        assert_eq!(column(title, &["7"], ',', &format!("--number {title}")), "7");
    }
    assert_eq!(column("n", &["7"], ',', "--key n"), "\"7\"");
    assert_eq!(column("n", &["7"], ',', "--text n"), "\"7\"");
    assert_eq!(values(r#"{"id":1,"n":2.50}"#, "--id id --text n"), [r#"{"id":1,"n":"2.50"}"#]);
    assert_refused("id,n\n", "--id id --text n --number N", "both name");
}

#[test]
fn a_decimal_comma_is_plain_only_where_the_file_or_a_flag_shows_it() {
    assert_eq!(column("n", &["1.234", "15,50", "1.234.567,5"], ';', ""), "1234 15.50 1234567.5");
    assert_eq!(column("n", &["1.234", "15.50"], ';', ""), "1.234 15.50");
    assert_eq!(column("n", &["1.234", "2,5"], '\t', "--decimal comma"), "1234 2.5");
    assert_eq!(column("n", &["192.168.100.200"], ';', ""), "\"192.168.100.200\"");
    assert_eq!(values("id;a;b\nx;1.234;2,5\n", "--id id"), [r#"{"id":"x","a":1234,"b":2.5}"#]);
    for file in ["id;a\nx;1.234\n", "id;a\nx;1,234\n", "id\ta\tb\nx\t1.234\t2,5\n"] {
        assert_stopped(file, "--id id", 2, "--decimal");
    }
    assert_stopped("id\ta\tb\nx\t1.234\t2,5\n", "--id id --number a", 2, "--decimal");
}

#[test]
fn the_last_row_can_settle_how_the_first_is_read() {
    let rows = String::from_iter((0..11_000).map(|id| format!("{id}\t1\t2026-01-01\n")));
    let file = format!("id\tn\tat\na\t1.234\t03/04/2026\n{rows}z\t2,5\t13/04/2026\n");
    let Op::Put(first) = ops(file, "--id id --number n --timestamp at").remove(0) else { panic!() };
    assert_eq!(first.value, Value::Inline(r#"{"id":"a","n":1234,"at":"03/04/2026"}"#.into()));
    assert_eq!(first.timestamp.unwrap().to_string(), "2026-04-03T00:00:00Z");
}

#[test]
fn a_flag_that_cannot_apply_to_the_rows_is_an_error() {
    let file = r#"{"id":"a","stock":"0"}"#;
    for flag in ["--number stok", "--text stok", "--vector stok", "--delete-when Stock != 0"] {
        assert_refused(file, &format!("--id id {flag}"), "--optional");
    }
    let nested = r#"{"id":"a","x":[{"n":0}]}"#;
    assert_refused(nested, "--id id --delete-when x.m != 0", r#"no row has a field "x.m""#);
    assert_eq!(outline(nested, "--id id --delete-when x.n = 1"), "a");
    assert_eq!(values(file, "--id id --delete-when gone = true --optional gone"), [file]);
    assert_stopped(file, "--id id --delete-when stock != 0", 1, "--number");
    assert_eq!(outline(file, "--id id --delete-when stock != 0 --number stock"), "a");
}

#[test]
fn a_file_is_read_as_it_was_when_the_import_began() {
    let mut saved = tempfile::NamedTempFile::new().unwrap();
    saved.write_all(b"id,n\na,1\n").unwrap();
    let namespace = Namespace::new("ns", Mode::Serial, Format::Json, 0);
    let source = Source::file(saved.reopen().unwrap());
    let reader = Reader::open(source, &namespace, &options("--id id"), &silent()).unwrap();
    saved.write_all(b"a,2\n").unwrap();
    assert_eq!(reader.check(false), Ok(0));
    saved.as_file().set_len(7).unwrap();
    assert!(reader.check(false).unwrap_err().message().contains("became shorter"));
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
        [r#"{"column_1":0,"id":"a","t":1,"T":2,"note":3,"note_2":4}"#]
    );
    assert_eq!(values("Part No.\n1\n", "--id part_no --keep-case"), [r#"{"Part No.":"1"}"#]);
    assert_eq!(values("1;2\n", "--id b --columns a,b"), [r#"{"a":1,"b":"2"}"#]);
}

#[test]
fn without_a_header_the_columns_settle_the_delimiter_or_the_user_is_asked() {
    assert_refused("X;1,5\nB;2,5\n", "--id a --columns a,b", "--delimiter");
    assert_eq!(values("X;1,5,0\n", "--id a --columns a,b"), [r#"{"a":"X","b":"1,5,0"}"#]);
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
        let mut rows = Rows::open(&Source::pipe(file), &options("--id id"), &silent()).unwrap();
        assert!(rows.next().unwrap().unwrap().content.is_err());
        assert_eq!(rows.next().unwrap().unwrap().origin.text, row.trim_end());
        assert!(taken.get() < most, "{} bytes for {start:?}", taken.get());
    }
}

#[test]
fn a_last_row_of_totals_is_asked_about() {
    let file = "id,a,n\nTotal,,1\nb,x,2\nTotal,,3\n,,\n";
    assert_refused(file, "--id id", "line 4: the last row");
    assert_eq!(outline(file, "--id id --totals skip"), "Total b");
    assert_eq!(outline(file, "--id id --totals keep --allow-repeats"), "Total b Total");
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
fn an_array_that_is_cut_short_gives_no_rows() {
    for file in ["[{\"id\":1},\n", "[{\"id\":1},\n{\"id\":"] {
        assert_stopped(file, "--id id", 2, "cut short");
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
    for file in
        [text.clone().into_bytes(), gzip(&utf16(&format!("\u{feff}{text}"), u16::to_le_bytes))]
    {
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
    assert_eq!(ops(file, "--allow-repeats"), expected.map(Op::from));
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
        prop_assert_eq!(values(writer.into_inner().unwrap(), "--id id --quotes --allow-repeats"), expected.collect::<Vec<_>>());
    }

    #[test]
    fn any_text_is_read_to_its_end_with_lines_in_order(
        start in prop::sample::select(&["id,at,n\n", "{\"id\":1,\"at\":1}\n", "[{\"id\":1,\"at\":1},"][..]),
        rest in "[\\[\\]{}\",:\r\n 01/.é\\\\#T+-]{0,60}",
    ) {
        let file = format!("{start}{rest}");
        let flags = "--id id --timestamp at --number n --optional n";
        let checked = open(&file, flags).and_then(|reader| reader.check(true));
        prop_assert!(checked.err().is_none_or(|error| error.message().starts_with("line ")));
        let source = Source::pipe(Cursor::new(file.clone()));
        let mut rows = Rows::open(&source, &options(flags), &silent()).unwrap();
        let rows = std::iter::from_fn(|| rows.next().ok()?).take(file.len());
        let lines: Vec<_> = rows.map(|row| row.origin.line).collect();
        prop_assert!(lines.len() < file.len() && lines.is_sorted());
    }
}
