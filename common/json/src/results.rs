//! What reads, writes and calls give back.

use foreshore_model::item_json::{compact, write_bytes, write_field, write_item, write_json};
use foreshore_model::{
    Aggregated, Call, CallResult, DeadLetter, Delayed, Format, Group, Hit, Item, Op, OutboxEntry,
    Outcome, Receipt, Scheduled, SeriesEvent, Task, Value, Violation, json,
};
use serde_json::json;

/// As [`write_item`], for an item that may have come without its value.
pub fn write_found(out: &mut Vec<u8>, item: &Item, format: Format) {
    if !item.omitted && item.large.is_none() {
        // The namespace may have been made anew, in another format, since the item was written.
        let is_json = format == Format::Json && json::validate(&item.value).is_ok();
        return write_item(out, item, if is_json { Format::Json } else { Format::Bytes });
    }
    // An empty value is not valid JSON, so in that format it is left out.
    write_item(out, item, Format::Json);
    out.pop();
    out.extend_from_slice(b",\"omitted\":true}");
}

pub fn write_hit(out: &mut Vec<u8>, hit: &Hit, format: Format) {
    write_found(out, &hit.item, format);
    out.pop();
    if let Some(distance) = hit.measured_distance() {
        write_field(out, "distance", &distance);
    }
    if let Some(score) = hit.score {
        write_field(out, "score", &score);
    }
    out.push(b'}');
}

pub fn receipt(receipt: &Receipt) -> serde_json::Value {
    let outcome = receipt.outcome();
    let mut object = json!({
        "outcome": outcome.name(),
        "position": receipt.position,
        "outcomes": receipt.outcomes.iter().map(Outcome::name).collect::<Vec<_>>(),
    });
    if let Outcome::Applied(time)
    | Outcome::Superseded(time)
    | Outcome::Queued(time)
    | Outcome::Buffered(time) = outcome
    {
        object["timestamp"] = json!(time);
    }
    if let Some(version) = receipt.version {
        object["version"] = json!(version);
    }
    if let Some(entry) = receipt.entry {
        object["entry"] = json!(entry);
    }
    let causes = receipt.outcomes.iter().enumerate().filter_map(|(index, outcome)| match outcome {
        Outcome::Rejected(cause) => {
            Some(json!({"index": index, "kind": cause.kind(), "message": cause.message()}))
        }
        _ => None,
    });
    if let rejected @ [_, ..] = &Vec::from_iter(causes)[..] {
        object["rejected"] = json!(rejected);
    }
    object
}

