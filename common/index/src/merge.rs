//! The merge policy: which segments to combine, and how the result replaces them.
//!
//! A search pays about the same for each graph, whatever its size, and each merge builds a graph
//! from scratch. So a merge also takes the existing graphs that are not much larger than its other
//! inputs, as in a size-tiered LSM tree. That keeps the number of graphs logarithmic in the number
//! of points.
//!
//! A text segment is complete once it is written. Those are merged a few at a time, when that many
//! are of about the same size.

use std::sync::Arc;

use crate::state::{Segment, State};

/// Fewer points than this are quick to scan, and get no graph.
pub(super) const MIN_GRAPH_POINTS: u32 = 256;
/// A build holds about 2 KB a point, and its codes, so this bounds its memory.
const MAX_POINTS: u32 = 250_000;
/// A browser holds a merge's sources and its result in memory.
const MAX_COMPONENTS: u32 = if cfg!(target_arch = "wasm32") { 1 << 24 } else { 1 << 28 };

/// How many text segments are merged at once, and the ratio between the sizes of two tiers.
const FAN_IN: usize = 4;
/// Text segments below this size are all in one tier.
const MIN_TIER_BYTES: usize = 64 << 10;
/// Larger text segments are left as they are, which bounds the memory of a merge.
const MAX_MERGED_BYTES: usize = 32 << 20;
/// A merge of text up to this size is made as part of a flush.
const QUICK_MERGE_BYTES: usize = 16 << 20;
/// What a merge holds in memory for each document, which counts towards a segment's size.
const DOCUMENT_BYTES: usize = 128;

/// The points that wait for a graph, or for posting lists.
pub(super) fn unbuilt(state: &State) -> u64 {
    let flat = state.segments.iter().filter(|it| it.is_flat()).map(|it| u64::from(it.live));
    [state.head.len() as u64, flat.sum()]
        .into_iter()
        .filter(|count| *count >= MIN_GRAPH_POINTS.into())
        .sum()
}

fn is_stale(segment: &Segment) -> bool {
    segment.must_rewrite || 4 * segment.live < 3 * segment.points.count()
}

/// The segments to merge next. Empty if no merge is needed.
pub(super) fn next_merge(state: &State) -> Vec<&Segment> {
    if state.spec.text().is_some() {
        return next_text_merge(state.segments.iter().collect());
    }
    let (due, mut healthy): (Vec<_>, Vec<_>) =
        state.segments.iter().partition(|it| it.graph.is_none() || is_stale(it));
    if due.iter().map(|it| u64::from(it.live)).sum::<u64>() < MIN_GRAPH_POINTS.into()
        && !due.iter().any(|it| is_stale(it))
    {
        return Vec::new();
    }
    foreshore_model::sort_by(&mut healthy, |a, b| a.live.cmp(&b.live));
    let (max, mut total) = (MAX_POINTS.min(MAX_COMPONENTS / state.spec.dim().max(1) as u32), 0);
    let candidates =
        due.into_iter().map(|it| (it, true)).chain(healthy.into_iter().map(|it| (it, false)));
    let take = |(segment, is_due): &(&Segment, bool)| {
        let is_taken =
            (*is_due || segment.live <= 2 * total) && (total == 0 || total + segment.live <= max);
        total += if is_taken { segment.live } else { 0 };
        is_taken
    };
    candidates.filter(take).map(|(segment, _)| segment).collect()
}

fn text_size(segment: &Segment) -> usize {
    segment.postings_bytes() + DOCUMENT_BYTES * segment.points.count() as usize
}

fn next_text_merge(mut segments: Vec<&Segment>) -> Vec<&Segment> {
    foreshore_model::sort_by(&mut segments, |a, b| text_size(a).cmp(&text_size(b)));
    let tier = |segment: &Segment| text_size(segment).max(MIN_TIER_BYTES).ilog(FAN_IN);
    let mergeable = segments.partition_point(|it| text_size(it) <= MAX_MERGED_BYTES);
    match segments[..mergeable].windows(FAN_IN).find(|it| tier(it[0]) == tier(it[FAN_IN - 1])) {
        Some(group) => group.to_vec(),
        None => segments.iter().copied().find(|it| is_stale(it)).into_iter().collect(),
    }
}

/// The next merge among these text segments, if it is small. Making those at once keeps the segments
/// few, however long the node's builder is busy with something else.
pub(super) fn quick_text_merge(segments: Vec<&Segment>) -> Option<Vec<Segment>> {
    let sources = next_text_merge(segments);
    let size: usize = sources.iter().copied().map(text_size).sum();
    (1..=QUICK_MERGE_BYTES).contains(&size).then(|| sources.into_iter().cloned().collect())
}

/// The index of a source segment, and a point in it.
pub(super) type Origin = (usize, u32);

/// Replaces the sources with `new`, and deletes from it the points deleted during the merge.
pub(super) fn install(
    state: &mut State,
    sources: &[Segment],
    mut new: Segment,
    origins: &[Origin],
) {
    // After a failure the state is reloaded, so the sources may be gone or have fewer deletions.
    let since =
        |then: &Segment| state.segments.iter().find(|now| Arc::ptr_eq(&now.points, &then.points));
    let Some(now) = sources.iter().map(since).collect::<Option<Vec<_>>>() else { return };
    for (point, (source, origin)) in (0..).zip(origins) {
        if now[*source].deleted.contains(*origin) {
            new.delete(point);
            new.must_rewrite |= now[*source].must_rewrite;
        }
    }
    state.segments.retain(|it| sources.iter().all(|source| source.number != it.number));
    // In front, which leaves the newest flat segments at the end.
    if new.live > 0 {
        state.segments.insert(0, new);
    }
}
