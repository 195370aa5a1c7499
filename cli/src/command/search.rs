//! `search`.

use std::ffi::OsString;

use clap::Args;
use foreshore::item_json::write_field;
use foreshore::limits::{self, Limit};
use foreshore::{
    Db, Error, ErrorKind, Format, Hit, ItemSource, Namespace, Page, Query, Result, Scope, Search,
    Vector,
};
use foreshore_json::options::SearchOptions;
use foreshore_json::results::write_hit;
use serde::Deserialize;

use super::read::explain;
use crate::field_check::{Scanned, check_typed};
use crate::flags::FreshnessFlags;
use crate::session::Session;
use crate::table::{Table, preview};
use crate::{input, output};

/// As text, a vector is a few times its size.
const VECTORS: Limit = Limit {
    what: "file of query vectors",
    max: 4 * limits::BATCH_BYTES.max,
    ..limits::BATCH_BYTES
};

/// How many items are read for the names of their fields, when the filter names an unknown one.
const SAMPLE: u32 = 100;

#[derive(Args)]
pub struct SearchArgs {
    /// NS, or NS/ID-PREFIX; only as much of it as you may read is searched
    scope: Scope,
    /// A list of numbers, or several such lists; or @FILE, or - for stdin
    #[arg(long, value_name = "JSON", required_unless_present = "text")]
    vector: Option<OsString>,
    #[command(flatten)]
    options: SearchOptions,
    /// Print which index of a field the filter uses, if any, instead
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    freshness: FreshnessFlags,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of numbers like [0.5, -1], or a list of such lists")]
enum Queries {
    One(Vec<f32>),
    Many(Vec<Vec<f32>>),
}

/// One JSON value, or one to a line.
fn parse(text: &str) -> Result<Vec<Vector>> {
    let mut vectors = Vec::new();
    for queries in serde_json::Deserializer::from_str(text).into_iter() {
        match queries.map_err(|cause| Error::invalid(format!("--vector: {cause}")))? {
            Queries::One(one) => vectors.push(one[..].into()),
            Queries::Many(many) => vectors.extend(many.iter().map(|one| Vector::from(&one[..]))),
        }
    }
    Ok(vectors)
}

/// Items as a search reads them: those with vectors, in as much of the scope as the caller may read.
struct Searched<'a>(&'a Db, &'a Search);

impl ItemSource for Searched<'_> {
    const READS_ALL: bool = false;

    async fn page(&mut self, query: Query) -> Result<Page> {
        let Self(db, original) = self;
        let mut search = Search::many(query.scope, original.queries.first().cloned())
            .k(query.limit.map_or(SAMPLE, |limit| limit as u32));
        (search.index, search.filter) = (original.index.clone(), query.filter);
        search.keys_only = query.keys_only;
        let found = db.search(search).await?;
        let items = found.hits.into_iter().flatten().map(|hit| hit.item).collect();
        Ok(Page {
            items,
            next: None,
            position: found.position,
            index: found.field_index,
            sort: None,
        })
    }

    async fn namespace(&mut self, name: &str) -> Result<Namespace> {
        self.0.namespace(name).await
    }
}

pub async fn run(session: &Session, args: SearchArgs) -> Result<()> {
    let ns = args.scope.ns().to_owned();
    let vectors = match &args.vector {
        Some(vector) => parse(&input::text(vector, VECTORS)?)?,
        None => Vec::new(),
    };
    let search = args.options.search(args.scope, vectors)?;
    search.validate()?;
    let db = args.freshness.apply(session.connect().await?);
    let found = db.search(search.clone()).await?;
    let query = Query { filter: search.filter.clone(), ..Query::scope(search.scope.clone()) };
    let has_matches = found.hits.iter().any(|hits| !hits.is_empty());
    if search.text.is_none() {
        check_typed(&mut Searched(&db, &search), &query, has_matches).await?;
    } else if let Err(error) = check_typed(&mut Scanned(&db), &query, has_matches).await
        // The items with the words are no sample of the rest, and a scan of those may be denied.
        && error.kind() == ErrorKind::Invalid
    {
        return Err(error);
    }
    if args.explain {
        return explain(session, found.field_index);
    }
    let is_many = found.hits.len() > 1;
    let numbered = (1..)
        .zip(&found.hits)
        .flat_map(|(query, hits)| hits.iter().map(move |hit| (is_many.then_some(query), hit)));
    if session.json {
        let format = db.namespace(&ns).await?.format;
        return output::write(
            &numbered.flat_map(|(query, hit)| json_line(query, hit, format)).collect::<Vec<_>>(),
        );
    }
    let measure = if search.text.is_some() { "SCORE" } else { "DISTANCE" };
    let columns = ["QUERY", measure, "ID", "KEY", "VALUE"];
    let mut table =
        Table::new(&columns[usize::from(!is_many)..columns.len() - usize::from(search.keys_only)]);
    for (query, Hit { item, distance, score }) in numbered {
        let cells = [
            score.unwrap_or(*distance).to_string().into(),
            item.id.clone().into(),
            item.key.to_vec(),
            preview(&item.value),
        ];
        table.push(query.map(|query| query.to_string().into_bytes()).into_iter().chain(cells));
    }
    table.print()
}

fn json_line(query: Option<u32>, hit: &Hit, format: Format) -> Vec<u8> {
    let mut line = Vec::new();
    write_hit(&mut line, hit, format);
    line.pop();
    query.iter().for_each(|query| write_field(&mut line, "query", query));
    line.extend(b"}\n");
    line
}
