//! The results of a live query, one to a line.

use foreshore_model::item_json::{write_bytes, write_field, write_json};
use foreshore_model::{Format, Item, LiveChange, Position};

use crate::results::write_found;

/// One object, without a newline. The first has no `changes`, and so must have `items`.
pub fn line(
    position: Position,
    changes: Option<&[LiveChange]>,
    items: Option<&[Item]>,
    format: Format,
) -> Vec<u8> {
    let mut out = b"{\"event\":".to_vec();
    write_json(&mut out, if changes.is_some() { "change" } else { "result" });
    write_field(&mut out, "position", &position);
    if let Some(changes) = changes {
        write_list(&mut out, "changes", changes, |out, change| write_change(out, change, format));
    }
    if let Some(items) = items {
        write_list(&mut out, "items", items, |out, item| write_found(out, item, format));
    }
    out.push(b'}');
    out
}

fn write_list<T>(out: &mut Vec<u8>, name: &str, list: &[T], write: impl Fn(&mut Vec<u8>, &T)) {
    out.extend(format!(",\"{name}\":[").bytes());
    for (at, element) in list.iter().enumerate() {
        out.extend((at > 0).then_some(b','));
        write(out, element);
    }
    out.push(b']');
}

fn write_change(out: &mut Vec<u8>, change: &LiveChange, format: Format) {
    out.extend_from_slice(b"{\"op\":");
    write_json(out, change.name());
    if let LiveChange::Move { from, .. } = change {
        write_field(out, "from_index", from);
    }
    match change {
        LiveChange::Insert { index, item }
        | LiveChange::Update { index, item }
        | LiveChange::Move { index, item, .. } => {
            write_field(out, "index", index);
            out.extend_from_slice(b",\"item\":");
            write_found(out, item, format);
        }
        LiveChange::Remove { index, id, key } => {
            write_field(out, "index", index);
            write_field(out, "id", id);
            write_bytes(out, "key", key);
        }
    }
    out.push(b'}');
}
