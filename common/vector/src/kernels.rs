//! The inner loops, compiled for each instruction set and chosen once, at run time.
//!
//! Each loop is written once, over fixed-size lanes that the compiler turns into whatever vector
//! registers it is allowed. Only two code products are spelt out, since no compiler finds them.
#![allow(unsafe_code)]

use std::sync::LazyLock;

/// Codes are padded with zeros to a multiple of this.
pub(crate) const CODE_LANES: usize = 32;

#[derive(Clone, Copy)]
pub(crate) struct Kernels {
    pub dot: fn(&[f32], &[f32]) -> f32,
    pub squared_distance: fn(&[f32], &[f32]) -> f32,
    /// No code is -128.
    pub dot_codes: fn(&[i8], &[i8]) -> i32,
}

pub(crate) static KERNELS: LazyLock<Kernels> = LazyLock::new(|| supported()[0]);

/// NEON is part of every 64-bit ARM processor, so there this is the NEON version.
const BASELINE: Kernels = Kernels {
    dot: dot::<16, { cfg!(target_arch = "aarch64") }>,
    squared_distance: squared_distance::<16, { cfg!(target_arch = "aarch64") }>,
    dot_codes,
};

/// Those that this processor can run, the fastest first.
fn supported() -> Vec<Kernels> {
    #[cfg(target_arch = "x86_64")]
    let wider = x86::supported();
    #[cfg(target_arch = "wasm32")]
    let wider = vec![wasm::SIMD];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "wasm32")))]
    let wider = Vec::new();
    [wider, vec![BASELINE]].concat()
}

/// The sum of `x * y` over the pairs that `factors` makes of each component of `a` and `b`.
#[inline(always)]
fn sum_products<const LANES: usize, const FUSED: bool>(
    a: &[f32],
    b: &[f32],
    factors: impl Fn(f32, f32) -> (f32, f32),
) -> f32 {
    let add = |sum: f32, a: f32, b: f32| {
        let (x, y) = factors(a, b);
        if FUSED { x.mul_add(y, sum) } else { x * y + sum }
    };
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut wide = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        wide = std::array::from_fn(|lane| add(wide[lane], a[lane], b[lane]));
    }
    let mut sums = [0.0; 8];
    for part in wide.as_chunks::<8>().0 {
        sums = std::array::from_fn(|lane| sums[lane] + part[lane]);
    }
    let ((a, a_rest), (b, b_rest)) = (a_rest.as_chunks::<8>(), b_rest.as_chunks::<8>());
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| add(sums[lane], a[lane], b[lane]));
    }
    a_rest.iter().zip(b_rest).fold(sums.iter().sum(), |sum, (a, b)| add(sum, *a, *b))
}

#[inline(always)]
fn dot<const LANES: usize, const FUSED: bool>(a: &[f32], b: &[f32]) -> f32 {
    sum_products::<LANES, FUSED>(a, b, |a, b| (a, b))
}

#[inline(always)]
fn squared_distance<const LANES: usize, const FUSED: bool>(a: &[f32], b: &[f32]) -> f32 {
    sum_products::<LANES, FUSED>(a, b, |a, b| (a - b, a - b))
}

