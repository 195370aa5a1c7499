//! `outbox`: what an edge has queued, and what the core has refused of it.

use clap::Subcommand;
use foreshore::item_json::{compact, write_bytes, write_field, write_json};
use foreshore::{Call, Error, Op, OutboxEntry, Result, Value};
use futures::stream::{BoxStream, TryStreamExt};
use serde_json::json;

use crate::output;
use crate::session::Session;
use crate::table::{Table, preview};

#[derive(Subcommand)]
pub enum Command {
    /// Show the writes and calls that wait for the core, oldest first
    List,
    /// Show the entries that the core refused, and why
    Rejected,
    /// Queue rejected entries again
    Retry {
        /// [default: all of them]
        entry: Option<u64>,
    },
    /// Forget rejected entries for good
    Discard {
        /// [default: all of them]
        entry: Option<u64>,
    },
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    let db = session.connect().await?;
    let (done, entry, count) = match command {
        Command::List => return list(session, db.outbox(), false).await,
        Command::Rejected => return list(session, db.rejected(), true).await,
        Command::Retry { entry } => ("retried", entry, db.retry_rejected(entry).await?),
        Command::Discard { entry } => ("discarded", entry, db.discard_rejected(entry).await?),
    };
    if let Some(entry) = entry.filter(|_| count == 0) {
        return Err(Error::not_found(format!(
            "entry {entry} is not on the list that `outbox rejected` shows"
        )));
    }
    let entries = if count == 1 { "entry" } else { "entries" };
    session.report(format_args!("{done} {count} {entries}"), json!({done: count}))
}

async fn list(
    session: &Session,
    mut entries: BoxStream<'_, Result<OutboxEntry>>,
    with_cause: bool,
) -> Result<()> {
    let columns = ["ENTRY", "QUEUED", "BY", "WHAT", "CAUSE"];
    let mut table = Table::new(&columns[..columns.len() - usize::from(!with_cause)]);
    while let Some(entry) = entries.try_next().await? {
        if session.json {
            output::write(&json_line(&entry))?;
            continue;
        }
        let cause = entry.cause.as_ref().map(Error::to_string).unwrap_or_default();
        let (number, time) = (entry.entry.to_string(), entry.queued_at.to_string());
        table.push([
            number.into_bytes(),
            time.into(),
            entry.author.clone().into(),
            summary(&entry),
            cause.into(),
        ]);
        if table.is_full() {
            table.print()?;
        }
    }
    table.print()
}

fn verb(op: &Op) -> &'static str {
    match op {
        Op::Put(_) => "put",
        Op::Delete(_) => "delete",
        Op::DeleteRange(_) => "delete_range",
    }
}

fn summary(entry: &OutboxEntry) -> Vec<u8> {
    match (&entry.call, &entry.ops[..]) {
        (Some(Call { plugin, function, argument, .. }), _) => {
            let argument: Vec<_> = compact(argument).collect();
            [format!("call {plugin} {function} ").into_bytes(), preview(&argument)].concat()
        }
        (None, [first, rest @ ..]) => {
            let more =
                if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            format!("{} {} {}{more}", verb(first), first.ns(), first.id()).into()
        }
        (None, []) => Vec::new(),
    }
}

/// All of the entry, so that a rejected one can be saved before it is discarded.
fn json_line(OutboxEntry { entry, author, queued_at, ops, call, cause }: &OutboxEntry) -> Vec<u8> {
    let mut line = format!(r#"{{"entry":{entry}"#).into_bytes();
    write_field(&mut line, "author", author);
    write_field(&mut line, "queued_at", queued_at);
    if let Some(Call { plugin, function, argument, .. }) = call {
        write_field(&mut line, "plugin", plugin);
        write_field(&mut line, "function", function);
        line.extend(br#","argument":"#.iter().copied().chain(compact(argument)));
    }
    line.extend(br#","ops":["#);
    for (index, op) in ops.iter().enumerate() {
        line.extend((index > 0).then_some(b','));
        write_op(&mut line, op);
    }
    line.push(b']');
    if let Some(cause) = cause {
        write_field(&mut line, "cause", cause.message());
    }
    line.extend(b"}\n");
    line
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
