//! Turns: reading the log, and chunks of copies, for the feeds that are behind.
//!
//! After an outage thousands of feeds are behind by the same stretch of the log, and each wants little
//! of it. If each read it for itself, the log could grow faster than they caught up. So those that wait
//! together share one pass, which starts at the oldest, takes each other feed in as it reaches it, and
//! routes effects as the dispatcher does. A feed leaves the pass when it has a turn's worth to send.
//!
//! Copies do not share chunks. A chunk is right only at one position and one cursor, and each copy's
//! first has its edge's own entry, so their cursors part at once. To keep them together, the fastest
//! edge would have to wait for the slowest.

use std::collections::BTreeMap;

use foreshore_model::{Result, sort_by};
use foreshore_state::{Snapshot, View};

use super::machine::Feed;
use crate::dispatch::{FrameKey, LogRange, Point, Router};

/// The most feeds that share a pass.
const PASS_FEEDS: usize = 1_024;
/// The most that a pass reads. It bounds how long a view is held, and how long other feeds wait.
const PASS_BYTES: usize = 16 << 20;

/// A feed that waits for its turn.
pub struct Turn<S, T> {
    pub feed: Box<Feed<S>>,
    /// About how much of the log it may be sent, and how large a chunk.
    pub bytes: usize,
    /// If not, a copy only keeps up with the log.
    pub takes_chunk: bool,
    /// Feeds with the same key can send the same frames.
    pub frame_key: FrameKey,
    /// The driver's own.
    pub ticket: T,
}

impl<S: Snapshot, T> Turn<S, T> {
    fn seq(&self) -> u64 {
        self.feed.position().seq
    }

    fn wants_chunk(&self) -> bool {
        self.takes_chunk && self.feed.is_copying()
    }
}

/// Gives a turn to some of those `waiting`, oldest first, and passes each of them to `done`. The rest
/// stay. Blocks, and returns how much of the log it has read.
///
/// `view` must have been taken after they all began to wait. The feeds make about `max_bytes` of
/// batches at most, and as much of chunks. A frame that they share counts once.
pub fn take_turns<S: Snapshot, T>(
    view: &View<S>,
    waiting: &mut Vec<Turn<S, T>>,
    max_bytes: usize,
    mut done: impl FnMut(Turn<S, T>, Result<()>),
) -> usize {
    sort_by(waiting, |a, b| b.seq().cmp(&a.seq()));
    let (mut turns, mut chunk_bytes) = (Vec::new(), 0);
    while turns.len() < PASS_FEEDS
        && chunk_bytes < max_bytes
        && let Some(mut turn) = waiting.pop()
    {
        match turn.feed.begin_turn(view) {
            Ok(()) => {
                chunk_bytes += if turn.wants_chunk() { turn.bytes } else { 0 };
                turns.push(turn);
            }
            Err(error) => done(turn, Err(error)),
        }
    }
    // One that the log has left behind has just moved to its end.
    sort_by(&mut turns, |a, b| a.seq().cmp(&b.seq()));
    let mut outcomes = vec![None; turns.len()];
    let read_bytes = read_log(view, &mut turns, &mut outcomes, max_bytes);

    let mut made = 0;
    for (mut turn, mut outcome) in turns.into_iter().zip(outcomes) {
        if turn.feed.position() == view.position() && !matches!(outcome, Some(Err(_))) {
            let before = turn.feed.outgoing_bytes();
            outcome = match turn.wants_chunk() {
                true => (made < max_bytes).then(|| turn.feed.read_chunk(view, turn.bytes)),
                false => Some(Ok(())),
            };
            made += turn.feed.outgoing_bytes() - before;
        }
        // Messages are charged only once they are handed over, so none may stay behind.
        match outcome.or((turn.feed.outgoing_bytes() > 0).then_some(Ok(()))) {
            Some(outcome) => done(turn, outcome),
            None => waiting.push(turn),
        }
    }
    read_bytes
}

/// One pass for `turns`, which are in order of position. Those that it serves get an outcome.
fn read_log<S: Snapshot, T>(
    view: &View<S>,
    turns: &mut [Turn<S, T>],
    outcomes: &mut [Option<Result<()>>],
    max_bytes: usize,
) -> usize {
    let range_bytes = turns.iter().map(|turn| turn.bytes).min().unwrap_or(0);
    let (mut router, mut reading) = (Router::default(), BTreeMap::new());
    let (mut at, mut next, mut read_bytes, mut made) = (Point::default(), 0, 0, 0);
    while made < max_bytes && read_bytes < PASS_BYTES {
        if reading.is_empty() {
            let Some(oldest) = turns.get(next) else { break };
            at = oldest.feed.point();
        }
        if at.position == view.position() {
            break;
        }
        let range = match LogRange::read(view, at, range_bytes) {
            Ok(range) => range,
            Err(error) => {
                let failed =
                    reading.is_empty().then_some(next).into_iter().chain(reading.into_keys());
                failed.for_each(|index| outcomes[index] = Some(Err(error.clone())));
                return read_bytes;
            }
        };
        (at, read_bytes) = (range.through, read_bytes + range.weight());
        while let Some(turn) = turns.get(next).filter(|turn| turn.seq() < at.position.seq) {
            let interest = turn.feed.interest();
            router.insert(next, &interest);
            reading.insert(next, interest);
            next += 1;
        }
        for (index, parcel) in range.into_parcels(&mut router) {
            let Turn { feed, bytes, frame_key, .. } = &mut turns[index];
            let cut = feed.shared_cut(&parcel);
            let is_counted = cut.as_ref().is_some_and(|cut| cut.keeps(*frame_key));
            // One that is left without its parcel must not move past it, so it leaves the pass too.
            if is_counted || made < max_bytes {
                let before = feed.outgoing_bytes();
                let outcome = feed.take(&parcel, view);
                made += if is_counted { 0 } else { feed.outgoing_bytes() - before };
                if let Some(cut) = cut {
                    cut.reserve(*frame_key);
                }
                if outcome.is_ok() && feed.outgoing_bytes() < *bytes {
                    continue;
                }
                outcomes[index] = Some(outcome);
            }
            if let Some(interest) = reading.remove(&index) {
                router.remove(index, &interest);
            }
        }
    }
    for index in reading.into_keys() {
        turns[index].feed.skip_to(at);
        outcomes[index] = Some(Ok(()));
    }
    read_bytes
}