#[inline(always)]
fn dot_codes(a: &[i8], b: &[i8]) -> i32 {
    a.iter().zip(b).fold(0, |sum, (a, b)| sum.wrapping_add(i32::from(*a) * i32::from(*b)))
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{CODE_LANES, Kernels};

    /// The kernels for these processor features, if it has them.
    macro_rules! compiled_for {
        ([$($feature:tt),*], $lanes:literal, $dot_codes:path) => {{
            $(#[target_feature(enable = $feature)])*
            fn dot(a: &[f32], b: &[f32]) -> f32 {
                super::dot::<$lanes, true>(a, b)
            }
            $(#[target_feature(enable = $feature)])*
            fn squared_distance(a: &[f32], b: &[f32]) -> f32 {
                super::squared_distance::<$lanes, true>(a, b)
            }
            $(#[target_feature(enable = $feature)])*
            fn dot_codes(a: &[i8], b: &[i8]) -> i32 {
                $dot_codes(a, b)
            }
            ($(is_x86_feature_detected!($feature))&&*).then_some(Kernels {
                // SAFETY: handed out only if the processor has the features.
                dot: |a, b| unsafe { dot(a, b) },
                // SAFETY: as above.
                squared_distance: |a, b| unsafe { squared_distance(a, b) },
                // SAFETY: as above.
                dot_codes: |a, b| unsafe { dot_codes(a, b) },
            })
        }};
    }

    pub fn supported() -> Vec<Kernels> {
        let avx512 = compiled_for!(["avx512f", "avx512bw"], 64, super::dot_codes);
        let avx2 = compiled_for!(["avx2", "fma"], 32, dot_codes_avx2);
        avx512.into_iter().chain(avx2).collect()
    }

    /// The instruction multiplies unsigned bytes by signed ones, so `a`'s signs are moved to `b`.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn dot_codes_avx2(a: &[i8], b: &[i8]) -> i32 {
        let mut sums = _mm256_setzero_si256();
        for (a, b) in a.as_chunks::<CODE_LANES>().0.iter().zip(b.as_chunks::<CODE_LANES>().0) {
            let (a, b): (__m256i, __m256i) = (bytemuck::cast(*a), bytemuck::cast(*b));
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
            sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
        }
        bytemuck::cast::<_, [i32; 8]>(sums).iter().sum()
    }
}

/// Every browser that can store an edge has these instructions.
#[cfg(target_arch = "wasm32")]
mod wasm {
    use std::arch::wasm32::*;

    use super::Kernels;

    pub const SIMD: Kernels = Kernels { dot, squared_distance, dot_codes };

    #[target_feature(enable = "simd128")]
    fn dot(a: &[f32], b: &[f32]) -> f32 {
        super::dot::<16, false>(a, b)
    }

    #[target_feature(enable = "simd128")]
    fn squared_distance(a: &[f32], b: &[f32]) -> f32 {
        super::squared_distance::<16, false>(a, b)
    }

    /// No code is -128, so the sum of two products fits in 16 bits.
    #[target_feature(enable = "simd128")]
    fn dot_codes(a: &[i8], b: &[i8]) -> i32 {
        let mut sums = i32x4_splat(0);
        for (a, b) in a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0) {
            let (a, b): (v128, v128) = (bytemuck::cast(*a), bytemuck::cast(*b));
            let pairs = i16x8_add(i16x8_extmul_low_i8x16(a, b), i16x8_extmul_high_i8x16(a, b));
            sums = i32x4_add(sums, i32x4_extadd_pairwise_i16x8(pairs));
        }
        bytemuck::cast::<_, [i32; 4]>(sums).iter().sum()
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn every_version_that_runs_here_agrees_with_plain_arithmetic() {
        let mut random = StdRng::seed_from_u64(1);
        // The widest lanes too, which need no particular processor to be checked.
        let widest = Kernels {
            dot: dot::<64, true>,
            squared_distance: squared_distance::<64, true>,
            dot_codes,
        };
        for kernels in supported().into_iter().chain([widest]) {
            for dim in (1..140).chain([384, 784, 16_384]) {
                let mut floats =
                    || Vec::from_iter((0..dim).map(|_| random.random_range(-1.0..1.0f32)));
                let (a, b) = (floats(), floats());
                let plain = |term: fn(f64, f64) -> f64| -> f64 {
                    a.iter().zip(&b).map(|(a, b)| term((*a).into(), (*b).into())).sum()
                };
                let is_close =
                    |ours: f32, plain: f64| (f64::from(ours) - plain).abs() < 1e-6 * dim as f64;
                assert!(is_close((kernels.dot)(&a, &b), plain(|a, b| a * b)), "{dim}");
                assert!(
                    is_close((kernels.squared_distance)(&a, &b), plain(|a, b| (a - b).powi(2))),
                    "{dim}"
                );

                let len = usize::next_multiple_of(dim, CODE_LANES);
                let mut codes =
                    || Vec::from_iter((0..len).map(|_| random.random_range(-127..=127i8)));
                for (a, b) in [
                    (codes(), codes()),
                    (vec![-127; len], vec![-127; len]),
                    (vec![127; len], vec![-127; len]),
                ] {
                    let plain: i32 =
                        a.iter().zip(&b).map(|(a, b)| i32::from(*a) * i32::from(*b)).sum();
                    assert_eq!((kernels.dot_codes)(&a, &b), plain);
                }
            }
        }
    }
}
