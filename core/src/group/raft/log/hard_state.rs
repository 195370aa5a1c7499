//! The little that Raft stores besides its entries. It is one file, replaced whole.

use std::path::Path;

use bytes::Bytes;
use foreshore_model::codec::{Decoder, Encoder};
use foreshore_model::{Error, Result};
use foreshore_storage::{read_if_there, write_atomically};

use crate::group::raft::record::Record;
use crate::group::raft::types::{LogId, NodeId, Vote};

pub const REMEDY: &str = "replace this core, or restore from a backup if it is the only one";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HardState {
    pub node: NodeId,
    pub vote: Option<Vote>,
    /// Records through this id are only history, though they may still be in the segments.
    pub purged: Option<LogId>,
    /// Added to the log's end, it gives the [`WriteCount`](super::WriteCount).
    pub write_offset: u64,
}

fn checksum(body: &[u8]) -> [u8; 8] {
    *blake3::hash(body).as_bytes().first_chunk().expect("a hash is longer")
}

impl HardState {
    /// For a node with a new id.
    pub fn new() -> Self {
        Self { node: rand::random(), vote: None, purged: None, write_offset: 0 }
    }

    pub fn load(path: &Path) -> Result<Option<Self>> {
        let Some(bytes) = read_if_there(path)? else { return Ok(None) };
        match bytes.split_last_chunk() {
            Some((body, sum)) if *sum == checksum(body) => {
                Self::from_row(Bytes::copy_from_slice(body)).map(Some)
            }
            _ => Err(Error::internal(format!("{} is corrupt; {REMEDY}", path.display()))),
        }
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let body = self.to_row();
        write_atomically(path, [&body[..], &checksum(&body)].concat())
    }
}

impl Record for HardState {
    fn put(&self, out: &mut Encoder) {
        out.put(&self.write_offset).put(&self.node);
        self.vote.put(out);
        self.purged.put(out);
    }

    fn take(input: &mut Decoder) -> Result<Self> {
        Ok(Self {
            write_offset: input.take()?,
            node: input.take()?,
            vote: Record::take(input)?,
            purged: Record::take(input)?,
        })
    }
}
