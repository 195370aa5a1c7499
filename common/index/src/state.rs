//! The contents of an index at one position in the commit log.
//!
//! Cloning a [`State`] copies no points, so a search can cheaply take its own copy and apply the
//! latest commits to it. An item is *unfit* if the index rejects its vector, for example for its
//! dimension. Unfit items are counted, and are not indexed.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::catalog::Plugin;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Effect;
use foreshore_model::merge::Cell;
use foreshore_model::{
    Item, Namespace, Position, Result, Scopes, Timestamp, Vector, VectorIndex, msgpack,
};
use foreshore_state::{Catalog, KeyRange, Replica, Snapshot, Table, View, keys, replication};
use foreshore_vector::{Bitmap, Graph, Metric, Point, PointMeta, Points};
use imbl::OrdMap;
use parking_lot::RwLock;

/// What a point takes in the head beyond its vector.
const POINT_BYTES: usize = 160;
const LOG_STEP_BYTES: usize = 1 << 20;
const MAX_STEPS: usize = 64;

/// Says how far after a position the log has nothing for an index's namespace, in a view with this
/// replica and these scopes. That much of the log need not be read, nor even be retained.
pub type SkipLog = Box<dyn Fn(Position, &Replica, Option<&Arc<Scopes>>) -> Position + Send + Sync>;

/// Everything that determines an index's contents. A change to any of it needs a new index.
pub(super) struct Spec {
    pub ns: Namespace,
    pub index: VectorIndex,
    pub plugin: Option<Arc<Plugin>>,
    /// The folder's name, which is a hash of the fields above.
    pub folder: String,
    /// It is here so that every copy of the index's state has the latest.
    pub skip_log: RwLock<Option<SkipLog>>,
}

impl Spec {
    /// Fails if the catalog lacks its metric.
    pub(super) fn new(catalog: &Catalog, ns: &Namespace, index: &VectorIndex) -> Result<Self> {
        let plugin = index.plugin().map(|name| catalog.plugin(name).cloned()).transpose()?;
        let version = plugin.as_ref().map(|plugin| (&plugin.hash, &plugin.settings.config));
        let identity = msgpack::to_vec(&(&ns.name, ns.incarnation, index, version));
        let folder = blake3::hash(&identity.expect("it is plain data")).to_hex()[..32].to_owned();
        let skip_log = RwLock::default();
        Ok(Self { ns: ns.clone(), index: index.clone(), plugin, folder, skip_log })
    }

    /// Whether it is for that index, under any version of its metric.
    pub(super) fn serves(&self, ns: &Namespace, index: &VectorIndex) -> bool {
        (&self.ns.name, self.ns.incarnation, &self.index) == (&ns.name, ns.incarnation, index)
    }
}

/// Each visible item with a fitting vector is live in just one place: the head, or one segment.
#[derive(Clone)]
pub(super) struct State {
    pub spec: Arc<Spec>,
    pub metric: Metric,
    pub position: Position,
    /// The scopes that the node held when the namespace was last scanned.
    pub held: Arc<Scopes>,
    pub segments: Vec<Segment>,
    pub head: OrdMap<Bytes, Arc<HeadPoint>>,
    pub unfit: u64,
    /// A range delete may have removed unfit items, and only a scan can recount them.
    pub unfit_is_stale: bool,
}

/// A point that is in no file yet.
pub(super) struct HeadPoint {
    pub vector: Box<[f32]>,
    pub meta: PointMeta,
}

#[derive(Clone)]
pub(super) struct Segment {
    pub number: u64,
    pub points: Arc<Points>,
    pub graph: Option<Arc<Graph>>,
    pub deleted: Arc<Bitmap>,
    pub live: u32,
    /// It has deleted points from scopes that the node may have given up, so it is rewritten
    /// however few they are.
    pub must_rewrite: bool,
}

impl HeadPoint {
    pub fn new(vector: &Vector, meta: PointMeta) -> Arc<Self> {
        Arc::new(Self { vector: vector.components().collect(), meta })
    }

    pub fn point<'a>(&'a self, key: &'a [u8]) -> Point<'a> {
        Point { key, vector: &self.vector, meta: self.meta }
    }
}

