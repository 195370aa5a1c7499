//! `aggregate`.

use std::time::Duration;

use clap::Args;
use foreshore::{Aggregate, Aggregated, Error, FieldPath, Group, GroupBy, Result, check_field};
use foreshore_json::options::AggregateOptions;
use foreshore_json::results;
use serde_json::value::RawValue;

use super::read::{Selection, explain_query};
use crate::field_check::{Scanned, check_typed};
use crate::flags::{FreshnessFlags, UnitFlag};
use crate::output;
use crate::session::Session;
use crate::table::Table;

const TIMEOUT: Duration = Duration::from_mins(10);
/// What the statistics give when no item has the field.
const EMPTY_RESULTS: [&str; 3] = ["0", "null", "[]"];

#[derive(Args)]
pub struct AggregateArgs {
    #[command(flatten)]
    selection: Selection,
    /// What to compute; or several, as in "count, sum(total), max(price)"
    #[arg(value_name = "count|distinct|sum|avg|min|max")]
    statistic: String,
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
    let asked = Aggregate::parse(args.selection.query()?, &args.statistic, args.field)?;
    let asked = args.options.apply(asked, args.unit.timestamp_unit)?;
    let db = args.freshness.apply(session.connect_with_default_timeout(TIMEOUT).await?);
    if args.explain {
        return explain_query(session, &db, asked.query).await;
    }
    let done = db.aggregate(asked.clone()).await?;
    check_typed(&mut Scanned(&db), &asked.query, done.matched > 0).await?;
    let is_one_value = asked.also.is_empty() && asked.group_by.is_none();
    if !is_one_value || EMPTY_RESULTS.contains(&&*done.value) {
        let measured = asked.measures().into_iter().filter_map(|measure| measure.field);
        let grouped = asked.group_by.iter().flat_map(GroupBy::fields).cloned();
        for field in Vec::from_iter(grouped.chain(measured)) {
            check_field(&mut Scanned(&db), &asked.query, &field).await?;
        }
    }
    match (session.json, &asked.group_by) {
        (true, None) => output::json_text(results::aggregated(&done, false)),
        (true, Some(_)) => output::write(&json_lines(&done.groups)),
        (false, _) if is_one_value => output::value(done.value.as_bytes(), true),
        (false, _) => print_table(&asked, &done),
    }
}

fn json_lines(groups: &[Group]) -> Vec<u8> {
    let mut lines = Vec::new();
    for group in groups {
        results::write_group(&mut lines, group);
        lines.push(b'\n');
    }
    lines
}

/// A column for each term and each statistic, and a row for each group.
fn print_table(asked: &Aggregate, done: &Aggregated) -> Result<()> {
    let measures = Vec::from_iter(asked.measures().iter().map(ToString::to_string));
    let terms = asked.group_by.iter().flat_map(GroupBy::terms);
    let mut table = Table::new(&Vec::from_iter(terms.chain(measures.iter().map(String::as_str))));
    let total = asked.group_by.is_none().then_some(("[]", &done.value));
    for (group, value) in done.groups.iter().map(|it| (&*it.group, &it.value)).chain(total) {
        let values = if asked.also.is_empty() { vec![cell(value)] } else { cells(value)? };
        table.push(cells(group)?.into_iter().chain(values));
    }
    table.print()
}

fn cells(list: &str) -> Result<Vec<String>> {
    let elements: Vec<&RawValue> = serde_json::from_str(list)
        .map_err(|cause| Error::internal(format!("the node's answer is not a list: {cause}")))?;
    Ok(elements.iter().map(|json| cell(json.get())).collect())
}

/// A number keeps all its digits. Text loses its quotes, unless it could be taken for something else.
fn cell(json: &str) -> String {
    let is_plain = |text: &String| {
        !text.is_empty() && text.trim() == text && serde_json::from_str::<&RawValue>(text).is_err()
    };
    serde_json::from_str(json).ok().filter(is_plain).unwrap_or_else(|| json.to_owned())
}
