//! Answering a search from an index's segments and head, and from an edge's pending writes.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use foreshore_model::catalog::{Member, PLUGIN_NAMESPACE, plugin_record};
use foreshore_model::{
    Error, Format, Found, Grant, Hit, Item, Namespace, Query, Result, Scopes, Search, Timestamp,
    Vector, VectorIndex, limits,
};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Direction, KeyRange, Reader, Snapshot, Table, View};
use foreshore_vector::{Nearest, Point, Ruler, Stamp, check_deadline};

use super::state::{Fresh, Segment, State, stamp_of};
use super::{Indexes, PublishedIndexes, Spec};

/// A walk of a graph reads about this many items for each that passes a filter so rare.
const RARE: usize = 32;
/// The bounds on how many items are few enough to measure one by one.
const FEW: RangeInclusive<usize> = 2_048..=50_000;

/// One search, in a view that holds all that it needs.
pub struct SearchRun<'a, S> {
    reader: Reader<'a, S>,
    view: &'a View<S>,
    ns: &'a Namespace,
    index: &'a VectorIndex,
    search: &'a Search,
    scopes: Scopes,
    ranges: Vec<KeyRange>,
    /// Whether a point's item must be read to know if it counts.
    must_read: bool,
    deadline: Option<Instant>,
}

struct Candidate {
    distance: f32,
    key: Bytes,
    stamp: Stamp,
    pending: bool,
}

/// One query, and its best so far.
struct Ranking {
    query: Vec<f32>,
    best: Vec<Candidate>,
}

impl Ranking {
    fn add(&mut self, k: usize, more: impl IntoIterator<Item = Candidate>) {
        self.best.extend(more);
        self.best.sort_by(|a, b| a.distance.total_cmp(&b.distance).then_with(|| a.key.cmp(&b.key)));
        self.best.truncate(k);
    }

    fn could_use(&self, k: usize, distance: f32) -> bool {
        self.best.get(k - 1).is_none_or(|worst| distance <= worst.distance)
    }
}

impl<'a, S: Snapshot> SearchRun<'a, S> {
    /// As much of the search's scope as `grant` allows.
    pub fn scopes(search: &Search, grant: &Grant) -> Result<Scopes> {
        search.validate()?;
        let scopes = grant.read.intersection(&Scopes::only(search.scope.clone()));
        if scopes.is_empty() {
            grant.check_scope(&search.scope)?;
        }
        Ok(scopes)
    }

    /// Whether an edge can answer from this view. What it has not heard of may be new.
    pub fn is_possible(view: &View<S>, search: &Search, scopes: &Scopes) -> bool {
        let ns = view.catalog().find_namespace(search.scope.ns());
        let has_metric = |name: &str| {
            view.catalog().plugins.contains_key(name)
                && view.holds(PLUGIN_NAMESPACE, &plugin_record(name))
        };
        let index = ns.and_then(|ns| ns.vector_index(search.index.as_deref()).ok());
        index.is_some_and(|index| index.plugin().is_none_or(has_metric))
            && scopes.iter().all(|scope| view.holds_all(scope))
    }

