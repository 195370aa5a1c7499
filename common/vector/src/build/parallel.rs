//! Links points with `hnsw_rs`, on several threads.
//!
//! The library is given each point's number in place of its vector, so it holds no second copy of
//! the vectors, and distances can be computed from codes.

use std::cell::RefCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use foreshore_model::{Error, Result};
use hnsw_rs::prelude::{Distance, Hnsw};
use parking_lot::Mutex;

use super::{BUILDER, Build, Estimates, Layers, slots};
use crate::graph::{DEGREE, NO_LINK, UPPER_DEGREE};
use crate::metric::{DistanceComputer, sortable};

const MAX_LAYERS: usize = 16;

thread_local! {
    static COMPUTER: RefCell<Option<(DistanceComputer, Vec<f32>)>> = const { RefCell::new(None) };
}

/// The distance function that `hnsw_rs` calls.
struct Space<'a> {
    build: &'a Build<'a>,
    estimates: Option<&'a Estimates>,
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
                Ok(()) if self.estimates.is_some() => metric.score(out[0]),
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
            let point = self.build.point_at(step);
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
        let estimate = self.estimates.and_then(|estimates| estimates.score(a, b));
        let score = estimate.unwrap_or_else(|| self.exact(a, b));
        // The library only compares distances, and panics on one that is negative.
        f32::from_bits(sortable(score) >> 2)
    }
}

pub(super) fn link(build: &Build, estimates: Option<&Estimates>) -> Result<Layers> {
    let space = Space { build, estimates, failure: Mutex::new(None) };
    let count = build.points.count();
    let hnsw = Hnsw::new(UPPER_DEGREE, count as usize, MAX_LAYERS, build.beam_width(), &space);
    // The first points go in on one thread. Threads that each saw an empty graph would build
    // disconnected ones.
    let (serial, steps) = (count.min(64), AtomicU32::new(count.min(64)));
    let mut first = 0..serial;
    space.insert_all(&hnsw, || first.next())?;
    std::thread::scope(|scope| {
        let next = || Some(steps.fetch_add(1, Relaxed)).filter(|step| *step < count);
        let (space, hnsw) = (&space, &hnsw);
        let others: Vec<_> =
            (1..build.threads).map(|_| scope.spawn(move || space.insert_all(hnsw, next))).collect();
        let own = space.insert_all(hnsw, next);
        let failed = |_| Err(Error::internal("building a graph failed on a bug"));
        others.into_iter().map(|other| other.join().unwrap_or_else(failed)).fold(own, Result::and)
    })?;
    if let Some(failure) = space.failure.lock().take() {
        return Err(failure);
    }
    build.check_cancelled()?;
    Ok(flatten_layers(&hnsw, count))
}

/// Copies the library's links.
fn flatten_layers(hnsw: &Hnsw<u32, &Space>, count: u32) -> Layers {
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
    Layers { bottom, upper }
}
