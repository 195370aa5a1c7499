//! `status`, `sync` and `follow`: a node's state and progress.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use foreshore::cluster::DiskUse;
use foreshore::units::{format_duration, format_size};
use foreshore::{Db, Error, ErrorKind, Fleet, Result, Rows, Scopes, Status};
use foreshore_json::options::filtered_scopes;
use foreshore_json::reports;
use indicatif::{ProgressBar, ProgressFinish};
use serde_json::json;

use crate::output;
use crate::session::Session;
use crate::table::{Table, or_dash};

const SIZES_SHOWN: usize = 8;
const SYNC_TIMEOUT: Duration = Duration::from_mins(5);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

pub async fn status(session: &Session) -> Result<()> {
    let db = session.connect().await?;
    let status = db.status().await?;
    let disk = match db.disk_use().await {
        Err(error) if error.kind() == ErrorKind::Denied => None,
        disk => Some(disk?),
    };
    if session.json {
        output::json(&reports::status(&status, disk.as_ref()))
    } else {
        print(status, disk.as_ref())
    }
}

fn print(status: Status, disk: Option<&DiskUse>) -> Result<()> {
    let fleet = status.fleet.filter(|fleet| fleet.edges() > 0);
    Table::print_fields(&[
        ("name", Some(status.name)),
        ("role", Some(status.role.to_string())),
        ("version", Some(status.version)),
        ("position", Some(or_dash(status.position))),
        ("connected", Some(if status.connected { "yes" } else { "no" }.into())),
        ("upstream", status.upstream),
        ("transport", status.transport.map(|it| it.to_string())),
        ("reached by", status.client_transport.map(|it| it.to_string())),
        ("lag", Some(status.lag.map_or("unknown".into(), format_lag))),
        ("pending", Some(status.pending.to_string())),
        ("rejected", Some(status.rejected.to_string())),
        ("scopes", Some(Rows { whole: status.scopes, filtered: status.filtered }.to_string())),
        ("copy", status.copy.map(|copy| copy.to_string())),
        ("edges", fleet.as_ref().map(count_edges)),
        ("worst lag", fleet.as_ref().map(worst_lag)),
        ("disk", disk.and_then(|disk| largest_first(&disk.parts))),
        ("namespaces", disk.and_then(|disk| largest_first(&disk.namespaces))),
        ("free", disk.and_then(|disk| disk.free).map(format_size)),
        ("problem", status.problem),
    ])
}

fn count_edges(fleet: &Fleet) -> String {
    let mut text = format!("{} of {} connected", fleet.connected(), fleet.edges());
    for (count, what) in [
        (fleet.behind, "behind"),
        (fleet.silent, "silent"),
        (fleet.unknown, "unknown"),
        (fleet.with_problem, "with a problem"),
        (fleet.with_rejected, "with rejected writes"),
    ] {
        if count > 0 {
            text += &format!(", {count} {what}");
        }
    }
    text
}

fn worst_lag(fleet: &Fleet) -> String {
    match (fleet.worst_lag, fleet.unknown_lags) {
        (None, _) => "unknown".into(),
        (Some(lag), 0) => format_lag(lag),
        (Some(lag), unknown) => format!("{}, and unknown for {unknown}", format_lag(lag)),
    }
}

fn largest_first(sizes: &BTreeMap<String, u64>) -> Option<String> {
    let mut sizes = Vec::from_iter(sizes.iter().filter(|(_, bytes)| **bytes > 0));
    sizes.sort_by_key(|(_, bytes)| Reverse(**bytes));
    let shown = sizes
        .iter()
        .take(SIZES_SHOWN)
        .map(|(name, bytes)| format!("{name} {}", format_size(**bytes)));
    let rest = (sizes.len() > SIZES_SHOWN).then(|| "and more, which --json lists".into());
    Some(Vec::from_iter(shown.chain(rest)).join(", ")).filter(|text| !text.is_empty())
}

/// Rounded for people to read.
pub fn format_lag(lag: Duration) -> String {
    format_duration(match lag.as_secs() {
        0 => Duration::from_millis(lag.subsec_millis().into()),
        seconds => Duration::from_secs(seconds),
    })
}

pub async fn sync(session: &Session) -> Result<()> {
    let db = session.connect_with_default_timeout(SYNC_TIMEOUT).await?;
    let position = tokio::select! {
        position = db.sync() => position?,
        never = show_progress(&db) => match never {},
    };
    match db.status().await?.rejected {
        0 => session.report(format_args!("in sync at {position}"), json!({"position": position})),
        rejected => Err(Error::internal(format!(
            "the edge has caught up at {position}, but the core rejected {rejected} of its writes; \
             `outbox rejected` says why, and `outbox retry` or `outbox discard` deals with them"
        ))),
    }
}

/// Keeps one line on a terminal up to date with what the edge is waiting for.
async fn show_progress(db: &Db) -> Infallible {
    let line = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    while !line.is_hidden() {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let Ok(Status { copy, pending, connected, .. }) = db.status().await else { continue };
        line.set_message(match copy {
            _ if !connected => "waiting for a connection".into(),
            Some(copy) => format!("copying: {copy}"),
            None if pending > 0 => format!("sending the outbox: {pending} left"),
            None => "catching up".into(),
        });
    }
    std::future::pending().await
}

pub async fn follow(session: &Session, whole: Scopes, follow_where: &[String]) -> Result<()> {
    let rows = Rows { whole, filtered: filtered_scopes(follow_where)? }.as_prefixes();
    session.connect().await?.follow_where(rows.whole.clone(), rows.filtered.clone()).await?;
    let text = format!("the edge will follow {rows}; `sync` waits until it does");
    let filtered = reports::filtered_scopes(&rows.filtered);
    session.report(text, json!({"scopes": reports::scopes(&rows.whole), "filtered": filtered}))
}