    pub fn new(
        view: &'a View<S>,
        search: &'a Search,
        grant: &Grant,
        now: Timestamp,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let scopes = Self::scopes(search, grant)?;
        let ns = view.catalog().namespace(search.scope.ns())?;
        let index = ns.vector_index(search.index.as_deref())?;
        search.each_query(|query| index.check(query))?;
        if search.filter.is_some() && ns.format != Format::Json {
            return Err(Error::invalid(format!(
                "namespace {:?} holds bytes; filters need JSON",
                ns.name
            )));
        }
        let mut ranges =
            Vec::from_iter(scopes.iter().flat_map(|scope| keys::within(Table::Item, ns, scope)));
        ranges.sort_by(|a, b| a.start.cmp(&b.start));
        let must_read =
            search.filter.is_some() || ranges.iter().any(|it| view.pending.touches(it.clone()));
        Ok(Self {
            reader: view.reader_for(&grant.read, &ns.name, now),
            view,
            ns,
            index,
            search,
            scopes,
            ranges,
            must_read,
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
        let shelved = published.0.iter().find(|state| state.spec.serves(self.ns, self.index));
        let metric = match shelved {
            Some(state) => state.metric.clone(),
            None => {
                indexes.metric(self.view, &Spec::new(self.view.catalog(), self.ns, self.index)?)?
            }
        };
        let mut ruler = Ruler::new(&metric, &format!("{}/{}", caller.name, caller.clearance()))?;
        ruler.deadline = self.deadline;
        let ranking =
            |query: &Vector| Ranking { query: query.components().collect(), best: Vec::new() };
        let mut rankings: Vec<_> = self.search.queries.iter().map(ranking).collect();
        let segments = shelved.iter().flat_map(|state| &state.segments);
        let points: usize = segments.map(|segment| segment.points.count() as usize).sum();
        let field_index = self.rank_candidates(points, &mut ruler, &mut rankings)?;
        if field_index.is_none() {
            match shelved.map_or(Ok(None), |state| state.at(self.view))? {
                Some(state) => self.rank_indexed(&state, &mut ruler, &mut rankings)?,
                None => self.rank_stored(&mut ruler, &mut rankings)?,
            }
        }
        let mut hits = |ranking: Ranking| {
            ranking.best.into_iter().map(|it| self.hit(it, &mut content_bytes)).collect()
        };
        Ok(Found {
            position: self.view.position(),
            field_index,
            hits: rankings.into_iter().map(&mut hits).collect::<Result<_>>()?,
        })
    }

    fn k(&self) -> usize {
        self.search.k as usize
    }

    fn check_time(&self) -> Result<()> {
        check_deadline(self.deadline)
    }

    /// Measures every item that passes the filter, if an index of a field finds them to be few of
    /// the `points`. Returns that index's name if it did.
    fn rank_candidates(
        &self,
        points: usize,
        ruler: &mut Ruler,
        rankings: &mut [Ranking],
    ) -> Result<Option<String>> {
        let Some(filter) = &self.search.filter else { return Ok(None) };
        let most = (points / RARE).clamp(*FEW.start(), *FEW.end());
        let (mut keys, mut used) = (Vec::new(), None);
        for range in &self.ranges {
            match self.reader.candidates(self.ns, filter, (range, Direction::Forward), most)? {
                Some(found) if found.rest.is_none() && keys.len() + found.keys.len() <= most => {
                    keys.extend(found.keys);
                    used = Some(found.index);
                }
                _ => return Ok(None),
            }
        }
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
                self.rank_items(&std::mem::take(&mut items), ruler, rankings)?;
                bytes = 0;
            }
        }
        self.rank_items(&items, ruler, rankings).map(|()| used)
    }

    fn rank_indexed(
        &self,
        state: &State,
        ruler: &mut Ruler,
        rankings: &mut [Ranking],
    ) -> Result<()> {
        state
            .segments
            .iter()
            .try_for_each(|segment| self.rank_segment(segment, ruler, rankings))?;
        let head = self.ranges.iter().flat_map(|range| state.head.range(range.clone()));
        let head: Vec<_> = head.map(|(key, fresh)| fresh.point(key)).collect();
        self.rank_points(&head, ruler, rankings, |at| {
            Ok(self.counts(head[at].key, head[at].stamp)?.then_some(false))
        })?;
        let mut pending = Vec::new();
        for key in self.ranges.iter().flat_map(|range| self.reader.pending_keys(range.clone())) {
            if let Some(item) = self.item(&key)?.filter(|item| item.pending)
                && self.matches(&item)?
            {
                pending.push(item);
            }
        }
        self.rank_items(&pending, ruler, rankings)
    }

    fn rank_segment(
        &self,
        segment: &Segment,
        ruler: &mut Ruler,
        rankings: &mut [Ranking],
    ) -> Result<()> {
        let (points, ranges) =
            (&*segment.points, Vec::from_iter(self.ranges.iter().map(|it| segment.within(it))));
        let graph = segment.graph.as_deref().filter(|_| !self.search.exact);
        let effort = self.search.effort.unwrap_or(Search::DEFAULT_EFFORT) as usize;
        let nearest = Nearest { points, graph, ranges: &ranges, k: self.k(), effort };
        // A wider walk meets the same points again, and so may the next query.
        let mut judged = HashMap::new();
        let mut passes = |point| {
            if segment.dead.contains(point) || !self.must_read {
                return Ok(!segment.dead.contains(point)
                    && points.stamp(point).expires_at > self.reader.now);
            }
            if let Some(verdict) = judged.get(&point) {
                return Ok(*verdict);
            }
            let verdict = self.counts(points.key(point), points.stamp(point))?;
            Ok(*judged.entry(point).or_insert(verdict))
        };
        for ranking in rankings {
            self.check_time()?;
            let candidate = |(distance, point)| {
                let key = Bytes::copy_from_slice(points.key(point));
                Candidate { distance, key, stamp: points.stamp(point), pending: false }
            };
            let found = nearest.find(ruler, &ranking.query, &mut passes)?;
            ranking.add(self.k(), found.into_iter().map(candidate));
        }
        Ok(())
    }

