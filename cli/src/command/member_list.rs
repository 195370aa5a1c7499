//! `member list`: the members, and what the core has heard from each.

use clap::Args;
use foreshore::{Db, MemberStatus, Result};
use foreshore_json::reports;

use super::member::describe;
use super::status::format_lag;
use crate::output;
use crate::session::Session;
use crate::table::{Table, or_dash};

#[derive(Args)]
pub struct ListArgs {}

pub async fn list(session: &Session, db: &Db, ListArgs {}: ListArgs) -> Result<()> {
    let members = db.members().await?;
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
            describe(role, grant),
        ]);
    }
    table.print()
}
