//! `aggregate`.

use std::time::Duration;

use clap::Args;
use foreshore::{Aggregate, FieldPath, Filter, Query, Result, Scope, Statistic};
use foreshore_json::results;

use super::read::explain;
use crate::flags::FreshnessFlags;
use crate::output;
use crate::session::Session;

const TIMEOUT: Duration = Duration::from_mins(10);

#[derive(Args)]
pub struct AggregateArgs {
    /// NS, or NS/ID-PREFIX
    scope: Scope,
    /// What to work out
    #[arg(value_name = "count|distinct|sum|min|max")]
    statistic: Statistic,
    /// Of this field, named as in a filter [default: the values themselves]
    field: Option<FieldPath>,
    /// Only values that match
    #[arg(long = "where", value_name = "FILTER")]
    filter: Option<Filter>,
    /// Print which index the filter uses, if any, instead
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    freshness: FreshnessFlags,
}

pub async fn run(session: &Session, args: AggregateArgs) -> Result<()> {
    let query = Query { filter: args.filter, ..Query::scope(args.scope) };
    let db = args.freshness.apply(session.connect_patiently(TIMEOUT).await?);
    if args.explain {
        return explain(session, db.page(query).await?.index);
    }
    let done = db.aggregate(Aggregate::new(query, args.statistic, args.field)).await?;
    if done.skipped > 0 {
        output::warn(format_args!(
            "{} of {} items are left out, since the field has another type there; \
             `import --number COL` stores a column as numbers",
            done.skipped, done.matched
        ));
    }
    if session.json {
        output::json_text(results::aggregated(&done))
    } else {
        output::value(done.value.as_bytes(), true)
    }
}
