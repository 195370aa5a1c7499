//! The passes over a whole file.

use super::*;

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
fn a_file_with_no_rows_is_no_error() {
    for file in ["", "\u{feff}\r\n", "sku,price\n", "[]", " [\n]\n"] {
        assert_eq!(ops(file, FLAGS), [], "{file:?}");
    }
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
