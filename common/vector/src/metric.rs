//! Exact distances between vectors. Smaller is nearer.

use std::sync::Arc;

use foreshore_model::{Error, Result, prefetch};
use web_time::Instant;

use crate::kernels::KERNELS;

/// How much is handed to a custom metric at a time.
const BATCH_FLOATS: usize = 16 << 10;

#[derive(Clone)]
pub enum Metric {
    /// One minus the cosine.
    Cosine,
    /// The negated inner product.
    Dot,
    /// Euclidean.
    L2,
    Custom(Arc<dyn Custom>),
}

/// A metric supplied by the caller, such as a plugin. It need not be symmetric or positive.
pub trait Custom: Send + Sync {
    /// Creates an instance for one search by `caller`, or for one thread of a build.
    fn start(&self, caller: &str) -> Result<Box<dyn Instance>>;
}

pub trait Instance {
    /// Replaces `out` with the distance, never NaN, to each of `points`, which lie end to end.
    fn distances(&mut self, query: &[f32], points: &[f32], out: &mut Vec<f32>) -> Result<()>;
}

/// Computes one metric's distances on one thread, in batches if the metric is custom.
pub struct DistanceComputer {
    pub(crate) metric: Metric,
    /// Checked before each batch of a custom metric, which may be slow.
    pub deadline: Option<Instant>,
    instance: Option<Box<dyn Instance>>,
    batch: Vec<f32>,
    batch_distances: Vec<f32>,
}

impl DistanceComputer {
    pub fn new(metric: &Metric, caller: &str) -> Result<Self> {
        let instance =
            if let Metric::Custom(custom) = metric { Some(custom.start(caller)?) } else { None };
        let (batch, batch_distances) = Default::default();
        Ok(Self { metric: metric.clone(), deadline: None, instance, batch, batch_distances })
    }

    /// Replaces `out` with the distance from `query` to each of `points`.
    pub fn measure<'a>(
        &mut self,
        query: &[f32],
        points: impl Iterator<Item = &'a [f32]>,
        out: &mut Vec<f32>,
    ) -> Result<()> {
        out.clear();
        let mut points = points.peekable();
        let Some(instance) = &mut self.instance else {
            let query_norm = if let Metric::Cosine = self.metric { norm(query) } else { 1.0 };
            while let Some(point) = points.next() {
                points.peek().copied().map(prefetch);
                out.push(self.metric.built_in(query, query_norm, point));
            }
            return Ok(());
        };
        while let Some(point) = points.next() {
            let next = points.peek().copied().map(prefetch);
            self.batch.extend_from_slice(point);
            if next.is_none() || self.batch.len() >= BATCH_FLOATS {
                let answer = check_deadline(self.deadline).and_then(|()| {
                    instance.distances(query, &self.batch, &mut self.batch_distances)
                });
                self.batch.clear();
                answer.map(|()| out.extend(&self.batch_distances))?;
            }
        }
        Ok(())
    }
}

pub fn check_deadline(deadline: Option<Instant>) -> Result<()> {
    match deadline.filter(|deadline| Instant::now() >= *deadline) {
        None => Ok(()),
        Some(_) => Err(Error::unavailable(
            "the search ran out of time; give it longer, or if its index is being built, wait for that",
        )),
    }
}

pub(crate) fn norm(vector: &[f32]) -> f32 {
    (KERNELS.dot)(vector, vector).sqrt()
}

impl Metric {
    fn built_in(&self, query: &[f32], query_norm: f32, point: &[f32]) -> f32 {
        match self {
            Self::Cosine => {
                (1.0 - (KERNELS.dot)(query, point) / query_norm / norm(point)).clamp(0.0, 2.0)
            }
            // Subtracted, so that no distance is a negative zero.
            Self::Dot => 0.0 - (KERNELS.dot)(query, point),
            Self::L2 | Self::Custom(_) => (KERNELS.squared_distance)(query, point).sqrt(),
        }
    }
}

/// Maps a float to an integer with the same order.
#[inline]
pub(crate) fn sortable(distance: f32) -> u32 {
    let bits = distance.to_bits();
    bits ^ ((bits as i32 >> 31) as u32 | 1 << 31)
}

#[inline]
pub(crate) fn from_sortable(bits: u32) -> f32 {
    f32::from_bits(bits ^ ((!bits as i32 >> 31) as u32 | 1 << 31))
}
