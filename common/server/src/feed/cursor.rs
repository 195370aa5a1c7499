//! Where one edge's feed stands, and what it is sent next. It does no I/O but read views.

use bytes::Bytes;
use foreshore_model::codec::Encode;
use foreshore_model::commit::Batch;
use foreshore_model::feed::{CopyPlan, FeedEvent, Follow, Members, ReplicationFilter};
use foreshore_model::{Error, ErrorKind, Position, Result, Scopes, Timestamp};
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
    /// The edge's name.
    edge: String,
    filter: ReplicationFilter,
    /// A filter with other members, which waits for `copy` to end.
    deferred: Option<ReplicationFilter>,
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
        edge: &str,
        follow: Follow,
        filter: ReplicationFilter,
        forked: bool,
        view: &View<S>,
        limits: FeedLimits,
    ) -> Self {
        let at = |position, filter, copy| {
            let unsent = Batch::starting(position, Timestamp::MIN);
            let (edge, deferred) = (edge.to_owned(), None);
            Self { limits, edge, filter, deferred, copy, unannounced: false, forked: false, unsent }
        };
        let is_known = |position| view.replica.has_reached(position);
        let mut cursor = match (follow.copying, follow.held) {
            (Some((position, plan)), _) if is_known(position) => {
                at(position, plan.target.clone(), Some(plan))
            }
            (None, Some((position, held))) if is_known(position) => at(position, held, None),
            _ => {
                let mut cursor = at(view.position(), filter.clone(), None);
                cursor.begin_copy(None, Members::none());
                // An edge that resumes a copy has been told, and must not hear it of the next one.
                Self { forked, ..cursor }
            }
        };
        cursor.retarget(filter, view);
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

    /// Follows a change of the edge's scopes, grant or members, or of the members that `view` covers.
    /// The data that the edge holds already is not sent again.
    pub fn retarget<S: Snapshot>(&mut self, filter: ReplicationFilter, view: &View<S>) {
        let unstarted = self.copy.as_ref().filter(|copy| copy.cursor.is_empty());
        // The edge counts on hearing every change of these, and a relay's log may lack some.
        let live = unstarted.map_or(&self.filter.members, |copy| &copy.kept_members);
        let logged = view.catalog().coverage.logged_after(self.position(), live);
        // Its own row stays in any case, and is no reason to start a copy again.
        let has_gap =
            logged != *live && !(self.is_copying() && logged.with(&self.edge).contains_all(live));
        let is_under_way = self.is_copying() && unstarted.is_none();
        self.deferred = None;
        if !has_gap && filter == self.filter {
            return;
        }
        if !has_gap && is_under_way && filter.has_same_data(&self.filter) {
            self.deferred = Some(filter);
            return;
        }
        let complete =
            self.copy.as_ref().map_or(Some(&self.filter.scopes), |copy| copy.kept.as_ref());
        let kept = complete.map(|complete| complete.intersection(&filter.scopes));
        let kept_members = logged.intersection(&filter.members).with(&self.edge);
        self.filter = filter;
        self.begin_copy(kept, kept_members);
    }

    /// Gives up on the log, and begins a copy of everything at the position of `view`.
    fn start_over<S: Snapshot>(&mut self, view: &View<S>) {
        if let Some(filter) = self.deferred.take() {
            self.filter = filter;
        }
        self.unsent = Batch::starting(view.position(), view.replica.time);
        self.begin_copy(None, Members::none());
    }

    fn begin_copy(&mut self, kept: Option<Scopes>, kept_members: Members) {
        let target = self.filter.clone();
        self.copy = Some(CopyPlan { target, kept, kept_members, cursor: Bytes::new() });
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
            self.start_over(view);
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
            let event = match range.message(view, self.unsent.after, message) {
                Err(too_large) if too_large.kind() == ErrorKind::HistoryLost => {
                    self.start_over(view);
                    events.extend(self.read_log(view, log_ranges, estimate)?);
                    return Ok(events);
                }
                event => event?,
            };
            if let Some(event) = event {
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
        if let Some(filter) = self.deferred.take_if(|_| until.is_none()) {
            self.retarget(filter, view);
        }
        let (position, time) = (view.position(), view.replica.time);
        let chunk = FeedEvent::Chunk { position, time, rows, until };
        Ok(self.mark().into_iter().chain([chunk]).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use foreshore_model::Grant;
    use foreshore_state::{Coverage, Direction, Replica, Row};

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

    /// The kept members of each copy that is announced to `edge`, which holds `had` and asks for `asks`.
    fn copies(view: &View<Empty>, had: Members, asks: Members, is_copying: bool) -> Vec<Members> {
        let filter = |members| ReplicationFilter { members, ..ReplicationFilter::default() };
        let (kept, kept_members, cursor) = (None, Members::none(), Bytes::from_static(&[2]));
        let plan = CopyPlan { target: filter(had.clone()), kept, kept_members, cursor };
        let follow = Follow {
            wanted: Scopes::all(),
            held: Some((Position::ORIGIN, filter(had))),
            copying: is_copying.then_some((Position::ORIGIN, plan)),
            has_alternatives: false,
            members: asks.clone(),
        };
        let limits = FeedLimits { message_bytes: 1 << 10, max_previous: usize::MAX };
        let mut cursor = Cursor::new("edge", follow, filter(asks), false, view, limits);
        let mut announced = Vec::new();
        while cursor.is_copying() {
            for event in cursor.read_log(view, &LogRangeCache::default(), |_| 0).unwrap() {
                if let FeedEvent::Copy { plan, .. } = event {
                    announced.push(plan.kept_members);
                    assert!(plan.kept.is_some(), "the data is copied again");
                }
            }
            cursor.read_chunk(view).unwrap();
        }
        announced
    }

    #[test]
    fn new_members_wait_for_a_copy_and_those_whose_changes_a_relay_lacks_are_not_kept() {
        let own = Members::none().with("edge");
        let (one, two) = (own.with("till"), own.with("till").with("kiosk"));
        let mut view = View::without_log(Empty, Replica::default());
        assert_eq!(copies(&view, one.clone(), one.clone(), false), []);
        for is_copying in [false, true] {
            assert_eq!(copies(&view, one.clone(), two.clone(), is_copying), vec![one.clone()]);
        }

        // This relay took the kiosk on after the edge's position.
        let mut coverage = Coverage { members: two.clone(), ..Coverage::default() };
        coverage.since.note_copy(&one, Position { seq: 1, ..Position::ORIGIN });
        Arc::make_mut(&mut view.replica.catalog).coverage = Arc::new(coverage);
        assert_eq!(copies(&view, two.clone(), two, false), [one]);
    }

    #[test]
    fn a_fork_is_announced_with_a_new_copy_and_not_after_one_that_is_resumed() {
        let view = View::without_log(Empty, Replica::default());
        let (scopes, grant, members) = (Scopes::all(), Grant::everything(), Members::everyone());
        let (target, kept_members) =
            (ReplicationFilter { scopes, grant, members }, Members::none());
        let plan =
            CopyPlan { target: target.clone(), kept: None, kept_members, cursor: Bytes::new() };
        for (copying, is_news) in [(None, true), (Some((Position::ORIGIN, plan)), false)] {
            let (wanted, members) = (Scopes::all(), Members::everyone());
            let follow = Follow { wanted, held: None, copying, has_alternatives: false, members };
            let limits = FeedLimits { message_bytes: 1 << 10, max_previous: usize::MAX };
            let mut cursor = Cursor::new("edge", follow, target.clone(), true, &view, limits);
            cursor.retarget(ReplicationFilter::default(), &view);
            let events = cursor.read_log(&view, &LogRangeCache::default(), |_| 0).unwrap();
            assert!(matches!(events[..], [FeedEvent::Copy { forked, .. }] if forked == is_news));
        }
    }
}
