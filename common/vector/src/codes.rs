//! Vectors at a byte a component, which makes a walk of the graph read a quarter of the memory.
//!
//! A vector is measured from the median of all, and scaled by its own largest component, so nothing
//! is clipped and an outlier coarsens only itself. Where codes are still too coarse to tell
//! neighbours apart, exact vectors are used: for those points while the graph is built, for the
//! whole graph if they are most of it, and for any query that the codes are seen to have misled.

use std::borrow::Cow;

use crate::kernels::{CODE_LANES, KERNELS, prefetch};
use crate::metric::norm;
use crate::{Bits, Metric, Points};

/// Below this, exact vectors are about as small as a cache line anyway.
const LEAST_DIM: usize = 32;
const MEDIAN_SAMPLE: u32 = 1024;
const PROBES: u32 = 32;
const PROBED_NEIGHBOUR: usize = 10;
/// A code is coarse if its squared error is over this share of the squared distance to a neighbour.
const COARSE: f32 = 1.0 / 400.0;

/// A vector's scale, and its own part in any score.
pub(crate) type Terms = [f32; 2];

pub(crate) struct Codes<'a> {
    pub centre: Cow<'a, [f32]>,
    pub terms: Cow<'a, [Terms]>,
    pub codes: Cow<'a, [i8]>,
}

/// One vector's code.
#[derive(Clone, Copy)]
pub(crate) struct Code<'a>(pub &'a [i8], pub Terms);

impl Metric {
    /// An exact distance as the score that codes estimate: the squared Euclidean distance, between
    /// unit vectors for cosine, or for an inner product, twice the distance.
    pub(crate) fn score(&self, distance: f32) -> f32 {
        if let Self::L2 = self { distance * distance } else { 2.0 * distance }
    }

    fn prepare(&self, vector: &[f32], centre: &[f32]) -> Vec<f32> {
        let scale = if let Self::Cosine = self { norm(vector).recip() } else { 1.0 };
        vector.iter().zip(centre).map(|(component, centre)| component * scale - centre).collect()
    }

    fn quantise(&self, prepared: &[f32], code: &mut [i8]) -> Terms {
        // The bits of numbers without a sign sort as they do, and compare many at a time.
        let largest = prepared.iter().map(|component| component.abs().to_bits()).max();
        let scale = (f32::from_bits(largest.unwrap_or(0)) / 127.0).max(f32::MIN_POSITIVE);
        let inverse = scale.recip();
        for (code, component) in code.iter_mut().zip(prepared) {
            // Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
            *code = (component * inverse + 12_582_912.0).to_bits() as i8;
        }
        let squared_norm = scale * scale * (KERNELS.dot_codes)(code, code) as f32;
        [scale, if let Self::Dot = self { 0.0 } else { squared_norm }]
    }
}

impl Code<'_> {
    #[inline]
    pub fn score(self, Code(theirs, [their_scale, their_part]): Code) -> f32 {
        let Code(ours, [scale, part]) = self;
        part + their_part - 2.0 * scale * their_scale * (KERNELS.dot_codes)(ours, theirs) as f32
    }
}

fn sample(points: &Points, at_most: u32) -> impl Iterator<Item = &[f32]> {
    let step = points.count().div_ceil(at_most) as usize;
    (0..points.count()).step_by(step).map(|point| points.vector(point))
}

fn median(points: &Points, metric: &Metric) -> Vec<f32> {
    let origin = vec![0.0; points.dim()];
    // Moving the origin would change every inner product.
    if let Metric::Dot = metric {
        return origin;
    }
    let sample: Vec<_> =
        sample(points, MEDIAN_SAMPLE).map(|it| metric.prepare(it, &origin)).collect();
    let middle = |dimension: usize| {
        let mut column: Vec<_> = sample.iter().map(|vector| vector[dimension]).collect();
        *column.select_nth_unstable_by(sample.len() / 2, f32::total_cmp).1
    };
    (0..points.dim()).map(middle).collect()
}

impl Codes<'_> {
    /// The codes of all the points, and which are coarse. None if they would not help.
    pub fn of(points: &Points, metric: &Metric) -> Option<(Codes<'static>, Bits)> {
        if points.dim() < LEAST_DIM || matches!(metric, Metric::Custom(_)) {
            return None;
        }
        let (centre, count) = (median(points, metric), points.count());
        let mut probes: Vec<_> = sample(points, PROBES)
            .map(|probe| (metric.prepare(probe, &centre), [f32::MAX; PROBED_NEIGHBOUR]))
            .collect();
        let stride = points.dim().next_multiple_of(CODE_LANES);
        let (mut codes, mut terms, mut errors) =
            (vec![0; count as usize * stride], Vec::new(), Vec::new());
        for (point, code) in (0..count).zip(codes.chunks_exact_mut(stride)) {
            let prepared = metric.prepare(points.vector(point), &centre);
            let own @ [scale, _] = metric.quantise(&prepared, code);
            let decoded: Vec<_> =
                code[..prepared.len()].iter().map(|code| f32::from(*code) * scale).collect();
            terms.push(own);
            errors.push((KERNELS.squared_distance)(&prepared, &decoded));
            for (probe, nearest) in &mut probes {
                let distance = (KERNELS.squared_distance)(probe, &prepared);
                if distance > 0.0 && distance < nearest[PROBED_NEIGHBOUR - 1] {
                    nearest[PROBED_NEIGHBOUR - 1] = distance;
                    nearest.sort_by(f32::total_cmp);
                }
            }
        }
        let mut spacings: Vec<_> =
            probes.iter().map(|(_, nearest)| nearest[PROBED_NEIGHBOUR - 1]).collect();
        spacings.sort_by(f32::total_cmp);
        let (tolerance, mut coarse) = (COARSE * spacings[spacings.len() / 4], Bits::new(count));
        for (point, _) in (0..).zip(errors).filter(|(_, error)| *error > tolerance) {
            coarse.insert(point);
        }
        let codes = Codes { centre: centre.into(), terms: terms.into(), codes: codes.into() };
        (coarse.count() < count / 2).then_some((codes, coarse))
    }

    pub fn are_of(&self, points: &Points) -> bool {
        let count = points.count() as usize;
        (self.centre.len(), self.terms.len(), self.codes.len())
            == (points.dim(), count, count * self.stride())
    }

    fn stride(&self) -> usize {
        self.centre.len().next_multiple_of(CODE_LANES)
    }

    pub fn encode(&self, metric: &Metric, query: &[f32]) -> (Vec<i8>, Terms) {
        let mut code = vec![0; self.stride()];
        let terms = metric.quantise(&metric.prepare(query, &self.centre), &mut code);
        (code, terms)
    }

    #[inline]
    fn bytes(&self, point: u32) -> &[i8] {
        &self.codes[point as usize * self.stride()..][..self.stride()]
    }

    #[inline]
    pub fn get(&self, point: u32) -> Code<'_> {
        Code(self.bytes(point), self.terms[point as usize])
    }

    /// Replaces `out` with the score of each of `points`.
    pub fn scores(&self, query: Code, points: &[u32], out: &mut Vec<f32>) {
        const AHEAD: usize = 3;
        for point in points {
            prefetch(&self.bytes(*point)[..1]);
            prefetch(&self.terms[*point as usize]);
        }
        points.iter().take(AHEAD).for_each(|point| prefetch(self.bytes(*point)));
        out.clear();
        for (index, point) in points.iter().enumerate() {
            if let Some(later) = points.get(index + AHEAD) {
                prefetch(self.bytes(*later));
            }
            out.push(query.score(self.get(*point)));
        }
    }
}
