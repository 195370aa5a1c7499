//! Merging segments and giving them graphs.
//!
//! Every graph costs a search almost as much as any other, and every merge builds one anew. So a
//! new graph takes in those that are not much larger, which keeps their number logarithmic.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foreshore_model::Result;
use foreshore_state::Snapshot;
use foreshore_vector::{Build, Metric, Points};

use super::state::{Segment, State};
use super::{Indexes, Worker};

/// Fewer points than this are scanned in a moment.
pub(super) const LEAST_FOR_A_GRAPH: u32 = 256;
/// A build holds about 2 KB a point, and its codes, so this bounds its memory.
const MOST_POINTS: u32 = 250_000;
const MOST_COMPONENTS: u32 = 1 << 28;

/// The points that wait for a graph.
pub(super) fn unbuilt(state: &State) -> u64 {
    let flat = state.segments.iter().filter(|it| it.graph.is_none()).map(|it| u64::from(it.live));
    [state.head.len() as u64, flat.sum()]
        .into_iter()
        .filter(|count| *count >= LEAST_FOR_A_GRAPH.into())
        .sum()
}

/// The segments to merge next. None, if all is as it should be.
pub(super) fn choose(state: &State) -> Vec<&Segment> {
    let is_stale = |it: &Segment| it.must_shed || 4 * it.live < 3 * it.points.count();
    let (due, mut sound): (Vec<_>, Vec<_>) =
        state.segments.iter().partition(|it| it.graph.is_none() || is_stale(it));
    if due.iter().map(|it| u64::from(it.live)).sum::<u64>() < LEAST_FOR_A_GRAPH.into()
        && !due.iter().any(|it| is_stale(it))
    {
        return Vec::new();
    }
    sound.sort_by_key(|it| it.live);
    let (most, mut total) = (MOST_POINTS.min(MOST_COMPONENTS / state.spec.index.dim), 0);
    let offers =
        due.into_iter().map(|it| (it, true)).chain(sound.into_iter().map(|it| (it, false)));
    let take = |(segment, is_due): &(&Segment, bool)| {
        let is_taken =
            (*is_due || segment.live <= 2 * total) && (total == 0 || total + segment.live <= most);
        total += if is_taken { segment.live } else { 0 };
        is_taken
    };
    offers.filter(take).map(|(segment, _)| segment).collect()
}

impl Worker {
    /// Makes one merge. Blocks, for minutes if it is large, and searches and writes go on meanwhile.
    pub fn build<S: Snapshot>(&self, indexes: &Indexes<S>, threads: usize) -> Result<()> {
        let (number, sources, metric, room) = {
            let mut desk = self.desk.lock();
            let Some(state) = &desk.state else { return Ok(()) };
            let (sources, metric): (Vec<_>, _) =
                (choose(state).into_iter().cloned().collect(), state.metric.clone());
            // Codes and links come to less than the points.
            let room = 2 * state.bytes_of(sources.iter().map(|it| it.live as usize).sum());
            desk.last_number += 1;
            desk.building = Some((desk.last_number, sources.iter().map(|it| it.number).collect()));
            (desk.last_number, sources, metric, room)
        };
        let built = self
            .folder
            .check_room(room)
            .and_then(|()| self.merge(number, &sources, &metric, threads));
        let mut desk = self.desk.lock();
        desk.building = None;
        self.progress.linked.store(0, Relaxed);
        let Some(mut state) = desk.state.take() else { return built.map(drop) };
        let outcome =
            built.map(|(segment, origins)| install(&mut state, &sources, segment, &origins));
        let outcome = outcome.and(self.save(&mut desk, &state));
        self.news.lock().build_failure = outcome.clone().err();
        self.publish(Some(&state));
        desk.state = Some(state);
        indexes.restock();
        outcome
    }

    /// The new segment, and for each of its points, the source and the point that it came from.
    fn merge(
        &self,
        number: u64,
        sources: &[Segment],
        metric: &Metric,
        threads: usize,
    ) -> Result<(Segment, Vec<Origin>)> {
        let living = |(source, it): (usize, &Segment)| {
            it.living().map(|point| (source, point)).collect::<Vec<_>>()
        };
        let mut origins: Vec<_> = sources.iter().enumerate().flat_map(living).collect();
        origins.sort_by_key(|&(source, point)| sources[source].points.key(point));
        let merged = origins.iter().map(|&(source, point)| sources[source].points.point(point));
        let index = &self.spec.index;
        let mut segment = Segment::new(
            number,
            Points::write(&self.folder.points(number), index.dim as usize, merged)?,
        );
        if segment.live >= LEAST_FOR_A_GRAPH {
            let (points, progress) = (&*segment.points, &self.progress);
            let build = Build { points, metric, quantise: index.quantise, threads, progress };
            segment.graph = Some(Arc::new(build.run(&self.folder.graph(number))?));
        }
        Ok((segment, origins))
    }
}

type Origin = (usize, u32);

/// Puts `new` in the place of its sources, less the points that have died since it was begun.
fn install(state: &mut State, sources: &[Segment], mut new: Segment, origins: &[Origin]) {
    // After a failure the state is loaded afresh, and the sources may be gone or more alive.
    let since =
        |then: &Segment| state.segments.iter().find(|now| Arc::ptr_eq(&now.points, &then.points));
    let Some(now) = sources.iter().map(since).collect::<Option<Vec<_>>>() else { return };
    for (point, (source, origin)) in (0..).zip(origins) {
        if now[*source].dead.contains(*origin) {
            new.kill(point);
            new.must_shed |= now[*source].must_shed;
        }
    }
    state.segments.retain(|it| sources.iter().all(|source| source.number != it.number));
    // In front, which leaves the newest flat segments at the end.
    if new.live > 0 {
        state.segments.insert(0, new);
    }
}
