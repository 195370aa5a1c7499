//! One change of a watch, as a line of JSON or a row of a table.

use base64::prelude::{BASE64_STANDARD, Engine};
use foreshore::item_json::{as_text, write_item, write_json};
use foreshore::{Change, Changes, Format, Item};
use serde_json::{Value, json};

use crate::table::{Table, or_dash, preview};

/// What the changes of one event have in common.
pub enum Origin {
    State,
    Commit(Changes),
    Pending { entry: u64 },
    Undone { entry: u64, cause: String },
}

fn op(change: &Change) -> &'static str {
    match change {
        Change::Put { .. } => "put",
        Change::Delete { .. } => "delete",
        Change::DeleteRange { .. } => "delete_range",
        Change::Catalog { .. } => "catalog",
        _ => "other",
    }
}

pub fn json_lines(
    origin: &Origin,
    changes: &[Change],
    format: impl Fn(&str, &Item) -> Format,
) -> Vec<u8> {
    let write = |out: &mut Vec<u8>, ns: &str, item: &Item| {
        if !item.omitted {
            return write_item(out, item, format(ns, item));
        }
        // The JSON form leaves out a value that is empty, which no JSON is.
        write_item(out, item, Format::Json);
        out.pop();
        out.extend_from_slice(b",\"omitted\":true}");
    };
    let mut out = Vec::new();
    for (index, change) in changes.iter().enumerate() {
        write_json(&mut out, &fields(origin, change, index + 1 == changes.len()));
        out.pop();
        // Items are spliced in as text, which keeps their values byte for byte.
        if let Change::Put { ns, item, .. } = change {
            let brace = out.len();
            write(&mut out, ns, item);
            out[brace] = b',';
            out.pop();
        }
        if let Change::Put { ns, previous: Some(item), .. }
        | Change::Delete { ns, previous: Some(item), .. } = change
        {
            out.extend_from_slice(b",\"previous\":");
            write(&mut out, ns, item);
        }
        out.extend_from_slice(b"}\n");
    }
    out
}

/// All of a line but its items.
fn fields(origin: &Origin, change: &Change, is_last: bool) -> Value {
    let mut fields = match origin {
        Origin::State => json!({"event": "state"}),
        Origin::Commit(commit) => json!({
            "event": "commit",
            "position": commit.position,
            "time": commit.time,
            "author": commit.author,
            "priority": commit.priority,
            "last": is_last,
        }),
        Origin::Pending { entry } => json!({"event": "pending", "entry": entry}),
        Origin::Undone { entry, cause } => {
            json!({"event": "undone", "entry": entry, "cause": cause})
        }
    };
    let text = |name: &str, text: &str| (name.to_owned(), json!(text));
    let bytes = |name: &str, bytes: &[u8]| match as_text(bytes) {
        Some(plain) => text(name, plain),
        None => text(&format!("{name}_base64"), &BASE64_STANDARD.encode(bytes)),
    };
    let own = match change {
        Change::Put { ns, .. } => vec![text("ns", ns)],
        Change::Delete { ns, id, key, timestamp, .. } => {
            let timestamp = ("timestamp".into(), json!(timestamp));
            vec![text("ns", ns), text("id", id), bytes("key", key), timestamp]
        }
        Change::DeleteRange { ns, id, from, to, timestamp } => {
            let timestamp = ("timestamp".into(), json!(timestamp));
            let always = [text("ns", ns), text("id", id), bytes("from", from), timestamp];
            always.into_iter().chain(to.as_ref().map(|to| bytes("to", to))).collect()
        }
        Change::Catalog { entry, removed } => {
            vec![text("name", entry), ("removed".into(), json!(removed))]
        }
        _ => Vec::new(),
    };
    for (name, value) in own.into_iter().chain([text("op", op(change))]) {
        fields[name] = value;
    }
    fields
}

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

#[cfg(test)]
mod tests {
    use foreshore::{Position, Priority, Timestamp};

    use super::*;

    #[test]
    fn each_change_of_a_commit_is_one_object_and_the_last_says_so() {
        let item =
            |value: &'static str| Item { id: "i".into(), value: value.into(), ..Item::default() };
        let (ns, timestamp) = (String::from("n"), Timestamp::default());
        let changes = [
            Change::Put { ns: ns.clone(), item: item("1.10"), previous: Some(item("[\n2]")) },
            Change::Delete { ns, id: "j".into(), key: vec![255].into(), timestamp, previous: None },
        ];
        let commit = Origin::Commit(Changes {
            position: Position::ORIGIN,
            time: timestamp,
            author: "till".into(),
            priority: Priority::Foreground,
            changes: Vec::new(),
        });
        let text = String::from_utf8(json_lines(&commit, &changes, |_, _| Format::Json)).unwrap();
        assert!(text.contains(r#""value":1.10"#), "{text}");
        let lines: Vec<Value> = text.lines().map(|line| line.parse().unwrap()).collect();
        let [put, delete] = &lines[..] else { panic!("{text}") };
        assert_eq!(
            json!([put["op"], put["previous"]["value"], put["last"]]),
            json!(["put", [2], false])
        );
        assert_eq!(json!([delete["key_base64"], delete["last"]]), json!(["/w==", true]));
    }
}