pub fn call(CallResult { position, value, entry }: &CallResult) -> Vec<u8> {
    let outcome =
        entry.map_or(r#""applied""#.into(), |entry| format!(r#""queued","entry":{entry}"#));
    let mut line = format!(r#"{{"outcome":{outcome},"position":"{position}""#).into_bytes();
    if !value.is_empty() {
        line.extend(br#","result":"#.iter().copied().chain(compact(value)));
    }
    line.push(b'}');
    line
}

pub fn verb(op: &Op) -> &'static str {
    match op {
        Op::Put(_) => "put",
        Op::Patch(_) => "patch",
        Op::Delete(_) => "delete",
        Op::DeleteRange(_) => "delete_range",
    }
}

/// All of the entry, so that a rejected one can be saved before it is discarded.
pub fn outbox_entry(
    OutboxEntry { entry, author, queued_at, ops, call, cause }: &OutboxEntry,
) -> Vec<u8> {
    let mut line = format!(r#"{{"entry":{entry}"#).into_bytes();
    write_field(&mut line, "author", author);
    write_field(&mut line, "queued_at", queued_at);
    write_work(&mut line, call.as_ref(), ops);
    if let Some(cause) = cause {
        write_field(&mut line, "cause", cause.message());
    }
    line.push(b'}');
    line
}

pub fn scheduled(Scheduled { id, due }: &Scheduled) -> serde_json::Value {
    json!({"outcome": "delayed", "id": id, "due": due, "position": id})
}

pub fn delayed(Delayed { id, due, author, task, cause }: &Delayed) -> Vec<u8> {
    let mut line = format!(r#"{{"id":"{id}""#).into_bytes();
    write_field(&mut line, "due", due);
    write_field(&mut line, "author", author);
    match task {
        Task::Write(write) => write_work(&mut line, None, &write.ops),
        Task::Call(call) => write_work(&mut line, Some(call), &[]),
    }
    cause.iter().for_each(|cause| write_field(&mut line, "cause", cause.message()));
    line.push(b'}');
    line
}

pub fn write_group(out: &mut Vec<u8>, Group { group, value, .. }: &Group) {
    out.extend_from_slice(format!(r#"{{"group":{group},"value":{value}}}"#).as_bytes());
}

/// It has `groups` if they were asked for, even if there are none.
pub fn aggregated(done: &Aggregated, is_grouped: bool) -> Vec<u8> {
    let Aggregated { value, matched, skipped, position, index, groups } = done;
    let mut line = format!(r#"{{"value":{value}"#).into_bytes();
    if is_grouped {
        line.extend(br#","groups":["#);
        for (at, group) in groups.iter().enumerate() {
            line.extend((at > 0).then_some(b','));
            write_group(&mut line, group);
        }
        line.push(b']');
    }
    write_field(&mut line, "matched", matched);
    write_field(&mut line, "skipped", skipped);
    write_field(&mut line, "index", index);
    write_field(&mut line, "position", position);
    line.push(b'}');
    line
}

pub fn write_event(
    out: &mut Vec<u8>,
    SeriesEvent { time, id, item, .. }: &SeriesEvent,
    format: Format,
) {
    // An item's form, which keeps the value byte for byte, under the event's id.
    write_found(out, &Item { id: id.clone(), ..item.clone() }, format);
    out.pop();
    write_field(out, "series", &item.id);
    write_field(out, "time", time);
    out.push(b'}');
}

pub fn dead_letter(DeadLetter { number, id, time, cause, body }: &DeadLetter) -> Vec<u8> {
    let mut line = format!(r#"{{"number":{number}"#).into_bytes();
    write_field(&mut line, "id", id);
    write_field(&mut line, "time", time);
    write_field(&mut line, "cause", cause);
    [&line, &br#","body":"#[..], body, b"}"].concat()
}

pub fn violation(Violation { id, key, cause }: &Violation) -> Vec<u8> {
    let mut line = br#"{"id":"#.to_vec();
    write_json(&mut line, id);
    write_bytes(&mut line, "key", key);
    write_field(&mut line, "cause", cause);
    line.push(b'}');
    line
}

fn write_work(line: &mut Vec<u8>, call: Option<&Call>, ops: &[Op]) {
    if let Some(Call { plugin, function, argument, .. }) = call {
        write_field(line, "plugin", plugin);
        write_field(line, "function", function);
        line.extend(br#","argument":"#.iter().copied().chain(compact(argument)));
    }
    line.extend(br#","ops":["#);
    for (index, op) in ops.iter().enumerate() {
        line.extend((index > 0).then_some(b','));
        write_op(line, op);
    }
    line.push(b']');
}

fn write_op(out: &mut Vec<u8>, op: &Op) {
    out.extend(br#"{"op":"#);
    write_json(out, verb(op));
    write_field(out, "ns", op.ns());
    write_field(out, "id", op.id());
    if let Some(timestamp) = op.timestamp() {
        write_field(out, "timestamp", &timestamp);
    }
    match op {
        Op::DeleteRange(range) => {
            write_bytes(out, "from", &range.from);
            range.to.iter().for_each(|to| write_bytes(out, "to", to));
        }
        Op::Delete(delete) => write_bytes(out, "key", &delete.key),
        Op::Patch(patch) => {
            write_bytes(out, "key", &patch.key);
            if let Some(merge) = &patch.merge {
                out.extend(br#","merge":"#.iter().copied().chain(compact(merge)));
            }
            // A list, since a field may come twice. The amounts are text, which keeps their digits.
            write_field(out, "add", &patch.add);
        }
        Op::Put(put) => {
            write_bytes(out, "key", &put.key);
            // As a string, since the namespace that knew its format may be gone.
            if let Value::Inline(value) = &put.value {
                write_bytes(out, "value", value);
            }
            if let Some(vector) = &put.vector {
                write_field(out, "vector", &vector.components().collect::<Vec<_>>());
            }
        }
    }
    out.push(b'}');
}
