//! `invite`, `token`, `login` and `member`: who belongs to a cluster, and what they may do.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, Subcommand};
use foreshore::{Db, Error, Grant, Result, Role};
use foreshore_json::options::{
    AccessOptions, Callable, InviteOptions, ManageOption, OverlapOption, RowFilterOptions,
    SharedGrantOption, TokenOptions, one_of,
};
use foreshore_json::reports;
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
pub struct AccessFlags {
    #[command(flatten)]
    access: AccessOptions,
    #[command(flatten)]
    rows: RowFilterOptions,
    #[command(flatten)]
    callable: Callable,
}

impl AccessFlags {
    pub fn grant(self) -> Result<Grant> {
        self.rows.apply(self.access.grant(self.callable))
    }
}

#[derive(Args)]
pub struct GrantFlags {
    #[command(flatten)]
    own: AccessFlags,
    #[command(flatten)]
    shared: SharedGrantOption,
}

impl GrantFlags {
    /// The member's own grant, and the name of its shared one.
    fn for_member(self, name: &str, role: Role) -> Result<(Grant, Option<String>)> {
        let (grant, shared) = (self.own.grant()?, self.shared.grant);
        if role.administers() {
            if grant != Grant::default() {
                output::warn(
                    "an admin or a core may do everything; to limit a member, use --role client",
                );
            }
        } else if grant.has_placeholder() {
            output::warn("{name} is filled in only in a shared grant; see `grant set`");
        } else if shared.is_none() {
            warn_if_empty(name, &grant, "member grant");
        }
        Ok((grant, shared))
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
    /// What kind of member it is [default: client]
    #[arg(long, value_parser = one_of::<Role>(&["client", "admin"]))]
    role: Option<Role>,
    #[command(flatten)]
    grant: GrantFlags,
    #[command(flatten)]
    options: TokenOptions,
    #[command(flatten)]
    manage: ManageOption,
    /// Give a member that has a token its next one; its role and grant stay as they are
    #[arg(long, conflicts_with_all = [
        "role", "manage", "AccessOptions", "RowFilterOptions", "Callable", "SharedGrantOption",
    ])]
    replace: bool,
    #[command(flatten)]
    overlap: OverlapOption,
}

#[derive(Args)]
pub struct LoginArgs {
    /// A ticket from `invite`, @FILE, or - for stdin
    #[arg(env = TICKET_VARIABLE, hide_env_values = true)]
    ticket: OsString,
    /// Talk to the node at this address or WebSocket URL, instead of the core that the ticket names
    #[arg(long, value_name = "ADDR")]
    address: Option<String>,
}

pub async fn invite(session: &Session, args: InviteArgs) -> Result<()> {
    let (grant, shared) = args.grant.for_member(&args.name, args.role)?;
    let invite = args.options.invite(args.name, args.role, grant, shared)?;
    let ticket = session.connect().await?.invite(invite).await?;
    session.report(&ticket, reports::ticket(&ticket))
}

pub async fn token(session: &Session, args: TokenArgs) -> Result<()> {
    let TokenArgs { name, role, grant, options, manage, replace, overlap } = args;
    let token = if replace {
        session.connect().await?.replace_token(options.replacement(name, overlap)).await?
    } else if overlap.overlap.is_some() {
        return Err(Error::invalid("--overlap is only for --replace"));
    } else {
        let role = role.unwrap_or(Role::Client);
        let (grant, shared) = grant.for_member(&name, role)?;
        let mut new = options.token(name, role, grant, shared);
        new.manages = manage.manage;
        session.connect().await?.create_token_with(new).await?
    };
    session.report(&token, reports::token(&token))
}

/// `command` is the one that changes this grant.
pub fn warn_if_empty(name: &str, grant: &Grant, command: &str) {
    if *grant == Grant::default() {
        output::warn(format_args!(
            "with no --read, --write or --call, {name} may do nothing until `{command}` says \
             otherwise; '*' stands for every namespace or plugin"
        ));
    }
}

pub async fn login(session: &Session, args: LoginArgs) -> Result<()> {
    let (profile, ticket) = (session.node()?, input::ticket(&args.ticket)?);
    let login = Db::login(&ticket, profile, args.address.as_deref());
    let late = |_| {
        Error::unavailable(
            "the login timed out; is the core reachable over UDP, or at its HTTP port?",
        )
    };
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
            let position = match grant.for_member(&name, Role::Client)? {
                (own, Some(shared)) => db.set_grant_sharing(&name, &shared, own).await?,
                (own, None) => db.set_grant(&name, own).await?,
            };
            ("replaced the grant of", name, position)
        }
        Command::Revoke { name } => ("revoked", name.clone(), db.revoke(&name).await?),
    };
    session.report(format_args!("{done} {name}"), reports::changed(&name, position))
}

pub fn describe(role: Role, grant: Grant) -> String {
    if role.administers() {
        return "everything".into();
    }
    let (read, write, call) = (grant.readable(), grant.writable(), grant.call);
    let call = if call.is_empty() { "nothing".into() } else { Vec::from_iter(call).join(", ") };
    format!("read {read}; write {write}; call {call}")
}
