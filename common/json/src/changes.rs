//! The events of a watch, one change to a line.

use std::collections::{BTreeSet, HashMap};

use base64::prelude::{BASE64_STANDARD, Engine};
use foreshore_model::item_json::{as_text, write_json};
use foreshore_model::{Change, Changes, ErrorKind, Event, Format, Item, Position, Result};
use serde_json::{Value, json};

use crate::results::write_found;

/// What the changes of one event have in common.
pub enum Origin {
    State,
    Commit(Changes),
    Pending { entry: u64 },
    Undone { entry: u64, cause: String },
}

impl Origin {
    /// Takes apart an event of a watch on `ns`. None if it brings no changes.
    pub fn split(event: Event, ns: &str) -> Option<(Self, Vec<Change>)> {
        Some(match event {
            Event::State(items) => {
                let put = |item| Change::Put { ns: ns.into(), item, previous: None };
                (Self::State, items.into_iter().map(put).collect())
            }
            Event::Commit(mut commit) => {
                let changes = std::mem::take(&mut commit.changes);
                (Self::Commit(commit), changes)
            }
            Event::Pending { entry, changes } => (Self::Pending { entry }, changes),
            Event::Undone { entry, changes, cause } => {
                (Self::Undone { entry, cause: cause.to_string() }, changes)
            }
            _ => return None,
        })
    }
}

/// The format of each namespace that a watch has met.
#[derive(Default)]
pub struct Formats(HashMap<String, Format>);

impl Formats {
    /// The namespaces to look up before these changes are written.
    pub fn wanted_for(&mut self, changes: &[Change]) -> BTreeSet<String> {
        if changes.iter().any(|change| matches!(change, Change::Catalog { .. })) {
            self.0.clear();
        }
        let named = changes.iter().filter_map(|change| match change {
            Change::Put { ns, .. } | Change::Delete { ns, .. } => Some(ns),
            _ => None,
        });
        named.filter(|ns| !self.0.contains_key(*ns)).cloned().collect()
    }

    pub fn learn(&mut self, ns: String, looked_up: Result<Format>) -> Result<()> {
        let format = match looked_up {
            Err(dropped) if dropped.kind() == ErrorKind::NotFound => Format::Json,
            format => format?,
        };
        self.0.insert(ns, format);
        Ok(())
    }

    fn of(&self, ns: &str) -> Format {
        self.0.get(ns).copied().unwrap_or(Format::Bytes)
    }
}

pub fn progress(position: Position) -> Value {
    json!({"event": "progress", "position": position})
}

pub fn op(change: &Change) -> &'static str {
    match change {
        Change::Put { .. } => "put",
        Change::Delete { .. } => "delete",
        Change::DeleteRange { .. } => "delete_range",
        Change::Catalog { .. } => "catalog",
        _ => "other",
    }
}

/// A line for each change.
pub fn lines(origin: &Origin, changes: &[Change], formats: &Formats) -> Vec<u8> {
    let write = |out: &mut Vec<u8>, ns: &str, item: &Item| {
        write_found(out, item, formats.of(ns));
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

#[cfg(test)]
mod tests {
    use foreshore_model::{Priority, Timestamp};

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
        let formats = Formats([("n".into(), Format::Json)].into());
        let text = String::from_utf8(lines(&commit, &changes, &formats)).unwrap();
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
