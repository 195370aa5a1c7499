//! The newest ranges of a node's log, shared by its feeds.
//!
//! Feeds that keep up all want the same commits at the same moment. The first to ask reads and
//! decodes them for the rest, and those with the same filter share one message too.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::codec::Encode;
use foreshore_model::commit::Batch;
use foreshore_model::feed::{CopyPlan, ReplicationFilter};
use foreshore_model::{Position, Result};
use foreshore_state::{Snapshot, View, replication};
use parking_lot::Mutex;

/// The most that is kept. Only feeds that are further behind than this read for themselves.
const KEPT_BYTES: usize = 1 << 20;
const KEPT_RANGES: usize = 64;
const MESSAGES_PER_RANGE: usize = 4;

#[derive(Default)]
pub struct LogRangeCache(Mutex<VecDeque<Arc<LogRange>>>);

pub(super) struct LogRange {
    pub batch: Batch,
    pub weight: usize,
    messages: Mutex<Vec<Message>>,
}

struct Message {
    from: Position,
    filter: ReplicationFilter,
    encoded: Option<Bytes>,
}

impl LogRangeCache {
    /// What follows `position`, which the log of `view` retains.
    pub(super) fn after<S: Snapshot>(
        &self,
        position: Position,
        view: &View<S>,
        max_bytes: usize,
    ) -> Result<Arc<LogRange>> {
        // The feed's filter was worked out from `view`, and a later commit may have narrowed it.
        let fits = |known: &&Arc<LogRange>| {
            known.batch.after == position && view.replica.has_reached(known.batch.through)
        };
        if let Some(known) = self.0.lock().iter().rev().find(fits) {
            return Ok(known.clone());
        }
        let batch = view.log_after(position, max_bytes)?;
        let is_newest = batch.through == view.position() && batch.through != position;
        let read = Arc::new(LogRange { weight: batch.weight(), batch, messages: Mutex::default() });
        if is_newest {
            self.keep(read.clone());
        }
        Ok(read)
    }

    fn keep(&self, range: Arc<LogRange>) {
        let mut kept = self.0.lock();
        kept.push_back(range);
        let mut bytes: usize = kept.iter().map(|it| it.weight).sum();
        while bytes > KEPT_BYTES || kept.len() > KEPT_RANGES {
            bytes -= kept.pop_front().map_or(0, |oldest| oldest.weight);
        }
    }
}

impl LogRange {
    /// The batch that takes an edge from `from` to this range's end, unless none of it concerns
    /// that edge. Nor may anything between `from` and this range's start.
    pub fn message(
        &self,
        from: Position,
        filter: &ReplicationFilter,
        copy: Option<&CopyPlan>,
    ) -> Result<Option<Bytes>> {
        let is_same =
            |made: &&Message| copy.is_none() && made.from == from && made.filter == *filter;
        if let Some(made) = self.messages.lock().iter().find(is_same) {
            return Ok(made.encoded.clone());
        }
        let commits = replication::filter_commits(&self.batch.commits, filter, copy)?;
        let encoded =
            (!commits.is_empty()).then(|| Batch { after: from, commits, ..self.batch }.to_bytes());
        let mut messages = self.messages.lock();
        if copy.is_none() && messages.len() < MESSAGES_PER_RANGE {
            messages.push(Message { from, filter: filter.clone(), encoded: encoded.clone() });
        }
        Ok(encoded)
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::codec::Decode;
    use foreshore_model::commit::{Commit, Effect};
    use foreshore_model::{Format, Grant, Mode, Namespace, Priority, Timestamp};
    use foreshore_state::conformance::{MemorySnapshot, MemoryStore};
    use foreshore_state::{Replica, Store, keys};

    use super::*;

    /// The view after each of a put to `shop1` and one to `shop2`.
    fn views() -> [View<MemorySnapshot>; 2] {
        let (store, mut replica) = (MemoryStore::default(), Replica::default());
        let stock = Namespace::new("stock", Mode::Serial, Format::Bytes, 1);
        [(1, "shop1"), (2, "shop2")].map(|(seq, id)| {
            let (position, time) = (Position { seq, ..Position::ORIGIN }, Timestamp::default());
            let effects = vec![Effect::Row { key: keys::item(&stock, id, b""), row: None }];
            let (mut batch, mut edits) = (Batch::starting(replica.position, time), Vec::new());
            let (author, priority) = ("till".into(), Priority::Foreground);
            batch.push(Commit { position, time, author, priority, effects });
            replica.apply(&batch, batch.to_bytes(), &mut edits).unwrap();
            store.write(&edits).unwrap();
            View::new(store.snapshot().unwrap(), replica.clone())
        })
    }

    #[test]
    fn feeds_share_a_range_unless_it_goes_beyond_their_view() {
        let ([older, newer], log_ranges) = (views(), LogRangeCache::default());
        let read = |view| log_ranges.after(Position::ORIGIN, view, 1 << 20).unwrap();
        assert!(Arc::ptr_eq(&read(&newer), &read(&newer)));
        assert_eq!(read(&older).batch.through, older.position());
    }

    #[test]
    fn only_edges_with_the_same_filter_share_a_message() {
        let range = LogRangeCache::default().after(Position::ORIGIN, &views()[1], 1 << 20).unwrap();
        let message = |scope: &str| {
            let filter = ReplicationFilter {
                scopes: vec![scope.parse().unwrap()].into(),
                grant: Grant::default(),
            };
            range.message(Position::ORIGIN, &filter, None).unwrap()
        };
        let whole = message("stock").unwrap();
        assert_eq!(message("stock").unwrap().as_ptr(), whole.as_ptr());
        let commits = |message| Batch::from_bytes(message).unwrap().commits.len();
        assert_eq!([whole, message("stock/shop2").unwrap()].map(commits), [2, 1]);
        assert_eq!(message("stock/shop3"), None);
    }
}
