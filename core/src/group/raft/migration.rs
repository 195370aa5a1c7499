//! Bringing a folder or a backup of format 1 to the present layout.
//!
//! Format 1 has the Raft log in a RocksDB of its own, `raft/`, and the commit log in a column family
//! of the state. Both are copied into one segment log, and renaming `raft/` commits the migration.
//! Until then the old data is whole, and each attempt makes the copy anew. After that the old data is
//! only deleted, the renamed folder last.

use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Batch;
use foreshore_model::{Position, Result, Timestamp};
use foreshore_state::{BatchRecord, Direction, Edit, KeyRange, Replica, Snapshot, Store, meta_key};
use foreshore_storage::free_bytes;
use foreshore_storage::log::{Log, NativeDir, check_format_1_mark};
use openraft::LogIdOptionExt;
use rocksdb::{DBRecoveryMode, DEFAULT_COLUMN_FAMILY_NAME, Options};

use super::folders::{Folders, STATE_DIR, lost_part};
use super::identity;
use super::log::{HardState, LogLimits, REMEDY, append_entry};
use super::record::Record;
use super::state::StoredState;
use super::types::{Entry, proposal};
use crate::files::{self, failed};
use crate::group::rocks::{Database, DbSnapshot, RocksStore};

const RAFT_DIR: &str = "raft";
const COPIED_RAFT_DIR: &str = "raft.copied";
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

/// Whether a state may come without its Raft log, as in a restore or a recovery.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RaftLog {
    Required,
    Optional,
}

pub struct Migration<'a> {
    pub folders: &'a Folders,
    pub limits: LogLimits,
    pub raft_log: RaftLog,
}

impl Migration<'_> {
    pub const STEPS: [fn(&Self) -> Result<()>; 5] = [
        Self::copy_position,
        Self::copy_logs,
        Self::commit,
        Self::remove_commit_log,
        Self::remove_raft_log,
    ];
    const STEPS_TO_COMMIT: usize = 3;

    /// Does nothing to a folder of the present format.
    pub fn run(&self) -> Result<()> {
        let families = Database::families(&self.state_dir())?;
        let done = if files::exists(&self.copied_raft_dir())? {
            Self::STEPS_TO_COMMIT
        } else if families.iter().any(|it| it == COMMITS)
            || families.is_empty() && files::exists(&self.raft_dir())?
        {
            0
        } else {
            return Ok(());
        };
        tracing::info!("upgrading {} from format 1", self.folders.dir.display());
        Self::STEPS[done..].iter().try_for_each(|step| step(self))
    }

    fn raft_dir(&self) -> PathBuf {
        self.folders.dir.join(RAFT_DIR)
    }

    fn copied_raft_dir(&self) -> PathBuf {
        self.folders.dir.join(COPIED_RAFT_DIR)
    }

    fn state_dir(&self) -> PathBuf {
        self.folders.state(*self.folders.generation())
    }

    fn store(&self) -> Result<RocksStore> {
        RocksStore::open_with(&self.state_dir(), &self.folders.memory, &[COMMITS])
    }

    fn copy_position(&self) -> Result<()> {
        let store = self.store()?;
        let Some((position, _)) = replica_row(&store)? else { return Ok(()) };
        let mut replica = Replica::default();
        (replica.position, replica.time) = position;
        store.sample_large_rows();
        store.write(&[replica.save_position()]).and_then(|()| store.flush())
    }

    fn copy_logs(&self) -> Result<()> {
        let state = StoredState::load(self.store()?)?;
        let raft = files::exists(&self.raft_dir())?.then(|| self.open_raft()).transpose()?;
        let hard = raft.as_ref().map(OldRaftLog::hard_state).transpose()?.flatten();
        self.check_pair(&state, hard)?;
        let dir = self.folders.log(*self.folders.generation());
        files::remove(&dir).and_then(|()| files::create(&dir))?;
        // A copy that has filled the disk must not keep it full.
        self.write_log(&dir, &state, raft).inspect_err(|_| _ = files::remove(&dir))?;
        hard.map_or(Ok(()), |hard| hard.save(&self.folders.hard_state()))
    }

    /// Half of a folder is left as it is, so that it opens whole once the other half is back.
    fn check_pair(&self, state: &StoredState, hard: Option<HardState>) -> Result<()> {
        let applied = state.applied.last_log_id;
        if applied < hard.and_then(|hard| hard.purged) {
            return Err(lost_part(&self.folders.dir, STATE_DIR));
        }
        let has_raft = hard.is_some_and(|hard| hard.vote.is_some() || applied.is_none());
        let has_new_log = files::exists(&self.folders.hard_state())?;
        let has_started = applied.is_some() || identity::is_recorded(&self.folders.dir)?;
        if !has_raft && has_started && (self.raft_log == RaftLog::Required || has_new_log) {
            return Err(lost_part(&self.folders.dir, RAFT_DIR));
        }
        Ok(())
    }

    fn write_log(
        &self,
        dir: &Path,
        state: &StoredState,
        mut raft: Option<OldRaftLog>,
    ) -> Result<()> {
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
        let mut log = Log::open(NativeDir::open(dir)?, self.limits.config(), |_| Ok(()))?;
        let free = free_bytes(&self.folders.dir).unwrap_or(u64::MAX);
        let room = free.saturating_sub(SPARE_BYTES + entry_bytes);
        copy_history(&state.store, history_end, room, &mut log)?;
        for entry in entries() {
            append_entry(&mut log, &entry?);
            sync_if_due(&mut log)?;
        }
        log.sync()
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
        check_format_1_mark(&dir.join("synced"), &dir, writes, REMEDY)?;
        Ok(OldRaftLog { contents: DbSnapshot::of(&db), writes })
    }

    fn commit(&self) -> Result<()> {
        let (from, to) = (self.raft_dir(), self.copied_raft_dir());
        if !files::exists(&from)? {
            return files::create(&to);
        }
        fs::rename(&from, &to).map_err(failed("rename", &from))?;
        files::sync(&self.folders.dir)
    }

    fn remove_raft_log(&self) -> Result<()> {
        files::remove(&self.copied_raft_dir()).and_then(|()| files::sync(&self.folders.dir))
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
