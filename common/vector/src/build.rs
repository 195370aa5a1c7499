//! Builds an HNSW graph with `hnsw_rs`, and writes it as flat arrays.
//!
//! The library is given each point's number in place of its vector, so it holds no second copy of
//! the vectors, and distances can be computed from codes.
//!
//! HNSW prunes links as it inserts, which can leave a point with no incoming link, where no search
//! would find it. A last step adds links until every point is reachable from the entry point.

use std::cell::RefCell;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use foreshore_model::{Error, Result, sort_by};
use hnsw_rs::prelude::{Distance, Hnsw};
use parking_lot::Mutex;

use crate::codes::Codes;
use crate::graph::{DEGREE, Graph, Layer, NO_LINK, UPPER_DEGREE, linked};
use crate::metric::{DistanceComputer, Metric, sortable};
use crate::points::{Bitmap, Points};

/// The beam width during insertion (HNSW's `efConstruction`) grows with the dimension.
const BEAM_WIDTH_PER_DIMENSION: usize = 4;
const MIN_BEAM_WIDTH: usize = 48;
const MAX_BEAM_WIDTH: usize = 112;
/// The caller's name that a custom metric is given during a build. No member can have it.
const BUILDER: &str = "$index";
const MAX_LAYERS: usize = 16;
/// A prime larger than any point count. Stepping by it visits every point in a scrambled order. Key
/// order is often spatial order too, and inserting in that order makes a poor graph.
const SHUFFLE: u64 = 2_654_435_761;

/// How far a build has come, and a way to stop it.
#[derive(Debug, Default)]
pub struct Progress {
    pub linked: AtomicU32,
    pub cancelled: AtomicBool,
}

pub struct Build<'a> {
    /// Must not be empty.
    pub points: &'a Points,
    pub metric: &'a Metric,
    pub quantise: bool,
    pub threads: usize,
    pub progress: &'a Progress,
}

thread_local! {
    static COMPUTER: RefCell<Option<(DistanceComputer, Vec<f32>)>> = const { RefCell::new(None) };
}

/// The distance function that `hnsw_rs` calls.
struct Space<'a> {
    build: &'a Build<'a>,
    codes: Option<(Codes<'static>, Bitmap)>,
    /// The library's distance function cannot fail, so an error is kept here until the insert ends.
    failure: Mutex<Option<Error>>,
}

impl Space<'_> {
    fn exact(&self, a: u32, b: u32) -> f32 {
        let Build { points, metric, .. } = self.build;
        COMPUTER.with_borrow_mut(|own| {
            // It is removed after its first error.
            let Some((computer, out)) = own else { return 0.0 };
            match computer.measure(points.vector(a), [points.vector(b)].into_iter(), out) {
                Ok(()) if self.codes.is_some() => metric.score(out[0]),
                Ok(()) => out[0],
                Err(error) => {
                    self.failure.lock().get_or_insert(error);
                    *own = None;
                    0.0
                }
            }
        })
    }

    fn insert_all(
        &self,
        hnsw: &Hnsw<u32, &Self>,
        mut next: impl FnMut() -> Option<u32>,
    ) -> Result<()> {
        COMPUTER.set(Some((DistanceComputer::new(self.build.metric, BUILDER)?, Vec::new())));
        while self.failure.lock().is_none()
            && !self.build.progress.cancelled.load(Relaxed)
            && let Some(step) = next()
        {
            let point = (u64::from(step) * SHUFFLE % u64::from(self.build.points.count())) as u32;
            hnsw.insert_slice((&[point], point as usize));
            self.build.progress.linked.fetch_add(1, Relaxed);
        }
        COMPUTER.set(None);
        Ok(())
    }
}

impl Distance<u32> for &Space<'_> {
    fn eval(&self, a: &[u32], b: &[u32]) -> f32 {
        let (a, b) = (a[0], b[0]);
        let score = match &self.codes {
            Some((codes, coarse)) if !coarse.contains(a) && !coarse.contains(b) => {
                codes.get(a).score(codes.get(b))
            }
            _ => self.exact(a, b),
        };
        // The library only compares distances, and panics on one that is negative.
        f32::from_bits(sortable(score) >> 2)
    }
}

impl Build<'_> {
    /// Blocks until the graph is written to `path`.
    pub fn run(&self, path: &Path) -> Result<Graph> {
        let codes = self.quantise.then(|| Codes::of(self.points, self.metric)).flatten();
        let space = Space { build: self, codes, failure: Mutex::new(None) };
        let count = self.points.count();
        let beam_width =
            (BEAM_WIDTH_PER_DIMENSION * self.points.dim()).clamp(MIN_BEAM_WIDTH, MAX_BEAM_WIDTH);
        let hnsw = Hnsw::new(UPPER_DEGREE, count as usize, MAX_LAYERS, beam_width, &space);
        // The first points go in on one thread. Threads that each saw an empty graph would build
        // disconnected ones.
        let (serial, steps) = (count.min(64), AtomicU32::new(count.min(64)));
        let mut first = 0..serial;
        space.insert_all(&hnsw, || first.next())?;
        std::thread::scope(|scope| {
            let next = || Some(steps.fetch_add(1, Relaxed)).filter(|step| *step < count);
            let (space, hnsw) = (&space, &hnsw);
            let others: Vec<_> = (1..self.threads)
                .map(|_| scope.spawn(move || space.insert_all(hnsw, next)))
                .collect();
            let own = space.insert_all(hnsw, next);
            let failed = |_| Err(Error::internal("building a graph failed on a bug"));
            others
                .into_iter()
                .map(|other| other.join().unwrap_or_else(failed))
                .fold(own, Result::and)
        })?;
        if let Some(failure) = space.failure.lock().take() {
            return Err(failure);
        }
        if self.progress.cancelled.load(Relaxed) {
            return Err(Error::unavailable("the build was stopped"));
        }
        let (mut bottom, upper) = flatten_layers(&hnsw, count);
        drop(hnsw);
        let entry = upper.first().map_or(0, |top| top.members[0]);
        link_unreachable(&mut bottom, entry);
        Graph::write(path, space.codes.as_ref().map(|(codes, _)| codes), entry, &bottom, &upper)
    }
}

