//! Runs a search against one view.
//!
//! The `keywords` module ranks by text. To rank by vector, the first plan that applies is used:
//!
//! 1. If a field index shows that few items pass the filter, measure just those.
//! 2. If the vector index can be brought up to the view, search each segment, the head and an
//!    edge's pending writes, and merge the results.
//! 3. Otherwise scan the items in the store.

mod keywords;

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::catalog::{Member, PLUGIN_NAMESPACE, plugin_record};
use foreshore_model::{
    Error, Filter, Format, Found, Grant, Hit, Index, Item, Namespace, Query, Restriction, Result,
    Rows, Scopes, Search, TextIndex, Timestamp, Vector, VectorIndex, limits, sort_by,
};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Direction, KeyRange, Reader, Snapshot, Table, View};
use foreshore_vector::{DistanceComputer, Nearest, Point, PointMeta, check_deadline};
use web_time::Instant;

use crate::indexes::{Indexes, PublishedIndexes};
use crate::state::{HeadPoint, Segment, Spec, State, meta_of};
use crate::text::HAS_TEXT;

/// A field index is used when at most one point in this many passes the filter. A graph search
/// would read about this many items for each hit.
const POINTS_PER_CANDIDATE: usize = 32;
/// Bounds on the number of candidates that are measured one by one.
const CANDIDATE_LIMIT: RangeInclusive<usize> = 2_048..=50_000;
/// A hybrid search fuses at least this many from each ranking, since an item that is fairly high in
/// both can beat one that is first in either.
const FUSION_DEPTH: usize = 100;

/// One search, in a view that holds all that it needs.
pub struct SearchRun<'a, S> {
    reader: Reader<'a, S>,
    view: &'a View<S>,
    ns: &'a Namespace,
    /// The indexes of the search's vectors and of its text. It has at least one of them.
    vector_index: Option<&'a VectorIndex>,
    text_index: Option<&'a TextIndex>,
    search: &'a Search,
    scopes: Scopes,
    /// Set if row filters leave out some items of the scopes.
    restriction: Option<Arc<Restriction>>,
    ranges: Vec<KeyRange>,
    has_pending_writes: bool,
    /// Whether a point's item must be read to know if it counts.
    must_read: bool,
    deadline: Option<Instant>,
}

struct Candidate {
    distance: f32,
    key: Bytes,
    meta: PointMeta,
    pending: bool,
}

/// The queries of one search, and what measures their distances.
struct Batch {
    computer: DistanceComputer,
    rankings: Vec<Ranking>,
}

/// One query, and its best so far.
struct Ranking {
    query: Vec<f32>,
    best: Vec<Candidate>,
}

/// Apart from its generic caller, so that the sort is compiled once.
fn sort_by_distance(indexes: &mut [usize], distances: &[f32]) {
    indexes.sort_by(|a, b| distances[*a].total_cmp(&distances[*b]));
}

impl Ranking {
    fn add(&mut self, k: usize, more: impl IntoIterator<Item = Candidate>) {
        self.best.extend(more);
        self.keep_best(k);
    }

    /// Not generic, so that its sort is compiled once.
    fn keep_best(&mut self, k: usize) {
        self.best.sort_by(|a, b| a.distance.total_cmp(&b.distance).then_with(|| a.key.cmp(&b.key)));
        self.best.truncate(k);
    }

    fn could_use(&self, k: usize, distance: f32) -> bool {
        self.best.get(k - 1).is_none_or(|worst| distance <= worst.distance)
    }
}

impl<'a, S: Snapshot> SearchRun<'a, S> {
    /// Whether an edge can answer from this view. An index that it does not know may be new, so
    /// that case is left to the core.
    pub fn is_possible(view: &View<S>, search: &Search, rows: &Rows) -> bool {
        let ns = view.catalog().find_namespace(search.scope.ns());
        let has_metric = |name: &str| {
            view.catalog().plugins.contains_key(name)
                && view.holds(PLUGIN_NAMESPACE, &plugin_record(name))
        };
        let Some((vectors, text)) = ns.and_then(|ns| search.indexes_in(ns).ok()) else {
            return false;
        };
        vectors.and_then(VectorIndex::plugin).is_none_or(has_metric)
            && (HAS_TEXT || text.is_none())
            && view.can_search(rows, search)
    }

