//! `cluster`: which cores there are, and which of them vote.

use std::time::Duration;

use clap::Subcommand;
use foreshore::cluster::CoreStatus;
use foreshore::{Db, Result};
use serde_json::json;

use crate::output;
use crate::session::Session;
use crate::table::{Table, or_dash};

const CHANGE_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Subcommand)]
pub enum Command {
    /// Show each core; it works without a majority
    Status,
    /// Print the URL with which users sign in; it holds no secret
    Url,
    /// Give a standby a vote
    Promote { name: String },
    /// Remove a core permanently
    Remove { name: String },
    /// Make another voter the leader
    TransferLeader {
        /// [default: the one with the longest log]
        name: Option<String>,
    },
    /// Say that a restored cluster is the real one: start its sinks, delayed tasks and backups
    Activate,
    /// Say that this core's clock is right, though it has jumped; what is due by it then expires
    AcceptClock,
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    let db = session.connect_with_default_timeout(CHANGE_TIMEOUT).await?;
    match command {
        Command::Status => return list(session, db.cores().await?),
        Command::Url => {
            let url = db.cluster_url().await?;
            session.report(&url, json!({"url": url}))?;
        }
        Command::Promote { name } => {
            db.promote_core(&name).await?;
            session.report(format_args!("{name} is a voter"), json!({"name": name}))?;
        }
        Command::Activate => {
            db.activate().await?;
            session.report("sinks, delayed tasks and backups run", json!({"active": true}))?;
        }
        Command::AcceptClock => {
            db.accept_clock().await?;
            session.report("the core follows its system clock", json!({"accepted": true}))?;
        }
        Command::Remove { name } => {
            db.remove_core(&name).await?;
            session.report(format_args!("removed {name}"), json!({"name": name}))?;
        }
        Command::TransferLeader { name } => {
            db.transfer_leader(name.as_deref()).await?;
            let name = name.or(leader(&db).await);
            session.report(
                format_args!("{} leads", name.as_deref().unwrap_or("another core")),
                json!({"name": name}),
            )?;
        }
    }
    Ok(())
}

async fn leader(db: &Db) -> Option<String> {
    let mut cores = db.cores().await.ok()?.into_iter();
    cores.find(|core| core.standing == foreshore::cluster::Standing::Leader).map(|core| core.name)
}

fn list(session: &Session, cores: Vec<CoreStatus>) -> Result<()> {
    if session.json {
        return cores.iter().try_for_each(|core| output::json(&json!(core)));
    }
    if cores.iter().filter(|core| core.standing.votes()).count() == 2 {
        output::warn("with two voters, the loss of either stops writes; add a third");
    }
    let mut table = Table::new(&["NAME", "STANDING", "ADDRESS", "POSITION", "VERSION", "PROBLEM"]);
    for CoreStatus { name, address, standing, position, version, problem } in cores {
        table.push([
            name,
            standing.to_string(),
            address,
            or_dash(position),
            or_dash(version),
            or_dash(problem),
        ]);
    }
    table.print()
}
