//! `invite`, `token`, `login` and `member`: who belongs to a cluster, and what they may do.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, Subcommand};
use foreshore::{Db, Error, Grant, Result, Role};
use foreshore_json::options::{AccessOptions, Callable, InviteOptions, one_of};
use serde_json::json;

use super::member_list;
use crate::session::Session;
use crate::{input, output};

pub const TICKET_VARIABLE: &str = "FORESHORE_TICKET";

#[derive(Subcommand)]
pub enum Command {
    /// Show each member, and what the core last heard from it
    List(member_list::ListArgs),
    /// Replace a member's grant, on open connections too
    Grant {
        name: String,
        #[command(flatten)]
        grant: GrantFlags,
    },
    /// End a member's access, on open connections too
    Revoke { name: String },
}

#[derive(Args)]
pub struct GrantFlags {
    #[command(flatten)]
    access: AccessOptions,
    #[command(flatten)]
    callable: Callable,
}

impl GrantFlags {
    fn into_grant(self) -> Grant {
        self.access.grant(self.callable)
    }

    fn for_new_member(self, name: &str, role: Role) -> Grant {
        let grant = self.into_grant();
        if !role.administers() {
            warn_if_empty(name, &grant);
        } else if grant != Grant::default() {
            output::warn(
                "an admin or a core may do everything; to limit a member, use --role client",
            );
        }
        grant
    }
}

#[derive(Args)]
pub struct InviteArgs {
    /// The new member's name
    name: String,
    /// What kind of member it is
    #[arg(long, value_parser = one_of::<Role>(&["client", "edge", "core", "admin"]))]
    role: Role,
    #[command(flatten)]
    grant: GrantFlags,
    #[command(flatten)]
    options: InviteOptions,
}

#[derive(Args)]
pub struct TokenArgs {
    /// The new member's name; `member revoke NAME` ends the token
    name: String,
    /// What kind of member it is
    #[arg(long, default_value = "client", value_parser = one_of::<Role>(&["client", "admin"]))]
    role: Role,
    #[command(flatten)]
    grant: GrantFlags,
}

#[derive(Args)]
pub struct LoginArgs {
    /// A ticket from `invite`, @FILE, or - for stdin
    #[arg(env = TICKET_VARIABLE, hide_env_values = true)]
    ticket: OsString,
    /// Talk to the node at this address, instead of the core that the ticket names
    #[arg(long, value_name = "ADDR")]
    address: Option<String>,
}

pub async fn invite(session: &Session, args: InviteArgs) -> Result<()> {
    let grant = args.grant.for_new_member(&args.name, args.role);
    let invite = args.options.invite(args.name, args.role, grant)?;
    let ticket = session.connect().await?.invite(invite).await?;
    session.report(&ticket, json!({"ticket": ticket}))
}

pub async fn token(session: &Session, TokenArgs { name, role, grant }: TokenArgs) -> Result<()> {
    let grant = grant.for_new_member(&name, role);
    let token = session.connect().await?.create_token(&name, role, grant).await?;
    session.report(&token, json!({"token": token}))
}

fn warn_if_empty(name: &str, grant: &Grant) {
    if *grant == Grant::default() {
        output::warn(format_args!(
            "with no --read, --write or --call, {name} may do nothing until `member grant` says \
             otherwise; '*' stands for every namespace or plugin"
        ));
    }
}

pub async fn login(session: &Session, args: LoginArgs) -> Result<()> {
    let (profile, ticket) = (session.node()?, input::ticket(&args.ticket)?);
    let login = Db::login(&ticket, profile, args.address.as_deref());
    let late = |_| Error::unavailable("the login timed out; is the core reachable over UDP?");
    let login = tokio::time::timeout(session.timeout.unwrap_or(Duration::MAX), login);
    login.await.map_err(late)??.close().await;
    let profile = profile.to_string_lossy();
    session.report(format_args!("logged in; use --node {profile}"), json!({"node": profile}))
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    let db = session.connect().await?;
    let (done, name, position) = match command {
        Command::List(args) => return member_list::list(session, &db, args).await,
        Command::Grant { name, grant } => {
            let grant = grant.into_grant();
            warn_if_empty(&name, &grant);
            ("replaced the grant of", name.clone(), db.set_grant(&name, grant).await?)
        }
        Command::Revoke { name } => ("revoked", name.clone(), db.revoke(&name).await?),
    };
    session.report(format_args!("{done} {name}"), json!({"name": name, "position": position}))
}

pub fn describe(role: Role, Grant { read, write, call }: Grant) -> String {
    if role.administers() {
        return "everything".into();
    }
    let call = if call.is_empty() { "nothing".into() } else { Vec::from_iter(call).join(", ") };
    format!("read {read}; write {write}; call {call}")
}
