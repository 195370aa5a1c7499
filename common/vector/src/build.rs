//! Building a graph with `hnsw_rs`, and freezing it.
//!
//! The library is given each point's number in place of its vector, so it holds no second copy, and
//! distances can come from codes.

use std::cell::RefCell;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use foreshore_model::{Error, Result};
use hnsw_rs::prelude::{Distance, Hnsw};
use parking_lot::Mutex;

use crate::codes::Codes;
use crate::graph::{DEGREE, Layer, NO_LINK, UPPER_DEGREE};
use crate::metric::sortable;
use crate::{Bits, Graph, Metric, Points, Ruler, reach};

/// How many candidates are weighed for each point's links. A few dimensions need only the least.
const BREADTH_PER_DIMENSION: usize = 4;
const LEAST_BREADTH: usize = 48;
const MOST_BREADTH: usize = 112;
/// Who a metric is measuring for during a build. No member has such a name.
const BUILDER: &str = "$index";
const MAX_LAYERS: usize = 16;
/// A prime beyond any count. Stepping by it visits every point, out of the order of their keys,
/// which is often an order in space too.
const SHUFFLE: u64 = 2_654_435_761;

/// How far a build has come, and a way to stop it.
#[derive(Debug, Default)]
pub struct Progress {
    pub linked: AtomicU32,
    pub cancelled: AtomicBool,
}

pub struct Build<'a> {
    /// At least one.
    pub points: &'a Points,
    pub metric: &'a Metric,
    pub quantise: bool,
    pub threads: usize,
    pub progress: &'a Progress,
}

thread_local! {
    static RULER: RefCell<Option<(Ruler, Vec<f32>)>> = const { RefCell::new(None) };
}

struct Space<'a> {
    build: &'a Build<'a>,
    codes: Option<(Codes<'static>, Bits)>,
    /// The library's distances cannot fail, so a failure waits here until the insert is over.
    failure: Mutex<Option<Error>>,
}

impl Space<'_> {
    fn exact(&self, a: u32, b: u32) -> f32 {
        let Build { points, metric, .. } = self.build;
        RULER.with_borrow_mut(|own| {
            // A ruler that has failed is gone.
            let Some((ruler, out)) = own else { return 0.0 };
            match ruler.measure(points.vector(a), [points.vector(b)].into_iter(), out) {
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
        RULER.set(Some((Ruler::new(self.build.metric, BUILDER)?, Vec::new())));
        while self.failure.lock().is_none()
            && !self.build.progress.cancelled.load(Relaxed)
            && let Some(turn) = next()
        {
            let point = (u64::from(turn) * SHUFFLE % u64::from(self.build.points.count())) as u32;
            hnsw.insert_slice((&[point], point as usize));
            self.build.progress.linked.fetch_add(1, Relaxed);
        }
        RULER.set(None);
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
        let breadth =
            (BREADTH_PER_DIMENSION * self.points.dim()).clamp(LEAST_BREADTH, MOST_BREADTH);
        let hnsw = Hnsw::new(UPPER_DEGREE, count as usize, MAX_LAYERS, breadth, &space);
        // Threads that all found the graph empty would each start one of their own.
        let (alone, turns) = (count.min(64), AtomicU32::new(count.min(64)));
        let mut first = 0..alone;
        space.insert_all(&hnsw, || first.next())?;
        std::thread::scope(|scope| {
            let next = || Some(turns.fetch_add(1, Relaxed)).filter(|turn| *turn < count);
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
        let (mut bottom, upper) = freeze(&hnsw, count);
        drop(hnsw);
        let entry = upper.first().map_or(0, |top| top.members[0]);
        reach::link_stragglers(&mut bottom, entry);
        Graph::write(path, space.codes.as_ref().map(|(codes, _)| codes), entry, &bottom, &upper)
    }
}

fn slots<const N: usize>(links: impl Iterator<Item = u32>) -> [u32; N] {
    let mut slots = [NO_LINK; N];
    slots.iter_mut().zip(links).for_each(|(slot, link)| *slot = link);
    slots
}

fn freeze(hnsw: &Hnsw<u32, &Space>, count: u32) -> (Vec<[u32; DEGREE]>, Vec<Layer>) {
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
        layer.sort_unstable();
        let (members, links) = layer.into_iter().unzip();
        Layer { members, links }
    };
    (bottom, upper.into_iter().rev().filter(|layer| !layer.is_empty()).map(sorted).collect())
}
