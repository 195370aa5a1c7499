//! Where one edge's feed stands, and the messages that take the edge there.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::codec::Encode;
use foreshore_model::feed::{
    CopyPlan, Elided, FeedEvent, Follow, Members, Quiet, ReplicationFilter,
};
use foreshore_model::splice::{self, Choice};
use foreshore_model::{
    ErrorKind, FilteredScopes, Grant, Position, Result, Rows, Scopes, Timestamp, user,
};
use foreshore_state::replication::{self, Message, Selection};
use foreshore_state::{Catalog, KeyRange, Snapshot, View, previous};

use crate::dispatch::{Cut, Parcel, Point};

/// A shared batch of this size is sent as it is, after a mark. A smaller one is not compressed, and
/// costs less to copy under a header of the edge's own.
const SHARED_FRAME_BYTES: usize = 4 << 10;

/// A message that has yet to be encoded.
pub enum Outgoing {
    Own(FeedEvent),
    Shared(Arc<Cut>),
}

impl Outgoing {
    pub fn event(&self) -> &FeedEvent {
        match self {
            Self::Own(event) => event,
            Self::Shared(cut) => &cut.event,
        }
    }
}

pub(super) struct Cursor {
    /// The edge's name.
    edge: String,
    /// The edge fills in previous rows that are larger.
    max_previous: usize,
    filter: ReplicationFilter,
    /// A filter with other members, which waits for `copy` to end.
    deferred: Option<ReplicationFilter>,
    copy: Option<CopyPlan>,
    /// No item between the cursor of `copy` and this key matches the edge's filters.
    searched_to: Option<Bytes>,
    /// The edge has yet to hear that `copy` has begun.
    unannounced: bool,
    forked: bool,
    /// Where the messages so far take the edge.
    sent: Position,
    /// How far the log has been dealt with. It had nothing for the edge after `sent`.
    point: Point,
    outgoing: Vec<Outgoing>,
    outgoing_bytes: usize,
}

impl Cursor {
    /// Carries on from what the edge has, as far as `view` allows.
    pub fn new<S: Snapshot>(
        edge: &str,
        follow: Follow,
        filter: ReplicationFilter,
        forked: bool,
        view: &View<S>,
        max_previous: usize,
    ) -> Self {
        let at = |position, filter, copy| Self {
            edge: edge.to_owned(),
            max_previous,
            filter,
            deferred: None,
            copy,
            searched_to: None,
            unannounced: false,
            forked: false,
            sent: position,
            // No message has this time, since each goes beyond it.
            point: Point { position, time: Timestamp::MIN },
            outgoing: Vec::new(),
            outgoing_bytes: 0,
        };
        let is_known = |position| view.replica.has_reached(position);
        let mut cursor = match (follow.copying, follow.held) {
            (Some((position, plan)), _) if is_known(position) => {
                at(position, plan.target.clone(), Some(plan))
            }
            (None, Some((position, held))) if is_known(position) => at(position, held, None),
            _ => {
                let mut cursor = at(view.position(), filter.clone(), None);
                cursor.begin_copy(None, Members::none(), false);
                // An edge that resumes a copy has been told, and must not hear it of the next one.
                Self { forked, ..cursor }
            }
        };
        cursor.retarget(filter, view);
        cursor
    }

    pub fn point(&self) -> Point {
        self.point
    }

    fn position(&self) -> Position {
        self.point.position
    }

    pub fn filter(&self) -> &ReplicationFilter {
        &self.filter
    }

    pub fn is_copying(&self) -> bool {
        self.copy.is_some()
    }

    /// What the messages that are yet to be taken come to on the edge.
    pub fn outgoing_bytes(&self) -> usize {
        self.outgoing_bytes
    }

    pub fn outgoing_count(&self) -> usize {
        self.outgoing.len()
    }

    pub fn take_outgoing(&mut self) -> Vec<Outgoing> {
        self.outgoing_bytes = 0;
        mem::take(&mut self.outgoing)
    }

    fn send(&mut self, message: Outgoing) {
        self.outgoing_bytes += message.event().weight().max(1);
        self.outgoing.push(message);
    }

