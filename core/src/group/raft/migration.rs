//! Bringing a folder or a backup of format 1 to the present layout.
//!
//! Format 1 has the Raft log in a RocksDB of its own, `raft/`, and the commit log in a column family
//! of the state. Both go into one segment log, which is built under another name and then renamed.
//! Until that rename the old data is whole, and after it the old data is only deleted. Every step can
//! be repeated, and while any is left to do, `raft/` or the column family is still there.

use std::fs;
use std::path::PathBuf;

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Batch;
use foreshore_model::{Position, Result, Timestamp};
use foreshore_state::{BatchRecord, Direction, Edit, KeyRange, Replica, Snapshot, Store, meta_key};
use foreshore_storage::log::{Log, NativeDir};
use foreshore_storage::{SyncMark, free_bytes};
use openraft::LogIdOptionExt;
use rocksdb::{DBRecoveryMode, DEFAULT_COLUMN_FAMILY_NAME, Options};

use super::folders::{Folders, LOG_DIR};
use super::log::{HardState, LogLimits, REMEDY, append_entry};
use super::record::Record;
use super::state::StoredState;
use super::types::{Entry, proposal};
use crate::files::{self, failed};
use crate::group::rocks::{Database, DbSnapshot, RocksStore};

const RAFT_DIR: &str = "raft";
/// In the state: batches, in order.
const COMMITS: &str = "commits";
/// In the Raft log: entries, by index.
const ENTRIES: &str = "entries";
const SINGLES: &str = DEFAULT_COLUMN_FAMILY_NAME;
/// The state's row that holds a [`ReplicaRow`].
const REPLICA: &str = "replica";
const WRITE_BYTES: u64 = 4 << 20;
/// The oldest history is left out if it would not leave this much of the disk free.
const SPARE_BYTES: u64 = 128 << 20;

/// The position and its time, and the commit log's floor and size.
type ReplicaRow = ((Position, Timestamp), (Position, u64));

pub(super) struct Migration<'a> {
    pub folders: &'a Folders,
    pub generation: u64,
    pub limits: LogLimits,
}

/// Does nothing to a folder of the present format.
pub fn run(folders: &Folders, generation: u64, limits: LogLimits) -> Result<()> {
    let migration = Migration { folders, generation, limits };
    let has_commits =
        Database::families(&folders.state(generation))?.iter().any(|it| it == COMMITS);
    if has_commits || files::exists(&migration.raft_dir())? {
        tracing::info!("upgrading {} from format 1", folders.dir.display());
        Migration::STEPS.iter().try_for_each(|step| step(&migration))?;
    }
    Ok(())
}

