//! Encodings and compression.

use super::*;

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
fn files_of_other_kinds_are_named() {
    assert_refused(b"PK\x03\x04....", FLAGS, "Excel workbook");
    assert_refused(&gzip(CLEAN.as_bytes())[..30], FLAGS, "cut short");
    assert_refused(r#"{"data":[{"sku":1}]}"#, FLAGS, "jq");
}
