//! Freeing the events that a namespace's retention has passed.
//!
//! No event carries its own end, so the retention can be changed afterwards. Each series is cut by
//! one range delete, which takes the place of the one before, and is forgotten below the horizon.

use foreshore_model::{DeleteRange, Namespace, Query, Result, Timestamp, event_keys_before};
use foreshore_state::{Fragment, Reader, Snapshot};

use crate::Txn;
use crate::policy::records_from;

/// How many series are looked at, and perhaps cut, at a time.
const STEP_SERIES: usize = 128;
/// How many items of one are read at a time.
const PEEK: u64 = 8;

/// Looks at some series from id `from` on. Returns those that have events to free, and the id to
/// go on from.
pub fn overdue<S: Snapshot>(
    reader: &Reader<S>,
    ns: &Namespace,
    from: &str,
) -> Result<(Vec<String>, Option<String>)> {
    let Some(retention) = ns.rules.retention else { return Ok((Vec::new(), None)) };
    let mut ids = records_from(reader.snapshot, ns, from, STEP_SERIES + 1)?;
    let next = (ids.len() > STEP_SERIES).then(|| ids.pop()).flatten();
    let kept_from = reader.now - retention;
    let (old, mut overdue) = (event_keys_before(kept_from), Vec::new());
    for id in ids {
        let events = Query::record(&ns.name, &id).from(old.start.clone()).to(old.end.clone());
        let mut rest = Some(events.reverse().keys_only().limit(PEEK));
        while let Some(query) = rest.take() {
            let page = reader.page(&query, || false)?;
            // A plain put can have such a key and a later timestamp, which no cut would remove.
            if page.items.iter().any(|item| item.timestamp < kept_from) {
                overdue.push(id.clone());
            } else {
                rest = page.next.map(|token| query.resume(token));
            }
        }
    }
    Ok((overdue, next))
}

impl<S: Snapshot> Txn<S> {
    /// Cuts these series by the retention that the namespace has now, if it still has one.
    pub fn retire_events(&mut self, ns: &str, series: &[String]) -> Result<()> {
        let catalog = self.catalog().clone();
        let ns = catalog.find_namespace(ns);
        let Some((ns, retention)) = ns.and_then(|ns| Some((ns, ns.rules.retention?))) else {
            return Ok(());
        };
        let kept_from: Timestamp = self.now() - retention;
        let old = event_keys_before(kept_from);
        for id in series.iter().filter(|_| !old.is_empty()) {
            let range =
                DeleteRange::record(&ns.name, id).from(old.start.clone()).to(old.end.clone());
            self.delete_range(ns, id, Fragment::of(ns, &range, kept_from.previous()))?;
        }
        Ok(())
    }
}
