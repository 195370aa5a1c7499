//! A store, with the rows that say how far through the log it has come.

use std::path::Path;

use foreshore_model::Result;
use foreshore_state::{Edit, Replica, Snapshot, Store, meta_key};

use super::record::Record;
use super::types::Applied;
use crate::group::rocks::{Memory, RocksStore};

const APPLIED: &str = "raft";

pub fn save_applied(applied: &Applied) -> Edit {
    Edit::Put(meta_key(APPLIED), applied.to_row())
}

/// A store, and where it stood when it was opened.
pub struct StoredState {
    pub store: RocksStore,
    pub replica: Replica,
    pub applied: Applied,
}

impl StoredState {
    pub fn open(dir: &Path, memory: &Memory) -> Result<Self> {
        Self::load(RocksStore::open(dir, memory)?)
    }

    pub fn load(store: RocksStore) -> Result<Self> {
        let snapshot = store.snapshot()?;
        let applied = snapshot.get(&meta_key(APPLIED))?.map(Applied::from_row).transpose()?;
        Ok(Self { replica: Replica::load(&snapshot)?, applied: applied.unwrap_or_default(), store })
    }
}
