//! `member list`: the members, and what the core has heard from each.

use std::time::SystemTime;

use clap::Args;
use foreshore::{Db, MemberOrder, MemberPage, MemberStatus, Result, Timestamp};
use foreshore_json::options::MemberListOptions;
use foreshore_json::reports;

use super::member::describe;
use super::status::format_lag;
use crate::output;
use crate::session::Session;
use crate::table::{Table, or_dash};

/// On a terminal, more would scroll the worst out of sight.
const SHOWN_ON_A_TERMINAL: u64 = 50;
/// In microseconds.
const SECOND: i64 = 1_000_000;

#[derive(Args)]
pub struct ListArgs {
    #[command(flatten)]
    options: MemberListOptions,
    /// Show every match, where a table on a terminal would stop after 50
    #[arg(long, conflicts_with = "limit")]
    all: bool,
}

pub async fn list(session: &Session, db: &Db, ListArgs { options, all }: ListArgs) -> Result<()> {
    let mut query = options.query(if session.json { MemberOrder::Name } else { MemberOrder::Lag });
    let is_capped = query.limit.is_none() && !all && !session.json && output::is_terminal();
    if is_capped {
        query.limit = Some(SHOWN_ON_A_TERMINAL);
    }
    // All is read before any is printed, so that a slow reader cannot outlast an order by lag.
    let MemberPage { members, next } = db.list_members(query).await?;
    if session.json {
        members.iter().try_for_each(|member| output::json(&reports::member(member)))?;
    } else {
        print(members)?;
    }
    if let Some(token) = next {
        let start = if is_capped { "there are more, which --all shows" } else { "there are more" };
        output::note(format_args!("{start}; to go on, add --resume {token}"));
    }
    Ok(())
}

fn print(members: Vec<MemberStatus>) -> Result<()> {
    let mut table = Table::new(&[
        "NAME",
        "ROLE",
        "STATE",
        "LAST SEEN",
        "LAG",
        "VERSION",
        "UPSTREAM",
        "PENDING",
        "REJECTED",
        "EXPIRES",
        "GRANT",
    ]);
    let now = Timestamp::from(SystemTime::now());
    for member in members {
        let MemberStatus { name, role, grant, lapses_after, last_seen, state, .. } = member;
        let report = member.report.as_ref();
        if let Some(problem) = report.and_then(|report| report.problem.as_ref()) {
            output::warn(format_args!("{name}: {problem}"));
        }
        let lag = report.and_then(|report| report.lag);
        table.push([
            name,
            if lapses_after.is_some() { format!("{role} (ephemeral)") } else { role.to_string() },
            match state {
                Some(state) => state.to_string(),
                None => or_dash(member.connected.then_some("connected")),
            },
            or_dash(last_seen.map(|seen| format_lag(now.since(seen)) + " ago")),
            or_dash(state.map(|_| lag.map_or("unknown".into(), format_lag))),
            or_dash(report.map(|report| &report.version)),
            or_dash(report.and_then(|report| report.upstream.as_ref())),
            or_dash(report.map(|report| report.pending)),
            or_dash(report.map(|report| report.rejected)),
            match member.expires_at {
                Some(end) if end <= now => "expired".into(),
                Some(end) => Timestamp::from_micros(end.as_micros() / SECOND * SECOND).to_string(),
                None => or_dash(member.is_bearer.then_some("never")),
            },
            match member.shared_grant {
                Some(shared) => format!("{} (shares {shared})", describe(role, grant)),
                None => describe(role, grant),
            },
        ]);
    }
    table.print()
}
