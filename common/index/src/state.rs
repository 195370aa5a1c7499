//! The contents of an index at one position in the commit log.
//!
//! Cloning a [`State`] copies no points, so a search can cheaply take its own copy and apply the
//! latest commits to it. An item is *unfit* if the index rejects its vector, for example for its
//! dimension. Unfit items are counted, and are not indexed.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::catalog::Plugin;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Effect;
use foreshore_model::merge::Cell;
use foreshore_model::{
    ErrorKind, Index, Item, Namespace, Position, Result, Rows, Scopes, Timestamp, Vector,
    VectorIndex, msgpack,
};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Catalog, KeyRange, Replica, Snapshot, Table, View, replication};
use foreshore_text::Document;
use foreshore_vector::{Bitmap, Graph, Metric, Point, PointMeta, Points, check_deadline};
use imbl::OrdMap;
use parking_lot::RwLock;
use web_time::Instant;

use crate::text::{Extractor, HAS_TEXT, Postings};

/// What a point takes in the head beyond its vector or its words.
const POINT_BYTES: usize = 160;
const LOG_STEP_BYTES: usize = 1 << 20;
const MAX_STEPS: usize = 64;
/// One commit can name many large values, so the size of a step does not bound its documents.
const MAX_DOCUMENT_BYTES: usize = 64 << 20;

/// Says how far after a position the log has nothing for an index's namespace, in a view with this
/// replica and these scopes. That much of the log need not be read, nor even be retained.
pub type SkipLog = Box<dyn Fn(Position, &Replica, Option<&Arc<Scopes>>) -> Position + Send + Sync>;

/// Everything that determines an index's contents. A change to any of it needs a new index.
pub(super) struct Spec {
    pub ns: Namespace,
    /// Of vectors, or of text.
    pub index: Index,
    pub plugin: Option<Arc<Plugin>>,
    /// The folder's name, which is a hash of the fields above.
    pub folder: String,
    extractor: Option<Extractor>,
    /// It is here so that every copy of the index's state has the latest.
    pub skip_log: RwLock<Option<SkipLog>>,
}

impl Spec {
    /// Fails if the catalog lacks its metric, or its language is unknown.
    pub(super) fn new(catalog: &Catalog, ns: &Namespace, index: Index) -> Result<Self> {
        let (mut plugin, mut extractor) = (None, None);
        let identity = match &index {
            Index::Vector(index) => {
                plugin = index.plugin().map(|name| catalog.plugin(name).cloned()).transpose()?;
                let version = plugin.as_ref().map(|plugin| (&plugin.hash, &plugin.settings.config));
                msgpack::to_vec(&(&ns.name, ns.incarnation, index, version))
            }
            Index::Text(index) if HAS_TEXT => {
                extractor = Some(Extractor::new(index)?);
                msgpack::to_vec(&(&ns.name, ns.incarnation, index, foreshore_text::VERSION))
            }
            _ => return Err(foreshore_model::Error::internal("this node builds no such index")),
        };
        let folder = blake3::hash(&identity.expect("it is plain data")).to_hex()[..32].to_owned();
        let skip_log = RwLock::default();
        Ok(Self { ns: ns.clone(), index, plugin, folder, extractor, skip_log })
    }

    /// Whether it is for that index, under any version of its metric.
    pub(super) fn serves(&self, ns: &Namespace, index: &Index) -> bool {
        (&self.ns.name, self.ns.incarnation, &self.index) == (&ns.name, ns.incarnation, index)
    }

    pub(super) fn vectors(&self) -> Option<&VectorIndex> {
        if let Index::Vector(index) = &self.index { Some(index) } else { None }
    }

    /// Present if this is a text index.
    #[inline(always)]
    pub(super) fn text(&self) -> Option<&Extractor> {
        if HAS_TEXT { self.extractor.as_ref() } else { None }
    }

    /// How many components each point has.
    pub(super) fn dim(&self) -> usize {
        self.vectors().map_or(0, |index| index.dim as usize)
    }

    /// Refuses an unfit vector.
    pub(super) fn check(&self, vector: &Vector) -> Result<()> {
        self.vectors().map_or(Ok(()), |index| index.check(vector))
    }
}

