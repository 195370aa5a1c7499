//! Links points one at a time, on one thread and in steps, for a browser. `hnsw_rs` does not build
//! there.
//!
//! A point is known by its *turn*: its place in the order of insertion. That order is scrambled, so
//! layers need no random numbers. Every 16th turn is in layer 1, every 256th in layer 2, and so on.
//! The first is in them all, and is where each search starts.

use std::sync::atomic::Ordering::Relaxed;

use foreshore_model::Result;
use foreshore_model::steps::pause;

use super::{BUILDER, Build, Estimates, Layers, slots};
use crate::graph::{DEGREE, NO_LINK, Scored, UPPER_DEGREE};
use crate::metric::DistanceComputer;

/// The turns in `layer` are the multiples of this.
fn stride(layer: usize) -> usize {
    UPPER_DEGREE.pow(layer as u32)
}

struct Linker<'a> {
    build: &'a Build<'a>,
    estimates: Option<&'a Estimates>,
    computer: DistanceComputer,
    distances: Vec<f32>,
    /// The point that has each turn.
    order: Vec<u32>,
    /// For each layer from the bottom up, and each of its turns, the links, nearest first.
    layers: Vec<Vec<Vec<Scored>>>,
    /// For each turn, the number of the last search that has met it.
    met_by: Vec<u32>,
    searches: u32,
}

impl Linker<'_> {
    fn score(&mut self, from: u32, to: u32) -> Result<Scored> {
        let (a, b) = (self.order[from as usize], self.order[to as usize]);
        if let Some(score) = self.estimates.and_then(|estimates| estimates.score(a, b)) {
            return Ok(Scored::new(score, to));
        }
        let Build { points, metric, .. } = self.build;
        let other = [points.vector(b)].into_iter();
        self.computer.measure(points.vector(a), other, &mut self.distances)?;
        let distance = self.distances[0];
        Ok(Scored::new(
            if self.estimates.is_some() { metric.score(distance) } else { distance },
            to,
        ))
    }

    fn links(&mut self, layer: usize, turn: u32) -> &mut Vec<Scored> {
        &mut self.layers[layer][turn as usize / stride(layer)]
    }

    /// The `width` points of `layer` nearest to `turn` that a beam search from `start` finds.
    fn search(
        &mut self,
        turn: u32,
        layer: usize,
        start: Scored,
        width: usize,
    ) -> Result<Vec<Scored>> {
        self.searches += 1;
        self.met_by[start.point() as usize] = self.searches;
        // Each has a flag for whether its links have been followed.
        let (mut best, mut links) = (vec![(start, false)], Vec::new());
        while let Some((nearest, is_followed)) = best.iter_mut().find(|(_, it)| !it) {
            *is_followed = true;
            links.clone_from(self.links(layer, nearest.point()));
            for link in links.iter().map(|link| link.point()) {
                if std::mem::replace(&mut self.met_by[link as usize], self.searches)
                    == self.searches
                {
                    continue;
                }
                let found = self.score(turn, link)?;
                if best.get(width - 1).is_none_or(|(worst, _)| found < *worst) {
                    best.insert(best.partition_point(|(other, _)| *other < found), (found, false));
                    best.truncate(width);
                }
            }
        }
        Ok(best.into_iter().map(|(found, _)| found).collect())
    }

    /// Leaves out each candidate that is as near to a chosen one as to the new point, so that the
    /// links lead in different directions.
    fn choose(&mut self, candidates: Vec<Scored>, degree: usize) -> Result<Vec<Scored>> {
        if candidates.len() <= degree {
            return Ok(candidates);
        }
        let mut chosen = Vec::<Scored>::with_capacity(degree + 1);
        'candidates: for candidate in candidates {
            for other in &chosen {
                if self.score(candidate.point(), other.point())?.score() <= candidate.score() {
                    continue 'candidates;
                }
            }
            chosen.push(candidate);
            if chosen.len() == degree {
                break;
            }
        }
        Ok(chosen)
    }

    fn insert(&mut self, turn: u32) -> Result<()> {
        let mut start = self.score(turn, 0)?;
        for layer in (0..self.layers.len()).rev() {
            let is_member = (turn as usize).is_multiple_of(stride(layer));
            let width = if is_member { self.build.beam_width() } else { 1 };
            let found = self.search(turn, layer, start, width)?;
            start = found[0];
            if !is_member {
                continue;
            }
            let degree = if layer == 0 { DEGREE } else { UPPER_DEGREE };
            let chosen = self.choose(found, degree)?;
            for neighbour in &chosen {
                let back = Scored::new(neighbour.score(), turn);
                let theirs = self.links(layer, neighbour.point());
                theirs.insert(theirs.partition_point(|link| *link < back), back);
                theirs.truncate(degree);
            }
            *self.links(layer, turn) = chosen;
        }
        Ok(())
    }
}

pub(super) async fn link(build: &Build<'_>, estimates: Option<&Estimates>) -> Result<Layers> {
    let count = build.points.count() as usize;
    let layers = (0..).take_while(|layer| *layer == 0 || stride(*layer) < count);
    let mut linker = Linker {
        build,
        estimates,
        computer: DistanceComputer::new(build.metric, BUILDER)?,
        distances: Vec::new(),
        order: (0..count as u32).map(|turn| build.point_at(turn)).collect(),
        layers: layers.map(|layer| vec![Vec::new(); count.div_ceil(stride(layer))]).collect(),
        met_by: vec![0; count],
        searches: 0,
    };
    for turn in 1..count as u32 {
        build.check_cancelled()?;
        linker.insert(turn)?;
        build.progress.linked.fetch_add(1, Relaxed);
        pause().await;
    }
    let Linker { order, layers, .. } = linker;
    let point = |link: &Scored| order[link.point() as usize];
    let mut bottom = vec![[NO_LINK; DEGREE]; count];
    for (own, links) in order.iter().zip(&layers[0]) {
        bottom[*own as usize] = slots(links.iter().map(point));
    }
    let members = |layer: usize| {
        let links = layers[layer].iter().map(|links| slots(links.iter().map(point)));
        order.iter().copied().step_by(stride(layer)).zip(links).collect()
    };
    Ok(Layers { bottom, upper: (1..layers.len()).map(members).collect() })
}
