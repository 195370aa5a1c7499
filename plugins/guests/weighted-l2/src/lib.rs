//! The Euclidean distance with a weight for each dimension: `sqrt(sum(w * (a - b)^2))`.

use foreshore_plugin::Result;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object like {"weights":[1,0.5,2]}"#)]
struct Config {
    weights: Weights,
}

#[derive(Deserialize)]
#[serde(try_from = "Vec<f32>")]
struct Weights(Vec<f32>);

impl TryFrom<Vec<f32>> for Weights {
    type Error = &'static str;

    fn try_from(weights: Vec<f32>) -> Result<Self, Self::Error> {
        if weights.is_empty() || !weights.iter().all(|weight| (0.0..=f32::MAX).contains(weight)) {
            return Err("there must be a weight for each dimension, finite and not negative");
        }
        Ok(Self(weights))
    }
}

fn weighted_l2(Config { weights: Weights(weights) }: &Config, a: &[f32], b: &[f32]) -> Result<f32> {
    if a.len() != weights.len() {
        let (weights, dimensions) = (weights.len(), a.len());
        return Err(
            format!("it has {weights} weights, and a vector {dimensions} dimensions").into()
        );
    }
    let [(w, w_rest), (a, a_rest), (b, b_rest)] = [weights, a, b].map(<[f32]>::as_chunks);
    Ok((sum_blocks(w, a, b) + sum(w_rest, a_rest, b_rest)).sqrt())
}

/// Several SIMD registers wide, so that additions overlap and the host's deadline check, made on
/// each iteration, costs little.
type Block = [f32; 32];

fn sum(w: &[f32], a: &[f32], b: &[f32]) -> f32 {
    w.iter().zip(a).zip(b).map(|((w, a), b)| w * (a - b) * (a - b)).sum()
}

#[cfg(target_arch = "wasm32")]
#[target_feature(enable = "simd128")]
fn sum_blocks(w: &[Block], a: &[Block], b: &[Block]) -> f32 {
    use std::arch::wasm32::{
        f32x4, f32x4_add, f32x4_extract_lane, f32x4_mul, f32x4_splat, f32x4_sub,
    };

    let load = |it: &Block, at: usize| f32x4(it[at], it[at + 1], it[at + 2], it[at + 3]);
    let mut sums = [f32x4_splat(0.0); 4];
    for ((w, a), b) in w.iter().zip(a).zip(b) {
        for part in 0..8 {
            let gap = f32x4_sub(load(a, 4 * part), load(b, 4 * part));
            let term = f32x4_mul(f32x4_mul(load(w, 4 * part), gap), gap);
            sums[part % 4] = f32x4_add(sums[part % 4], term);
        }
    }
    let all = f32x4_add(f32x4_add(sums[0], sums[1]), f32x4_add(sums[2], sums[3]));
    (f32x4_extract_lane::<0>(all) + f32x4_extract_lane::<1>(all))
        + (f32x4_extract_lane::<2>(all) + f32x4_extract_lane::<3>(all))
}

#[cfg(not(target_arch = "wasm32"))]
fn sum_blocks(w: &[Block], a: &[Block], b: &[Block]) -> f32 {
    sum(w.as_flattened(), a.as_flattened(), b.as_flattened())
}

foreshore_plugin::metric!(weighted_l2);
