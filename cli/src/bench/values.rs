//! Keys and values. A value says which write made it, so any read can be checked byte for byte.

use std::fmt;

use rand::distr::Alphanumeric;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::distribution::scatter;

/// The quotes, the key and the generation take 30 bytes.
pub const SMALLEST: usize = 32;
const KEY_DIGITS: usize = 16;
const GENERATION_DIGITS: usize = 12;
const HEAD: usize = 1 + KEY_DIGITS + GENERATION_DIGITS;
/// Enough that a compressor seldom sees the same filler twice.
const FILLER_OFFSETS: usize = 4 << 20;

/// Scattered, so that inserts fall all over the range. Its text sorts as its number does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(u64);

impl Key {
    pub fn of(record: u64) -> Self {
        Self(scatter(record))
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        hexadecimal(text).filter(|_| text.len() == KEY_DIGITS).map(Self)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:0KEY_DIGITS$x}", self.0)
    }
}

fn hexadecimal(text: &[u8]) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(text).ok()?, 16).ok()
}

/// JSON strings of one size, which suit a namespace of either format.
pub struct Values {
    size: usize,
    filler: Vec<u8>,
}

impl Values {
    pub fn new(size: usize, seed: u64) -> Self {
        let letters = StdRng::seed_from_u64(seed).sample_iter(Alphanumeric);
        Self { size, filler: letters.take(FILLER_OFFSETS + size).collect() }
    }

    /// What write number `generation` to `key` stores.
    pub fn make(&self, key: Key, generation: u64) -> Vec<u8> {
        let head = format!("\"{key}{generation:0GENERATION_DIGITS$x}");
        [head.as_bytes(), self.filler(key, generation), b"\""].concat()
    }

    /// None if no write to `key` stores this.
    pub fn generation(&self, key: Key, value: &[u8]) -> Option<u64> {
        let text = value.strip_prefix(b"\"")?.strip_suffix(b"\"")?;
        let (owner, rest) = text.split_at_checked(KEY_DIGITS)?;
        let (generation, filler) = rest.split_at_checked(GENERATION_DIGITS)?;
        let generation = hexadecimal(generation)?;
        (Key::parse(owner)? == key && filler == self.filler(key, generation)).then_some(generation)
    }

    fn filler(&self, key: Key, generation: u64) -> &[u8] {
        let offset = scatter(key.0 ^ generation) as usize % FILLER_OFFSETS;
        &self.filler[offset..][..self.size - HEAD - 1]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_json_of_the_size_asked_and_any_change_to_it_shows() {
        for size in [SMALLEST, 100] {
            let (values, key) = (Values::new(size, 1), Key::of(5));
            let value = values.make(key, 9);
            assert_eq!(serde_json::from_slice::<String>(&value).unwrap().len() + 2, size);
            assert_eq!(values.generation(key, &value), Some(9));
            assert_eq!(values.generation(Key::of(6), &value), None);
            for at in 0..size {
                let mut changed = value.clone();
                changed[at] ^= 1;
                assert_eq!(values.generation(key, &changed), None, "byte {at}");
                assert_eq!(values.generation(key, &value[..at]), None, "cut at {at}");
            }
        }
    }
}
