//! Finding the header, and naming its columns.

use super::*;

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
