//! The core's own parsers, compiled from its files, since linking it would bring in wasmtime and
//! RocksDB.

#[path = "../../../../core/src/group/raft/record.rs"]
pub mod record;
#[path = "../../../../core/src/backup/segment.rs"]
pub mod segment;
#[path = "../../../../core/src/group/raft/types.rs"]
pub mod types;

/// Where `segment` gets the last part of a name, which it never reads.
mod layout {
    pub fn hash(bytes: &[u8]) -> String {
        blake3::hash(bytes).to_string()
    }
}
