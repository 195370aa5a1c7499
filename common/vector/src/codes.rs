//! Scalar quantisation: a code is a vector at one byte a component, so a graph search reads a
//! quarter of the memory.
//!
//! A vector is centred on the median of all vectors and scaled by its own largest component, so
//! nothing is clipped and an outlier loses only its own precision. Where codes are too coarse to
//! tell neighbours apart, exact vectors are used: for those points during the build, for the whole
//! graph if they are the majority, and for any query whose estimates prove too far off.

use std::borrow::Cow;

use foreshore_model::prefetch;
use foreshore_model::steps::pause;

use crate::kernels::{CODE_LANES, KERNELS};
use crate::metric::{Metric, norm};
use crate::points::{Bitmap, Points};

/// Below this, exact vectors are about as small as a cache line anyway.
const MIN_DIM: usize = 32;
const MEDIAN_SAMPLE: u32 = 1024;
const PROBES: u32 = 32;
const PROBED_NEIGHBOUR: usize = 10;
/// A code is coarse if its squared error is over this share of the squared distance to a neighbour.
const COARSE: f32 = 1.0 / 400.0;

/// A vector's scale, and its squared norm (zero for the inner product).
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
    /// Converts an exact distance to the score that codes estimate. For L2 that is its square. For
    /// cosine and the inner product it is twice the distance.
    pub(crate) fn score(&self, distance: f32) -> f32 {
        if let Self::L2 = self { distance * distance } else { 2.0 * distance }
    }

    fn prepare(&self, vector: &[f32], centre: &[f32]) -> Vec<f32> {
        let scale = if let Self::Cosine = self { norm(vector).recip() } else { 1.0 };
        vector.iter().zip(centre).map(|(component, centre)| component * scale - centre).collect()
    }

    fn quantise(&self, prepared: &[f32], code: &mut [i8]) -> Terms {
        // Non-negative floats sort like their bits, and comparing integers vectorises.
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
    pub async fn of(points: &Points, metric: &Metric) -> Option<(Codes<'static>, Bitmap)> {
        if points.dim() < MIN_DIM || matches!(metric, Metric::Custom(_)) {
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
                    let place = nearest.partition_point(|nearer| *nearer <= distance);
                    nearest[place..].rotate_right(1);
                    nearest[place] = distance;
                }
            }
            pause().await;
        }
        let mut spacings: Vec<_> =
            probes.iter().map(|(_, nearest)| nearest[PROBED_NEIGHBOUR - 1]).collect();
        let quartile = spacings.len() / 4;
        let spacing = *spacings.select_nth_unstable_by(quartile, f32::total_cmp).1;
        let (tolerance, mut coarse) = (COARSE * spacing, Bitmap::new(count));
        for (point, _) in (0..).zip(errors).filter(|(_, error)| *error > tolerance) {
            coarse.insert(point);
        }
        let codes = Codes { centre: centre.into(), terms: terms.into(), codes: codes.into() };
        (coarse.count() < count / 2).then_some((codes, coarse))
    }

    pub fn fits(&self, points: &Points) -> bool {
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