    pub fn new(
        view: &'a View<S>,
        search: &'a Search,
        grant: &Grant,
        now: Timestamp,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let rows = grant.confine_search(search)?;
        let scopes = rows.bounds();
        let restriction = (!rows.filtered.is_empty()).then(|| Restriction::new(rows));
        let ns = view.catalog().namespace(search.scope.ns())?;
        let (vector_index, text_index) = search.indexes_in(ns)?;
        if let Some(index) = vector_index {
            search.each_query(|query| index.check(query))?;
        }
        if text_index.is_some() && !HAS_TEXT {
            return Err(Error::unavailable(
                "this edge was built without the `text` feature, so it cannot search by keyword",
            ));
        }
        if search.filter.is_some() && ns.format != Format::Json {
            return Err(Error::invalid(format!(
                "namespace {:?} holds bytes; filters need JSON",
                ns.name
            )));
        }
        let mut ranges =
            Vec::from_iter(scopes.iter().flat_map(|scope| keys::within(Table::Item, ns, scope)));
        sort_by(&mut ranges, |a, b| a.start.cmp(&b.start));
        let has_pending_writes = ranges.iter().any(|it| view.pending.touches(it.clone()));
        Ok(Self {
            reader: Reader {
                lookup_deadline: deadline,
                ..view.reader_for(&grant.read, &ns.name, now)
            },
            view,
            ns,
            vector_index,
            text_index,
            search,
            scopes,
            ranges,
            has_pending_writes,
            must_read: search.filter.is_some() || restriction.is_some() || has_pending_writes,
            restriction,
            deadline,
        })
    }

    /// Blocks. Once the hits' contents pass `content_bytes`, the rest come without.
    pub fn run(
        &self,
        indexes: &Indexes<S>,
        published: &PublishedIndexes,
        caller: &Member,
        mut content_bytes: usize,
    ) -> Result<Found> {
        let (mut rankings, mut field_index) = match self.vector_index {
            Some(index) => self.rank_vectors(index, indexes, published, caller)?,
            None => (Vec::new(), None),
        };
        let hits = match self.text_index {
            Some(index) if HAS_TEXT => {
                let (matches, used) = self.rank_text(index, published)?;
                field_index = field_index.or(used);
                let nearest = rankings.pop().map(|ranking| ranking.best);
                vec![self.scored_hits(matches, nearest, &mut content_bytes)?]
            }
            _ => {
                let hits = |ranking: Ranking| -> Result<Vec<Hit>> {
                    ranking.best.into_iter().map(|it| self.hit(it, &mut content_bytes)).collect()
                };
                rankings.into_iter().map(hits).collect::<Result<_>>()?
            }
        };
        // Whether an index was used depends on how many hidden items it lists.
        let field_index = field_index.filter(|_| self.restriction.is_none());
        Ok(Found { position: self.view.position(), field_index, hits })
    }

    /// The nearest items to each query, and the field index that served the filter.
    fn rank_vectors(
        &self,
        index: &VectorIndex,
        indexes: &Indexes<S>,
        published: &PublishedIndexes,
        caller: &Member,
    ) -> Result<(Vec<Ranking>, Option<String>)> {
        let index = Index::Vector(index.clone());
        let current = published.find(self.ns, &index);
        let metric = match current {
            Some(state) => state.metric.clone(),
            None => indexes.metric(self.view, &Spec::new(self.view.catalog(), self.ns, index)?)?,
        };
        let mut computer =
            DistanceComputer::new(&metric, &format!("{}/{}", caller.name, caller.clearance()))?;
        computer.deadline = self.deadline;
        let ranking =
            |query: &Vector| Ranking { query: query.components().collect(), best: Vec::new() };
        let rankings = self.search.queries.iter().map(ranking).collect();
        let mut batch = Batch { computer, rankings };
        let (keys, field_index) = self.candidates(current)?.unzip();
        match keys {
            Some(keys) => self.rank_candidates(keys, &mut batch)?,
            None => match current.map_or(Ok(None), |state| state.at(self.view, self.deadline))? {
                Some(state) => self.rank_indexed(&state, &mut batch)?,
                None => self.rank_stored(&mut batch)?,
            },
        }
        Ok((batch.rankings, field_index))
    }

    /// How many items each ranking has.
    fn depth(&self) -> usize {
        let is_hybrid = self.vector_index.is_some() && self.text_index.is_some();
        (self.search.k as usize).max(if is_hybrid { FUSION_DEPTH } else { 0 })
    }

    fn pending_keys(&self) -> impl Iterator<Item = Bytes> {
        self.ranges.iter().flat_map(|range| self.reader.pending_keys(range.clone()))
    }

    fn check_time(&self) -> Result<()> {
        check_deadline(self.deadline)
    }