/// Each visible item with a fitting vector, or with words, is live in just one place: the head, or
/// one segment.
#[derive(Clone)]
pub(super) struct State {
    pub spec: Arc<Spec>,
    pub metric: Metric,
    pub position: Position,
    /// What the node held when the namespace was last scanned.
    pub held: Rows,
    pub segments: Vec<Segment>,
    pub head: OrdMap<Bytes, Arc<HeadPoint>>,
    /// The memory that the head's documents take.
    pub document_bytes: usize,
    pub unfit: u64,
    /// A range delete may have removed unfit items, and only a scan can recount them.
    pub unfit_is_stale: bool,
}

/// A point that is in no file yet.
pub(super) struct HeadPoint {
    /// Empty in a text index, which has the document instead.
    pub vector: Box<[f32]>,
    pub document: Option<Document>,
    pub meta: PointMeta,
}

#[derive(Clone)]
pub(super) struct Segment {
    pub number: u64,
    pub points: Arc<Points>,
    pub graph: Option<Arc<Graph>>,
    /// Every segment of a text index has them.
    pub postings: Option<Arc<Postings>>,
    pub deleted: Arc<Bitmap>,
    pub live: u32,
    /// It has deleted points from scopes that the node may have given up, so it is rewritten
    /// however few they are.
    pub must_rewrite: bool,
}

impl HeadPoint {
    pub fn new(vector: &Vector, meta: PointMeta) -> Arc<Self> {
        Arc::new(Self { vector: vector.components().collect(), document: None, meta })
    }

    pub fn of_text(document: Document, meta: PointMeta) -> Arc<Self> {
        Arc::new(Self { vector: Box::default(), document: Some(document), meta })
    }

