//! `invite`, `token`, `login` and `member`: who belongs to a cluster, and what they may do.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use foreshore::admin::Invite;
use foreshore::units::parse_duration;
use foreshore::{Db, Error, Grant, MemberStatus, Result, Role};
use foreshore_json::reports;
use serde_json::json;

use super::status::format_lag;
use crate::flags::{AccessFlags, either};
use crate::session::Session;
use crate::table::{Table, or_dash};
use crate::{input, output};

pub const TICKET_VARIABLE: &str = "FORESHORE_TICKET";
const LAPSE_AFTER: Duration = Duration::from_hours(1);

#[derive(Subcommand)]
pub enum Command {
    /// Show each member, and what the core last heard from it
    List,
    /// Replace a member's grant, on open connections too
    Grant {
        name: String,
        #[command(flatten)]
        grant: GrantFlags,
    },
    /// Shut a member out, open connections included
    Revoke { name: String },
}

#[derive(Args)]
pub struct GrantFlags {
    #[command(flatten)]
    access: AccessFlags,
    /// May call this plugin's functions, or '*' for every plugin; repeatable
    #[arg(long, value_name = "PLUGIN")]
    call: Vec<String>,
}

impl GrantFlags {
    fn into_grant(self) -> Grant {
        let (read, write) = self.access.into_scopes();
        Grant { read, write, call: self.call.into_iter().collect() }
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
    #[arg(long)]
    role: InvitedRole,
    #[command(flatten)]
    grant: GrantFlags,
    /// How long the ticket can be redeemed [default: 1d]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    expires: Option<Duration>,
    /// How many may join with it; several are named NAME-1, NAME-2 and so on
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    uses: u32,
    /// Its members are removed once they have been away for a while, and never queue writes
    #[arg(long)]
    ephemeral: bool,
    /// How long an ephemeral member may be away [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "ephemeral")]
    lapse_after: Option<Duration>,
}

#[derive(Clone, Copy, ValueEnum)]
enum InvitedRole {
    Client,
    Edge,
    Core,
    Admin,
}

#[derive(Args)]
pub struct TokenArgs {
    /// The new member's name; `member revoke NAME` ends the token
    name: String,
    /// What kind of member it is
    #[arg(long, default_value = "client")]
    #[arg(value_parser = either(["client", "admin"], [Role::Client, Role::Admin]))]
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
    let role = match args.role {
        InvitedRole::Client => Role::Client,
        InvitedRole::Edge => Role::Edge,
        InvitedRole::Core => Role::Core,
        InvitedRole::Admin => Role::Admin,
    };
    let grant = args.grant.for_new_member(&args.name, role);
    let invite = Invite::new(args.name, role, grant);
    let expires = args.expires.unwrap_or(invite.expires);
    let lapses_after = args.ephemeral.then(|| args.lapse_after.unwrap_or(LAPSE_AFTER));
    let invite = Invite { expires, uses: args.uses, lapses_after, ..invite };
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
        Command::List => return list(session, db.members().await?),
        Command::Grant { name, grant } => {
            let grant = grant.into_grant();
            warn_if_empty(&name, &grant);
            ("replaced the grant of", name.clone(), db.set_grant(&name, grant).await?)
        }
        Command::Revoke { name } => ("revoked", name.clone(), db.revoke(&name).await?),
    };
    session.report(format_args!("{done} {name}"), json!({"name": name, "position": position}))
}

fn list(session: &Session, members: Vec<MemberStatus>) -> Result<()> {
    if session.json {
        return members.iter().try_for_each(|member| output::json(&reports::member(member)));
    }
    let mut table = Table::new(&[
        "NAME",
        "ROLE",
        "LAST SEEN",
        "LAG",
        "VERSION",
        "UPSTREAM",
        "PENDING",
        "REJECTED",
        "GRANT",
    ]);
    let now = foreshore::Timestamp::from(std::time::SystemTime::now());
    for MemberStatus { name, role, grant, lapses_after, last_seen, report } in members {
        let report = report.as_ref();
        if let Some(problem) = report.and_then(|report| report.problem.as_ref()) {
            output::warn(format_args!("{name}: {problem}"));
        }
        table.push([
            name,
            if lapses_after.is_some() { format!("{role} (ephemeral)") } else { role.to_string() },
            or_dash(last_seen.map(|seen| format_lag(now.since(seen)) + " ago")),
            or_dash(report.and_then(|report| report.lag).map(format_lag)),
            or_dash(report.map(|report| &report.version)),
            or_dash(report.and_then(|report| report.upstream.as_ref())),
            or_dash(report.map(|report| report.pending)),
            or_dash(report.map(|report| report.rejected)),
            if role.administers() { "everything".into() } else { describe(grant) },
        ]);
    }
    table.print()
}

pub fn describe(Grant { read, write, call }: Grant) -> String {
    let call = if call.is_empty() { "nothing".into() } else { Vec::from_iter(call).join(", ") };
    format!("read {read}; write {write}; call {call}")
}