    /// The sorted keys of the items that may pass the filter, if an index of a field finds them to be
    /// few of the points in `state`. Also that index's name.
    fn candidates(&self, state: Option<&Arc<State>>) -> Result<Option<(Vec<Bytes>, String)>> {
        let implied = self.restriction.as_ref().and_then(|it| it.implied.as_ref());
        let Some(filter) = implied.or(self.search.filter.as_ref()) else { return Ok(None) };
        // Only live points in scope count. Otherwise the plan would tell of items outside the grant,
        // or of the flushes and merges that writes to those cause.
        let points: usize =
            state.map_or(0, |state| self.ranges.iter().map(|it| state.count_within(it)).sum());
        let max =
            (points / POINTS_PER_CANDIDATE).clamp(*CANDIDATE_LIMIT.start(), *CANDIDATE_LIMIT.end());
        let (mut keys, mut used) = (Vec::new(), None);
        for range in &self.ranges {
            match self.reader.candidates(self.ns, filter, (range, Direction::Forward), max)? {
                Some(found) if found.rest.is_none() && keys.len() + found.keys.len() <= max => {
                    keys.extend(found.keys);
                    used = Some(found.index);
                }
                _ => return Ok(None),
            }
        }
        Ok(used.map(|index| (keys, index)))
    }

    /// Measures each of these items that passes the filter.
    fn rank_candidates(&self, keys: Vec<Bytes>, batch: &mut Batch) -> Result<()> {
        let (mut items, mut bytes) = (Vec::new(), 0);
        for key in keys {
            self.check_time()?;
            if let Some(item) = self.item(&key)?
                && self.matches(&item)?
            {
                bytes += item.weight();
                items.push(item);
            }
            if bytes >= limits::PAGE_BYTES {
                self.rank_items(&std::mem::take(&mut items), batch)?;
                bytes = 0;
            }
        }
        self.rank_items(&items, batch)
    }

    fn rank_indexed(&self, state: &State, batch: &mut Batch) -> Result<()> {
        state.segments.iter().try_for_each(|segment| self.rank_segment(segment, batch))?;
        let head = self.ranges.iter().flat_map(|range| state.head.range(range.clone()));
        let head: Vec<_> = head.map(|(key, head_point)| head_point.point(key)).collect();
        self.rank_points(&head, batch, |at| {
            Ok(self.is_eligible(head[at].key, head[at].meta)?.then_some(false))
        })?;
        let mut pending = Vec::new();
        for key in self.pending_keys() {
            if let Some(item) = self.item(&key)?.filter(|item| item.pending)
                && self.matches(&item)?
            {
                pending.push(item);
            }
        }
        self.rank_items(&pending, batch)
    }

    fn rank_segment(&self, segment: &Segment, batch: &mut Batch) -> Result<()> {
        let (points, ranges) =
            (&*segment.points, Vec::from_iter(self.ranges.iter().map(|it| segment.within(it))));
        let graph = segment.graph.as_deref().filter(|_| !self.search.exact);
        let effort = self.search.effort.unwrap_or(Search::DEFAULT_EFFORT) as usize;
        let nearest = Nearest { points, graph, ranges: &ranges, k: self.depth(), effort };
        // A wider search meets the same points again, and so may the next query.
        let mut cache = HashMap::new();
        let mut passes = |point| {
            if segment.deleted.contains(point) || !self.must_read {
                return Ok(!segment.deleted.contains(point)
                    && points.meta(point).expires_at > self.reader.now);
            }
            if let Some(result) = cache.get(&point) {
                return Ok(*result);
            }
            let result = self.is_eligible(points.key(point), points.meta(point))?;
            Ok(*cache.entry(point).or_insert(result))
        };
        for ranking in &mut batch.rankings {
            self.check_time()?;
            let candidate = |(distance, point)| {
                let key = Bytes::copy_from_slice(points.key(point));
                Candidate { distance, key, meta: points.meta(point), pending: false }
            };
            let found = nearest.find(&mut batch.computer, &ranking.query, &mut passes)?;
            ranking.add(self.depth(), found.into_iter().map(candidate));
        }
        Ok(())
    }

    /// Scans every item, a page at a time, when no index can be brought up to the view.
    fn rank_stored(&self, batch: &mut Batch) -> Result<()> {
        self.for_each_page(self.search.filter.clone(), &mut |items| self.rank_items(&items, batch))
    }

