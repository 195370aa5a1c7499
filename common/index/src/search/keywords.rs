//! The keyword half of a search, and its fusion with the vector half.
//!
//! The statistics of BM25 are those of the items in the search's scopes, which lie within the
//! caller's grant. A filter decides which items are returned, and changes no score. The index has no
//! statistics for the rows of a grant's filter, so such a search analyses the caller's items instead.
//!
//! A BM25 score and a distance cannot be compared, so a hybrid search uses only their ranks. An item
//! scores `1 / (60 + rank)` for each of the two rankings that it is in (reciprocal rank fusion).

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::commit::Effect;
use foreshore_model::{Error, Hit, Index, Item, Result, TextIndex, sort_by};
use foreshore_state::{Snapshot, keys};
use foreshore_text::{Corpus, Document, Match, Part, Visitor};

use super::{Candidate, SearchRun};
use crate::indexes::PublishedIndexes;
use crate::state::State;
use crate::text::{DocumentCache, Extractor};

/// The larger this is, the less the first few ranks count for against those below them.
const FUSION_OFFSET: f64 = 60.0;

/// The key of an item that a pending write shows, and its document if there was room to keep that.
type PendingItem = (Bytes, Option<Arc<Document>>);

/// The items that one keyword search covers.
struct Searched<'a, S> {
    run: &'a SearchRun<'a, S>,
    extractor: &'a Extractor,
    /// The index at the view's position. Without it, every item is read from the store.
    state: Option<&'a State>,
    /// Empty if there is no `state`.
    pending: Vec<PendingItem>,
    /// If a field index has found them, the sorted keys of all items that may pass the filter.
    candidates: Option<&'a [Bytes]>,
}

impl<S: Snapshot> SearchRun<'_, S> {
    /// The best matches of the search's text, and the field index that served its filter.
    pub(super) fn rank_text(
        &self,
        index: &TextIndex,
        published: &PublishedIndexes,
    ) -> Result<(Vec<Match>, Option<String>)> {
        let current = published.find(self.ns, &Index::Text(index.clone()));
        let mut unpublished = None;
        let extractor: &Extractor = match current.and_then(|state| state.spec.text()) {
            Some(extractor) => extractor,
            None => unpublished.insert(Extractor::new(index)?),
        };
        let text = self.search.text.as_deref().unwrap_or_default();
        let query = foreshore_text::Query::parse(&extractor.analyzer, text);

        let usable = current.filter(|_| self.restriction.is_none());
        let mut state = usable.map_or(Ok(None), |state| state.at(self.view, self.deadline))?;
        let mut pending = Vec::new();
        if let Some(state) = state.as_mut().filter(|_| self.has_pending_writes) {
            pending = self.overlay_pending(Arc::make_mut(state), extractor)?;
        } else if self.view.pending.is_empty() {
            *extractor.pending.lock() = Arc::default();
        }
        let state = state.as_deref();
        let segments = state.map_or(&[][..], |state| &state.segments[..]);
        let hidden = Vec::from_iter(segments.iter().map(|it| it.hidden_at(self.reader.now)));
        let parts: Vec<_> = (segments.iter().zip(&hidden))
            .map(|(segment, hidden)| Part {
                segment: segment.text(),
                ranges: self.ranges.iter().map(|range| segment.within(range)).collect(),
                deleted: hidden.as_ref().map_or(&[][..], |bitmap| &bitmap.0[..]),
            })
            .collect();
        let (keys, field_index) = self.candidates(current)?.unzip();
        let searched =
            Searched { run: self, extractor, state, pending, candidates: keys.as_deref() };
        Ok((foreshore_text::search(&searched, &parts, &query, self.depth())?, field_index))
    }

    /// Removes the committed items that an edge's pending writes replace or delete, and returns the
    /// items that those writes show.
    fn overlay_pending(
        &self,
        state: &mut State,
        extractor: &Extractor,
    ) -> Result<Vec<PendingItem>> {
        for effect in self.view.pending.entries_after(0).flat_map(|(_, effects)| effects.iter()) {
            if let Effect::RangeDeleted { key, end, timestamp } = effect {
                state.delete_range(key.clone()..end.clone(), *timestamp);
            }
        }
        let earlier = extractor.pending.lock().clone();
        let (mut cache, mut shown) = (DocumentCache::default(), Vec::new());
        for key in self.pending_keys() {
            self.check_time()?;
            let item = self.item(&key)?;
            if item.as_ref().is_none_or(|item| item.pending) {
                state.delete(&key);
            }
            if let Some(item) = item.filter(|item| item.pending) {
                let json = item.large.is_none().then_some(&item.value[..]);
                shown.push((key, json.and_then(|json| cache.add(&earlier, extractor, json))));
            }
        }
        *extractor.pending.lock() = Arc::new(cache);
        Ok(shown)
    }

    /// The hits of a keyword search or, with the `nearest` items, of a hybrid one.
    pub(super) fn scored_hits(
        &self,
        matches: Vec<Match>,
        nearest: Option<Vec<Candidate>>,
        content_bytes: &mut usize,
    ) -> Result<Vec<Hit>> {
        let ranked = match nearest {
            Some(nearest) => fuse(matches, nearest),
            None => {
                matches.into_iter().map(|it| (it.key.into(), it.score, Hit::UNMEASURED)).collect()
            }
        };
        let hit = |(key, score, distance): Ranked| -> Result<Hit> {
            let item = self.item(&key)?;
            let mut item =
                item.ok_or_else(|| Error::internal("the index has an item that the store lacks"))?;
            if self.search.keys_only || *content_bytes == 0 {
                item = item.without_content();
            }
            *content_bytes = content_bytes.saturating_sub(item.weight());
            Ok(Hit { item, distance, score: Some(score) })
        };
        ranked.into_iter().take(self.search.k as usize).map(hit).collect()
    }
}

