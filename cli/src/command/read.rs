//! `get` and `scan`.

use bytes::Bytes;
use clap::Args;
use foreshore::item_json::write_item;
use foreshore::{
    Db, Error, Filter, Format, Get, Item, ItemSource, Namespace, Page, PageToken, Query, Result,
    Scope, check_filter,
};
use futures::StreamExt;
use serde_json::json;

use crate::flags::{self, FreshnessFlags};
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
    /// The item's key within the record [default: the empty key]
    #[arg(long, value_parser = flags::key())]
    key: Option<Bytes>,
    #[command(flatten)]
    freshness: FreshnessFlags,
}

pub async fn get(session: &Session, args: GetArgs) -> Result<()> {
    let GetArgs { ns, id, key, freshness } = args;
    let key = key.unwrap_or_default();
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
    /// Only the record with exactly this id
    #[arg(long, value_name = "ID")]
    record: Option<String>,
    /// Only this key of each record; repeatable
    #[arg(long, value_parser = flags::key())]
    key: Vec<Bytes>,
    /// In each record, only keys from this one on
    #[arg(long, value_name = "KEY", value_parser = flags::key())]
    from: Option<Bytes>,
    /// In each record, only keys before this one
    #[arg(long, value_name = "KEY", value_parser = flags::key())]
    to: Option<Bytes>,
    /// Only values that match, as in "country = 'FR' and price < 20"
    #[arg(long = "where", value_name = "FILTER")]
    filter: Option<String>,
}

#[derive(Args)]
pub struct ScanArgs {
    #[command(flatten)]
    selection: Selection,
    /// Stop after this many items
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Go from the last id and key to the first
    #[arg(long)]
    reverse: bool,
    /// Leave out values and vectors
    #[arg(long)]
    keys_only: bool,
    /// Go on where the same scan stopped
    #[arg(long, value_name = "TOKEN", allow_hyphen_values = true)]
    resume: Option<PageToken>,
    /// Print which index the filter uses, if any, instead
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    freshness: FreshnessFlags,
}

impl Selection {
    pub fn query(&self) -> Result<Query> {
        let whole = match &self.record {
            None => Query::scope(self.scope.clone()),
            Some(id) if self.scope.prefix().is_empty() => Query::record(self.scope.ns(), id),
            Some(_) => {
                return Err(Error::invalid(
                    "--record takes a whole id, so name only the namespace",
                ));
            }
        };
        let query = Query {
            keys: (!self.key.is_empty()).then(|| self.key.clone()),
            from: self.from.clone().unwrap_or_default(),
            to: self.to.clone(),
            filter: self.filter.as_deref().map(str::parse::<Filter>).transpose()?,
            ..whole
        };
        query.validate().map(|()| query)
    }
}

pub async fn scan(session: &Session, args: ScanArgs) -> Result<()> {
    let ScanArgs { reverse, keys_only, limit, resume, .. } = args;
    let query = Query { reverse, keys_only, limit, resume, ..args.selection.query()? };
    let db = args.freshness.apply(session.connect().await?);
    if args.explain {
        return explain_query(session, &db, query).await;
    }
    // The JSON form leaves out a value that is empty, which no JSON is.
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
    // The fields that a match would not prove, and before the snapshot, which must keep being read.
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
    let page = db.page(query.clone().keys_only()).await?;
    check_filter(&mut Scanned(db), &query, !page.items.is_empty()).await?;
    explain(session, page.index)
}

pub fn explain(session: &Session, index: Option<String>) -> Result<()> {
    let text =
        index.as_ref().map_or("scans, and uses no index".into(), |it| format!("uses index {it}"));
    session.report(text, json!({"index": index}))
}

/// Tells the user how to go on, if it stops early.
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

/// Items as a scan reads them.
pub struct Scanned<'a>(pub &'a Db);

impl ItemSource for Scanned<'_> {
    async fn page(&mut self, query: Query) -> Result<Page> {
        self.0.page(query).await
    }

    async fn namespace(&mut self, name: &str) -> Result<Namespace> {
        self.0.namespace(name).await
    }
}

/// For a query that is not known to match anything: fails if its filter has a field that none of its items has.
pub async fn check_fields(db: &Db, query: &Query) -> Result<()> {
    check_typed(&mut Scanned(db), query, false).await
}

/// As [`check_filter`]. Unless there are matches, it also warns if the first item has a field of
/// another type than the filter looks for.
pub async fn check_typed(
    source: &mut impl ItemSource,
    query: &Query,
    has_matches: bool,
) -> Result<()> {
    check_filter(source, query, has_matches).await?;
    if let Some(filter) = query.filter.as_ref().filter(|_| !has_matches) {
        let first = Query { filter: None, keys_only: false, resume: None, ..query.clone() };
        let items = source.page(first.limit(1)).await.map(|page| page.items).unwrap_or_default();
        items.iter().filter_map(|item| filter.type_mismatch(&item.value)).for_each(output::warn);
    }
    Ok(())
}

fn json_lines(items: &[Item], format: Format) -> Vec<u8> {
    let mut lines = Vec::new();
    for item in items {
        write_item(&mut lines, item, format);
        lines.push(b'\n');
    }
    lines
}
