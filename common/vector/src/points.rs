//! A segment's exact vectors, sorted by item key, and sets of them.
//!
//! A point is identified by its index in that order. Since keys are sorted, a key prefix is a
//! contiguous range of points, which is how a search is limited to a scope.

use std::ops::Range;
use std::path::Path;

use foreshore_model::steps::pause;
use foreshore_model::{Epoch, Position, Result, Timestamp, Version};

use crate::sections::{SectionWriter, Sections};

const VECTORS: usize = 0;
const KEYS: usize = 1;
const KEY_BOUNDS: usize = 2;
const METADATA: usize = 3;

/// Enough of an item to return a hit without reading the store, and to tell if it has expired.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PointMeta {
    pub version: Version,
    pub timestamp: Timestamp,
    pub expires_at: Timestamp,
}

#[derive(Clone, Copy, Debug)]
pub struct Point<'a> {
    pub key: &'a [u8],
    pub vector: &'a [f32],
    pub meta: PointMeta,
}

pub struct Points {
    file: Sections,
    dim: usize,
}

impl Points {
    /// `points` must be sorted by key.
    pub async fn write<'a>(
        path: &Path,
        dim: usize,
        points: impl Iterator<Item = Point<'a>>,
    ) -> Result<Self> {
        let mut out = SectionWriter::create(path)?;
        let (mut keys, mut key_bounds, mut metas) = (Vec::new(), vec![0u64], Vec::new());
        for Point { key, vector, meta: PointMeta { version, timestamp, expires_at } } in points {
            assert_eq!(vector.len(), dim);
            out.append(vector)?;
            keys.extend_from_slice(key);
            key_bounds.push(keys.len() as u64);
            let [timestamp, expires_at] =
                [timestamp, expires_at].map(|time| time.as_micros() as u64);
            metas.push([version.0.epoch.0, version.0.seq, timestamp, expires_at]);
            pause().await;
        }
        out.section::<f32>(&[])?;
        out.section(&keys)?;
        out.section(&key_bounds)?;
        out.section(&metas)?;
        Ok(Self { file: out.finish()?, dim })
    }

    pub async fn open(path: &Path, dim: usize) -> Result<Self> {
        let has_shape = |file: &Sections| {
            let count = file.try_get::<[u64; 4]>(METADATA)?.len();
            let (keys, bounds) = (file.try_get::<u8>(KEYS)?, file.try_get::<u64>(KEY_BOUNDS)?);
            let key = |bounds: &[u64]| keys.get(bounds[0] as usize..bounds[1] as usize);
            Some(
                file.try_get::<f32>(VECTORS)?.len() == count * dim
                    && bounds.len() == count + 1
                    && bounds.windows(2).all(|bounds| key(bounds).is_some())
                    && bounds.windows(2).map(key).is_sorted_by(|a, b| a < b),
            )
        };
        Ok(Self { file: Sections::open(path, has_shape).await?, dim })
    }

    pub fn count(&self) -> u32 {
        self.file.get::<[u64; 4]>(METADATA).len() as u32
    }

    pub(crate) fn dim(&self) -> usize {
        self.dim
    }

    #[inline]
    pub fn vector(&self, point: u32) -> &[f32] {
        &self.file.get(VECTORS)[point as usize * self.dim..][..self.dim]
    }

    pub fn key(&self, point: u32) -> &[u8] {
        let bounds: &[u64] = &self.file.get(KEY_BOUNDS)[point as usize..];
        &self.file.get(KEYS)[bounds[0] as usize..bounds[1] as usize]
    }

    pub fn meta(&self, point: u32) -> PointMeta {
        let [epoch, seq, timestamp, expires_at] =
            self.file.get::<[u64; 4]>(METADATA)[point as usize];
        PointMeta {
            version: Version(Position { epoch: Epoch(epoch), seq }),
            timestamp: Timestamp::from_micros(timestamp as i64),
            expires_at: Timestamp::from_micros(expires_at as i64),
        }
    }

    pub fn point(&self, point: u32) -> Point<'_> {
        Point { key: self.key(point), vector: self.vector(point), meta: self.meta(point) }
    }

    /// How many points have a lesser key.
    pub fn rank(&self, key: &[u8]) -> u32 {
        let (mut low, mut high) = (0, self.count());
        if high > 0 && self.key(high - 1) < key {
            return high;
        }
        while low < high && self.key(low) < key {
            let middle = low + (high - low) / 2;
            if self.key(middle) < key { low = middle + 1 } else { high = middle }
        }
        low
    }

    pub fn find(&self, key: &[u8]) -> Option<u32> {
        Some(self.rank(key)).filter(|point| *point < self.count() && self.key(*point) == key)
    }
}

/// A set of points.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bitmap(pub Vec<u64>);

impl Bitmap {
    /// Empty, with room for `points`.
    pub fn new(points: u32) -> Self {
        Self(vec![0; points.div_ceil(64) as usize])
    }

    #[inline]
    pub fn contains(&self, point: u32) -> bool {
        self.0[point as usize / 64] >> (point % 64) & 1 == 1
    }

    /// Returns whether the point was absent.
    #[inline]
    pub fn insert(&mut self, point: u32) -> bool {
        let (word, bit) = (&mut self.0[point as usize / 64], 1 << (point % 64));
        std::mem::replace(word, *word | bit) & bit == 0
    }

    /// Whether it is sized for exactly this many points, with no bit set beyond them.
    pub fn fits(&self, points: u32) -> bool {
        let mut beyond = points..points.next_multiple_of(64);
        self.0.len() == points.div_ceil(64) as usize && !beyond.any(|point| self.contains(point))
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    /// How many of these points it has.
    pub fn count_within(&self, points: Range<u32>) -> u32 {
        let first = points.start as usize / 64;
        let before = |point: u32| {
            let (whole, rest) = self.0[first..].split_at(point as usize / 64 - first);
            let partial = rest.first().map_or(0, |word| word & ((1u64 << (point % 64)) - 1));
            whole.iter().map(|word| word.count_ones()).sum::<u32>() + partial.count_ones()
        };
        before(points.end.max(points.start)) - before(points.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bitmap_counts_any_range_of_its_points() {
        let mut bitmap = Bitmap::new(192);
        for point in (0..192).filter(|point| point % 7 < 3) {
            bitmap.insert(point);
        }
        for start in 0..=192 {
            for end in start..=192 {
                let expected = (start..end).filter(|point| bitmap.contains(*point)).count();
                assert_eq!(bitmap.count_within(start..end) as usize, expected, "{start}..{end}");
            }
        }
    }
}