fn slots<const N: usize>(links: impl Iterator<Item = u32>) -> [u32; N] {
    let mut slots = [NO_LINK; N];
    slots.iter_mut().zip(links).for_each(|(slot, link)| *slot = link);
    slots
}

/// Copies the library's links into the bottom layer and the upper layers, highest first.
fn flatten_layers(hnsw: &Hnsw<u32, &Space>, count: u32) -> (Vec<[u32; DEGREE]>, Vec<Layer>) {
    let mut bottom = vec![[NO_LINK; DEGREE]; count as usize];
    let mut upper: Vec<Vec<(u32, [u32; UPPER_DEGREE])>> = vec![Vec::new(); MAX_LAYERS];
    for level in 0..MAX_LAYERS {
        for point in hnsw.get_point_indexation().get_layer_iterator(level) {
            let (own, neighbours) = (point.get_origin_id() as u32, point.get_neighborhood_id());
            let links = |layer: usize| {
                let members =
                    neighbours[layer].iter().filter(move |it| usize::from(it.p_id.0) >= layer);
                members.map(|it| it.d_id as u32).filter(|link| *link != own)
            };
            bottom[own as usize] = slots(links(0));
            (1..=level).for_each(|layer| upper[layer].push((own, slots(links(layer)))));
        }
    }
    let sorted = |mut layer: Vec<_>| {
        sort_by(&mut layer, Ord::cmp);
        let (members, links) = layer.into_iter().unzip();
        Layer { members, links }
    };
    (bottom, upper.into_iter().rev().filter(|layer| !layer.is_empty()).map(sorted).collect())
}

type Links = [[u32; DEGREE]];

/// A tree of links from the entry to every point reached so far. Its links are never replaced.
struct SpanningTree {
    reached: Bitmap,
    parents: Vec<u32>,
    /// The point added last. It has no children, so one of its slots can be reused.
    newest: u32,
}

impl SpanningTree {
    fn grow(&mut self, links: &Links, parent: u32, from: u32) {
        let mut open = vec![(parent, from)];
        while let Some((parent, point)) = open.pop() {
            if self.reached.insert(point) {
                (self.parents[point as usize], self.newest) = (parent, point);
                open.extend(linked(&links[point as usize]).map(|link| (point, link)));
            }
        }
    }

    /// An empty slot of `source`, or else its farthest link that the tree can do without.
    fn spare_slot(&self, links: &Links, source: u32) -> Option<usize> {
        let slots = &links[source as usize];
        let empty = slots.iter().position(|link| *link == NO_LINK);
        empty.or_else(|| slots.iter().rposition(|link| self.parents[*link as usize] != source))
    }
}

/// Gives each unreachable point a link from its nearest reachable neighbour.
pub(crate) fn link_unreachable(links: &mut Links, entry: u32) {
    let count = links.len() as u32;
    let mut tree = SpanningTree {
        reached: Bitmap::new(count),
        parents: vec![NO_LINK; links.len()],
        newest: entry,
    };
    tree.grow(links, NO_LINK, entry);
    // The second round handles components with no reachable neighbour, linking them from anywhere.
    for anywhere in [false, true] {
        for point in 0..count {
            if tree.reached.contains(point) {
                continue;
            }
            let near =
                linked(&links[point as usize]).filter(|source| tree.reached.contains(*source));
            let mut sources = near.chain(anywhere.then_some(tree.newest));
            let found = sources.find_map(|source| Some((source, tree.spare_slot(links, source)?)));
            drop(sources);
            if let Some((source, slot)) = found {
                links[source as usize][slot] = point;
                tree.grow(links, source, point);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn islands_of_full_points_and_points_with_no_links_are_all_joined_up() {
        let clique = |first: u32, point: u32| {
            std::array::from_fn(|slot| first + (point + 1 + slot as u32) % 33)
        };
        let mut links: Vec<[u32; DEGREE]> =
            (0..99).map(|point| clique(point / 33 * 33, point)).collect();
        links.extend([[NO_LINK; DEGREE]; 100]);
        link_unreachable(&mut links, 40);

        let (mut reached, mut open) = (Bitmap::new(199), vec![40]);
        while let Some(point) = open.pop() {
            if reached.insert(point) {
                open.extend(linked(&links[point as usize]));
            }
        }
        assert_eq!(reached.count(), 199);
    }
}