    fn document_bytes(&self) -> usize {
        self.document.as_ref().map_or(0, Document::heap_bytes)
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
            postings: None,
            must_rewrite: false,
        }
    }

    /// Whether it has vectors that can only be scanned.
    pub fn is_flat(&self) -> bool {
        self.graph.is_none() && self.postings.is_none()
    }

    /// Only for a segment of a text index.
    pub fn text(&self) -> foreshore_text::Segment<'_> {
        self.postings.as_ref().expect("it is written and loaded with its postings").segment()
    }

    /// The points of a text segment that are deleted, or have expired by `now`. None if there are none.
    pub fn hidden_at(&self, now: Timestamp) -> Option<Cow<'_, Bitmap>> {
        let by_expiry = self.postings.as_ref().map_or(&[][..], |it| &it.by_expiry[..]);
        let expired = by_expiry.partition_point(|it| self.points.meta(*it).expires_at <= now);
        let mut hidden = Cow::Borrowed(&*self.deleted);
        for point in by_expiry[..expired].iter().filter(|it| !self.deleted.contains(**it)) {
            hidden.to_mut().insert(*point);
        }
        (expired > 0 || self.live < self.points.count()).then_some(hidden)
    }

    pub fn postings_bytes(&self) -> usize {
        self.postings.as_ref().map_or(0, |postings| postings.bytes())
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
        points * (self.spec.dim() * size_of::<f32>() + POINT_BYTES)
    }

    pub fn head_bytes(&self) -> usize {
        self.bytes_of(self.head.len()) + self.document_bytes
    }

    /// The key must not be live already.
    pub fn add_to_head(&mut self, key: Bytes, head_point: Arc<HeadPoint>) {
        self.document_bytes += head_point.document_bytes();
        self.head.insert(key, head_point);
    }

    fn remove_from_head(&mut self, key: &Bytes) -> Option<()> {
        let removed = self.head.remove(key)?;
        self.document_bytes -= removed.document_bytes();
        Some(())
    }

    pub fn take_head(&mut self) -> OrdMap<Bytes, Arc<HeadPoint>> {
        self.document_bytes = 0;
        std::mem::take(&mut self.head)
    }

    pub fn count(&self) -> u64 {
        self.head.len() as u64 + self.segments.iter().map(|it| u64::from(it.live)).sum::<u64>()
    }

    /// The live points with these keys, wherever flushes and merges have put them.
    pub fn count_within(&self, keys: &KeyRange) -> usize {
        let live = |segment: &Segment| {
            let points = segment.within(keys);
            points.len() - segment.deleted.count_within(points) as usize
        };
        self.head.range(keys.clone()).count() + self.segments.iter().map(live).sum::<usize>()
    }

    /// Whether replaying the view's log can bring this state up to the view.
    pub fn leads_to<S: Snapshot>(&self, view: &View<S>) -> bool {
        view.held.is_some()
            && view.held_rows() == self.held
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
    pub fn at<S: Snapshot>(
        self: &Arc<Self>,
        view: &View<S>,
        deadline: Option<Instant>,
    ) -> Result<Option<Arc<Self>>> {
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
            if Arc::make_mut(&mut state).step(view, deadline, &mut |_| Ok(false))?.is_none() {
                break;
            }
        }
        Ok(None)
    }

    /// Applies one batch of the log of a view that it [leads to](State::leads_to). Returns whether
    /// the namespace changed.
    ///
    /// It calls `flush` if the head outgrows its memory. If that returns false, it returns None, and
    /// the state is of no further use. Nor is it after an error, as when `deadline` has passed.
    pub fn step<S: Snapshot>(
        &mut self,
        view: &View<S>,
        deadline: Option<Instant>,
        flush: &mut dyn FnMut(&mut Self) -> Result<bool>,
    ) -> Result<Option<bool>> {
        check_deadline(deadline)?;
        let batch = view.log_after(self.position, LOG_STEP_BYTES)?;
        let (items, held) = (keys::scope(Table::Item, &self.spec.ns, ""), self.held.bounds());
        // While an edge copies a new scope, commits flow for it before it is held.
        let is_ours = |effect: &&Effect| {
            items.contains(effect.key()) && replication::covers(&held, effect.key())
        };
        let mut changed = false;
        for effect in batch.effects().filter(is_ours) {
            changed = true;
            // Each effect can name a large value, which has to be read and analysed.
            check_deadline(deadline)?;
            if self.document_bytes > MAX_DOCUMENT_BYTES && !flush(self)? {
                return Ok(None);
            }
            match effect {
                Effect::RangeDeleted { key, end, timestamp } => {
                    self.delete_range(key.clone()..end.clone(), *timestamp)
                }
                Effect::Row { key, row } => self.set(view, key, row.clone())?,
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
                            u64::from(vector.is_some_and(|it| self.spec.check(&it).is_err()));
                    }
                    self.set(view, key, row.clone())?;
                }
            }
        }
        self.position = batch.through;
        Ok(Some(changed))
    }

    pub fn delete(&mut self, key: &Bytes) -> Option<()> {
        let in_segment =
            |segment: &mut Segment| segment.find_live(key).map(|point| segment.delete(point));
        self.remove_from_head(key).or_else(|| self.segments.iter_mut().find_map(in_segment))
    }

    /// Applies a row that is no later than `view`.
    pub fn set<S: Snapshot>(
        &mut self,
        view: &View<S>,
        key: &Bytes,
        row: Option<Bytes>,
    ) -> Result<()> {
        self.delete(key);
        let Some(cell) = row.map(Cell::from_bytes).transpose()? else { return Ok(()) };
        let Cell { version, timestamp, expires_at, .. } = cell;
        let meta = PointMeta { version, timestamp, expires_at };
        let head_point = if let Some(text) = self.spec.text() {
            let id = Scoped::parse(key)?.id.into_owned();
            let Some(item) = cell.into_item(id, Bytes::new(), false) else { return Ok(()) };
            match text.document(&view.reader(Timestamp::MIN), &self.spec.ns, item) {
                // A large value's chunks are gone only if a commit still to be applied removed it.
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                document => document?.map(|document| HeadPoint::of_text(document, meta)),
            }
        } else {
            let Some(vector) = cell.content.and_then(|content| content.vector) else {
                return Ok(());
            };
            let fits = self.spec.check(&vector).is_ok();
            self.unfit += u64::from(!fits);
            fits.then(|| HeadPoint::new(&vector, meta))
        };
        if let Some(head_point) = head_point {
            // The key is copied, since it is a slice of a whole batch of the log.
            self.add_to_head(Bytes::copy_from_slice(key), head_point);
        }
        Ok(())
    }

    pub fn delete_range(&mut self, keys: KeyRange, through: Timestamp) {
        let hidden = self
            .head
            .range(keys.clone())
            .filter(|(_, head_point)| head_point.meta.timestamp <= through);
        for key in hidden.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.remove_from_head(&key);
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
