//! Where one edge's feed stands, and what it is sent next. It does no I/O but read views.

use bytes::Bytes;
use foreshore_model::codec::Encode;
use foreshore_model::commit::Batch;
use foreshore_model::feed::{CopyPlan, FeedEvent, Follow, ReplicationFilter};
use foreshore_model::{Error, Position, Result, Scopes, Timestamp};
use foreshore_state::replication::{self, Message};
use foreshore_state::{KeyRange, Snapshot, View};

use super::LogRangeCache;

/// The sizes of what a feed sends.
#[derive(Clone, Copy)]
pub struct FeedLimits {
    /// About how large a chunk is, or a batch with all of its previous rows.
    pub message_bytes: usize,
    /// The edge fills in previous rows that are larger.
    pub max_previous: usize,
}

pub struct Cursor {
    limits: FeedLimits,
    filter: ReplicationFilter,
    copy: Option<CopyPlan>,
    /// The edge has yet to hear that `copy` has begun.
    unannounced: bool,
    forked: bool,
    /// The range of log that has been read, and held nothing to send.
    unsent: Batch,
}

impl Cursor {
    /// Carries on from what the edge has, as far as `view` allows.
    pub fn new<S: Snapshot>(
        follow: Follow,
        filter: ReplicationFilter,
        forked: bool,
        view: &View<S>,
        limits: FeedLimits,
    ) -> Self {
        let at = |position, filter, copy| {
            let unsent = Batch::starting(position, Timestamp::MIN);
            Self { limits, filter, copy, unannounced: false, forked: false, unsent }
        };
        let is_known = |position| view.replica.has_reached(position);
        let mut cursor = match (follow.copying, follow.held) {
            (Some((position, plan)), _) if is_known(position) => {
                at(position, plan.target.clone(), Some(plan))
            }
            (None, Some((position, held))) if is_known(position) => at(position, held, None),
            _ => {
                let mut cursor = at(view.position(), filter.clone(), None);
                cursor.begin_copy(None);
                // An edge that resumes a copy has been told, and must not hear it of the next one.
                Self { forked, ..cursor }
            }
        };
        cursor.retarget(filter);
        cursor
    }

    /// How far the log has been read.
    pub fn position(&self) -> Position {
        self.unsent.through
    }

    pub fn is_copying(&self) -> bool {
        self.copy.is_some()
    }

    pub fn owes_mark(&self) -> bool {
        self.unsent.after != self.unsent.through
    }

    /// Follows a change of the edge's scopes or grant. What it holds already is not sent again.
    pub fn retarget(&mut self, filter: ReplicationFilter) {
        if filter != self.filter {
            let complete =
                self.copy.as_ref().map_or(Some(&self.filter.scopes), |copy| copy.kept.as_ref());
            let kept = complete.map(|complete| complete.intersection(&filter.scopes));
            self.filter = filter;
            self.begin_copy(kept);
        }
    }

    fn begin_copy(&mut self, kept: Option<Scopes>) {
        self.copy = Some(CopyPlan { target: self.filter.clone(), kept, cursor: Bytes::new() });
        self.unannounced = true;
    }

    /// Reads on towards the position of `view`. `estimate` says what ranges of the store hold.
    pub fn read_log<S: Snapshot>(
        &mut self,
        view: &View<S>,
        log_ranges: &LogRangeCache,
        estimate: impl Fn(&[KeyRange]) -> u64,
    ) -> Result<Vec<FeedEvent>> {
        if !view.replica.has_reached(self.position()) {
            return Err(Error::unavailable("this relay has moved to another history"));
        }
        if self.position().seq < view.log_floor().seq {
            self.unsent = Batch::starting(view.position(), view.replica.time);
            self.begin_copy(None);
        }
        let mut events = Vec::new();
        if let Some(plan) = self.copy.clone().filter(|_| std::mem::take(&mut self.unannounced)) {
            let expected_bytes = estimate(&replication::still_to_copy(&plan, view.catalog()));
            let (position, forked) = (self.unsent.after, std::mem::take(&mut self.forked));
            events.push(FeedEvent::Copy { position, plan, expected_bytes, forked });
        }
        let (FeedLimits { message_bytes, max_previous }, mut read_bytes) = (self.limits, 0);
        while self.position() != view.position() && read_bytes < message_bytes {
            let range = log_ranges.after(self.position(), view, message_bytes)?;
            (self.unsent.through, self.unsent.time) = (range.header.through, range.header.time);
            let message = Message { filter: &self.filter, copy: self.copy.as_ref(), max_previous };
            if let Some(event) = range.message(self.unsent.after, message)? {
                self.unsent.after = self.unsent.through;
                events.push(event);
            }
            read_bytes += range.weight;
        }
        Ok(events)
    }

    /// Brings the edge up to where the log has been read, if it is not there.
    pub fn mark(&mut self) -> Option<FeedEvent> {
        let next = Batch::starting(self.unsent.through, self.unsent.time);
        self.owes_mark()
            .then(|| FeedEvent::Batch(std::mem::replace(&mut self.unsent, next).to_bytes()))
    }

    /// The copy's next chunk, read from a view at exactly the feed's position.
    pub fn read_chunk<S: Snapshot>(&mut self, view: &View<S>) -> Result<Vec<FeedEvent>> {
        assert_eq!(view.position(), self.position(), "a chunk from elsewhere would mix two states");
        let Some(plan) = self.copy.take() else { return Ok(Vec::new()) };
        let (rows, until) = replication::read_chunk(view, &plan, self.limits.message_bytes)?;
        self.copy = until.clone().map(|cursor| CopyPlan { cursor, ..plan });
        let (position, time) = (view.position(), view.replica.time);
        let chunk = FeedEvent::Chunk { position, time, rows, until };
        Ok(self.mark().into_iter().chain([chunk]).collect())
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::Grant;
    use foreshore_state::{Direction, Replica, Row};

    use super::*;

    struct Empty;

    impl Snapshot for Empty {
        fn get(&self, _: &[u8]) -> Result<Option<Bytes>> {
            Ok(None)
        }

        fn scan(&self, _: KeyRange, _: Direction) -> impl Iterator<Item = Result<Row>> {
            std::iter::empty()
        }
    }

    #[test]
    fn a_fork_is_announced_with_a_new_copy_and_not_after_one_that_is_resumed() {
        let view = View::without_log(Empty, Replica::default());
        let target = ReplicationFilter { scopes: Scopes::all(), grant: Grant::everything() };
        let plan = CopyPlan { target: target.clone(), kept: None, cursor: Bytes::new() };
        for (copying, is_news) in [(None, true), (Some((Position::ORIGIN, plan)), false)] {
            let wanted = Scopes::all();
            let follow = Follow { wanted, held: None, copying, has_alternatives: false };
            let limits = FeedLimits { message_bytes: 1 << 10, max_previous: usize::MAX };
            let mut cursor = Cursor::new(follow, target.clone(), true, &view, limits);
            cursor.retarget(ReplicationFilter::default());
            let events = cursor.read_log(&view, &LogRangeCache::default(), |_| 0).unwrap();
            assert!(matches!(events[..], [FeedEvent::Copy { forked, .. }] if forked == is_news));
        }
    }
}
