//! The newest ranges of a node's log, shared by its feeds.
//!
//! Feeds that keep up all want the same commits at the same moment. The first to ask reads them
//! for the rest, and those with the same filter share one message too.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::commit::Batch;
use foreshore_model::feed::{FeedEvent, ReplicationFilter};
use foreshore_model::{Position, Result};
use foreshore_state::replication::Message;
use foreshore_state::{Snapshot, View};
use parking_lot::Mutex;

/// The most that is kept. Only feeds that are further behind than this read for themselves.
const KEPT_BYTES: usize = 1 << 20;
const KEPT_RANGES: usize = 64;
const MESSAGES_PER_RANGE: usize = 4;

#[derive(Default)]
pub struct LogRangeCache(Mutex<VecDeque<Arc<LogRange>>>);

pub(super) struct LogRange {
    /// Where the range starts and ends. It has no commits.
    pub header: Batch,
    /// As they are stored, so the first may start before the range.
    batches: Vec<Bytes>,
    /// Their size. Previous rows count, so no message expands to more than this on its edge.
    pub weight: usize,
    is_newest: bool,
    messages: Mutex<Vec<Shared>>,
}

/// A message, and all that it depends on.
struct Shared {
    from: Position,
    max_previous: usize,
    filter: ReplicationFilter,
    event: Option<FeedEvent>,
}

impl LogRangeCache {
    /// What follows `position`, which the log of `view` retains, and which is not its end.
    pub(super) fn after<S: Snapshot>(
        &self,
        position: Position,
        view: &View<S>,
        max_bytes: usize,
    ) -> Result<Arc<LogRange>> {
        // The feed's filter was worked out from `view`, and a later commit may have narrowed it.
        let fits = |known: &&Arc<LogRange>| {
            known.header.after == position && view.replica.has_reached(known.header.through)
        };
        if let Some(known) = self.0.lock().iter().rev().find(fits) {
            return Ok(known.clone());
        }
        let batches = view.encoded_log_after(position, max_bytes)?;
        let last = batches.last().expect("the log goes on after this position");
        let header = Batch { after: position, ..Batch::peek(last)? };
        let (weight, is_newest) =
            (batches.iter().map(Bytes::len).sum(), header.through == view.position());
        let messages = Mutex::default();
        let read = Arc::new(LogRange { header, batches, weight, is_newest, messages });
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
    pub fn message<S: Snapshot>(
        &self,
        view: &View<S>,
        from: Position,
        message: Message,
    ) -> Result<Option<FeedEvent>> {
        let Message { filter, copy, max_previous } = message;
        let is_same = |made: &&Shared| {
            copy.is_none()
                && (made.from, made.max_previous, &made.filter) == (from, max_previous, filter)
        };
        if let Some(made) = self.messages.lock().iter().find(is_same) {
            return Ok(made.event.clone());
        }
        let header = Batch { after: from, ..self.header.clone() };
        let event = message.splice(view, &self.batches, self.header.after, &header)?;
        // Only the cache can hand this range to another feed.
        if self.is_newest && copy.is_none() {
            let mut messages = self.messages.lock();
            if messages.len() < MESSAGES_PER_RANGE {
                messages.push(Shared {
                    from,
                    max_previous,
                    filter: filter.clone(),
                    event: event.clone(),
                });
            }
        }
        Ok(event)
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::codec::Decode;
    use foreshore_model::commit::{Commit, Effect};
    use foreshore_model::{Format, Mode, Namespace, Priority, Timestamp};
    use foreshore_state::conformance::{MemoryLog, MemorySnapshot, MemoryStore};
    use foreshore_state::{Replica, Store, keys};

    use super::*;

    /// The view after each of a put to `shop1` and one to `shop2`.
    fn views() -> [View<MemorySnapshot>; 2] {
        let (store, mut replica) = (MemoryStore::default(), Replica::default());
        let mut log = MemoryLog::default();
        let stock = Namespace::new("stock", Mode::Serial, Format::Bytes, 1);
        [(1, "shop1"), (2, "shop2")].map(|(seq, id)| {
            let (position, time) = (Position { seq, ..Position::ORIGIN }, Timestamp::default());
            let effects = vec![Effect::Row { key: keys::item(&stock, id, b""), row: None }];
            let (mut batch, mut edits) = (Batch::starting(replica.position, time), Vec::new());
            let (author, priority) = ("till".into(), Priority::Foreground);
            batch.push(Commit { position, time, author, priority, effects });
            replica.apply(&batch, &mut edits).unwrap();
            store.write(&edits).unwrap();
            log.push(&batch);
            View::new(store.snapshot().unwrap(), replica.clone(), log.commits())
        })
    }

    #[test]
    fn feeds_share_a_range_unless_it_goes_beyond_their_view() {
        let ([older, newer], log_ranges) = (views(), LogRangeCache::default());
        let read = |view| log_ranges.after(Position::ORIGIN, view, 1 << 20).unwrap();
        assert!(Arc::ptr_eq(&read(&newer), &read(&newer)));
        assert_eq!(read(&older).header.through, older.position());
    }

    #[test]
    fn only_edges_with_the_same_filter_share_a_message() {
        let [_, view] = views();
        let range = LogRangeCache::default().after(Position::ORIGIN, &view, 1 << 20).unwrap();
        let message = |scope: &str| {
            let filter = ReplicationFilter {
                scopes: vec![scope.parse().unwrap()].into(),
                ..ReplicationFilter::default()
            };
            let message = Message { filter: &filter, copy: None, max_previous: usize::MAX };
            range.message(&view, Position::ORIGIN, message).unwrap().map(|event| match event {
                FeedEvent::Batch(batch) => batch,
                other => panic!("{other:?}"),
            })
        };
        let whole = message("stock").unwrap();
        assert_eq!(message("stock").unwrap().as_ptr(), whole.as_ptr());
        let commits = |message| Batch::from_bytes(message).unwrap().commits.len();
        assert_eq!([whole, message("stock/shop2").unwrap()].map(commits), [2, 1]);
        assert_eq!(message("stock/shop3"), None);
    }
}
