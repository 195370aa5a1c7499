//! `status` and `sync`: where a node stands.

use std::time::Duration;

use foreshore::units::{format_duration, format_size};
use foreshore::{CopyStatus, Result, Status};
use serde_json::json;

use crate::output;
use crate::session::Session;
use crate::table::{Table, or_dash};

const SYNC_TIMEOUT: Duration = Duration::from_mins(5);

pub async fn status(session: &Session) -> Result<()> {
    let status = session.connect().await?.status().await?;
    if session.json { output::json(&as_json(&status)) } else { print(status) }
}

fn as_json(status: &Status) -> serde_json::Value {
    json!({
        "name": status.name,
        "role": status.role,
        "version": status.version,
        "position": status.position,
        "connected": status.connected,
        "upstream": status.upstream,
        "lag_ms": status.lag.map(millis),
        "pending": status.pending,
        "rejected": status.rejected,
        "scopes": status.scopes,
        "copy": status.copy,
        "problem": status.problem,
    })
}

fn print(status: Status) -> Result<()> {
    let progress = |CopyStatus { rows, bytes, expected_bytes }| {
        format!("{rows} rows, {} of about {}", format_size(bytes), format_size(expected_bytes))
    };
    Table::print_fields(&[
        ("name", Some(status.name)),
        ("role", Some(status.role.to_string())),
        ("version", Some(status.version)),
        ("position", Some(or_dash(status.position))),
        ("connected", Some(if status.connected { "yes" } else { "no" }.into())),
        ("upstream", status.upstream),
        ("lag", Some(status.lag.map_or("unknown".into(), format_lag))),
        ("pending", Some(status.pending.to_string())),
        ("rejected", Some(status.rejected.to_string())),
        ("scopes", Some(status.scopes.to_string())),
        ("copy", status.copy.map(progress)),
        ("problem", status.problem),
    ])
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Only as precise as a person cares for.
pub fn format_lag(lag: Duration) -> String {
    format_duration(match lag.as_secs() {
        0 => Duration::from_millis(millis(lag)),
        seconds => Duration::from_secs(seconds),
    })
}

pub async fn sync(session: &Session) -> Result<()> {
    let position = session.connect_patiently(SYNC_TIMEOUT).await?.sync().await?;
    session.report(format_args!("in sync at {position}"), json!({"position": position}))
}
