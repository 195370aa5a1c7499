//! Deleting the events that are older than their namespace's retention.
//!
//! Events carry no expiry of their own, so that the retention can be changed later. Instead each
//! series gets one range delete, which replaces the previous one and is purged below the horizon.
//! If an item that is not an event sorts among the old events, the range is split around it.

use std::mem::{replace, take};

use foreshore_model::{
    DeleteRange, Namespace, Query, Result, Timestamp, event_keys_before, event_name,
};
use foreshore_state::keys::successor;
use foreshore_state::{Fragment, KeyRange, Reader, Snapshot};

use crate::Txn;
use crate::policy::{CompactionQueue, records_from};

/// The most series examined, and the most ranges returned, in one step.
const STEP: usize = 128;

/// A key range of one series, in which every item older than `kept_from` is an event.
pub struct Overdue {
    series: String,
    keys: KeyRange,
    kept_from: Timestamp,
}

/// Examines some series, starting at id `from`. Returns the ranges that have events to delete, and
/// the id at which to resume once they are deleted.
pub fn overdue<S: Snapshot>(
    reader: &Reader<S>,
    ns: &Namespace,
    from: &str,
) -> Result<(Vec<Overdue>, Option<String>)> {
    let Some(retention) = ns.rules.retention else { return Ok((Vec::new(), None)) };
    let mut ids = records_from(reader.snapshot, ns, from, STEP + 1)?;
    let next = (ids.len() > STEP).then(|| ids.pop()).flatten();
    let kept_from = reader.now - retention;
    let (old, mut overdue) = (event_keys_before(kept_from), Vec::new());
    for id in ids {
        // The policy runs first, because it may need these events for its totals.
        if let Some(queue) = CompactionQueue::of(ns)
            && queue.awaits(reader.snapshot, &id, reader.now)?
        {
            continue;
        }
        let range = |keys| Overdue { series: id.clone(), keys, kept_from };
        let (mut start, mut has_events) = (old.start.clone(), false);
        let events = Query::record(&ns.name, &id).from(old.start.clone()).to(old.end.clone());
        let mut rest = Some(events.keys_only());
        while let Some(query) = rest {
            let page = reader.page(&query, || false)?;
            // A plain put can have such a key and a later timestamp. The range delete would not
            // hide it.
            for item in page.items.into_iter().filter(|item| item.timestamp < kept_from) {
                if overdue.len() >= STEP {
                    return Ok((overdue, Some(id)));
                }
                if event_name(&item.key).is_some() {
                    has_events = true;
                } else {
                    let keys = replace(&mut start, successor(&item.key))..item.key;
                    overdue.extend(take(&mut has_events).then(|| range(keys)));
                }
            }
            rest = page.next.map(|token| query.resume(token));
        }
        overdue.extend(has_events.then(|| range(start..old.end.clone())));
    }
    Ok((overdue, next))
}

impl<S: Snapshot> Txn<S> {
    /// Deletes these ranges, as far as the namespace's current retention allows.
    pub fn delete_overdue_events(&mut self, ns: &str, overdue: &[Overdue]) -> Result<()> {
        let catalog = self.catalog().clone();
        let ns = catalog.find_namespace(ns);
        let Some((ns, retention)) = ns.and_then(|ns| Some((ns, ns.rules.retention?))) else {
            return Ok(());
        };
        let allowed = self.now() - retention;
        for Overdue { series, keys, kept_from } in overdue {
            let kept_from = allowed.min(*kept_from);
            let end = event_keys_before(kept_from).end.min(keys.end.clone());
            if keys.start < end {
                let range = DeleteRange::record(&ns.name, series).from(keys.start.clone()).to(end);
                self.delete_range(ns, series, Fragment::of(ns, &range, kept_from.previous()))?;
            }
        }
        Ok(())
    }
}
