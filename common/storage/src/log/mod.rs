//! The segment log: checksummed records, appended to a series of files.
//!
//! A record's [`Address`] is its offset in the concatenation of all the segments that the log has
//! ever had. The records that share a [`Log::sync`] are one *write*, which a crash leaves whole or
//! absent. Space is freed by removing whole segments from the start.
//!
//! One [`Log`] writes. A [`Reader`] is a snapshot of what was synced, for any thread.
//!
//! Opening has to tell a *torn* write, which a crash cut short and nobody was told of, from *damage*
//! to one that was synced. A write is known to have been synced if a later one follows it, or if the
//! *sync mark* covers it. The mark is a second file, written after each sync and never synced
//! itself, so a power cut can leave it behind the log but never ahead.
//!
//! No library does this job here. `raft-engine` indexes every entry in memory and needs threads,
//! `okaywal` calls its format unstable, and the same log has to run in a browser and in the
//! simulation.

#[cfg(unix)]
mod checkpoint;
mod dir;
#[cfg(unix)]
mod format_1;
mod memory;
mod reader;
mod record;
mod recovery;
#[cfg(test)]
mod tests;
mod writer;

#[cfg(unix)]
pub use checkpoint::{checkpoint, is_log_file};
pub use dir::{Dir, File, NativeDir};
#[cfg(unix)]
pub use format_1::check_format_1_mark;
pub use memory::MemoryDir;
pub use reader::Reader;
pub use record::{Address, Record};
pub use recovery::{Damage, Found, decode_sync_mark};
pub use writer::{Config, Log};
