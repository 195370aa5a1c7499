//! `restore`, and its report on the restored state.

use std::path::PathBuf;

use clap::Args;
use foreshore::{Position, Result};
use foreshore_core::backup::{
    KeptRevocations, Overlap, Repository, RestoreOptions, Restored, Until,
};
use foreshore_json::reports;
use foreshore_model::catalog::Member;
use serde_json::json;

use super::backup::{PassphraseFlag, PlaceArg};
use super::member::describe;
use crate::flags::UnitFlag;
use crate::output;
use crate::session::Session;
use crate::table::Table;

#[derive(Args)]
pub struct RestoreArgs {
    #[command(flatten)]
    place: PlaceArg,
    /// The new core's folder, which must be empty or missing
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// The last commit to restore, or a time [default: the newest]
    #[arg(long, value_name = "TIME|POSITION")]
    until: Option<String>,
    #[command(flatten)]
    unit: UnitFlag,
    /// Leave out this commit, and keep those after it; repeatable
    #[arg(long, value_name = "POSITION")]
    skip: Vec<Position>,
    /// Begin with this backup, of which the name's start is enough [default: the newest that will do]
    #[arg(long, value_name = "NAME")]
    from: Option<String>,
    #[command(flatten)]
    passphrase: PassphraseFlag,
}

pub async fn run(session: &Session, args: RestoreArgs) -> Result<()> {
    let until = match args.until.as_deref().map(str::parse) {
        Some(Ok(position)) => Until::Position(position),
        _ => (args.unit.time(args.until.as_deref()))
            .map_err(|error| error.context("--until takes a position or a time"))?
            .map_or(Until::Latest, Until::Time),
    };
    let mut options = RestoreOptions::new(args.passphrase.require()?);
    (options.until, options.skip, options.from) = (until, args.skip, args.from);
    let restored = Repository::open(&args.place.url)?.restore(&args.data, &options).await?;
    if restored.is_newest && matches!(until, Until::Time(asked) if asked > restored.time) {
        output::warn(format_args!(
            "the backups end at {}; any write after that is not in them",
            restored.time
        ));
    }
    if restored.held_back > 0 {
        output::warn(format_args!(
            "{} delayed tasks were overdue, and will not run; `delayed list --failed` shows them",
            restored.held_back
        ));
    }
    for damage in &restored.revocations.unread {
        output::warn(format_args!("{damage}; check the members, as it may have held a revocation"));
    }
    warn_of_voided(restored.voided_tickets);
    if session.json {
        output::json(&as_json(&restored, &options.skip))?;
    } else {
        print(restored, &options.skip)?;
    }
    let dir = args.data.display();
    output::note(format_args!(
        "start it with: foreshore core --data {dir}\n\
         It runs no sinks, delayed tasks or backups, which is safe for practice.\n\
         If it is the real cluster, then run: foreshore --node {dir} cluster activate"
    ));
    Ok(())
}

pub fn warn_of_voided(tickets: u64) {
    if tickets > 0 {
        output::warn(format_args!("unspent tickets are void: {tickets}; `invite` makes new ones"));
    }
}

fn print(restored: Restored, skipped: &[Position]) -> Result<()> {
    let Restored { position, time, members, overlaps, revocations, .. } = restored;
    output::line(format_args!("restored through {position}, of {time}"))?;
    skipped.iter().try_for_each(|commit| output::line(format_args!("left out {commit}")))?;
    let KeptRevocations {
        revoked, narrowed, dropped_sinks, removed_issuers, changed_issuers, ..
    } = revocations;
    for (what, names) in [
        ("members that stay revoked", revoked),
        ("grants that stay narrowed", narrowed),
        ("sinks that stay dropped", dropped_sinks),
        ("issuers that stay removed", removed_issuers),
        ("issuers that keep their later settings", changed_issuers),
    ] {
        if !names.is_empty() {
            output::line(format_args!("{what}: {}", names.join(", ")))?;
        }
    }
    print_overlaps(overlaps.first, overlaps.count)?;
    print_members(members)
}

fn print_overlaps(first: Vec<Overlap>, count: u64) -> Result<()> {
    if count == 0 {
        return Ok(());
    }
    output::write(
        b"\nThese later commits touched the same things, and were kept as written unless marked:\n",
    )?;
    let (mut table, more) =
        (Table::new(&["POSITION", "TIME", "BY", "TOUCHED"]), count - first.len() as u64);
    for Overlap { position, time, author, touched, .. } in first {
        table.push([position.to_string(), time.to_string(), author, touched.join(", ")]);
    }
    table.print()?;
    if more > 0 { output::line(format_args!("and {more} more")) } else { Ok(()) }
}

fn print_members(members: Vec<Member>) -> Result<()> {
    if members.is_empty() {
        return Ok(());
    }
    output::write(
        b"\nThese members have access. Repeat any revocation that is newer than the backups:\n",
    )?;
    let mut table = Table::new(&["NAME", "ROLE", "GRANT"]);
    for Member { name, role, grant, .. } in members {
        table.push([name, role.to_string(), describe(role, grant)]);
    }
    table.print()
}

fn as_json(restored: &Restored, skipped: &[Position]) -> serde_json::Value {
    let members = restored
        .members
        .iter()
        .map(|it| json!({"name": it.name, "role": it.role, "grant": reports::grant(&it.grant)}));
    let overlaps = restored.overlaps.first.iter().map(|it| {
        json!({"position": it.position, "time": it.time, "by": it.author, "touched": it.touched})
    });
    json!({
        "from": restored.from,
        "position": restored.position,
        "time": restored.time,
        "skipped": skipped,
        "overlaps": Vec::from_iter(overlaps),
        "overlap_count": restored.overlaps.count,
        "held_back": restored.held_back,
        "members": Vec::from_iter(members),
        "revoked": restored.revocations.revoked,
        "narrowed": restored.revocations.narrowed,
        "dropped_sinks": restored.revocations.dropped_sinks,
        "removed_issuers": restored.revocations.removed_issuers,
        "changed_issuers": restored.revocations.changed_issuers,
        "unread": restored.revocations.unread,
        "voided_tickets": restored.voided_tickets,
    })
}
