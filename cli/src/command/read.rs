//! `get` and `scan`.

use bytes::Bytes;
use clap::Args;
use foreshore::item_json::write_item;
use foreshore::{Db, Error, Filter, Format, Get, Item, PageToken, Query, Result, Scope};
use serde_json::json;

use crate::flags::{self, FreshnessFlags};
use crate::output;
use crate::session::Session;
use crate::table::{Table, preview};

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
        print_json(&[item], format)
    } else {
        output::value(&item.value, format == Format::Json)
    }
}

#[derive(Args)]
pub struct ScanArgs {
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

impl ScanArgs {
    fn query(&self) -> Result<Query> {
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
            reverse: self.reverse,
            keys_only: self.keys_only,
            limit: self.limit,
            resume: self.resume.clone(),
            ..whole
        };
        query.validate().map(|()| query)
    }
}

pub async fn scan(session: &Session, args: ScanArgs) -> Result<()> {
    let query = args.query()?;
    let db = args.freshness.apply(session.connect().await?);
    if args.explain {
        return explain(session, db.page(query).await?.index);
    }
    // The JSON form leaves out a value that is empty, which no JSON is.
    let format = match session.json && !query.keys_only {
        true => db.namespace(query.scope.ns()).await?.format,
        false => Format::Json,
    };
    let columns = ["ID", "KEY", "VALUE"];
    let mut table = Table::new(if query.keys_only { &columns[..2] } else { &columns });
    each_page(&db, query, |items| {
        if session.json {
            return print_json(&items, format);
        }
        items
            .iter()
            .for_each(|item| table.push([item.id.as_bytes(), &item.key, &preview(&item.value)]));
        table.print()
    })
    .await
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
    let mut found_none = query.resume.is_none();
    loop {
        let page = db.page(query.clone()).await.inspect_err(|error| {
            if let Some(token) = query.resume.as_ref().filter(|_| error.is_transient()) {
                output::note(format_args!("to go on from here, add --resume {token}"));
            }
        })?;
        let count = page.items.len() as u64;
        show(page.items)?;
        found_none &= count == 0;
        let Some(token) = page.next else {
            if found_none {
                explain_no_match(db, query).await;
            }
            return Ok(());
        };
        query.limit = query.limit.map(|limit| limit.saturating_sub(count));
        if query.limit == Some(0) {
            output::note(format_args!("stopped at the limit; to go on, add --resume {token}"));
            return Ok(());
        }
        query.resume = Some(token);
    }
}

/// Warns if a filter has found nothing because the numbers that it looks for are stored as text.
async fn explain_no_match(db: &Db, query: Query) {
    let Some(filter) = query.filter.clone() else { return };
    let first = Query { filter: None, keys_only: false, limit: Some(1), resume: None, ..query };
    let Ok(page) = db.page(first).await else { return };
    if page.items.iter().any(|item| filter.meets_number_as_text(&item.value)) {
        output::warn(
            "nothing matches, and the filter compares a number with a field that holds text; \
             `import --number COL` stores a column as numbers",
        );
    }
}

fn print_json(items: &[Item], format: Format) -> Result<()> {
    let mut lines = Vec::new();
    for item in items {
        write_item(&mut lines, item, format);
        lines.push(b'\n');
    }
    output::write(&lines)
}
