//! What an index holds at one position. Cloning it copies no points.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Effect;
use foreshore_model::merge::Cell;
use foreshore_model::{Item, Position, Result, Scopes, Timestamp, Vector};
use foreshore_state::{KeyRange, Snapshot, Table, View, keys, replication};
use foreshore_vector::{Bits, Graph, Metric, Point, Points, Stamp};
use imbl::OrdMap;

use super::Spec;

const LOG_STEP_BYTES: usize = 1 << 20;
const MOST_STEPS: usize = 64;

/// Each visible item with a fitting vector is live in just one place: the head, or one segment.
#[derive(Clone)]
pub(super) struct State {
    pub spec: Arc<Spec>,
    pub metric: Metric,
    pub position: Position,
    /// What the node held when the namespace was last gone through.
    pub held: Arc<Scopes>,
    pub segments: Vec<Segment>,
    pub head: OrdMap<Bytes, Arc<Fresh>>,
    pub unfit: u64,
    /// A range delete may have taken some of the unfit, and only going through them all will tell.
    pub unfit_is_stale: bool,
}

/// A point that is in no file yet.
pub(super) struct Fresh {
    pub vector: Box<[f32]>,
    pub stamp: Stamp,
}

#[derive(Clone)]
pub(super) struct Segment {
    pub number: u64,
    pub points: Arc<Points>,
    pub graph: Option<Arc<Graph>>,
    pub dead: Arc<Bits>,
    pub live: u32,
    /// It has points that the node may no longer hold, so it is rewritten however few they are.
    pub must_shed: bool,
}

impl Fresh {
    pub fn new(vector: &Vector, stamp: Stamp) -> Arc<Self> {
        Arc::new(Self { vector: vector.components().collect(), stamp })
    }

    pub fn point<'a>(&'a self, key: &'a [u8]) -> Point<'a> {
        Point { key, vector: &self.vector, stamp: self.stamp }
    }
}

pub(super) fn stamp_of(item: &Item) -> Stamp {
    let expires_at = item.expires_at.unwrap_or(Timestamp::MAX);
    Stamp { version: item.version, timestamp: item.timestamp, expires_at }
}

impl Segment {
    pub fn new(number: u64, points: Points) -> Self {
        let (live, points) = (points.count(), Arc::new(points));
        Self {
            number,
            dead: Arc::new(Bits::new(live)),
            live,
            points,
            graph: None,
            must_shed: false,
        }
    }

    pub fn kill(&mut self, point: u32) {
        if !self.dead.contains(point) {
            Arc::make_mut(&mut self.dead).insert(point);
            self.live -= 1;
        }
    }

    pub fn find_live(&self, key: &[u8]) -> Option<u32> {
        self.points.find(key).filter(|point| !self.dead.contains(*point))
    }

    pub fn living(&self) -> impl Iterator<Item = u32> {
        (0..self.points.count()).filter(|point| !self.dead.contains(*point))
    }

    pub fn within(&self, keys: &KeyRange) -> std::ops::Range<u32> {
        self.points.rank(&keys.start)..self.points.rank(&keys.end)
    }
}

impl State {
    pub fn count(&self) -> u64 {
        self.head.len() as u64 + self.segments.iter().map(|it| u64::from(it.live)).sum::<u64>()
    }

    /// Whether the view's log leads from this state to the view.
    pub fn leads_to<S: Snapshot>(&self, view: &View<S>) -> bool {
        view.held.as_ref() == Some(&self.held)
            && view.replica.has_reached(self.position)
            && self.position.seq >= view.replica.log_floor().seq
    }

    /// This state as it is at the view's position. None if the log does not lead there in a few steps.
    pub fn at<S: Snapshot>(self: &Arc<Self>, view: &View<S>) -> Result<Option<Arc<Self>>> {
        if !self.leads_to(view) {
            return Ok(None);
        }
        let mut state = self.clone();
        for _ in 0..MOST_STEPS {
            if state.position == view.position() {
                return Ok(Some(state));
            }
            Arc::make_mut(&mut state).step(view)?;
        }
        Ok(None)
    }

    /// Takes one step along the log towards a view that it [leads to](State::leads_to). Returns
    /// whether the namespace changed.
    pub fn step<S: Snapshot>(&mut self, view: &View<S>) -> Result<bool> {
        let batch = view.log_after(self.position, LOG_STEP_BYTES)?;
        let (items, held) = (keys::scope(Table::Item, &self.spec.ns, ""), self.held.clone());
        // While an edge copies a new scope, commits flow for it before it is held.
        let is_ours = |effect: &&Effect| {
            items.contains(effect.key()) && replication::covers(&held, effect.key())
        };
        let mut changed = false;
        for effect in batch.effects().filter(is_ours) {
            changed = true;
            match effect {
                Effect::RangeDeleted { key, end, timestamp } => {
                    self.hide(key.clone()..end.clone(), *timestamp)
                }
                Effect::Row { key, row } => self.set(key, row.clone())?,
                Effect::Member { .. } => {}
                Effect::Item { key, row, previous } => {
                    if self.unfit > 0 && self.kill(key).is_none() {
                        // The previous cell may have come without its content.
                        let vector = previous
                            .clone()
                            .map(Cell::from_bytes)
                            .transpose()?
                            .and_then(|it| it.content?.vector);
                        self.unfit -=
                            u64::from(vector.is_some_and(|it| self.spec.index.check(&it).is_err()));
                    }
                    self.set(key, row.clone())?;
                }
            }
        }
        self.position = batch.through;
        Ok(changed)
    }

    fn kill(&mut self, key: &Bytes) -> Option<()> {
        let in_segment =
            |segment: &mut Segment| segment.find_live(key).map(|point| segment.kill(point));
        self.head.remove(key).map(drop).or_else(|| self.segments.iter_mut().find_map(in_segment))
    }

    pub fn set(&mut self, key: &Bytes, row: Option<Bytes>) -> Result<()> {
        self.kill(key);
        let Some(Cell { version, timestamp, expires_at, content, .. }) =
            row.map(Cell::from_bytes).transpose()?
        else {
            return Ok(());
        };
        match content.and_then(|content| content.vector) {
            None => {}
            Some(vector) if self.spec.index.check(&vector).is_err() => self.unfit += 1,
            // The key is copied, since it is a slice of a whole batch of the log.
            Some(vector) => {
                let fresh = Fresh::new(&vector, Stamp { version, timestamp, expires_at });
                self.head.insert(Bytes::copy_from_slice(key), fresh);
            }
        }
        Ok(())
    }

    fn hide(&mut self, keys: KeyRange, through: Timestamp) {
        let hidden =
            self.head.range(keys.clone()).filter(|(_, fresh)| fresh.stamp.timestamp <= through);
        for key in hidden.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.head.remove(&key);
        }
        for segment in &mut self.segments {
            for point in segment.within(&keys) {
                if segment.points.stamp(point).timestamp <= through {
                    segment.kill(point);
                }
            }
        }
        self.unfit_is_stale |= self.unfit > 0;
    }
}
