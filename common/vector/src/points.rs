//! Exact vectors in the order of their keys, so that a scope is a range of points.

use std::path::Path;

use foreshore_model::{Epoch, Position, Result, Timestamp, Version};

use crate::{SectionWriter, Sections};

const VECTORS: usize = 0;
const KEYS: usize = 1;
const KEY_BOUNDS: usize = 2;
const STAMPS: usize = 3;

/// Enough of an item to answer with, and to tell whether it is still there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub version: Version,
    pub timestamp: Timestamp,
    pub expires_at: Timestamp,
}

#[derive(Clone, Copy, Debug)]
pub struct Point<'a> {
    pub key: &'a [u8],
    pub vector: &'a [f32],
    pub stamp: Stamp,
}

pub struct Points {
    file: Sections,
    dim: usize,
}

impl Points {
    /// `points` ascend by key.
    pub fn write<'a>(
        path: &Path,
        dim: usize,
        points: impl Iterator<Item = Point<'a>>,
    ) -> Result<Self> {
        let mut out = SectionWriter::create(path)?;
        let (mut keys, mut key_bounds, mut stamps) = (Vec::new(), vec![0u64], Vec::new());
        for Point { key, vector, stamp: Stamp { version, timestamp, expires_at } } in points {
            assert_eq!(vector.len(), dim);
            out.append(vector)?;
            keys.extend_from_slice(key);
            key_bounds.push(keys.len() as u64);
            let [timestamp, expires_at] =
                [timestamp, expires_at].map(|time| time.as_micros() as u64);
            stamps.push([version.0.epoch.0, version.0.seq, timestamp, expires_at]);
        }
        out.section::<f32>(&[])?;
        out.section(&keys)?;
        out.section(&key_bounds)?;
        out.section(&stamps)?;
        Ok(Self { file: out.finish()?, dim })
    }

    pub fn open(path: &Path, dim: usize) -> Result<Self> {
        let has_shape = |file: &Sections| {
            let count = file.try_get::<[u64; 4]>(STAMPS)?.len();
            let (keys, bounds) = (file.try_get::<u8>(KEYS)?, file.try_get::<u64>(KEY_BOUNDS)?);
            let key = |bounds: &[u64]| keys.get(bounds[0] as usize..bounds[1] as usize);
            Some(
                file.try_get::<f32>(VECTORS)?.len() == count * dim
                    && bounds.len() == count + 1
                    && bounds.windows(2).all(|bounds| key(bounds).is_some())
                    && bounds.windows(2).map(key).is_sorted_by(|a, b| a < b),
            )
        };
        Ok(Self { file: Sections::open(path, has_shape)?, dim })
    }

    pub fn count(&self) -> u32 {
        self.file.get::<[u64; 4]>(STAMPS).len() as u32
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

    pub fn stamp(&self, point: u32) -> Stamp {
        let [epoch, seq, timestamp, expires_at] = self.file.get::<[u64; 4]>(STAMPS)[point as usize];
        Stamp {
            version: Version(Position { epoch: Epoch(epoch), seq }),
            timestamp: Timestamp::from_micros(timestamp as i64),
            expires_at: Timestamp::from_micros(expires_at as i64),
        }
    }

    pub fn point(&self, point: u32) -> Point<'_> {
        Point { key: self.key(point), vector: self.vector(point), stamp: self.stamp(point) }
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
