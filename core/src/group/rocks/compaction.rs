//! The disk space that a database takes and will need, and compaction on request.

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_state::KeyRange;
use foreshore_state::keys::successor;
use rocksdb::{
    BottommostLevelCompaction, CStrLike, CompactOptions, LiveFile, Range, ReadOptions, ReadTier,
    properties,
};

use super::database::Database;
use super::tuning::{BLOB_FILE_BYTES, COMPACTION_BYTES};

/// Less garbage than this is not worth a compaction.
pub const LEAST_GARBAGE_BYTES: u64 = 1 << 20;
/// A blob file ends with the row that fills it.
pub const LARGEST_BLOB_FILE: u64 = BLOB_FILE_BYTES + (2 << 20);

/// Of one column family.
#[derive(Clone, Copy, Debug, Default)]
pub struct BlobFiles {
    pub count: u64,
    pub bytes: u64,
    /// The bytes that no table refers to.
    pub dead: u64,
}

impl BlobFiles {
    pub fn live(&self) -> u64 {
        self.bytes.saturating_sub(self.dead)
    }

    /// The disk that is always kept free for collecting them.
    pub fn reserved_bytes(&self) -> u64 {
        self.live().min(2 * LARGEST_BLOB_FILE + self.live() / 32).min(2 << 30)
    }
}

/// Of one column family, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// In write buffers and memtables, which will take as much on the disk.
    pub unflushed: u64,
    pub tables: u64,
    /// The part of the tables that is in level 0.
    pub level_zero: u64,
    pub blobs: BlobFiles,
}

impl Footprint {
    /// An estimate of the tables that compactions write before they delete their inputs. All of
    /// level 0 goes into one, and the files of deeper levels are larger.
    pub fn compaction_bytes(&self) -> u64 {
        let deeper = self.tables - self.level_zero;
        self.level_zero + deeper.min(COMPACTION_BYTES + deeper / 32).min(2 << 30)
    }
}

impl Database {
    pub fn footprint(&self, family: &str) -> Result<Footprint> {
        let unflushed = self.property(family, properties::CUR_SIZE_ALL_MEM_TABLES)?;
        let mut footprint =
            Footprint { unflushed, blobs: self.blob_files(family)?, ..Footprint::default() };
        for file in self.files(family)? {
            footprint.tables += file.size as u64;
            footprint.level_zero += if file.level == 0 { file.size as u64 } else { 0 };
        }
        Ok(footprint)
    }

    pub fn blob_files(&self, family: &str) -> Result<BlobFiles> {
        // In this order, a file that goes meanwhile does not make the others seem to be garbage.
        Ok(BlobFiles {
            count: self.property(family, "rocksdb.num-blob-files")?,
            bytes: self.property(family, "rocksdb.live-blob-file-size")?,
            dead: self.property(family, "rocksdb.live-blob-file-garbage-size")?,
        })
    }

    pub fn estimated_rows(&self, family: &str) -> Result<u64> {
        self.property(family, properties::ESTIMATE_NUM_KEYS)
    }

    /// Roughly what `range` takes in tables, dead rows included.
    pub fn table_bytes(&self, family: &str, range: &KeyRange) -> u64 {
        let range = Range::new(&range.start, &range.end);
        self.raw().get_approximate_sizes_cf(self.family(family), &[range]).iter().sum()
    }

    /// What `range` takes in memtables, by walking it.
    pub fn memtable_bytes(&self, family: &str, range: &KeyRange) -> u64 {
        let mut options = ReadOptions::default();
        options.set_read_tier(ReadTier::Memtable);
        options.set_iterate_range(&range.start[..]..&range.end[..]);
        let (mut cursor, mut bytes) =
            (self.raw().raw_iterator_cf_opt(self.family(family), options), 0);
        cursor.seek_to_first();
        while let Some((key, row)) = cursor.item() {
            bytes += (key.len() + row.len()) as u64;
            cursor.next();
        }
        bytes
    }

    /// The whole key space, split where the files of the deepest level end.
    pub fn bottom_ranges(&self, family: &str) -> Result<Vec<KeyRange>> {
        let files = self.files(family)?;
        let bottom = files.iter().map(|file| file.level).max().filter(|level| *level > 0);
        let ends = files.iter().filter(|file| Some(file.level) == bottom);
        let mut bounds = Vec::from_iter(ends.filter_map(|it| it.end_key.as_deref()).map(successor));
        bounds.extend([Bytes::new(), Bytes::from_static(&[u8::MAX])]);
        bounds.sort();
        Ok(bounds.windows(2).map(|pair| pair[0].clone()..pair[1].clone()).collect())
    }

    /// Rewrites the tables of `range` without the rows that no snapshot sees. If the compaction itself
    /// fails, so does the next drain.
    pub fn compact(&self, family: &str, range: &KeyRange) -> Result<()> {
        let mut options = CompactOptions::default();
        // A file at the bottom has dead rows too, if a snapshot saw them when it was written. Files
        // that are newer than this call can be spared, unless they may come from a compaction that is
        // running already, and still keeps rows for a snapshot that has gone.
        let running = self.property(family, properties::NUM_RUNNING_COMPACTIONS)?;
        options.set_bottommost_level_compaction(match running {
            0 => BottommostLevelCompaction::ForceOptimized,
            _ => BottommostLevelCompaction::Force,
        });
        let (start, end) = (Some(&range.start), Some(&range.end));
        self.raw().compact_range_cf_opt(self.family(family), start, end, &options);
        Ok(())
    }

    /// Whether every open snapshot sees the first `writes` writes.
    pub fn snapshots_have_passed(&self, writes: u64) -> Result<bool> {
        let oldest = self.raw().property_int_value("rocksdb.oldest-snapshot-sequence");
        Ok(oldest.map_err(|error| self.failed("measure", &error))? >= Some(writes))
    }

    fn property(&self, family: &str, name: impl CStrLike) -> Result<u64> {
        let value = self.raw().property_int_value_cf(self.family(family), name);
        Ok(value.map_err(|error| self.failed("measure", &error))?.unwrap_or(0))
    }

    fn files(&self, family: &str) -> Result<Vec<LiveFile>> {
        let mut files = self.raw().live_files().map_err(|error| self.failed("list", &error))?;
        files.retain(|file| file.column_family_name == family);
        Ok(files)
    }
}
