//! `delayed`, and sending a write or a call for a later time.

use clap::Subcommand;
use foreshore::{Db, Delay, Delayed, DelayedId, Result, Task};
use foreshore_json::results;
use futures::{StreamExt, TryStreamExt};
use serde_json::json;

use crate::output;
use crate::session::Session;
use crate::table::{Table, or_dash};

pub async fn send(session: &Session, db: &Db, task: Task, delay: Delay) -> Result<()> {
    if matches!(&task, Task::Write(write) if write.ops.len() > 1 && !write.independent && !delay.jitter.is_zero())
    {
        output::warn(
            "the batch is all or none, so jitter moves it whole; --independent spreads it",
        );
    }
    let scheduled = db.delay(task, delay).await?;
    let spread = if delay.jitter.is_zero() { "" } else { " at the earliest" };
    session.report(
        format_args!("delayed as {}, until {}{spread}", scheduled.id, scheduled.due),
        results::scheduled(&scheduled),
    )
}

#[derive(Subcommand)]
pub enum Command {
    /// Show what waits, soonest first: your own, or for an administrator, everyone's
    List {
        /// Show what failed when it ran, instead
        #[arg(long)]
        failed: bool,
        /// Stop after this many
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Cancel what has yet to run, or forget what has failed
    Cancel {
        /// As it was printed, or as `delayed list` shows it
        #[arg(required = true, value_name = "ID")]
        ids: Vec<DelayedId>,
    },
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    let db = session.connect().await?;
    match command {
        Command::List { failed, limit } => {
            list(session, &db, failed, limit.unwrap_or(usize::MAX)).await
        }
        Command::Cancel { ids } => {
            for id in ids {
                let parts = db.cancel_delayed(id).await?;
                session.report(
                    format_args!("cancelled {id}"),
                    json!({"id": id, "cancelled": parts}),
                )?;
            }
            Ok(())
        }
    }
}

async fn list(session: &Session, db: &Db, failed: bool, limit: usize) -> Result<()> {
    let columns = ["ID", "DUE", "BY", "WHAT", "CAUSE"];
    let mut table = Table::new(&columns[..columns.len() - usize::from(!failed)]);
    let mut tasks = if failed { db.failed_delayed() } else { db.delayed() }.take(limit);
    while let Some(delayed) = tasks.try_next().await? {
        if session.json {
            output::json_text(results::delayed(&delayed))?;
            continue;
        }
        let Delayed { id, due, author, task, cause } = delayed;
        table.push([id.to_string(), due.to_string(), author, describe(&task), or_dash(cause)]);
        if table.is_full() {
            table.print()?;
        }
    }
    table.print()
}

fn describe(task: &Task) -> String {
    match task {
        Task::Call(call) => format!("call {} {}", call.plugin, call.function),
        Task::Write(write) => match &write.ops[..] {
            [op] => format!("{} {} {}", results::verb(op), op.ns(), op.id()),
            ops => format!("{} operations", ops.len()),
        },
    }
}
