//! `aggregate`.

use std::time::Duration;

use clap::Args;
use foreshore::{Aggregate, FieldPath, Interval, Result, Statistic, check_field};
use foreshore_json::results;

use super::read::{Scanned, Selection, check_typed, explain_query};
use crate::flags::{FreshnessFlags, UnitFlag};
use crate::output;
use crate::session::Session;

const TIMEOUT: Duration = Duration::from_mins(10);
/// What the statistics give when no item has the field.
const OF_NOTHING: [&str; 3] = ["0", "null", "[]"];

#[derive(Args)]
pub struct AggregateArgs {
    #[command(flatten)]
    selection: Selection,
    /// What to work out
    #[arg(value_name = "count|distinct|sum|min|max")]
    statistic: Statistic,
    /// Of this field, named as in a filter [default: the values themselves]
    field: Option<FieldPath>,
    /// Only events, from this time on
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only events, before this time
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Print which index the filter uses, if any, instead
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    unit: UnitFlag,
    #[command(flatten)]
    freshness: FreshnessFlags,
}

pub async fn run(session: &Session, args: AggregateArgs) -> Result<()> {
    let mut query = args.selection.query()?;
    let (since, until) =
        (args.unit.time(args.since.as_deref())?, args.unit.time(args.until.as_deref())?);
    if since.or(until).is_some() {
        query = query.during(Interval { since, until });
    }
    let db = args.freshness.apply(session.connect_patiently(TIMEOUT).await?);
    if args.explain {
        return explain_query(session, &db, query).await;
    }
    let done =
        db.aggregate(Aggregate::new(query.clone(), args.statistic, args.field.clone())).await?;
    check_typed(&mut Scanned(&db), &query, done.matched > 0).await?;
    if let Some(field) = args.field.filter(|_| OF_NOTHING.contains(&&*done.value)) {
        check_field(&mut Scanned(&db), &query, &field).await?;
    }
    if session.json {
        output::json_text(results::aggregated(&done))
    } else {
        output::value(done.value.as_bytes(), true)
    }
}
