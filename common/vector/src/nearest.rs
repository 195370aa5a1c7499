//! Finds the `k` nearest points of one segment that pass a predicate.
//!
//! Points are ranked first and tested afterwards, nearest first, because a test may read the store.
//! If too few results of a graph search pass, it is repeated with a beam widened according to the
//! observed pass rate. Once that would cost more than scanning every point in range, a scan is
//! used. So `k` points are returned whenever `k` pass.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use foreshore_model::Result;

use crate::codes::Code;
use crate::graph::{Graph, Scored, Scorer};
use crate::metric::DistanceComputer;
use crate::points::Points;

/// A graph search costs about as much as scanning this many points for each one in its beam.
const SCANNED_PER_KEPT: usize = 20;
const SCAN_BATCH: u32 = 256;

pub struct Nearest<'a> {
    pub points: &'a Points,
    /// Without it, the answer is exact.
    pub graph: Option<&'a Graph>,
    /// The points to choose from, ascending.
    pub ranges: &'a [Range<u32>],
    pub k: usize,
    /// The beam width (HNSW's `ef`) when every point passes.
    pub effort: usize,
}

trait Predicate: FnMut(u32) -> Result<bool> {}
impl<F: FnMut(u32) -> Result<bool>> Predicate for F {}

impl Nearest<'_> {
    /// Each point with its exact distance, nearest first.
    pub fn find(
        &self,
        computer: &mut DistanceComputer,
        query: &[f32],
        mut passes: impl FnMut(u32) -> Result<bool>,
    ) -> Result<Vec<(f32, u32)>> {
        let metric = computer.metric.clone();
        let mut exact = |points: &[u32], out: &mut Vec<f32>| {
            computer.measure(query, points.iter().map(|point| self.points.vector(*point)), out)
        };
        let answer = |best: Vec<Scored>| {
            best.iter().take(self.k).map(|it| (it.score(), it.point())).collect()
        };
        if let Some(codes) = self.graph.and_then(Graph::codes) {
            let (code, terms) = codes.encode(&metric, query);
            let mut estimate = |points: &[u32], out: &mut Vec<f32>| {
                codes.scores(Code(&code, terms), points, out);
                Ok(())
            };
            // Fetch extra candidates, since codes may misorder them.
            let wanted = (self.k + self.k / 4 + 2).max(self.effort / 4);
            let approximate = self.rank(wanted, &mut estimate, &mut passes)?;
            let mut distances = Vec::new();
            exact(&Vec::from_iter(approximate.iter().map(|it| it.point())), &mut distances)?;
            let pairs = || approximate.iter().zip(&distances);
            let error = pairs()
                .map(|(approximate, exact)| (approximate.score() - metric.score(*exact)).abs())
                .fold(0.0, f32::max);
            let mut best: Vec<_> = pairs()
                .map(|(approximate, exact)| Scored::new(*exact, approximate.point()))
                .collect();
            best.sort_unstable();
            let [first, last] =
                [best.first(), best.last()].map(|it| it.map_or(0.0, |it| metric.score(it.score())));
            // If the codes' error exceeds the spread of these points, they may have hidden better
            // ones.
            if best.len() < wanted || error <= last - first {
                return Ok(answer(best));
            }
        }
        self.rank(self.k, &mut exact, &mut passes).map(answer)
    }

    /// Returns the best `wanted` points that pass, best first, or all that pass if there are fewer.
    fn rank(
        &self,
        wanted: usize,
        score: &mut impl Scorer,
        passes: &mut impl Predicate,
    ) -> Result<Vec<Scored>> {
        let in_range: usize = self.ranges.iter().map(ExactSizeIterator::len).sum();
        // With 32 bits, a high effort over a narrow range could overflow.
        let mut beam_width =
            self.effort.max(wanted).saturating_mul(self.points.count() as usize) / in_range.max(1);
        let is_cheaper_than_scan = |width: usize| width.saturating_mul(SCANNED_PER_KEPT) < in_range;
        let is_in_range = |point| {
            let range = self.ranges.get(self.ranges.partition_point(|range| range.end <= point));
            range.is_some_and(|range| range.contains(&point))
        };
        while let Some(graph) = self.graph.filter(|_| is_cheaper_than_scan(beam_width)) {
            let (mut best, mut failed) = (Vec::with_capacity(wanted), 0);
            for found in graph.beam_search(beam_width, score)? {
                if is_in_range(found.point()) && passes(found.point())? {
                    best.push(found)
                } else {
                    failed += 1
                }
                if best.len() == wanted {
                    break;
                }
            }
            // The last results in a beam are the least reliable, so leave a margin for each that
            // failed.
            if best.len() == wanted && wanted + 2 * failed <= beam_width {
                return Ok(best);
            }
            beam_width =
                (2 * beam_width).max(wanted + 5 * failed * wanted / (2 * best.len().max(1)));
        }
        self.scan(wanted, score, passes)
    }

    fn scan(
        &self,
        wanted: usize,
        score: &mut impl Scorer,
        passes: &mut impl Predicate,
    ) -> Result<Vec<Scored>> {
        let (mut all, mut batch, mut scores) = (Vec::new(), Vec::new(), Vec::new());
        for range in self.ranges {
            for start in range.clone().step_by(SCAN_BATCH as usize) {
                batch.clear();
                batch.extend(start..range.end.min(start + SCAN_BATCH));
                score(&batch, &mut scores)?;
                all.extend(
                    scores
                        .iter()
                        .zip(&batch)
                        .map(|(score, point)| Reverse(Scored::new(*score, *point))),
                );
            }
        }
        let (mut all, mut best) = (BinaryHeap::from(all), Vec::new());
        while best.len() < wanted
            && let Some(Reverse(found)) = all.pop()
        {
            best.extend(passes(found.point())?.then_some(found));
        }
        Ok(best)
    }
}
