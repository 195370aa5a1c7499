//! `watch` and `log`: the commits of a scope, from now on or so far, one change to a line.

use clap::Args;
use foreshore::{Error, Event, Position, Result, Scope, Start, Values, Watch};
use foreshore_json::changes::{self, Formats, Origin};
use futures::StreamExt;

use super::change;
use crate::flags::UnitFlag;
use crate::output;
use crate::session::Session;

#[derive(Args)]
pub struct WatchArgs {
    /// NS, NS/ID-PREFIX, or '*' for all that you may read
    scope: Scope,
    /// Start with the commit after this position [default: the next commit]
    #[arg(long, value_name = "POSITION")]
    from: Option<Position>,
    /// Start with every item that the scope holds now
    #[arg(long, conflicts_with = "from")]
    with_state: bool,
    /// Also show what each put or delete replaced
    #[arg(long)]
    previous: bool,
    /// Leave out values and vectors
    #[arg(long)]
    keys_only: bool,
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
    if args.with_state && args.scope.is_all() {
        return Err(Error::invalid("--with-state reads one namespace; name it instead of `*`"));
    }
    let start =
        if args.with_state { Start::State } else { args.from.map_or(Start::Now, Start::After) };
    let values = if args.keys_only { Values::None } else { Values::All };
    let watch = Watch { start, values, previous: args.previous, ..Watch::new(args.scope) };
    follow(session, watch, args.progress).await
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
    let mut table = change::table(watch.previous);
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
            changes.iter().for_each(|change| table.push(change::row(&origin, change)));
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
