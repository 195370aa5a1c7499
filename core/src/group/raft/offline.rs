//! A stopped core's data, opened to become the start of a new cluster of one.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::Batch;
use foreshore_state::{BatchRecord, Direction, Retention, Snapshot, Store, Table, View};
use foreshore_storage::log::Address;
use openraft::LogIdOptionExt;
use openraft::impls::leader_id_adv::LeaderId;

use super::folders::{Folders, LOG_DIR, STATE_DIR};
use super::log::{HardState, LogLimits, Scan};
use super::migration::{Migration, RaftLog};
use super::state::{StoredState, save_applied};
use super::stored::Stored;
use super::types::{Applied, LogId, NodeInfo, RaftMembership, StoredMembership, Vote};
use super::{applied, identity};
use crate::files;
use crate::group::rocks::{Memory, RocksSnapshot};

const MEMORY_BYTES: u64 = 256 << 20;
/// It only sizes segments and the index. Nothing is trimmed until the core starts.
const RETENTION: Retention = Retention { bytes: 1 << 30, age: Duration::from_hours(7 * 24) };
const READ_BYTES: usize = 4 << 20;

pub struct Offline {
    folders: Folders,
    state: StoredState,
    scan: Scan,
    /// No record of the log has this index, or a later one.
    unused_index: u64,
}

impl Offline {
    /// Makes the place for a backup's files in a folder that has no state.
    pub fn first_state(dir: &Path) -> Result<PathBuf> {
        let first = dir.join(STATE_DIR).join("0");
        files::create(&dir.join(STATE_DIR)).and_then(|()| files::create(&first)).map(|()| first)
    }

    /// Opens what a backup has put in [`Self::first_state`], if anything.
    pub fn open_restored(dir: &Path) -> Result<Self> {
        let folders = Folders::open(dir, Memory::within(MEMORY_BYTES))?;
        folders.take_log(&folders.state(0), 0)?;
        let limits = LogLimits::new(RETENTION);
        Migration { folders: &folders, limits, raft_log: RaftLog::Optional }.run()?;
        let state = StoredState::open(&folders.state(0), &folders.memory)?;
        let scan = Scan::import(&folders.log(0), limits, &state.replica)?;
        let unused_index = state.applied.last_log_id.next_index();
        Ok(Self { folders, state, scan, unused_index })
    }

    /// Refuses a state that its log does not lead on from.
    pub fn open(dir: &Path) -> Result<Self> {
        let folders = Folders::open(dir, Memory::within(MEMORY_BYTES))?;
        let Stored { state, scan, extent, .. } =
            Stored::open(&folders, LogLimits::new(RETENTION), RaftLog::Optional)?;
        Ok(Self { folders, state, scan, unused_index: extent.last().next_index() })
    }

    pub fn view(&self) -> Result<Arc<View<RocksSnapshot>>> {
        let (snapshot, replica) = (self.state.store.snapshot()?, self.state.replica.clone());
        Ok(Arc::new(View::new(snapshot, replica, self.scan.commits.clone())))
    }

    /// Has the store check every block against its checksum.
    pub fn read_everything(&self) -> Result<()> {
        let snapshot = self.state.store.snapshot()?;
        // The first range covers one column family, and the second the other.
        [Bytes::new()..Bytes::from_static(&[u8::MAX]), Table::Outcome.range()]
            .into_iter()
            .flat_map(|range| snapshot.scan(range, Direction::Forward))
            .try_for_each(|row| row.map(drop))
    }

    /// The log is synced first, so that the state is never ahead of its history.
    pub fn apply(&mut self, batch: &Batch) -> Result<()> {
        let span = BatchRecord::append(&mut self.scan.log, &[], &batch.to_bytes());
        self.scan.log.sync()?;
        self.advance(span, batch)
    }

    fn advance(&mut self, span: Range<Address>, batch: &Batch) -> Result<()> {
        let (replica, mut edits) = (&mut self.state.replica, Vec::new());
        replica.apply(batch, &mut edits)?;
        edits.push(replica.save_position());
        self.scan.commits.index(span, batch);
        self.scan.commits.set_reader(self.scan.log.reader().clone());
        self.state.store.write(&edits)
    }

    /// Applies all that the log holds. An entry that this core never saw committed may have been
    /// acknowledged all the same, by a leader that counted this copy of it.
    pub fn apply_whole_log(&mut self) -> Result<()> {
        let segments = self.scan.log.reader().clone();
        for record in segments.scan(self.scan.unapplied_from, READ_BYTES) {
            let record = record?;
            let batch = BatchRecord::parse(&record).map(|it| Batch::from_bytes(it.encoded));
            if let Some(batch) = batch.transpose()?.filter(|it| self.state.replica.extends(it)) {
                self.advance(record.span, &batch)?;
            }
        }
        self.state.store.flush()
    }

    /// Starts Raft anew, under an id that no other core will call. Its log starts out purged past
    /// every record, so those are only history, and a core that joins later is sent the state.
    pub fn bootstrap(self, info: NodeInfo) -> Result<()> {
        let hard = HardState::new();
        let leader_id = LeaderId { term: 1, node_id: hard.node };
        let start = LogId::new(leader_id, self.unused_index.max(1));
        let members =
            RaftMembership::new(vec![[hard.node].into()], BTreeMap::from([(hard.node, info)]));
        let last_membership =
            StoredMembership::new(Some(start), members.expect("its voter is a member"));
        let applied = Applied { last_log_id: Some(start), last_membership };
        self.state.store.write(&[save_applied(&applied)])?;
        self.state.store.flush()?;

        applied::remove(&self.folders.dir.join(LOG_DIR))?;
        let vote = Some(Vote { leader_id, committed: false });
        HardState { vote, purged: Some(start), ..hard }.save(&self.folders.hard_state())?;
        identity::record(&self.folders.dir, hard.node)
    }
}
