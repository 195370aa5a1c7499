//! RocksDB's options, and how one memory budget is split between the state and the Raft log.
//!
//! | use | share, at most |
//! | --- | --- |
//! | two write buffers, and the batch and memtable that one is drained through | 4/16 |
//! | Raft entries: those in flight, and the most recent | 3/16 |
//! | the filter of items | 1/32 |
//! | row cache | 7/10 of the rest |
//! | block cache, with indexes, filters and large rows | 3/10 of the rest |

use rocksdb::{BlockBasedOptions, Cache, DBCompressionType, DataBlockIndexType, LogLevel, Options};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// The size of the files in the first levels. Each deeper level's are twice as large.
const FILE_BYTES: u64 = 16 << 20;
/// Merging level 0 rewrites all of the next level, which is most of what RocksDB spends on a write. So
/// it waits for twice RocksDB's usual number of files. A scan pays for that, but few gets reach them.
const LEVEL_ZERO_FILES: u8 = 8;
/// About the most that one compaction takes in beyond level 0: a file, and those below it. It needs
/// as much free disk while it runs.
pub(super) const COMPACTION_BYTES: u64 = 12 * FILE_BYTES;
/// A row of this size or more goes to a blob file.
pub(super) const BLOB_BYTES: usize = 8 * KIB;
pub(super) const BLOB_FILE_BYTES: u64 = 32 << 20;

/// A memory budget. Clones share one block cache.
#[derive(Clone)]
pub struct Memory {
    blocks: Cache,
    /// A sixteenth of the budget, up to the size past which a larger write buffer gains little.
    share: usize,
    row_cache_bytes: usize,
}

impl Memory {
    /// A budget below 16 MiB is raised to that.
    pub fn within(bytes: u64) -> Self {
        let bytes = usize::try_from(bytes).unwrap_or(usize::MAX).max(16 * MIB);
        let share = (bytes / 16).min(32 * MIB);
        let caches = bytes - 7 * share - share / 2;
        let row_cache_bytes = caches / 10 * 7;
        let blocks = Cache::new_hyper_clock_cache(caches - row_cache_bytes, 0);
        Self { blocks, share, row_cache_bytes }
    }

    pub(super) fn buffer_bytes(&self) -> usize {
        self.share
    }

    pub(super) fn filter_bytes(&self) -> usize {
        self.share / 2
    }

    pub(super) fn row_cache_bytes(&self) -> usize {
        self.row_cache_bytes
    }

    pub(crate) fn recent_entry_bytes(&self) -> u64 {
        self.share as u64
    }

    /// For entries that are proposed or received, and not yet applied.
    pub(crate) fn in_flight_bytes(&self) -> u32 {
        2 * self.share as u32
    }

    pub(super) fn rows(&self) -> Options {
        let mut options = self.family();
        // Scans slow down over runs of deleted rows, so files that hold such runs compact early.
        options.add_compact_on_deletion_collector_factory(16_384, 8_192, 0.0);
        // Their garbage collection stays off here. `blob_files` turns it on when that pays.
        options.set_enable_blob_files(true);
        options.set_min_blob_size(BLOB_BYTES as u64);
        options.set_blob_file_size(BLOB_FILE_BYTES);
        options.set_blob_compression_type(DBCompressionType::Lz4);
        options.set_blob_cache(&self.blocks);
        options
    }

    pub(super) fn family(&self) -> Options {
        // RocksDB would rewrite a new bottom file at once, only to clear its sequence numbers, and
        // the next backup would have to copy it all again. This waits a week.
        let mut options = Options::default()
            .get_options_from_string("bottommost_file_compaction_delay=604800")
            .expect("RocksDB knows the option");
        options.set_block_based_table_factory(&self.table());
        options.set_compression_type(DBCompressionType::Lz4);
        // Each drain ends with a flush, before a memtable is this large.
        options.set_write_buffer_size(2 * self.share);
        options.set_level_zero_file_num_compaction_trigger(LEVEL_ZERO_FILES.into());
        // The base level is about as large as the level 0 that is merged into it.
        options.set_max_bytes_for_level_base(u64::from(LEVEL_ZERO_FILES) * self.share as u64);
        options.set_target_file_size_base(FILE_BYTES);
        options.set_target_file_size_multiplier(2);
        options.set_max_compaction_bytes(COMPACTION_BYTES);
        options
    }

    fn table(&self) -> BlockBasedOptions {
        let mut table = BlockBasedOptions::default();
        table.set_block_size(4 * KIB);
        // A get hashes its key to a run of four rows, where it would search and then decode up to 16.
        table.set_data_block_index_type(DataBlockIndexType::BinaryAndHash);
        table.set_block_restart_interval(4);
        table.set_bloom_filter(10.0, false);
        table.set_block_cache(&self.blocks);
        table.set_cache_index_and_filter_blocks(true);
        table.set_pin_l0_filter_and_index_blocks_in_cache(true);
        table
    }
}

pub(super) fn database() -> Options {
    let mut options = Options::default();
    options.create_if_missing(true);
    options.create_missing_column_families(true);
    options.set_atomic_flush(true);
    // There is one writer.
    options.set_allow_concurrent_memtable_write(false);
    options.set_max_background_jobs(4);
    options.set_max_open_files(512);
    // Files go out as they are written, so that a sync of the Raft log never queues behind one.
    options.set_bytes_per_sync(MIB as u64);
    // The last reader of an obsolete file may be an async thread.
    options.set_avoid_unnecessary_blocking_io(true);
    options.set_log_level(LogLevel::Warn);
    options.set_max_log_file_size(MIB);
    options.set_keep_log_file_num(3);
    options.set_stats_dump_period_sec(0);
    options.set_stats_persist_period_sec(0);
    options
}