    /// Follows a change of the edge's scopes, grant or members, or of the members that `view` covers.
    /// The data that the edge holds already is not sent again.
    pub fn retarget<S: Snapshot>(&mut self, filter: ReplicationFilter, view: &View<S>) {
        let unstarted = self.copy.as_ref().filter(|copy| copy.cursor.is_empty());
        // The edge counts on hearing every change of these, and a relay's log may lack some.
        let live = unstarted.map_or(&self.filter.members, |copy| &copy.kept_members);
        let (coverage, position) = (&view.catalog().coverage, self.position());
        // A feed that the log has left behind starts over, and its edge keeps its members meanwhile.
        let lacks_entries =
            coverage.since.lacks_entries_after(position) && position.seq >= view.log_floor().seq;
        let logged = match lacks_entries {
            true => Members::none(),
            // A user's row comes only with a copy, so no log can lack a change of it.
            false if user::is_name(&self.edge) => live.clone(),
            false => coverage.logged_after(position, live),
        };
        let is_copying_all = self.copy.as_ref().is_some_and(|copy| !copy.only_new_members);
        // Its own row stays in any case, and is no reason to start such a copy again.
        let lacks_members =
            logged != *live && !(is_copying_all && logged.with(&self.edge).contains_all(live));
        let is_under_way = self.is_copying() && unstarted.is_none();
        let has_gap = lacks_members || lacks_entries && is_under_way;
        self.deferred = None;
        if !has_gap && filter == self.filter {
            return;
        }
        // The copy's members are as the edge has claimed, and a user's may have none but itself.
        let may_finish = is_under_way && !user::is_name(&self.edge);
        if !has_gap && may_finish && filter.has_same_data(&self.filter) {
            self.deferred = Some(filter);
            return;
        }
        let complete =
            self.copy.as_ref().map_or(Some(&self.filter.scopes), |copy| copy.kept.as_ref());
        let kept = complete.map(|complete| complete.intersection(&filter.scopes));
        let kept_members = logged.intersection(&filter.members).with(&self.edge);
        // An edge whose catalog is incomplete claims the empty grant.
        let is_current = !has_gap && !is_copying_all && self.filter.grant != Grant::default();
        // The issuers come with the class of users, and a copy of members has none.
        let has_issuers = view.catalog().issuers.is_empty()
            || self.filter.has_issuers == filter.has_issuers
                && [self.filter.members.all, kept_members.all] == [filter.members.all; 2];
        let only_new_members = is_current && has_issuers && filter.has_same_data(&self.filter);
        let filtered = self.kept_where(&filter);
        self.filter = filter;
        self.begin_copy(kept, kept_members, only_new_members);
        if let Some(copy) = &mut self.copy {
            (copy.kept_where, copy.keeps_filtered) = filtered;
        }
    }

    /// The filtered scopes that a copy of `target` leaves live, and whether it need not read them.
    fn kept_where(&self, target: &ReplicationFilter) -> (FilteredScopes, bool) {
        let (live, is_settled) = match &self.copy {
            None => (self.filter.rows(), true),
            Some(CopyPlan { kept: Some(kept), kept_where, keeps_filtered, .. }) => {
                (Rows { whole: kept.clone(), filtered: kept_where.clone() }, *keeps_filtered)
            }
            Some(_) => (Rows::default(), false),
        };
        let (kept, is_same) = replication::kept_where((&self.filter, &live), target);
        (kept, is_settled && is_same)
    }

    /// Gives up on the log, and begins a copy of everything at the position of `view`.
    fn start_over<S: Snapshot>(&mut self, view: &View<S>) {
        if let Some(filter) = self.deferred.take() {
            self.filter = filter;
        }
        (self.sent, self.point) = (view.position(), Point::of(view));
        self.begin_copy(None, Members::none(), false);
    }

    fn begin_copy(&mut self, kept: Option<Scopes>, kept_members: Members, only_new_members: bool) {
        let target = self.filter.clone();
        self.copy =
            Some(CopyPlan { target, kept, kept_members, only_new_members, ..CopyPlan::default() });
        (self.unannounced, self.searched_to) = (true, None);
    }

    /// Starts over if the log has moved on without the feed.
    pub fn check_retained<S: Snapshot>(&mut self, view: &View<S>) {
        if self.position().seq < view.log_floor().seq {
            self.start_over(view);
        }
    }

    /// For an edge that cannot drop members: starts over if a new copy in place needs it to. It would
    /// otherwise show later commits to a member whose revocation the log lacks.
    pub fn check_keeps_everyone<S: Snapshot>(&mut self, view: &View<S>) {
        let drops_some = |plan: &CopyPlan| plan.kept.is_some() && !plan.kept_members.is_everyone();
        if self.unannounced && self.copy.as_ref().is_some_and(drops_some) {
            self.start_over(view);
        }
    }

