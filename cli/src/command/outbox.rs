//! `outbox`: what an edge has queued, and what the core has refused of it.

use clap::Subcommand;
use foreshore::item_json::compact;
use foreshore::{Call, Error, OutboxEntry, Result};
use foreshore_json::results::{outbox_entry, verb};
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
            output::json_text(outbox_entry(&entry))?;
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
