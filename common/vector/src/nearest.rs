//! The nearest points of one file that a caller will have.
//!
//! Points are ranked first and judged afterwards, nearest first, since judging one can cost a read
//! of the store. If too few of a walk's points pass, it is made again wider, by what that showed of
//! how many do. Once a walk would cost more than ranking every point in range, that is done instead,
//! so `k` are found whenever `k` pass.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use foreshore_model::Result;

use crate::codes::Code;
use crate::graph::{Scored, Scorer};
use crate::{Graph, Points, Ruler};

/// A walk costs about what scanning this many points does, for each that it keeps.
const SCANNED_PER_KEPT: usize = 20;
const SCAN_BATCH: u32 = 256;

pub struct Nearest<'a> {
    pub points: &'a Points,
    /// Without it, the answer is exact.
    pub graph: Option<&'a Graph>,
    /// The points to choose from, ascending.
    pub ranges: &'a [Range<u32>],
    pub k: usize,
    /// How many points a walk keeps, if all of them pass.
    pub effort: usize,
}

trait Judge: FnMut(u32) -> Result<bool> {}
impl<F: FnMut(u32) -> Result<bool>> Judge for F {}

impl Nearest<'_> {
    /// Each point with its exact distance, nearest first.
    pub fn find(
        &self,
        ruler: &mut Ruler,
        query: &[f32],
        mut passes: impl FnMut(u32) -> Result<bool>,
    ) -> Result<Vec<(f32, u32)>> {
        let metric = ruler.metric.clone();
        let mut exact = |points: &[u32], out: &mut Vec<f32>| {
            ruler.measure(query, points.iter().map(|point| self.points.vector(*point)), out)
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
            // Some to spare, for those that the codes have put in the wrong order.
            let wanted = (self.k + self.k / 4 + 2).max(self.effort / 4);
            let rough = self.rank(wanted, &mut estimate, &mut passes)?;
            let mut distances = Vec::new();
            exact(&Vec::from_iter(rough.iter().map(|it| it.point())), &mut distances)?;
            let pairs = || rough.iter().zip(&distances);
            let error = pairs()
                .map(|(rough, exact)| (rough.score() - metric.score(*exact)).abs())
                .fold(0.0, f32::max);
            let mut best: Vec<_> =
                pairs().map(|(rough, exact)| Scored::new(*exact, rough.point())).collect();
            best.sort_unstable();
            let [first, last] =
                [best.first(), best.last()].map(|it| it.map_or(0.0, |it| metric.score(it.score())));
            // Codes that are out by more than these points differ may have hidden better ones.
            if best.len() < wanted || error <= last - first {
                return Ok(answer(best));
            }
        }
        self.rank(self.k, &mut exact, &mut passes).map(answer)
    }

    /// The best that pass, best first: `wanted` of them, unless fewer than that pass in all.
    fn rank(
        &self,
        wanted: usize,
        score: &mut impl Scorer,
        passes: &mut impl Judge,
    ) -> Result<Vec<Scored>> {
        let in_range: usize = self.ranges.iter().map(ExactSizeIterator::len).sum();
        let mut breadth = self.effort.max(wanted) * self.points.count() as usize / in_range.max(1);
        let is_in_range = |point| {
            let range = self.ranges.get(self.ranges.partition_point(|range| range.end <= point));
            range.is_some_and(|range| range.contains(&point))
        };
        while let Some(graph) = self.graph.filter(|_| breadth * SCANNED_PER_KEPT < in_range) {
            let (mut best, mut failed) = (Vec::with_capacity(wanted), 0);
            for found in graph.walk(breadth, score)? {
                if is_in_range(found.point()) && passes(found.point())? {
                    best.push(found)
                } else {
                    failed += 1
                }
                if best.len() == wanted {
                    break;
                }
            }
            // The far end of a walk is not to be trusted, so those that failed count double.
            if best.len() == wanted && wanted + 2 * failed <= breadth {
                return Ok(best);
            }
            breadth = (2 * breadth).max(wanted + 5 * failed * wanted / (2 * best.len().max(1)));
        }
        self.scan(wanted, score, passes)
    }

    fn scan(
        &self,
        wanted: usize,
        score: &mut impl Scorer,
        passes: &mut impl Judge,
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
