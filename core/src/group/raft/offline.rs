//! A stopped core's data, opened to become the start of a new cluster of one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_model::codec::Encode;
use foreshore_model::commit::Batch;
use foreshore_state::{Direction, Edit, Replica, Snapshot, Store, Table, View, meta_key};
use openraft::impls::leader_id_adv::LeaderId;

use super::folders::{Folders, LOG_DIR, lost_part};
use super::identity;
use super::log::{Change, Disk};
use super::record::Record;
use super::types::{
    Applied, LogId, NodeId, NodeInfo, RaftMembership, StoredMembership, Vote, proposal,
};
use crate::files;
use crate::group::rocks::{Memory, RocksSnapshot, RocksStore};

const MEMORY_BYTES: u64 = 256 << 20;

pub struct Offline {
    dir: PathBuf,
    memory: Memory,
    store: RocksStore,
    replica: Replica,
}

impl Offline {
    /// Makes the place for a store's files in a folder that has none.
    pub fn first_state(dir: &Path) -> Result<PathBuf> {
        let first = dir.join("state/0");
        files::create(&dir.join("state")).and_then(|()| files::create(&first)).map(|()| first)
    }

    pub fn open(dir: &Path) -> Result<Self> {
        let (_, store) = Folders::open(dir, Memory::within(MEMORY_BYTES))?;
        let replica = Replica::load(&store.snapshot()?)?;
        Ok(Self { dir: dir.into(), memory: Memory::within(MEMORY_BYTES), store, replica })
    }

    pub fn view(&self) -> Result<Arc<View<RocksSnapshot>>> {
        Ok(Arc::new(View::new(self.store.snapshot()?, self.replica.clone())))
    }

    /// Has the store check every block against its checksum.
    pub fn read_everything(&self) -> Result<()> {
        let (snapshot, log) = (self.store.snapshot()?, Table::Log.range());
        let ranges =
            [Bytes::new()..log.start.clone(), log.end.clone()..Bytes::from_static(&[u8::MAX]), log];
        ranges
            .into_iter()
            .flat_map(|range| snapshot.scan(range, Direction::Forward))
            .try_for_each(|row| row.map(drop))
    }

    pub fn apply(&mut self, batch: &Batch) -> Result<()> {
        let mut edits = Vec::new();
        self.replica.apply(batch, batch.to_bytes(), &mut edits)?;
        self.store.write(&edits)
    }

    /// None if the folder has no log, as in a restore.
    fn log(&self) -> Result<Option<Disk>> {
        let dir = self.dir.join(LOG_DIR);
        let exists = dir.try_exists().map_err(files::failed("read", &dir))?;
        exists.then(|| Disk::open(&dir, &self.memory)).transpose()
    }

    /// Refuses a state that its log does not lead on from.
    pub fn check_against_log(&self) -> Result<()> {
        let applied =
            self.store.snapshot()?.get(&meta_key("raft"))?.map(Applied::from_row).transpose()?;
        let purged = self.log()?.map_or(Ok(None), |log| log.contents().purged())?;
        if applied.and_then(|it| it.last_log_id) < purged {
            return Err(lost_part(&self.dir, "state"));
        }
        Ok(())
    }

    /// Applies all that the Raft log holds. An entry that this core never saw committed may have
    /// been acknowledged all the same, by a leader that counted this copy of it.
    pub fn apply_whole_log(&mut self) -> Result<()> {
        if let Some(log) = self.log()? {
            for entry in log.contents().entries(0..u64::MAX) {
                let batch = proposal(&entry?).map(|it| it.take_batch()).transpose()?;
                if let Some(batch) = batch.filter(|batch| self.replica.extends(batch)) {
                    self.apply(&batch)?;
                }
            }
        }
        self.store.flush()
    }

    /// Gives the state a log of its own, under a new id that no other core will call. The log starts
    /// out purged, so that a core that joins later is sent the state and not an empty history.
    pub fn bootstrap(self, info: NodeInfo) -> Result<()> {
        let id: NodeId = rand::random();
        let leader_id = LeaderId { term: 1, node_id: id };
        let start = LogId::new(leader_id, 1);
        let members = RaftMembership::new(vec![[id].into()], BTreeMap::from([(id, info)]));
        let last_membership =
            StoredMembership::new(Some(start), members.expect("its voter is a member"));
        let applied = Applied { last_log_id: Some(start), last_membership };
        self.store.write(&[Edit::Put(meta_key("raft"), applied.to_row())])?;
        self.store.flush()?;

        let dir = self.dir.join(LOG_DIR);
        files::remove(&dir).and_then(|()| files::create(&dir))?;
        let vote = Change::Vote(Vote { leader_id, committed: false });
        Disk::open(&dir, &self.memory)?.write(&[
            Change::Name(id),
            vote,
            Change::Purge(0..2, start),
        ])?;
        identity::record(&self.dir, id)
    }
}
