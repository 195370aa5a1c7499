//! Turning rows into operations.

use super::*;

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
