//! The merge policy: which segments to combine, and how the result replaces them.
//!
//! A search pays about the same for each graph, whatever its size, and each merge builds a graph
//! from scratch. So a merge also takes the existing graphs that are not much larger than its other
//! inputs, as in a size-tiered LSM tree. That keeps the number of graphs logarithmic in the number
//! of points.

use std::sync::Arc;

use crate::state::{Segment, State};

/// Fewer points than this are quick to scan, and get no graph.
pub(super) const MIN_GRAPH_POINTS: u32 = 256;
/// A build holds about 2 KB a point, and its codes, so this bounds its memory.
const MAX_POINTS: u32 = 250_000;
const MAX_COMPONENTS: u32 = 1 << 28;

/// The points that wait for a graph.
pub(super) fn unbuilt(state: &State) -> u64 {
    let flat = state.segments.iter().filter(|it| it.graph.is_none()).map(|it| u64::from(it.live));
    [state.head.len() as u64, flat.sum()]
        .into_iter()
        .filter(|count| *count >= MIN_GRAPH_POINTS.into())
        .sum()
}

/// The segments to merge next. Empty if no merge is needed.
pub(super) fn next_merge(state: &State) -> Vec<&Segment> {
    let is_stale = |it: &Segment| it.must_rewrite || 4 * it.live < 3 * it.points.count();
    let (due, mut healthy): (Vec<_>, Vec<_>) =
        state.segments.iter().partition(|it| it.graph.is_none() || is_stale(it));
    if due.iter().map(|it| u64::from(it.live)).sum::<u64>() < MIN_GRAPH_POINTS.into()
        && !due.iter().any(|it| is_stale(it))
    {
        return Vec::new();
    }
    foreshore_model::sort_by(&mut healthy, |a, b| a.live.cmp(&b.live));
    let (max, mut total) = (MAX_POINTS.min(MAX_COMPONENTS / state.spec.index.dim), 0);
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
