//! `aggregate`.

use std::time::Duration;

use clap::Args;
use foreshore::{Aggregate, FieldPath, Result, Statistic, check_field};
use foreshore_json::options::AggregateOptions;
use foreshore_json::results;

use super::read::{Selection, explain_query};
use crate::field_check::{Scanned, check_typed};
use crate::flags::{FreshnessFlags, UnitFlag};
use crate::output;
use crate::session::Session;

const TIMEOUT: Duration = Duration::from_mins(10);
/// What the statistics give when no item has the field.
const EMPTY_RESULTS: [&str; 3] = ["0", "null", "[]"];

#[derive(Args)]
pub struct AggregateArgs {
    #[command(flatten)]
    selection: Selection,
    /// What to compute
    #[arg(value_name = "count|distinct|sum|min|max")]
    statistic: Statistic,
    /// Of this field, named as in a filter [default: the values themselves]
    field: Option<FieldPath>,
    #[command(flatten)]
    options: AggregateOptions,
    /// Print which index the filter uses, if any, instead
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    unit: UnitFlag,
    #[command(flatten)]
    freshness: FreshnessFlags,
}

pub async fn run(session: &Session, args: AggregateArgs) -> Result<()> {
    let query = args.options.apply(args.selection.query()?, args.unit.timestamp_unit)?;
    let db = args.freshness.apply(session.connect_with_default_timeout(TIMEOUT).await?);
    if args.explain {
        return explain_query(session, &db, query).await;
    }
    let done =
        db.aggregate(Aggregate::new(query.clone(), args.statistic, args.field.clone())).await?;
    check_typed(&mut Scanned(&db), &query, done.matched > 0).await?;
    if let Some(field) = args.field.filter(|_| EMPTY_RESULTS.contains(&&*done.value)) {
        check_field(&mut Scanned(&db), &query, &field).await?;
    }
    if session.json {
        output::json_text(results::aggregated(&done))
    } else {
        output::value(done.value.as_bytes(), true)
    }
}
