//! `grant`: named grants that members share.

use clap::Subcommand;
use foreshore::{Result, Role, SharedGrant};
use foreshore_json::reports;

use super::member::{AccessFlags, describe, warn_if_empty};
use crate::output;
use crate::session::Session;
use crate::table::Table;

#[derive(Subcommand)]
pub enum Command {
    /// Create a shared grant, or replace it for all who have it, on open connections too
    #[command(after_help = "In a scope or a filter, {name} stands for each member's name.")]
    Set {
        name: String,
        #[command(flatten)]
        access: AccessFlags,
    },
    /// Show each shared grant, and how many members and tickets have it
    List,
    /// Show one shared grant
    Show { name: String },
    /// Remove a shared grant that no member or ticket has
    Remove { name: String },
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    let db = session.connect().await?;
    let (done, name, position) = match command {
        Command::List => return print(session, db.shared_grants().await?),
        Command::Show { name } => return print(session, vec![db.shared_grant(&name).await?]),
        Command::Set { name, access } => {
            let grant = access.grant()?;
            warn_if_empty(&name, &grant, "grant set");
            ("set", name.clone(), db.set_shared_grant(&name, grant).await?)
        }
        Command::Remove { name } => ("removed", name.clone(), db.remove_shared_grant(&name).await?),
    };
    let object = reports::changed(&name, position);
    session.report(format_args!("{done} shared grant {name}"), object)
}

fn print(session: &Session, grants: Vec<SharedGrant>) -> Result<()> {
    if session.json {
        return grants.iter().try_for_each(|grant| output::json(&reports::shared_grant(grant)));
    }
    let mut table = Table::new(&["NAME", "MEMBERS", "TICKETS", "GRANT"]);
    for SharedGrant { name, grant, members, tickets, .. } in grants {
        table.push([name, members.to_string(), tickets.to_string(), describe(Role::Client, grant)]);
    }
    table.print()
}