impl Migration<'_> {
    pub const STEPS: [fn(&Self) -> Result<()>; 5] = [
        Self::copy_position,
        Self::build_log,
        Self::publish_log,
        Self::remove_raft_log,
        Self::remove_commit_log,
    ];

    fn raft_dir(&self) -> PathBuf {
        self.folders.dir.join(RAFT_DIR)
    }

    fn draft(&self) -> PathBuf {
        self.folders.dir.join(LOG_DIR).join("draft")
    }

    fn has_log(&self) -> Result<bool> {
        files::exists(&self.folders.log(self.generation))
    }

    fn store(&self) -> Result<RocksStore> {
        RocksStore::open_with(
            &self.folders.state(self.generation),
            &self.folders.memory,
            &[COMMITS],
        )
    }

    fn copy_position(&self) -> Result<()> {
        let store = self.store()?;
        let Some((position, _)) = replica_row(&store)? else { return Ok(()) };
        let mut replica = Replica::default();
        (replica.position, replica.time) = position;
        store.write(&[replica.save_position()]).and_then(|()| store.flush())
    }

    fn build_log(&self) -> Result<()> {
        if self.has_log()? {
            return Ok(());
        }
        files::remove(&self.draft())?;
        // A draft that has filled the disk must not keep it full.
        self.write_draft().inspect_err(|_| _ = files::remove(&self.draft()))
    }

    fn write_draft(&self) -> Result<()> {
        let state = StoredState::load(self.store()?)?;
        let mut raft = files::exists(&self.raft_dir())?.then(|| self.open_raft()).transpose()?;
        let hard = raft.as_ref().map(OldRaftLog::hard_state).transpose()?.flatten();
        // Entries that end short of the state are all applied, and would leave a gap in its history.
        let last = raft.iter().flat_map(|it| it.entries(Direction::Backward)).next().transpose()?;
        raft.take_if(|_| last.map(|it| it.log_id.index) < state.applied.last_log_id.index());
        let entries = || raft.iter().flat_map(|it| it.entries(Direction::Forward));

        // A batch that is in both logs is taken from Raft's.
        let (mut history_end, mut entry_bytes) = (u64::MAX, 0);
        for entry in entries() {
            if let Some(proposal) = proposal(&entry?) {
                let batch = Batch::peek(&proposal.encoded)?;
                entry_bytes += proposal.encoded.len() as u64;
                if state.replica.has_reached(batch.through) {
                    history_end = history_end.min(batch.after.seq);
                }
            }
        }
        let mut log = Log::open(NativeDir::open(&self.draft())?, self.limits.config(), |_| Ok(()))?;
        let free = free_bytes(&self.folders.dir).unwrap_or(u64::MAX);
        let room = free.saturating_sub(SPARE_BYTES + entry_bytes);
        copy_history(&state.store, history_end, room, &mut log)?;
        for entry in entries() {
            append_entry(&mut log, &entry?);
            sync_if_due(&mut log)?;
        }
        log.sync()?;
        hard.map_or(Ok(()), |hard| hard.save(&self.folders.hard_state()))
    }

    fn open_raft(&self) -> Result<OldRaftLog> {
        let (dir, mut options) = (self.raft_dir(), Options::default());
        // A crash may cut the last record short. By default, RocksDB would also pass over damage, and
        // drop the acknowledged writes that follow it.
        options.set_wal_recovery_mode(DBRecoveryMode::TolerateCorruptedTailRecords);
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        let db =
            Database::open(&dir, &options, [SINGLES, ENTRIES].map(|it| (it, options.clone())))?;
        let writes = db.raw().latest_sequence_number();
        SyncMark::check(&dir.join("synced"), &dir, writes, REMEDY)?;
        Ok(OldRaftLog { contents: DbSnapshot::of(&db), writes })
    }

    fn publish_log(&self) -> Result<()> {
        let to = self.folders.log(self.generation);
        if !self.has_log()? {
            fs::rename(self.draft(), &to).map_err(failed("move a log to", &to))?;
        }
        files::sync(&self.folders.dir.join(LOG_DIR))
    }

    fn remove_raft_log(&self) -> Result<()> {
        files::remove(&self.raft_dir()).and_then(|()| files::sync(&self.folders.dir))
    }

    fn remove_commit_log(&self) -> Result<()> {
        let store = self.store()?;
        store.write(&[Edit::Delete(meta_key(REPLICA))]).and_then(|()| store.flush())?;
        store.drop_family(COMMITS)
    }
}

fn replica_row(store: &RocksStore) -> Result<Option<ReplicaRow>> {
    store.snapshot()?.get(&meta_key(REPLICA))?.map(Decode::from_bytes).transpose()
}

fn all_keys() -> KeyRange {
    Bytes::new()..Bytes::from_static(&[u8::MAX])
}

/// Appends the batches through sequence number `end`, but of the whole log only the newest `room` bytes.
fn copy_history(store: &RocksStore, end: u64, room: u64, log: &mut Log) -> Result<()> {
    let bytes = replica_row(store)?.map_or(0, |(_, (_, bytes))| bytes);
    let mut to_skip = bytes.saturating_sub(room);
    if to_skip > 0 {
        tracing::warn!("the disk is nearly full, so the oldest of the commit log is left out");
    }
    let snapshot = DbSnapshot::of(store.database());
    for row in snapshot.scan(COMMITS, all_keys(), Direction::Forward) {
        let (key, encoded) = match row {
            Ok(row) => row,
            // The state has all that history held, so its loss must not keep the core from starting.
            Err(error) if error.message().contains("Corruption") => {
                tracing::warn!("{error}, so the commit log starts after it");
                break;
            }
            Err(error) => return Err(error),
        };
        if Batch::peek(&encoded)?.through.seq > end {
            break;
        }
        if to_skip == 0 {
            BatchRecord::append(log, &[], &encoded);
            sync_if_due(log)?;
        }
        to_skip = to_skip.saturating_sub((key.len() + encoded.len()) as u64);
    }
    Ok(())
}

fn sync_if_due(log: &mut Log) -> Result<()> {
    if log.end() - log.reader().end() >= WRITE_BYTES { log.sync() } else { Ok(()) }
}

struct OldRaftLog {
    contents: DbSnapshot,
    writes: u64,
}

impl OldRaftLog {
    fn entries(&self, direction: Direction) -> impl Iterator<Item = Result<Entry>> {
        self.contents.scan(ENTRIES, all_keys(), direction).map(|row| Entry::from_row(row?.1))
    }

    fn single<T: Record>(&self, name: &str) -> Result<Option<T>> {
        self.contents.get(SINGLES, name.as_bytes())?.map(T::from_row).transpose()
    }

    fn hard_state(&self) -> Result<Option<HardState>> {
        let (vote, purged) = (self.single("vote")?, self.single("purged")?);
        let write_offset = self.writes;
        Ok(self.single("node")?.map(|node| HardState { node, vote, purged, write_offset }))
    }
}
