//! `scan --live`: a query's result, and the result again each time that it changes.

use foreshore::{Db, LiveResult, Query, Result, check_filter};
use foreshore_json::live;
use futures::TryStreamExt;

use crate::field_check::Scanned;
use crate::output;
use crate::session::Session;
use crate::table::{Table, preview};

pub async fn scan(session: &Session, db: &Db, query: Query) -> Result<()> {
    let mut results = db.live(query.clone()).await?;
    let format = db.namespace(query.scope.ns()).await?.format;
    let mut is_first = true;
    while let Some(result) = results.try_next().await? {
        // A field that no item has yet may be just what the query is waiting for.
        if is_first
            && let Err(error) =
                check_filter(&mut Scanned(db), &query, !result.items.is_empty()).await
        {
            output::warn(error);
        }
        if session.json {
            let changes = (!is_first).then_some(&result.changes[..]);
            output::json_text(live::line(
                result.position,
                changes,
                Some(&result.items[..]),
                format,
            ))?;
        } else {
            print(&result, query.keys_only)?;
        }
        is_first = false;
    }
    Ok(())
}

fn print(result: &LiveResult, keys_only: bool) -> Result<()> {
    let columns = ["ID", "KEY", "PENDING", "VALUE"];
    let mut table = Table::new(&columns[..columns.len() - usize::from(keys_only)]);
    for item in result.items.iter() {
        let pending = if item.pending { "yes" } else { "no" };
        table.push([item.id.as_bytes(), &item.key, pending.as_bytes(), &preview(&item.value)]);
    }
    let (count, position) = (result.items.len(), result.position);
    let noun = if count == 1 { "item" } else { "items" };
    output::line(format_args!("{count} {noun} at {position}\n{}", table.render()))
}