pub(super) fn meta_of(item: &Item) -> PointMeta {
    let expires_at = item.expires_at.unwrap_or(Timestamp::MAX);
    PointMeta { version: item.version, timestamp: item.timestamp, expires_at }
}

impl Segment {
    pub fn new(number: u64, points: Points) -> Self {
        let (live, points) = (points.count(), Arc::new(points));
        Self {
            number,
            deleted: Arc::new(Bitmap::new(live)),
            live,
            points,
            graph: None,
            must_rewrite: false,
        }
    }

    pub fn delete(&mut self, point: u32) {
        if !self.deleted.contains(point) {
            Arc::make_mut(&mut self.deleted).insert(point);
            self.live -= 1;
        }
    }

    pub fn find_live(&self, key: &[u8]) -> Option<u32> {
        self.points.find(key).filter(|point| !self.deleted.contains(*point))
    }

    pub fn live_points(&self) -> impl Iterator<Item = u32> {
        (0..self.points.count()).filter(|point| !self.deleted.contains(*point))
    }

    pub fn within(&self, keys: &KeyRange) -> std::ops::Range<u32> {
        self.points.rank(&keys.start)..self.points.rank(&keys.end)
    }
}

impl State {
    pub fn bytes_of(&self, points: usize) -> usize {
        points * (self.spec.index.dim as usize * size_of::<f32>() + POINT_BYTES)
    }

    pub fn count(&self) -> u64 {
        self.head.len() as u64 + self.segments.iter().map(|it| u64::from(it.live)).sum::<u64>()
    }

    /// Whether replaying the view's log can bring this state up to the view.
    pub fn leads_to<S: Snapshot>(&self, view: &View<S>) -> bool {
        view.held.as_ref() == Some(&self.held)
            && view.replica.has_reached(self.position)
            && self.position.seq >= view.log_floor().seq
    }

    /// The furthest position in `view` that this state is known to be right for.
    pub fn unchanged_through<S>(&self, view: &View<S>) -> Position {
        match &*self.spec.skip_log.read() {
            Some(skip) => skip(self.position, &view.replica, view.held.as_ref()),
            None => self.position,
        }
    }

    /// This state as it is at the view's position. None if the log does not lead there in a few steps.
    pub fn at<S: Snapshot>(self: &Arc<Self>, view: &View<S>) -> Result<Option<Arc<Self>>> {
        let (mut state, position) = (self.clone(), self.unchanged_through(view));
        if position != self.position {
            Arc::make_mut(&mut state).position = position;
        }
        if !state.leads_to(view) {
            return Ok(None);
        }
        for _ in 0..MAX_STEPS {
            if state.position == view.position() {
                return Ok(Some(state));
            }
            Arc::make_mut(&mut state).step(view)?;
        }
        Ok(None)
    }

    /// Applies one batch of the log of a view that it [leads to](State::leads_to). Returns whether
    /// the namespace changed.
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
                    self.delete_range(key.clone()..end.clone(), *timestamp)
                }
                Effect::Row { key, row } => self.set(key, row.clone())?,
                Effect::Member { .. } => {}
                Effect::Item { key, row, previous } => {
                    if self.unfit > 0 && self.delete(key).is_none() {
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

    fn delete(&mut self, key: &Bytes) -> Option<()> {
        let in_segment =
            |segment: &mut Segment| segment.find_live(key).map(|point| segment.delete(point));
        self.head.remove(key).map(drop).or_else(|| self.segments.iter_mut().find_map(in_segment))
    }

    pub fn set(&mut self, key: &Bytes, row: Option<Bytes>) -> Result<()> {
        self.delete(key);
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
                let head_point =
                    HeadPoint::new(&vector, PointMeta { version, timestamp, expires_at });
                self.head.insert(Bytes::copy_from_slice(key), head_point);
            }
        }
        Ok(())
    }

    fn delete_range(&mut self, keys: KeyRange, through: Timestamp) {
        let hidden = self
            .head
            .range(keys.clone())
            .filter(|(_, head_point)| head_point.meta.timestamp <= through);
        for key in hidden.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.head.remove(&key);
        }
        for segment in &mut self.segments {
            for point in segment.within(&keys) {
                if segment.points.meta(point).timestamp <= through {
                    segment.delete(point);
                }
            }
        }
        self.unfit_is_stale |= self.unfit > 0;
    }
}