    /// Tells the edge of a copy that has begun. `estimate` says what ranges of the store hold.
    pub fn announce_copy(&mut self, catalog: &Catalog, estimate: impl Fn(&[KeyRange]) -> u64) {
        if mem::take(&mut self.unannounced)
            && let Some(plan) = self.copy.clone()
        {
            let expected_bytes = estimate(&replication::still_to_copy(&plan, catalog));
            let (position, forked) = (self.sent, mem::take(&mut self.forked));
            let plan = Box::new(plan);
            self.send(Outgoing::Own(FeedEvent::Copy { position, plan, expected_bytes, forked }));
        }
    }

    /// Passes commits that do not concern the edge, unless it has passed them already.
    pub fn skip_to(&mut self, point: Point) {
        if point.position.seq > self.position().seq {
            self.point = point;
        }
    }

    /// Sends the edge its part of a parcel. `view` has reached the parcel's end.
    pub fn take<S: Snapshot>(&mut self, parcel: &Parcel, view: &View<S>) -> Result<()> {
        if !self.is_copying() && self.gets_all_of(parcel) {
            return self.take_rows(parcel);
        }
        let (filter, copy, max_previous) = (&self.filter, self.copy.as_ref(), self.max_previous);
        let (effects, header) =
            (parcel.effects_after(self.position()), parcel.through().header_after(self.sent));
        if let Some((copy, end)) = copy.zip(self.searched_to.as_mut()) {
            let searched = copy.cursor.clone()..end.clone();
            *end =
                Selection::of(filter).first_entering(&effects, &searched)?.unwrap_or(searched.end);
        }
        match (Message { edge: &self.edge, filter, copy, max_previous })
            .splice(view, &effects, &header)
        {
            Err(error) if error.kind() == ErrorKind::HistoryLost => self.start_over(view),
            event => self.advance(parcel, event?.map(Outgoing::Own)),
        }
        Ok(())
    }

    /// Whether the edge is sent a parcel just as it is, unless it is copying. The dispatcher is exact only
    /// about the rows of whole scopes.
    pub fn gets_all_of(&self, parcel: &Parcel) -> bool {
        let filtered = &self.filter.filtered;
        !parcel.has_catalog() && (filtered.is_empty() || !parcel.touches(|ns| filtered.touches(ns)))
    }

    /// For a parcel that the edge [gets all of](Self::gets_all_of), while there is no copy. The message
    /// does not depend on the filter, so other feeds may have made it already.
    pub fn take_rows(&mut self, parcel: &Parcel) -> Result<()> {
        self.skip_to(parcel.after());
        let is_whole = self.position() == parcel.after().position;
        let shared = if is_whole { parcel.shared_cut(self.max_previous)? } else { None };
        let message = match shared {
            Some(cut) if self.sent == self.position() || parcel.bytes() >= SHARED_FRAME_BYTES => {
                self.mark();
                Some(Outgoing::Shared(cut))
            }
            Some(cut) => Some(Outgoing::Own(starting_after(cut.event.clone(), self.sent)?)),
            None => {
                let (effects, header) = (
                    parcel.effects_after(self.position()),
                    parcel.through().header_after(self.sent),
                );
                previous::splice(&effects, &header, self.max_previous, |_| Ok(Choice::Keep))?
                    .map(Outgoing::Own)
            }
        };
        self.advance(parcel, message);
        Ok(())
    }

    /// The message for a parcel, if it is large and [`Self::take`] would send it just as other feeds do.
    /// Any error is left for that to report.
    pub fn shared_cut(&self, parcel: &Parcel) -> Option<Arc<Cut>> {
        let (position, after) = (self.position(), parcel.after().position);
        let is_whole = position.seq < after.seq || position == after;
        let is_large = parcel.bytes() >= SHARED_FRAME_BYTES;
        if !is_whole || self.is_copying() || !is_large || !self.gets_all_of(parcel) {
            return None;
        }
        parcel.shared_cut(self.max_previous).ok().flatten()
    }

    /// Moves to the end of a parcel, with the batch that takes the edge there, if there is one.
    fn advance(&mut self, parcel: &Parcel, batch: Option<Outgoing>) {
        self.skip_to(parcel.through());
        if let Some(batch) = batch {
            self.sent = self.position();
            self.send(batch);
        }
    }

    /// Brings the edge up to where the log has been dealt with. False if it is there already.
    pub fn mark(&mut self) -> bool {
        let after = mem::replace(&mut self.sent, self.point.position);
        if after != self.sent {
            self.send(Outgoing::Own(FeedEvent::Batch(self.point.header_after(after).to_bytes())));
        }
        after != self.sent
    }

