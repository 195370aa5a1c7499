//! `watch` and `log`: the commits of a scope, from now on or so far, one change to a line.

use clap::Args;
use foreshore::{Change, Error, Event, Item, Result, Scope, Start, Values, Watch};
use foreshore_json::changes::{self, Formats, Origin, op};
use foreshore_json::options::WatchOptions;
use futures::StreamExt;

use crate::flags::UnitFlag;
use crate::output;
use crate::session::Session;
use crate::table::{Table, or_dash, preview};

#[derive(Args)]
pub struct WatchArgs {
    /// NS, NS/ID-PREFIX, or '*' for all that you may read
    scope: Scope,
    #[command(flatten)]
    options: WatchOptions,
    /// Also show how far the watch has come while the scope is quiet
    #[arg(long)]
    progress: bool,
}

#[derive(Args)]
pub struct LogArgs {
    /// Only this member's commits
    #[arg(long, value_name = "MEMBER")]
    by: Option<String>,
    /// Only commits from this time on, as RFC 3339 or microseconds
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only changes to NS or NS/ID-PREFIX
    #[arg(long, default_value = "*")]
    scope: Scope,
    /// Leave out all values, and not only those over 1MiB
    #[arg(long)]
    keys_only: bool,
    #[command(flatten)]
    unit: UnitFlag,
}

pub async fn watch(session: &Session, args: WatchArgs) -> Result<()> {
    if args.options.with_state && args.scope.is_all() {
        return Err(Error::invalid("--with-state reads one namespace; name it instead of `*`"));
    }
    follow(session, args.options.watch(args.scope, Values::All), args.progress).await
}

pub async fn log(session: &Session, args: LogArgs) -> Result<()> {
    let since = args.unit.time(args.since.as_deref())?;
    // The log outlasts the chunks of a large value that has been replaced.
    let values = if args.keys_only { Values::None } else { Values::Small };
    let watch = Watch { by: args.by, since, values, ..Watch::new(args.scope) };
    follow(session, watch.start(Start::Oldest).finite(), false).await
}

async fn follow(session: &Session, watch: Watch, show_progress: bool) -> Result<()> {
    let db = session.connect().await?;
    let mut events = db.watch(watch.clone()).await?;
    let mut formats = Formats::default();
    let mut table = change_table(watch.previous);
    let mut opening = !watch.finite;
    while let Some(event) = events.next().await {
        let event = event.or_else(|error| table.print().and(Err(error)))?;
        if let Event::Progress(position) = event {
            if show_progress {
                session.report(position, changes::progress(position))?;
            } else if std::mem::take(&mut opening) {
                output::note(format_args!("watching {} from {position}", watch.scope));
            }
        }
        let Some((origin, changes)) = Origin::split(event, watch.scope.ns()) else { continue };
        if session.json {
            for ns in formats.wanted_for(&changes) {
                let format = db.namespace(&ns).await.map(|it| it.format);
                formats.learn(ns, format)?;
            }
            output::write(&changes::lines(&origin, &changes, &formats))?;
        } else {
            changes.iter().for_each(|change| table.push(change_row(&origin, change)));
            if !watch.finite || table.is_full() {
                table.print()?;
            }
            if let Origin::Undone { cause, .. } = origin {
                output::warn(format_args!("a pending write was undone: {cause}"));
            }
        }
    }
    table.print()
}

fn change_table(with_previous: bool) -> Table {
    let columns =
        ["POSITION", "TIME", "BY", "CHANGE", "NAMESPACE", "ID", "KEY", "VALUE", "PREVIOUS"];
    Table::new(&columns[..columns.len() - usize::from(!with_previous)])
        .widened(&[22, 27, 8, 14, 9, 8])
}

fn change_row(origin: &Origin, change: &Change) -> Vec<Vec<u8>> {
    let (commit, event) = match origin {
        Origin::State => (None, "state".into()),
        Origin::Commit(commit) => (Some(commit), op(change).into()),
        Origin::Pending { .. } => (None, format!("pending {}", op(change))),
        Origin::Undone { .. } => (None, format!("undone {}", op(change))),
    };
    let when = [
        or_dash(commit.map(|commit| commit.position)),
        or_dash(commit.map(|commit| commit.time)),
        or_dash(commit.map(|commit| &commit.author)),
        event,
    ];
    let value = |item: Option<&Item>| match item {
        Some(item) if item.omitted => b"(omitted)".into(),
        item => item.map(|item| preview(&item.value)).unwrap_or_default(),
    };
    let what: [&[u8]; 5] = match change {
        Change::Put { ns, item, previous } => [
            ns.as_ref(),
            item.id.as_ref(),
            &item.key,
            &value(Some(item)),
            &value(previous.as_ref()),
        ],
        Change::Delete { ns, id, key, previous, .. } => {
            [ns.as_ref(), id.as_ref(), key, b"", &value(previous.as_ref())]
        }
        Change::DeleteRange { ns, id, from, to, .. } => {
            let range = [from, &b".."[..], to.as_deref().unwrap_or_default()];
            [ns.as_ref(), id.as_ref(), &range.concat(), b"", b""]
        }
        Change::Catalog { entry, removed } => {
            [b"", entry.as_ref(), b"", if *removed { b"removed" } else { b"set" }, b""]
        }
        _ => [b""; 5],
    };
    when.map(String::into_bytes).into_iter().chain(what.map(Vec::from)).collect()
}