    /// Without an index that reaches the view: every item, a page at a time.
    fn rank_stored(&self, ruler: &mut Ruler, rankings: &mut [Ranking]) -> Result<()> {
        for scope in self.scopes.iter() {
            let mut rest =
                Some(Query { filter: self.search.filter.clone(), ..Query::scope(scope.clone()) });
            while let Some(query) = rest {
                self.check_time()?;
                let page = self.reader.page(&query, || self.check_time().is_err())?;
                self.rank_items(&page.items, ruler, rankings)?;
                rest = page.next.map(|token| query.resume(token));
            }
        }
        Ok(())
    }

    /// For items that are known to count, if their vectors fit.
    fn rank_items(
        &self,
        items: &[Item],
        ruler: &mut Ruler,
        rankings: &mut [Ranking],
    ) -> Result<()> {
        let fitting = |item: &Item| -> Option<(Bytes, Arc<Fresh>, bool)> {
            let vector = item.vector.as_ref().filter(|vector| self.index.check(vector).is_ok())?;
            Some((
                keys::item(self.ns, &item.id, &item.key),
                Fresh::new(vector, stamp_of(item)),
                item.pending,
            ))
        };
        let owned: Vec<_> = items.iter().filter_map(fitting).collect();
        let points: Vec<_> = owned.iter().map(|(key, fresh, _)| fresh.point(key)).collect();
        self.rank_points(&points, ruler, rankings, |at| Ok(Some(owned[at].2)))
    }

    /// `judge` says, for a point that counts, whether it is pending.
    fn rank_points(
        &self,
        points: &[Point],
        ruler: &mut Ruler,
        rankings: &mut [Ranking],
        judge: impl Fn(usize) -> Result<Option<bool>>,
    ) -> Result<()> {
        let mut distances = Vec::new();
        for ranking in rankings.iter_mut().filter(|_| !points.is_empty()) {
            self.check_time()?;
            ruler.measure(
                &ranking.query,
                points.iter().map(|point| point.vector),
                &mut distances,
            )?;
            let mut order: Vec<_> = (0..points.len())
                .filter(|at| ranking.could_use(self.k(), distances[*at]))
                .collect();
            order.sort_by(|a, b| distances[*a].total_cmp(&distances[*b]));
            let candidate = |at: usize| {
                let Point { key, stamp, .. } = points[at];
                let candidate = |pending| Candidate {
                    distance: distances[at],
                    key: Bytes::copy_from_slice(key),
                    stamp,
                    pending,
                };
                judge(at).map(|verdict| verdict.map(candidate)).transpose()
            };
            let more: Result<Vec<_>> =
                order.into_iter().filter_map(candidate).take(self.k()).collect();
            ranking.add(self.k(), more?);
        }
        Ok(())
    }

    /// Whether a live point of the index is still what readers see, and passes the filter.
    fn counts(&self, key: &[u8], stamp: Stamp) -> Result<bool> {
        if !self.must_read {
            return Ok(stamp.expires_at > self.reader.now);
        }
        self.check_time()?;
        self.item(key)?.filter(|item| !item.pending).map_or(Ok(false), |item| self.matches(&item))
    }

    fn item(&self, key: &[u8]) -> Result<Option<Item>> {
        let parts = Scoped::parse(key)?;
        self.reader.get(self.ns, &parts.id, &key[parts.record.len()..])
    }

    fn matches(&self, item: &Item) -> Result<bool> {
        let Some(filter) = &self.search.filter else { return Ok(true) };
        if item.large.is_none() {
            return Ok(filter.matches(&item.value));
        }
        let mut whole = item.clone();
        self.reader.load(self.ns, &mut whole).map(|()| filter.matches(&whole.value))
    }

    fn hit(
        &self,
        Candidate { distance, key, stamp, pending }: Candidate,
        content_bytes: &mut usize,
    ) -> Result<Hit> {
        if !self.search.keys_only && *content_bytes > 0 {
            let item = self
                .item(&key)?
                .ok_or_else(|| Error::internal("the index has an item that the store lacks"))?;
            *content_bytes = content_bytes.saturating_sub(item.weight());
            return Ok(Hit { item, distance });
        }
        let parts = Scoped::parse(&key)?;
        let item = Item {
            key: key.slice(parts.record.len()..),
            id: parts.id.into_owned(),
            timestamp: stamp.timestamp,
            version: stamp.version,
            expires_at: Some(stamp.expires_at).filter(|at| *at != Timestamp::MAX),
            pending,
            omitted: true,
            ..Item::default()
        };
        Ok(Hit { item, distance })
    }
}
