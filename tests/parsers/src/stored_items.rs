//! A stored item or range tombstone. The input is its key's length in a byte, the key, and the row.

use bytes::Bytes;
use foreshore_model::ErrorKind::Internal;
use foreshore_model::codec::Encode;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{Item, Query, Result, Scope, Value, Version, limits};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Fragment, Row, Table};

use crate::batches::decoded;
use crate::samples::{self, NOW, cell, stock};
use crate::{Parser, accepted};

pub const STORED_ITEMS: Parser = Parser { seeds, check };

fn seeds() -> Vec<Vec<u8>> {
    let holding = |value, vector| Cell { content: Some(Content { value, vector }), ..cell("") };
    let embedded = holding(Value::Inline("[]".into()), Some([0.5, -2.0][..].into()));
    let cells = [
        ("shop/1", cell(r#"{"sku":"tea","pence":240}"#)),
        ("a\0é", Cell { expires_at: NOW.next(), revision: 300, ..embedded }),
        ("large", holding(Value::Large(samples::large_value()), None)),
        ("gone", Cell::deleted(NOW, Version(samples::position(9)))),
    ];
    let items = cells.map(|(id, cell)| (keys::item(&stock(), id, b"k"), cell.to_bytes()));
    let deleted = samples::range_delete("shop/1");
    let rows = items.into_iter().chain([(deleted.key(), deleted.row())]);
    rows.map(|(key, row)| [&[key.len() as u8], &key[..], &row].concat()).collect()
}

fn check(input: &[u8]) -> bool {
    let split = input.split_first().and_then(|(len, rest)| rest.split_at_checked((*len).into()));
    let Some((key, row)) = split else { return false };
    let Some(parts) = accepted(Scoped::parse(key), Internal) else { return false };
    let mut ns = stock();
    (ns.name, ns.incarnation) = (parts.ns.into(), parts.incarnation);
    let rekey = Table::Item.rekey(key);
    match parts.rest {
        Some(rest) => assert_eq!(keys::item(&ns, &parts.id, rest), rekey, "two keys name one item"),
        // Such a key is a bound, and names no item.
        None => assert!(rekey.starts_with(&keys::items(&ns, &parts.id, &[], None).end)),
    }

    let stored = (Bytes::copy_from_slice(key), Bytes::copy_from_slice(row));
    match parts.rest {
        _ if Table::Range.holds(key) => check_tombstone(stored),
        Some(rest) if Table::Item.holds(key) && ns == stock() => {
            check_item(stored, &parts.id, rest)
        }
        _ => false,
    }
}

fn check_item(stored: Row, id: &str, key: &[u8]) -> bool {
    let cell = decoded::<Cell>(&stored.1);
    let view = samples::view([stored]);
    let reader = view.reader(NOW);
    let got = accepted(reader.get(&stock(), id, key), Internal);
    let scanned = reader.page(&Query::scope(Scope::new("stock", "")), || false);
    let scanned = accepted(scanned, Internal).map(|page| page.items);
    assert_eq!(scanned, got.clone().map(Vec::from_iter), "a scan and a get differ");
    assert_eq!(got.is_some(), cell.is_some(), "damage must fail a read, and nothing else may");
    let (Some(cell), Some(item)) = (cell, got) else { return false };
    assert_eq!(item.is_some(), cell.content.is_some() && cell.expires_at > NOW);
    if let Some(large) = item.and_then(|item| item.large) {
        assert!(large.len <= limits::VALUE.max as u64, "a reader would fetch {} bytes", large.len);
    }
    true
}

fn check_tombstone(stored: Row) -> bool {
    let fragment = accepted(Fragment::from_row(stored.clone()), Internal);
    let items = ["a", "b", "c", "d"].map(|key| keys::item(&stock(), "shop/1", key.as_bytes()));
    let view =
        samples::view(items.map(|key| (key, cell("1").to_bytes())).into_iter().chain([stored]));
    let scan =
        |query: Query| -> Result<Vec<Item>> { Ok(view.reader(NOW).page(&query, || false)?.items) };
    let query = Query::record("stock", "shop/1");
    let [forward, backward] =
        [query.clone(), query.reverse()].map(|query| accepted(scan(query), Internal));
    let Some(fragment) = fragment else { return false };
    assert_eq!(Fragment::from_row((fragment.key(), fragment.row())), Ok(fragment));
    assert!(forward.unwrap().iter().eq(backward.unwrap().iter().rev()), "it hides other items");
    true
}
