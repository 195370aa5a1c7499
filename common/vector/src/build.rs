//! Builds an HNSW graph, and writes it as flat arrays.
//!
//! HNSW prunes links as it inserts, which can leave a point with no incoming link, where no search
//! would find it. A last step adds links until every point is reachable from the entry point.

#[cfg(not(target_arch = "wasm32"))]
mod parallel;
#[cfg(any(target_arch = "wasm32", test))]
mod serial;

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use foreshore_model::{Error, Result, sort_by};

use crate::codes::Codes;
use crate::graph::{DEGREE, Graph, Layer, NO_LINK, UPPER_DEGREE, linked};
use crate::metric::Metric;
use crate::points::{Bitmap, Points};

/// The beam width during insertion (HNSW's `efConstruction`) grows with the dimension.
const BEAM_WIDTH_PER_DIMENSION: usize = 4;
const MIN_BEAM_WIDTH: usize = 48;
const MAX_BEAM_WIDTH: usize = 112;
/// The caller's name that a custom metric is given during a build. No member can have it.
const BUILDER: &str = "$index";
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

/// Distances from codes.
struct Estimates {
    codes: Codes<'static>,
    coarse: Bitmap,
}

impl Estimates {
    /// None if either code is too coarse.
    #[inline]
    fn score(&self, a: u32, b: u32) -> Option<f32> {
        let Self { codes, coarse } = self;
        (!coarse.contains(a) && !coarse.contains(b)).then(|| codes.get(a).score(codes.get(b)))
    }
}

/// The links that insertion has made.
struct Layers {
    bottom: Vec<[u32; DEGREE]>,
    /// The members of each further layer, with their links. The highest is last. Some may be empty.
    upper: Vec<Vec<(u32, [u32; UPPER_DEGREE])>>,
}

impl Build<'_> {
    /// Writes the graph to `path`. Natively it blocks.
    pub async fn run(&self, path: &Path) -> Result<Graph> {
        let estimates = self.estimates().await;
        #[cfg(not(target_arch = "wasm32"))]
        let layers = parallel::link(self, estimates.as_ref())?;
        #[cfg(target_arch = "wasm32")]
        let layers = serial::link(self, estimates.as_ref()).await?;
        layers.write(path, estimates.as_ref())
    }

    /// As a browser does it.
    #[cfg(test)]
    pub(crate) async fn run_serially(&self, path: &Path) -> Result<Graph> {
        let estimates = self.estimates().await;
        serial::link(self, estimates.as_ref()).await?.write(path, estimates.as_ref())
    }

    async fn estimates(&self) -> Option<Estimates> {
        let codes = if self.quantise { Codes::of(self.points, self.metric).await } else { None };
        codes.map(|(codes, coarse)| Estimates { codes, coarse })
    }

    fn beam_width(&self) -> usize {
        (BEAM_WIDTH_PER_DIMENSION * self.points.dim()).clamp(MIN_BEAM_WIDTH, MAX_BEAM_WIDTH)
    }

    /// The point that is inserted after `turn` others.
    fn point_at(&self, turn: u32) -> u32 {
        (u64::from(turn) * SHUFFLE % u64::from(self.points.count())) as u32
    }

    fn check_cancelled(&self) -> Result<()> {
        match self.progress.cancelled.load(Relaxed) {
            true => Err(Error::unavailable("the build was stopped")),
            false => Ok(()),
        }
    }
}

impl Layers {
    fn write(mut self, path: &Path, estimates: Option<&Estimates>) -> Result<Graph> {
        let sorted = |mut layer: Vec<_>| {
            sort_by(&mut layer, Ord::cmp);
            let (members, links) = layer.into_iter().unzip();
            Layer { members, links }
        };
        let upper = self.upper.into_iter().rev().filter(|layer| !layer.is_empty());
        let upper = Vec::from_iter(upper.map(sorted));
        let entry = upper.first().map_or(0, |top| top.members[0]);
        link_unreachable(&mut self.bottom, entry);
        Graph::write(path, estimates.map(|it| &it.codes), entry, &self.bottom, &upper)
    }
}

fn slots<const N: usize>(links: impl Iterator<Item = u32>) -> [u32; N] {
    let mut slots = [NO_LINK; N];
    slots.iter_mut().zip(links).for_each(|(slot, link)| *slot = link);
    slots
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
