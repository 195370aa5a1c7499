//! One change of a watch, as a row of a table.

use foreshore::{Change, Item};
use foreshore_json::changes::{Origin, op};

use crate::table::{Table, or_dash, preview};

pub fn table(with_previous: bool) -> Table {
    let columns =
        ["POSITION", "TIME", "BY", "CHANGE", "NAMESPACE", "ID", "KEY", "VALUE", "PREVIOUS"];
    Table::new(&columns[..columns.len() - usize::from(!with_previous)])
        .widened(&[22, 27, 8, 14, 9, 8])
}

pub fn row(origin: &Origin, change: &Change) -> Vec<Vec<u8>> {
    let (commit, event) = match origin {
        Origin::State => (None, "state".into()),
        Origin::Commit(commit) => (Some(commit), op(change).into()),
        Origin::Pending { .. } => (None, format!("pending {}", op(change))),
        Origin::Undone { .. } => (None, format!("undone {}", op(change))),
    };
    let when = [
        or_dash(commit.map(|commit| commit.position)),
        or_dash(commit.map(|commit| commit.time)),
        or_dash(commit.map(|commit| &commit.author)),
        event,
    ];
    let value = |item: Option<&Item>| match item {
        Some(item) if item.omitted => b"(omitted)".into(),
        item => item.map(|item| preview(&item.value)).unwrap_or_default(),
    };
    let what: [&[u8]; 5] = match change {
        Change::Put { ns, item, previous } => [
            ns.as_ref(),
            item.id.as_ref(),
            &item.key,
            &value(Some(item)),
            &value(previous.as_ref()),
        ],
        Change::Delete { ns, id, key, previous, .. } => {
            [ns.as_ref(), id.as_ref(), key, b"", &value(previous.as_ref())]
        }
        Change::DeleteRange { ns, id, from, to, .. } => {
            let range = [from, &b".."[..], to.as_deref().unwrap_or_default()];
            [ns.as_ref(), id.as_ref(), &range.concat(), b"", b""]
        }
        Change::Catalog { entry, removed } => {
            [b"", entry.as_ref(), b"", if *removed { b"removed" } else { b"set" }, b""]
        }
        _ => [b""; 5],
    };
    when.map(String::into_bytes).into_iter().chain(what.map(Vec::from)).collect()
}
