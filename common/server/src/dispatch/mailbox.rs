//! What waits for one subscriber.
//!
//! A mailbox has a parcel for every range after `from` that concerns its subscriber. So whatever lies
//! between two parcels, or between the last and the dispatcher's position, can be skipped unread.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use foreshore_model::Position;
use foreshore_state::OutboxPosition;
use parking_lot::RwLock;

use super::live::Invalidation;
use super::parcel::{Parcel, Point, RoutedRange};

/// A subscriber that has this many parcels waiting is dropped.
pub(super) const MAX_PARCELS: usize = 256;
/// So is a live query that has this many bytes of invalidations waiting.
const MAX_INVALIDATION_BYTES: usize = 2 << 20;
/// An empty mailbox keeps room for no more parcels than this.
const IDLE_PARCELS: usize = 4;

/// What follows a subscriber's position.
pub enum Next {
    /// Nothing that concerns it, as far as the dispatcher has read.
    Level,
    Parcel(Parcel),
    /// The dispatcher cannot say. The subscriber reads on in the log by itself, and asks again.
    Behind,
    /// The dispatcher has nothing more for this subscription, and the subscriber needs a new one.
    Dropped,
}

/// A range as mailboxes hold it. The dispatcher can empty it, so they keep no memory alive for long.
pub(super) struct Slot {
    pub after: Point,
    pub through: u64,
    pub range: RwLock<Option<Arc<RoutedRange>>>,
}

pub(super) struct Mailbox {
    from: u64,
    /// Each with the subscriber's group in that range.
    parcels: VecDeque<(Arc<Slot>, usize)>,
    /// What a live query gets in place of parcels.
    invalidations: Vec<Arc<Invalidation>>,
    invalidation_bytes: usize,
    /// How far the dispatcher had read when it dropped the subscriber.
    dropped_at: Option<Point>,
    /// Set when an outbox entry concerns the subscriber, to a place before that entry.
    outbox_news: Option<OutboxPosition>,
    waker: Option<Waker>,
}

impl Mailbox {
    /// A subscriber that follows the outbox starts by looking at all of it.
    pub fn new(from: Position, has_outbox: bool) -> Self {
        let outbox_news = has_outbox.then(OutboxPosition::default);
        Self {
            from: from.seq,
            parcels: VecDeque::new(),
            invalidations: Vec::new(),
            invalidation_bytes: 0,
            dropped_at: None,
            outbox_news,
            waker: None,
        }
    }

    /// False if it is full.
    pub fn push(&mut self, slot: &Arc<Slot>, group: usize) -> bool {
        let has_room = self.parcels.len() < MAX_PARCELS;
        self.parcels.extend(has_room.then(|| (slot.clone(), group)));
        has_room
    }

    /// False if it is full.
    pub fn invalidate(&mut self, invalidation: Arc<Invalidation>) -> bool {
        self.invalidation_bytes += invalidation.weight;
        self.invalidations.push(invalidation);
        self.invalidation_bytes <= MAX_INVALIDATION_BYTES
    }

    pub fn has_invalidations(&self) -> bool {
        !self.invalidations.is_empty()
    }

    /// None if the subscriber has been dropped.
    pub fn take_invalidations(&mut self) -> Option<Vec<Arc<Invalidation>>> {
        self.invalidation_bytes = 0;
        self.dropped_at.is_none().then(|| mem::take(&mut self.invalidations))
    }

    pub fn note_outbox_news(&mut self, after: OutboxPosition) {
        self.outbox_news.get_or_insert(after);
    }

    pub fn drop_at(&mut self, point: Point) {
        self.dropped_at = Some(point);
        self.invalidations = Vec::new();
    }

    pub fn take_waker(&mut self) -> Option<Waker> {
        self.waker.take()
    }

    /// A parcel stays until the subscriber's position has passed it.
    fn discard_through(&mut self, position: Position) {
        while let Some((oldest, _)) = self.parcels.front()
            && oldest.through <= position.seq
        {
            self.from = oldest.through;
            self.parcels.pop_front();
        }
        if self.parcels.is_empty() && self.parcels.capacity() > IDLE_PARCELS {
            self.parcels = VecDeque::new();
        }
    }

    pub fn next(&mut self, position: Position) -> Next {
        self.discard_through(position);
        let is_covered = position.seq >= self.from;
        match self.parcels.front().filter(|_| is_covered) {
            Some((slot, group)) => match slot.range.read().clone() {
                Some(range) => Next::Parcel(Parcel { range, group: *group }),
                None => Next::Behind,
            },
            None if self.dropped_at.is_some() => Next::Dropped,
            None if is_covered => Next::Level,
            None => Next::Behind,
        }
    }

    /// Ready unless the subscriber is level, and has no invalidations and no news of the outbox.
    pub fn poll_touched(&mut self, position: Position, cx: &mut Context<'_>) -> Poll<()> {
        self.discard_through(position);
        let is_level =
            position.seq >= self.from && self.parcels.is_empty() && self.dropped_at.is_none();
        if !is_level || self.outbox_news.is_some() || self.has_invalidations() {
            return Poll::Ready(());
        }
        self.waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
        Poll::Pending
    }

    /// How far beyond `position` nothing concerns the subscriber. `level` is how far the dispatcher
    /// had read at some moment before this mailbox was locked.
    pub fn untouched_after(&self, position: Position, level: Point) -> Option<Point> {
        let mut slots = self.parcels.iter().map(|(slot, _)| slot);
        let next = slots.find(|slot| slot.through > position.seq).map(|slot| slot.after);
        let end = next.or(self.dropped_at).unwrap_or(level);
        (self.from <= position.seq && position.seq < end.position.seq).then_some(end)
    }

    /// Where the outbox entries start that may concern the subscriber, if there are any that it has
    /// not been told of. For a dropped subscriber there always may be.
    pub fn take_outbox_news(&mut self) -> Option<OutboxPosition> {
        if self.dropped_at.is_some() { self.outbox_news } else { self.outbox_news.take() }
    }
}
