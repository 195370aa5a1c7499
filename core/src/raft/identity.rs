//! A core's Raft id, kept a second time outside its log.
//!
//! A log that is lost takes the core's votes with it, and a new log gets a new id. Without this
//! record, a founder that had lost its data would found the cluster again beside the others.

use std::path::Path;

use foreshore_model::{Error, Result};
use foreshore_wire::write_atomically;

use super::types::NodeId;

const FILE: &str = "voter";

pub fn record(dir: &Path, id: NodeId) -> Result<()> {
    write_atomically(dir.join(FILE), id.to_string())
}

pub fn check(dir: &Path, id: NodeId) -> Result<()> {
    match std::fs::read_to_string(dir.join(FILE)) {
        Ok(known) if known.trim() == id.to_string() => Ok(()),
        Ok(_) => Err(Error::invalid(format!(
            "{} has lost this core's log and data, so the core cannot vote as itself again; \
             `cluster remove` it and join with an empty folder, or restore a backup",
            dir.display()
        ))),
        Err(_) => record(dir, id),
    }
}
