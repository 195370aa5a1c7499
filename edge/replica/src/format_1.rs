//! Migrating a folder of format 1, which has the commit log and the edge's own rows in one B-tree.
//!
//! The old file is only read, and the driver removes it afterwards. So after a crash the migration
//! starts again from the beginning.

use foreshore_model::codec::Decode;
use foreshore_model::commit::Batch;
use foreshore_model::{Error, Position, Result, Timestamp};
use foreshore_state::keys::prefixed;
use foreshore_state::{Direction, Edit, Snapshot, Table, meta_key};
use serde::Deserialize;

use crate::log::{self, EdgeLog, Meta};
use crate::machine::{CLUSTER, Config};
use crate::outbox::FORGOTTEN;
use crate::outcomes::OutcomeFile;
use crate::storage::{Storage, unpack};

/// The first byte of the keys of the batches.
const COMMIT_LOG_TABLE: u8 = 32;

/// The meta row `edge`.
#[derive(Default, Deserialize)]
struct Counters {
    generation: u64,
    last_entry: u64,
    clock_correction: i64,
    time: Timestamp,
}

/// The meta row `replica`: the position and its time, then the commit log's floor and its size.
type Positions = ((Position, Timestamp), (Position, u64));

/// Makes a log with all that `old` holds, in place of any log that `storage` has.
pub fn migrate_format_1(storage: &impl Storage, config: Config, old: &impl Snapshot) -> Result<()> {
    let counters = old.get(&meta_key("edge"))?.map(|row| unpack(&row)).transpose()?;
    let Counters { generation, last_entry, clock_correction, time: now } =
        counters.unwrap_or_default();
    let positions = old.get(&meta_key("replica"))?.map(Positions::from_bytes).transpose()?;
    let ((position, time), (floor, _)) = positions.unwrap_or_default();

    let dir = storage.open_dir(log::FOLDER)?;
    let empty = || dir.list()?.iter().try_for_each(|name| dir.remove(name));
    empty().map_err(|cause| Error::internal(format!("cannot empty {dir}: {cause}")))?;
    let (mut log, _) = EdgeLog::open(dir.clone(), config.log(), false)?;
    let mut outcomes = OutcomeFile::open(storage, config.outcome_bytes(), false)?;
    let newest_request = now;
    log.meta =
        Meta { generation, last_entry, clock_correction, now, newest_request, ..Meta::default() };
    log.restart(floor, time)?;

    for name in [CLUSTER, FORGOTTEN] {
        let key = meta_key(name);
        old.get(&key)?.into_iter().for_each(|row| log.edit(Edit::Put(key.clone(), row)));
    }
    let commits = prefixed(vec![COMMIT_LOG_TABLE].into());
    let own = [Table::Outcome, Table::Outbox, Table::Rejected, Table::Undone].map(Table::range);
    for range in own.into_iter().chain([commits.clone()]) {
        for row in old.scan(range, Direction::Forward) {
            let (key, row) = row?;
            if commits.contains(&key) {
                let batch = Some(Batch::peek(&row)?).filter(|it| it.extends(log.position()));
                log.append_batch(&batch.ok_or_else(|| gap(storage, log.position()))?, &row);
            } else {
                log.edit(Edit::Put(key, row));
            }
            if log.is_write_full() {
                log.sync()?;
                outcomes.flush(&mut log)?;
            }
        }
    }
    if log.position() == position { log.sync() } else { Err(gap(storage, log.position())) }
}

fn gap(storage: &impl Storage, after: Position) -> Error {
    Error::internal(format!("the commit log in {storage} has a gap after {after}"))
}
