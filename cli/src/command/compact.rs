//! `compact`: one full sweep of a namespace, or a preview of one.

use std::time::Duration;

use clap::Args;
use foreshore::plugin::{Compaction, PolicyAction, Skipped, Verdict};
use foreshore::{Error, Result};
use serde_json::{Value, json};

use crate::output::{self, escape};
use crate::session::Session;
use crate::table::Table;

const TIMEOUT: Duration = Duration::from_hours(1);

#[derive(Args)]
pub struct CompactArgs {
    ns: String,
    /// Show what would go, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Try this policy in place of the namespace's own
    #[arg(long, value_name = "PLUGIN", requires = "dry_run")]
    policy: Option<String>,
}

pub async fn run(
    session: &Session,
    CompactArgs { ns, dry_run, policy }: CompactArgs,
) -> Result<()> {
    let db = session.connect_with_default_timeout(TIMEOUT).await?;
    let done = match dry_run {
        true => db.compact_dry_run(&ns, policy.as_deref()).await?,
        false => db.compact(&ns).await?,
    };
    for Skipped { error, .. } in &done.skipped {
        output::warn(format_args!("a record was skipped: {error}"));
    }
    if session.json {
        output::json(&as_json(&ns, dry_run, &done))?;
    } else {
        print(&done, dry_run)?;
    }
    match done.failed {
        0 => Ok(()),
        failed => Err(Error::plugin(format!("the policy failed on {failed} of the records"))),
    }
}

fn print(done: &Compaction, dry_run: bool) -> Result<()> {
    if dry_run && !done.verdicts.is_empty() {
        list(done)?;
    }
    let Compaction { freed, records, dropped, rewritten, summarised, failed, postponed, .. } =
        *done;
    let has_policy = records > 0;
    let counts = [
        ("records seen", records, has_policy),
        ("items dropped", dropped, has_policy),
        ("items rewritten", rewritten, rewritten > 0),
        ("items summarised", summarised, summarised > 0),
        ("records skipped", failed, failed > 0),
        ("busy records put off", postponed, postponed > 0),
        ("rows freed", freed, true),
    ];
    let shown = counts.iter().filter(|(.., is_shown)| *is_shown);
    let counts: Vec<_> = shown.map(|(what, count, _)| format!("{what}: {count}")).collect();
    let preface = if dry_run { "a dry run, which changed nothing; " } else { "" };
    output::line(format_args!("{preface}{}", counts.join(", ")))
}

fn list(done: &Compaction) -> Result<()> {
    let mut table = Table::new(&["ID", "KEY", "WOULD"]);
    for Verdict { id, key, fate } in &done.verdicts {
        let action = match fate {
            PolicyAction::Drop => b"drop".to_vec(),
            PolicyAction::Rewrite => b"rewrite".to_vec(),
            PolicyAction::Summarise(into) => [b"summarise into ", &into[..]].concat(),
        };
        table.push([id.as_bytes(), key, &action]);
    }
    table.print()?;
    match done.decided() - done.verdicts.len() as u64 {
        0 => Ok(()),
        more => output::line(format_args!("and {more} more")),
    }
}

fn as_json(ns: &str, dry_run: bool, done: &Compaction) -> Value {
    let item = |Verdict { id, key, fate }: &Verdict| {
        let key = escape(key, &[]);
        match fate {
            PolicyAction::Drop => json!({"id": id, "key": key, "would": "drop"}),
            PolicyAction::Rewrite => json!({"id": id, "key": key, "would": "rewrite"}),
            PolicyAction::Summarise(into) => {
                json!({"id": id, "key": key, "would": "summarise", "into": escape(into, &[])})
            }
        }
    };
    let skip = |Skipped { id, error }: &Skipped| json!({"id": id, "error": error.message()});
    let mut object = json!({
        "name": ns,
        "dry_run": dry_run,
        "freed": done.freed,
        "records": done.records,
        "dropped": done.dropped,
        "rewritten": done.rewritten,
        "summarised": done.summarised,
        "failed": done.failed,
        "postponed": done.postponed,
        "skipped": Value::from_iter(done.skipped.iter().map(skip)),
    });
    if dry_run {
        object["items"] = done.verdicts.iter().map(item).collect();
    }
    object
}
