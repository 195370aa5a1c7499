//! `get` and `scan`.

use clap::Args;
use foreshore::item_json::write_item;
use foreshore::{Db, Format, Get, Item, Plan, Query, Result, Scope, check_filter};
use foreshore_json::options::{GetOptions, OrderOptions, PageOptions, ScanOptions, SelectOptions};
use futures::StreamExt;
use serde_json::json;

use super::live;
use crate::field_check::{Scanned, check_fields, check_typed, warn_if_absent};
use crate::flags::FreshnessFlags;
use crate::output;
use crate::session::Session;
use crate::spool::Spool;
use crate::table::{Table, preview};

/// The most items that are printed, and so aligned, together.
const PRINTED_AT_ONCE: usize = 4_096;

#[derive(Args)]
pub struct GetArgs {
    /// The namespace
    ns: String,
    /// The record
    id: String,
    #[command(flatten)]
    options: GetOptions,
    #[command(flatten)]
    freshness: FreshnessFlags,
}

pub async fn get(session: &Session, args: GetArgs) -> Result<()> {
    let GetArgs { ns, id, options, freshness } = args;
    let key = options.key.unwrap_or_default();
    let db = freshness.apply(session.connect().await?);
    let (item, namespace) = tokio::join!(db.get(&ns, &id, &key), db.namespace(&ns));
    let item = item?.ok_or_else(|| Get { ns, id, key }.not_found())?;
    let format = namespace?.format;
    if session.json {
        output::write(&json_lines(&[item], format))
    } else {
        output::value(&item.value, format == Format::Json)
    }
}

/// Which items a scan or an aggregate reads.
#[derive(Args)]
pub struct Selection {
    /// NS, or NS/ID-PREFIX
    scope: Scope,
    #[command(flatten)]
    options: SelectOptions,
}

#[derive(Args)]
pub struct ScanArgs {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    order: OrderOptions,
    #[command(flatten)]
    scan: ScanOptions,
    #[command(flatten)]
    page: PageOptions,
    /// Print the plan instead: which index it uses, if any, and how it sorts
    #[arg(long)]
    explain: bool,
    /// Keep running, and print the result again each time that it changes
    #[arg(long, conflicts_with_all = ["explain", "resume"])]
    live: bool,
    #[command(flatten)]
    freshness: FreshnessFlags,
}

impl Selection {
    pub fn query(self) -> Result<Query> {
        self.options.query(self.scope)
    }
}

pub async fn scan(session: &Session, args: ScanArgs) -> Result<()> {
    let query = args.page.apply(args.scan.apply(args.order.apply(args.selection.query()?)));
    let db = args.freshness.apply(session.connect().await?);
    if args.explain {
        return explain_query(session, &db, query).await;
    }
    warn_if_absent(&db, &query, query.select.iter().flat_map(|it| it.fields()).collect()).await;
    if args.live {
        return live::scan(session, &db, query).await;
    }
    // An empty value is not valid JSON, so in that format it is left out, as `--keys-only` needs.
    let format = match session.json && !query.keys_only {
        true => db.namespace(query.scope.ns()).await?.format,
        false => Format::Json,
    };
    let columns = ["ID", "KEY", "VALUE"];
    let mut table = Table::new(if query.keys_only { &columns[..2] } else { &columns });
    let mut render = |items: Vec<Item>| {
        if session.json {
            return json_lines(&items, format);
        }
        items
            .iter()
            .for_each(|item| table.push([item.id.as_bytes(), &item.key, &preview(&item.value)]));
        table.render().into_bytes()
    };
    if query.limit.is_none() && query.resume.is_none() {
        return print_snapshot(&db, query, render).await;
    }
    each_page(&db, query, |items| output::write(&render(items))).await
}

/// Prints all that a query matches, as it was at one position.
async fn print_snapshot(
    db: &Db,
    query: Query,
    mut render: impl FnMut(Vec<Item>) -> Vec<u8>,
) -> Result<()> {
    // Checks the fields whose existence a match would not prove. This comes first, because an open
    // snapshot expires unless it is read.
    check_filter(&mut Scanned(db), &query, true).await?;
    let mut chunks = db.snapshot(query.clone()).await?.ready_chunks(PRINTED_AT_ONCE);
    let (mut spool, mut has_matches) = (Spool::new(std::io::stdout()), false);
    let mut outcome = Ok(());
    while outcome.is_ok()
        && let Some(chunk) = chunks.next().await
    {
        let mut items = Vec::new();
        outcome = chunk.into_iter().try_for_each(|item| item.map(|item| items.push(item)));
        has_matches |= !items.is_empty();
        output::check_written(spool.write(render(items)).await)?;
    }
    output::check_written(spool.finish(Vec::new()).await)?;
    match outcome {
        Ok(()) if !has_matches => check_fields(db, &query).await,
        Err(error) if has_matches => Err(error.context("the scan is incomplete")),
        outcome => outcome,
    }
}

pub async fn explain_query(session: &Session, db: &Db, query: Query) -> Result<()> {
    let plan = db.explain(query.clone()).await?;
    check_filter(&mut Scanned(db), &query, false).await?;
    session.report(&plan, json!(plan))
}

pub fn explain(session: &Session, index: Option<String>) -> Result<()> {
    let plan = Plan::new(index, None);
    session.report(&plan, json!(plan))
}

/// Shows each page of a query. If it stops early, it prints the token to resume from.
pub async fn each_page(
    db: &Db,
    mut query: Query,
    mut show: impl FnMut(Vec<Item>) -> Result<()>,
) -> Result<()> {
    let mut is_checked = false;
    loop {
        let page = db.page(query.clone()).await.inspect_err(|error| {
            if let Some(token) = query.resume.as_ref().filter(|_| error.is_transient()) {
                output::note(format_args!("to go on from here, add --resume {token}"));
            }
        })?;
        let count = page.items.len() as u64;
        // Before anything is shown, since `Price != 5` matches every item that lacks the field.
        if !is_checked && (count > 0 || page.next.is_none()) {
            check_typed(&mut Scanned(db), &query, count > 0).await?;
            is_checked = true;
        }
        if is_checked {
            show(page.items)?;
        }
        let Some(token) = page.next else { return Ok(()) };
        query.limit = query.limit.map(|limit| limit.saturating_sub(count));
        if query.limit == Some(0) {
            output::note(format_args!("stopped at the limit; to go on, add --resume {token}"));
            return Ok(());
        }
        query.resume = Some(token);
    }
}

fn json_lines(items: &[Item], format: Format) -> Vec<u8> {
    let mut lines = Vec::new();
    for item in items {
        write_item(&mut lines, item, format);
        lines.push(b'\n');
    }
    lines
}