    pub fn send_heartbeat(&mut self, as_of: Option<Timestamp>, quiet: Option<Quiet>) {
        self.mark();
        self.send(Outgoing::Own(FeedEvent::CaughtUp { as_of, quiet }));
    }

    /// Sends the copy's next chunk, read from a view at exactly the feed's position.
    pub fn read_chunk<S: Snapshot>(&mut self, view: &View<S>, max_bytes: usize) -> Result<()> {
        assert_eq!(view.position(), self.position(), "a chunk from elsewhere would mix two states");
        let Some(plan) = self.copy.take() else { return Ok(()) };
        let (rows, until) =
            replication::read_chunk(view, (&plan, &mut self.searched_to), max_bytes)?;
        self.copy = until.clone().map(|cursor| CopyPlan { cursor, ..plan });
        if let Some(filter) = self.deferred.take_if(|_| until.is_none()) {
            self.retarget(filter, view);
        }
        self.mark();
        let (position, time) = (view.position(), view.replica.time);
        self.send(Outgoing::Own(FeedEvent::Chunk { position, time, rows, until }));
        Ok(())
    }
}

/// The same message, for an edge that is at an earlier position and has missed nothing since.
fn starting_after(mut event: FeedEvent, position: Position) -> Result<FeedEvent> {
    if let FeedEvent::Batch(batch) | FeedEvent::Elided(Elided { batch, .. }) = &mut event {
        *batch = splice::starting_after(batch, position)?;
    }
    Ok(event)
}

#[cfg(test)]
mod tests {
    use foreshore_state::conformance::MemorySnapshot;
    use foreshore_state::{Coverage, Replica};

    use super::*;

    /// The kept members of each copy that is announced to `edge`, which holds `had` and asks for `asks`.
    fn copies(
        view: &View<MemorySnapshot>,
        had: Members,
        asks: Members,
        is_copying: bool,
    ) -> Vec<Members> {
        let filter = |members| ReplicationFilter { members, ..ReplicationFilter::default() };
        let (kept, kept_members, cursor) = (None, Members::none(), Bytes::from_static(&[2]));
        let plan = CopyPlan {
            target: filter(had.clone()),
            kept,
            kept_members,
            cursor,
            ..CopyPlan::default()
        };
        let follow = Follow {
            wanted: Scopes::all(),
            held: Some((Position::ORIGIN, filter(had))),
            copying: is_copying.then_some((Position::ORIGIN, plan)),
            members: asks.clone(),
            ..Follow::default()
        };
        let mut cursor = Cursor::new("edge", follow, filter(asks), false, view, usize::MAX);
        while cursor.is_copying() {
            cursor.announce_copy(view.catalog(), |_| 0);
            cursor.read_chunk(view, 1 << 10).unwrap();
        }
        let mut announced = Vec::new();
        for message in cursor.take_outgoing() {
            if let FeedEvent::Copy { plan, .. } = message.event() {
                assert!(plan.kept.is_some(), "the data is copied again");
                announced.push(plan.kept_members.clone());
            }
        }
        announced
    }

