//! The Foreshore core: RocksDB, Raft and the sequencer.

pub mod raft;
pub mod rocks;
