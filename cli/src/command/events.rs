//! `events`.

use std::ffi::OsString;
use std::time::SystemTime;

use clap::{Args, Subcommand};
use foreshore::{Append, Result, SeriesEvent, Write};
use foreshore_json::options::{Buffered, EventOptions, PageOptions};
use foreshore_json::results;

use super::read::{each_page, explain_query};
use super::write::{WriteFlags, read_value};
use crate::flags::{FreshnessFlags, UnitFlag};
use crate::output;
use crate::session::Session;
use crate::table::{Table, preview};

#[derive(Subcommand)]
pub enum Command {
    /// Add an event to a series in a timestamp namespace; a repeat changes nothing
    Append(AppendArgs),
    /// List a series' events, newest first
    Read(ReadArgs),
}

#[derive(Args)]
pub struct AppendArgs {
    /// The namespace
    ns: String,
    /// The series
    series: String,
    /// The value, @FILE, or - for stdin
    value: OsString,
    /// When it happened, as RFC 3339 or microseconds [default: now]
    #[arg(long, value_name = "TIME")]
    time: Option<String>,
    /// Together with its time, names the event [default: a random one]
    #[arg(long, requires = "time")]
    id: Option<String>,
    #[command(flatten)]
    buffered: Buffered,
    #[command(flatten)]
    write: WriteFlags,
}

#[derive(Args)]
pub struct ReadArgs {
    /// The namespace
    ns: String,
    /// The series
    series: String,
    #[command(flatten)]
    options: EventOptions,
    #[command(flatten)]
    page: PageOptions,
    /// Print which index the filter uses, if any, instead
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    unit: UnitFlag,
    #[command(flatten)]
    freshness: FreshnessFlags,
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    match command {
        Command::Append(args) => append(session, args).await,
        Command::Read(args) => read(session, args).await,
    }
}

async fn append(session: &Session, args: AppendArgs) -> Result<()> {
    let time =
        args.write.unit.time(args.time.as_deref())?.unwrap_or_else(|| SystemTime::now().into());
    let id = args.id.unwrap_or_else(|| format!("{:016x}", rand::random::<u64>()));
    let (db, value) = read_value(session, &args.ns, &args.value).await?;
    let write = Write {
        buffered: args.buffered.buffered,
        ..Append::new(args.ns, args.series, (time, &id), value)?.into()
    };
    args.write.send(session, &db, write).await
}

async fn read(session: &Session, args: ReadArgs) -> Result<()> {
    let query =
        args.page.apply(args.options.query(&args.ns, args.series, args.unit.timestamp_unit)?);
    let db = args.freshness.apply(session.connect().await?);
    if args.explain {
        return explain_query(session, &db, query).await;
    }
    let (format, mut table) =
        (db.namespace(&args.ns).await?.format, Table::new(&["TIME", "ID", "VALUE"]));
    each_page(&db, query, |items| {
        let mut lines = Vec::new();
        for event in items.into_iter().filter_map(SeriesEvent::of) {
            if session.json {
                results::write_event(&mut lines, &event, format);
                lines.push(b'\n');
            } else {
                table.push([
                    event.time.to_string().as_bytes(),
                    event.id.as_bytes(),
                    &preview(&event.item.value),
                ]);
            }
        }
        if session.json { output::write(&lines) } else { table.print() }
    })
    .await
}
