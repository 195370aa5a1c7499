//! An edge's undecided writes, as reads see them.
//!
//! They never touch the replicated rows. A read merges the two by the merge rule, which does not
//! care for order, so a pending write is shown exactly when it would win on the core, and taking
//! one back is only forgetting it. The tentative writes of queued calls are kept the same way.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Effect;
use foreshore_model::merge::Cell;
use foreshore_model::{Error, Position, Result, Timestamp};
use imbl::OrdMap;

use crate::keys::{Scoped, successor};
use crate::{Direction, KeyRange, Replica};

/// How much of undone entries is remembered for watchers that have yet to hear of them.
const UNDONE_BYTES: usize = 16 << 20;

/// The changes that an entry showed, and that did not come true.
#[derive(Clone, Debug)]
pub struct Undone {
    pub effects: Arc<[Effect]>,
    pub cause: Error,
    /// Where the edge stood when it took them back.
    pub position: Position,
}

impl Undone {
    fn weight(&self) -> usize {
        self.effects.iter().map(Effect::weight).sum::<usize>()
            + self.cause.message().len()
            + size_of::<Self>()
    }
}

/// An item's key or a record's, then the timestamp, then the entry and the place in it.
type Claim = (Bytes, Timestamp, u64, usize);

fn claims_on(key: &Bytes) -> RangeInclusive<Claim> {
    (key.clone(), Timestamp::MIN, 0, 0)..=(key.clone(), Timestamp::MAX, u64::MAX, usize::MAX)
}

fn claims_in(range: KeyRange) -> std::ops::Range<Claim> {
    let first = |key| (key, Timestamp::MIN, 0, 0);
    first(range.start.clone())..first(range.end.max(range.start))
}

/// Cloned in constant time.
#[derive(Clone, Debug, Default)]
pub struct Pending {
    entries: OrdMap<u64, Arc<[Effect]>>,
    cells: OrdMap<Claim, Cell>,
    ranges: OrdMap<Claim, KeyRange>,
    undone: OrdMap<u64, Undone>,
    undone_bytes: usize,
    /// The newest undone entry that has been forgotten, and its position.
    pub forgotten: Option<(u64, Position)>,
}

enum Claimed {
    Cell(Cell),
    Range(KeyRange),
}

fn claims(entry: u64, effects: &[Effect]) -> impl Iterator<Item = Result<(Claim, Claimed)>> {
    let claim = move |(place, effect): (usize, &Effect)| match effect {
        Effect::Item { key, row: Some(row), .. } => {
            let cell = Cell::from_bytes(row.clone())?;
            Ok(((key.clone(), cell.timestamp, entry, place), Claimed::Cell(cell)))
        }
        Effect::RangeDeleted { key, end, timestamp } => {
            let record = key.slice_ref(Scoped::parse(key)?.record);
            Ok(((record, *timestamp, entry, place), Claimed::Range(key.clone()..end.clone())))
        }
        _ => Err(Error::internal("only puts and deletes can be pending")),
    };
    effects.iter().enumerate().map(claim)
}

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn insert(&mut self, entry: u64, effects: Arc<[Effect]>) -> Result<()> {
        for claim in claims(entry, &effects) {
            match claim? {
                (claim, Claimed::Cell(cell)) => drop(self.cells.insert(claim, cell)),
                (claim, Claimed::Range(range)) => drop(self.ranges.insert(claim, range)),
            }
        }
        self.entries.insert(entry, effects);
        Ok(())
    }

    /// Stops showing an entry.
    pub fn remove(&mut self, entry: u64) -> Result<()> {
        for claim in claims(entry, &self.entries.remove(&entry).unwrap_or_default()) {
            let (claim, _) = claim?;
            self.cells.remove(&claim);
            self.ranges.remove(&claim);
        }
        Ok(())
    }

    /// Keeps what was undone of an entry for watchers, and forgets the oldest to make room.
    pub fn add_undone(&mut self, entry: u64, undone: Undone) {
        while self.undone_bytes > UNDONE_BYTES
            && let Some((oldest, forgotten)) = self.undone.get_min().cloned()
        {
            self.undone.remove(&oldest);
            self.undone_bytes -= forgotten.weight();
            self.forgotten = Some((oldest, forgotten.position));
        }
        self.undone_bytes += undone.weight();
        self.undone.insert(entry, undone);
    }

    pub fn effects_of(&self, entry: u64) -> &[Effect] {
        self.entries.get(&entry).map_or(&[], |effects| effects)
    }

    /// The oldest entry and the newest.
    pub fn span(&self) -> Option<RangeInclusive<u64>> {
        Some(self.entries.get_min()?.0..=self.entries.get_max()?.0)
    }

    /// Whether any pending write lies in this range of whole records.
    pub fn touches(&self, items: KeyRange) -> bool {
        let claims = claims_in(items);
        self.cells.range(claims.clone()).next().is_some()
            || self.ranges.range(claims).next().is_some()
    }

    pub fn entries_after(&self, entry: u64) -> impl Iterator<Item = (u64, &Arc<[Effect]>)> {
        self.entries.range(entry + 1..).map(|(entry, effects)| (*entry, effects))
    }

    /// The newest entry that has been undone, or zero.
    pub fn last_undone(&self) -> u64 {
        self.undone.get_max().map_or(0, |(entry, _)| *entry)
    }

    /// The newest entry that was undone before `replica` reached `position`, or zero.
    pub fn last_undone_before(&self, position: Position, replica: &Replica) -> u64 {
        // What was undone in a history that is lost came before all of the present log.
        let seq = |at: Position| if replica.has_reached(at) { at } else { replica.log_floor() }.seq;
        let kept = self.undone.iter().map(|(entry, undone)| (*entry, undone.position));
        let all = self.forgotten.into_iter().chain(kept);
        all.take_while(|(_, at)| seq(*at) < position.seq).last().map_or(0, |(entry, _)| entry)
    }

    pub fn undone_after(&self, entry: u64) -> Result<impl Iterator<Item = (&u64, &Undone)>> {
        if self.forgotten.is_some_and(|(forgotten, _)| entry < forgotten) {
            return Err(Error::history_lost(
                "the watch is too far behind the outbox; start again from the current state",
            ));
        }
        Ok(self.undone.range(entry + 1..))
    }

    /// The writes to an item that share its latest timestamp; the winner is among them.
    pub(crate) fn contenders(&self, key: &Bytes) -> impl Iterator<Item = &Cell> {
        let mut cells = self.cells.range(claims_on(key)).rev().map(|(_, cell)| cell).peekable();
        let latest = cells.peek().map(|cell| cell.timestamp);
        cells.take_while(move |cell| Some(cell.timestamp) == latest)
    }

    /// The keys in `range` that have a pending write, each once.
    pub(crate) fn keys(
        &self,
        mut range: KeyRange,
        direction: Direction,
    ) -> impl Iterator<Item = Bytes> {
        std::iter::from_fn(move || {
            let ((key, ..), _) =
                direction.walk(self.cells.range(claims_in(range.clone()))).next()?;
            match direction {
                Direction::Forward => range.start = successor(key),
                Direction::Backward => range.end = key.clone(),
            }
            Some(key.clone())
        })
    }

    /// The latest pending range delete over an item of `record`.
    pub(crate) fn tombstone_over(&self, record: &Bytes, key: &Bytes) -> Option<Timestamp> {
        let mut deletes = self.ranges.range(claims_on(record)).rev();
        deletes.find(|(_, range)| range.contains(key)).map(|((_, timestamp, ..), _)| *timestamp)
    }
}