/// An item's key, score and distance.
type Ranked = (Bytes, f32, f32);

/// Best first. Equal scores are in key order.
fn fuse(matches: Vec<Match>, nearest: Vec<Candidate>) -> Vec<Ranked> {
    let shares = || (1u32..).map(|rank| 1.0 / (FUSION_OFFSET + f64::from(rank)));
    let mut fused = BTreeMap::<Bytes, (f64, f32)>::new();
    for (Candidate { key, distance, .. }, share) in nearest.into_iter().zip(shares()) {
        fused.insert(key, (share, distance));
    }
    for (Match { key, .. }, share) in matches.into_iter().zip(shares()) {
        fused.entry(key.into()).or_insert((0.0, Hit::UNMEASURED)).0 += share;
    }
    let scored = fused.into_iter().map(|(key, (score, distance))| (key, score as f32, distance));
    let mut ranked = Vec::from_iter(scored);
    sort_by(&mut ranked, |a, b| b.1.total_cmp(&a.1));
    ranked
}

impl<S: Snapshot> Searched<'_, S> {
    fn visit_item(&self, item: Item, visit: Visitor<'_>) -> Result<()> {
        let SearchRun { reader, ns, .. } = self.run;
        self.run.check_time()?;
        let key = keys::item(ns, &item.id, &item.key);
        self.extractor.document(reader, ns, item)?.map_or(Ok(()), |document| visit(&key, &document))
    }

    fn visit_stored(&self, visit: Visitor<'_>) -> Result<()> {
        self.run.for_each_page(None, &mut |items| {
            items.into_iter().try_for_each(|item| self.visit_item(item, &mut *visit))
        })
    }
}

impl<S: Snapshot> Corpus for Searched<'_, S> {
    fn for_each_loose(&self, visit: Visitor<'_>) -> Result<()> {
        let Some(state) = self.state else { return self.visit_stored(visit) };
        for (key, point) in self.run.ranges.iter().flat_map(|it| state.head.range(it.clone())) {
            if let Some(document) = &point.document
                && point.meta.expires_at > self.run.reader.now
            {
                self.run.check_time()?;
                visit(key, document)?;
            }
        }
        for (key, document) in &self.pending {
            match document {
                Some(document) if document.length() == 0 => {}
                Some(document) => {
                    self.run.check_time()?;
                    visit(key, document)?;
                }
                None => {
                    if let Some(item) = self.run.item(key)? {
                        self.visit_item(item, &mut *visit)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn key(&self, part: usize, document: u32) -> Option<&[u8]> {
        self.state.map(|state| state.segments[part].points.key(document))
    }

    fn accepts(&self, key: &[u8]) -> Result<bool> {
        if self.run.search.filter.is_none() {
            return Ok(true);
        }
        if self.candidates.is_some_and(|keys| keys.binary_search_by(|it| it[..].cmp(key)).is_err())
        {
            return Ok(false);
        }
        self.run.check_time()?;
        self.run.item(key)?.map_or(Ok(false), |item| self.run.matches(&item))
    }

    fn check_time(&self) -> Result<()> {
        self.run.check_time()
    }
}
