//! Raft entries as records of the segment log.
//!
//! | Record | Holds |
//! | --- | --- |
//! | A [`BatchRecord`] labelled with a log id | An entry with a batch |
//! | A [`BatchRecord`] with no label | A batch that Raft never carried, as after a restore |
//! | [`CONTROL_RECORD`] | A blank entry, or a membership |

use std::ops::Range;

use foreshore_model::Result;
use foreshore_model::codec::Decoder;
use foreshore_state::BatchRecord;
use foreshore_storage::log::{self, Address, Log};
use openraft::EntryPayload;

use crate::group::raft::record::Record;
use crate::group::raft::types::{Entry, LogId, Proposal, proposal};

const CONTROL_RECORD: u8 = 2;

pub fn append_entry(log: &mut Log, entry: &Entry) -> Range<Address> {
    match proposal(entry) {
        Some(proposal) => BatchRecord::append(log, &entry.log_id.to_row(), &proposal.encoded),
        None => log.append(CONTROL_RECORD, &[&entry.to_row()]),
    }
}

/// None for a batch that is not an entry.
pub fn parse_entry(record: &log::Record) -> Result<Option<Entry>> {
    match BatchRecord::parse(record) {
        Some(BatchRecord { label, .. }) if label.is_empty() => Ok(None),
        Some(BatchRecord { label, encoded }) => Ok(Some(Entry {
            log_id: LogId::from_row(label)?,
            payload: EntryPayload::Normal(Proposal::from_encoded(encoded)),
        })),
        None if record.kind == CONTROL_RECORD => Entry::from_row(record.payload.clone()).map(Some),
        None => Err(Decoder::unknown("kind of log record", record.kind)),
    }
}
