//! Inferring the type of a column.

use super::*;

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
fn blanks_and_named_words_in_a_number_column_are_null() {
    let file = "id,n\na,\nb,NA\n";
    assert_refused(file, "--id id --number n", "--null");
    assert_eq!(
        values(file, "--id id --number n --null NA"),
        [r#"{"id":"a","n":null}"#, r#"{"id":"b","n":null}"#]
    );
}
