//! `auth`: the identity providers whose tokens identify users.

use std::path::Path;

use clap::Subcommand;
use foreshore::user::{self, IssuerStatus, NewIssuer};
use foreshore::{Result, Role, limits};
use foreshore_json::reports;

use super::member::{AccessFlags, describe, warn_if_empty};
use crate::session::Session;
use crate::table::Table;
use crate::{input, output};

#[derive(Subcommand)]
pub enum Command {
    /// Accept an identity provider's tokens, or replace its settings, on open connections too
    #[command(
        after_help = "In a scope or a filter, {CLAIM} stands for a claim of the user's token."
    )]
    Add {
        /// Its users are named NAME:SUBJECT
        name: String,
        /// Exactly the `iss` of its tokens
        #[arg(long, value_name = "ISS")]
        issuer: String,
        /// What the `aud` of a token must be, or hold
        #[arg(long, value_name = "AUD")]
        audience: String,
        /// Its public keys: a file to read now, or a URL to keep fetching [default: by OpenID Connect
        /// discovery]
        #[arg(long, value_name = "FILE|URL")]
        jwks: Option<String>,
        #[command(flatten)]
        access: AccessFlags,
    },
    /// Show each issuer, and how many of its users are syncing
    List,
    /// End the access of all of an issuer's users
    Remove { name: String },
    /// Refuse every token of one user, on open connections too
    Revoke {
        /// The issuer
        name: String,
        /// The `sub` of the user's tokens
        subject: String,
        /// Let the user in again
        #[arg(long)]
        undo: bool,
    },
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    let db = session.connect().await?;
    let (done, name, position) = match command {
        Command::List => return print(session, db.issuers().await?),
        Command::Add { name, issuer, audience, jwks, access } => {
            let grant = access.grant()?;
            warn_if_empty(&name, &grant, "auth add");
            let new = NewIssuer::new(&name, issuer, audience, grant);
            let new = match jwks {
                Some(url) if url.contains("://") => new.jwks_url(url),
                Some(path) => new.jwks(input::read_lines(Path::new(&path), limits::JWKS)?),
                None => new,
            };
            ("added issuer", name, db.add_issuer(new).await?)
        }
        Command::Remove { name } => {
            ("removed issuer", name.clone(), db.remove_issuer(&name).await?)
        }
        Command::Revoke { name, subject, undo: false } => {
            ("revoked", user::name(&name, &subject), db.revoke_user(&name, &subject).await?)
        }
        Command::Revoke { name, subject, undo: true } => {
            ("reinstated", user::name(&name, &subject), db.reinstate_user(&name, &subject).await?)
        }
    };
    session.report(format_args!("{done} {name}"), reports::changed(&name, position))
}

fn print(session: &Session, issuers: Vec<IssuerStatus>) -> Result<()> {
    if session.json {
        return issuers.iter().try_for_each(|issuer| output::json(&reports::issuer(issuer)));
    }
    let mut table =
        Table::new(&["NAME", "ISSUER", "AUDIENCE", "KEYS", "SYNCING", "REVOKED", "GRANT"]);
    for IssuerStatus { issuer, problem, users } in issuers {
        if let Some(problem) = problem {
            output::warn(format_args!(
                "issuer {} keeps the keys that it has: {problem}",
                issuer.name
            ));
        }
        table.push([
            issuer.name,
            issuer.issuer,
            issuer.audience,
            issuer.keys.len().to_string(),
            (users.level + users.behind).to_string(),
            issuer.revoked.len().to_string(),
            describe(Role::Client, issuer.grant),
        ]);
    }
    table.print()
}