    #[test]
    fn new_members_wait_for_a_copy_and_those_whose_changes_a_relay_lacks_are_not_kept() {
        let own = Members::none().with("edge");
        let (one, two) = (own.with("till"), own.with("till").with("kiosk"));
        let mut view = View::without_log(MemorySnapshot::new(), Replica::default());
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
    fn only_new_members_are_copied_if_all_else_that_the_edge_has_is_current() {
        let (own, all) = (Members::none().with("edge"), Grant::everything());
        let filter = |grant: &Grant, members| ReplicationFilter {
            scopes: Scopes::default(),
            grant: grant.clone(),
            members,
            ..ReplicationFilter::default()
        };
        let whole = View::without_log(MemorySnapshot::new(), Replica::default());
        let mut lacking = View::without_log(MemorySnapshot::new(), Replica::default());
        let mut coverage = Coverage::default();
        coverage.since.note_unlogged_entries(Position { seq: 1, ..Position::ORIGIN });
        Arc::make_mut(&mut lacking.replica.catalog).coverage = Arc::new(coverage);
        let (reader, empty) = (Grant { read: Scopes::all(), ..Grant::default() }, Grant::default());
        for (had, has, view, is_due) in [
            (&all, &all, &whole, true),
            (&all, &all, &lacking, false),
            (&reader, &all, &whole, false),
            (&empty, &empty, &whole, false),
        ] {
            let (wanted, members) = (Scopes::all(), own.with("till"));
            let (held, due) = (filter(had, own.clone()), filter(has, members.clone()));
            let held = Some((Position::ORIGIN, held));
            let follow = Follow { wanted, held, members, ..Follow::default() };
            let mut cursor = Cursor::new("edge", follow, due.clone(), false, view, usize::MAX);
            assert_eq!(cursor.copy.as_ref().unwrap().only_new_members, is_due);
            // As when it is resumed at another relay.
            cursor.retarget(due, &lacking);
            assert!(!cursor.copy.unwrap().only_new_members);
        }
    }

    /// The relay's grant was narrower for a while, so its log may lack even a revocation.
    #[test]
    fn an_edge_from_before_its_relays_grant_widened_keeps_no_member_and_is_copied_again() {
        let own = Members::none().with("edge");
        let (mut coverage, serving) = (Coverage::default(), own.with("till"));
        coverage.since.note_unlogged_entries(Position { seq: 1, ..Position::ORIGIN });
        let mut view = View::without_log(MemorySnapshot::new(), Replica::default());
        Arc::make_mut(&mut view.replica.catalog).coverage = Arc::new(coverage);
        for members in [own.clone(), serving, Members::everyone()] {
            assert_eq!(copies(&view, members.clone(), members, false), vec![own.clone()]);
        }
    }

    #[test]
    fn an_edge_that_cannot_drop_members_starts_over_only_if_the_log_may_lack_a_revocation() {
        let whole = View::without_log(MemorySnapshot::new(), Replica::default());
        let mut lacking = View::without_log(MemorySnapshot::new(), Replica::default());
        let mut coverage = Coverage::default();
        coverage.since.note_copy(&Members::none(), Position { seq: 1, ..Position::ORIGIN });
        Arc::make_mut(&mut lacking.replica.catalog).coverage = Arc::new(coverage);
        for (view, is_in_place) in [(&whole, true), (&lacking, false)] {
            let (wanted, members) = (Scopes::all(), Members::everyone());
            let held = Some((Position::ORIGIN, ReplicationFilter::default()));
            let follow = Follow { wanted, held, members, ..Follow::default() };
            let wider = ReplicationFilter { scopes: Scopes::all(), ..ReplicationFilter::default() };
            let mut cursor = Cursor::new("edge", follow, wider, false, view, usize::MAX);
            cursor.check_keeps_everyone(view);
            assert_eq!(cursor.copy.unwrap().kept.is_some(), is_in_place);
        }
    }

    #[test]
    fn a_users_edge_finishes_no_copy_of_the_members_that_it_claims() {
        let view = View::without_log(MemorySnapshot::new(), Replica::default());
        let members = Members::none().with("idp:ann");
        let due = ReplicationFilter { members, ..ReplicationFilter::default() };
        for (cursor, only_new_members) in [(vec![], false), (vec![1u8], false), (vec![1], true)] {
            let target = ReplicationFilter { members: Members::everyone(), ..due.clone() };
            let cursor = Bytes::from(cursor);
            let plan = CopyPlan { target, only_new_members, cursor, ..CopyPlan::default() };
            let follow = Follow { copying: Some((Position::ORIGIN, plan)), ..Follow::default() };
            let cursor = Cursor::new("idp:ann", follow, due.clone(), false, &view, usize::MAX);
            assert_eq!((&cursor.filter, &cursor.copy.unwrap().target), (&due, &due));
        }
    }

    #[test]
    fn a_fork_is_announced_with_a_new_copy_and_not_after_one_that_is_resumed() {
        let view = View::without_log(MemorySnapshot::new(), Replica::default());
        let (scopes, grant, members) = (Scopes::all(), Grant::everything(), Members::everyone());
        let (target, kept_members) = (
            ReplicationFilter { scopes, grant, members, ..ReplicationFilter::default() },
            Members::none(),
        );
        let plan = CopyPlan {
            target: target.clone(),
            kept_members,
            cursor: Bytes::new(),
            ..CopyPlan::default()
        };
        for (copying, is_news) in [(None, true), (Some((Position::ORIGIN, plan)), false)] {
            let (wanted, members) = (Scopes::all(), Members::everyone());
            let follow = Follow { wanted, copying, members, ..Follow::default() };
            let mut cursor = Cursor::new("edge", follow, target.clone(), true, &view, usize::MAX);
            cursor.retarget(ReplicationFilter::default(), &view);
            cursor.announce_copy(view.catalog(), |_| 0);
            let sent = cursor.take_outgoing();
            let events = Vec::from_iter(sent.iter().map(Outgoing::event));
            assert!(matches!(events[..], [FeedEvent::Copy { forked, .. }] if *forked == is_news));
        }
    }
}