    /// Reads from the store the items that the caller may see and that pass `filter`.
    fn for_each_page(
        &self,
        filter: Option<Filter>,
        visit: &mut dyn FnMut(Vec<Item>) -> Result<()>,
    ) -> Result<()> {
        for scope in self.scopes.iter() {
            let (filter, restriction) = (filter.clone(), self.restriction.clone());
            let mut rest = Some(Query { filter, restriction, ..Query::scope(scope.clone()) });
            while let Some(mut query) = rest {
                self.check_time()?;
                let out_of_time = &mut || self.check_time().is_err();
                let Some(page) = self.reader.page_slice(&mut query, out_of_time)? else {
                    rest = Some(query);
                    continue;
                };
                visit(page.items)?;
                rest = page.next.map(|token| query.resume(token));
            }
        }
        Ok(())
    }

    /// Ranks items that are known to be eligible, skipping unfit vectors.
    fn rank_items(&self, items: &[Item], batch: &mut Batch) -> Result<()> {
        let fitting = |item: &Item| -> Option<(Bytes, Arc<HeadPoint>, bool)> {
            let index = self.vector_index?;
            let vector = item.vector.as_ref().filter(|vector| index.check(vector).is_ok())?;
            Some((
                keys::item(self.ns, &item.id, &item.key),
                HeadPoint::new(vector, meta_of(item)),
                item.pending,
            ))
        };
        let owned: Vec<_> = items.iter().filter_map(fitting).collect();
        let points: Vec<_> =
            owned.iter().map(|(key, head_point, _)| head_point.point(key)).collect();
        self.rank_points(&points, batch, |at| Ok(Some(owned[at].2)))
    }

    /// `classify` returns `None` for a point to skip, and otherwise whether it is a pending write.
    fn rank_points(
        &self,
        points: &[Point],
        batch: &mut Batch,
        classify: impl Fn(usize) -> Result<Option<bool>>,
    ) -> Result<()> {
        let mut distances = Vec::new();
        for ranking in batch.rankings.iter_mut().filter(|_| !points.is_empty()) {
            self.check_time()?;
            batch.computer.measure(
                &ranking.query,
                points.iter().map(|point| point.vector),
                &mut distances,
            )?;
            let mut order: Vec<_> = (0..points.len())
                .filter(|at| ranking.could_use(self.depth(), distances[*at]))
                .collect();
            sort_by_distance(&mut order, &distances);
            let candidate = |at: usize| {
                let Point { key, meta, .. } = points[at];
                let candidate = |pending| Candidate {
                    distance: distances[at],
                    key: Bytes::copy_from_slice(key),
                    meta,
                    pending,
                };
                classify(at).map(|result| result.map(candidate)).transpose()
            };
            let more: Result<Vec<_>> =
                order.into_iter().filter_map(candidate).take(self.depth()).collect();
            ranking.add(self.depth(), more?);
        }
        Ok(())
    }

    /// Whether a live point of the index is still what readers see, and passes the filter.
    fn is_eligible(&self, key: &[u8], meta: PointMeta) -> Result<bool> {
        if !self.must_read {
            return Ok(meta.expires_at > self.reader.now);
        }
        self.check_time()?;
        self.item(key)?.filter(|item| !item.pending).map_or(Ok(false), |item| self.matches(&item))
    }

    fn item(&self, key: &[u8]) -> Result<Option<Item>> {
        let parts = Scoped::parse(key)?;
        self.reader.get(self.ns, &parts.id, &key[parts.record.len()..])
    }

    fn matches(&self, item: &Item) -> Result<bool> {
        if self.restriction.as_ref().is_some_and(|it| !it.rows.admits_item(&self.ns.name, item)) {
            return Ok(false);
        }
        let Some(filter) = &self.search.filter else { return Ok(true) };
        if item.large.is_none() {
            return Ok(filter.matches(&item.value));
        }
        let mut whole = item.clone();
        self.reader.load(self.ns, &mut whole).map(|()| filter.matches(&whole.value))
    }

    fn hit(
        &self,
        Candidate { distance, key, meta, pending }: Candidate,
        content_bytes: &mut usize,
    ) -> Result<Hit> {
        if !self.search.keys_only && *content_bytes > 0 {
            let item = self
                .item(&key)?
                .ok_or_else(|| Error::internal("the index has an item that the store lacks"))?;
            *content_bytes = content_bytes.saturating_sub(item.weight());
            return Ok(Hit { item, distance, score: None });
        }
        let parts = Scoped::parse(&key)?;
        let item = Item {
            key: key.slice(parts.record.len()..),
            id: parts.id.into_owned(),
            timestamp: meta.timestamp,
            version: meta.version,
            expires_at: Some(meta.expires_at).filter(|at| *at != Timestamp::MAX),
            pending,
            omitted: true,
            ..Item::default()
        };
        Ok(Hit { item, distance, score: None })
    }
}
