//! A history for tests: batch `n` is commit `n`, and sets row `n`.

mod consensus;
mod history;
mod leadership;
mod migration;
mod storage;

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use foreshore_model::codec::Encode;
use foreshore_model::commit::{Batch, Commit, Effect};
use foreshore_model::{Epoch, Position, Priority, Result, Role, Timestamp};
use foreshore_net::Authority;
use foreshore_state::{Direction, Retention, Snapshot, Table, View};
use futures::future::try_join_all;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::{EntryPayload, LogIdOptionExt};
use tempfile::TempDir;
use tokio_util::task::TaskTracker;

use super::consensus::open_storage;
use super::log::{LogLimits, LogStore, WriteCount};
use super::machine::Machine;
use super::types::{Entry, LogId, Proposal};
use super::{Consensus, NodeInfo, Peers};
use crate::group::rocks::{Memory, RocksSnapshot};

const KEEP_ALL: Retention = Retention { bytes: u64::MAX, age: Duration::from_hours(1) };

const SMALL_LOG: LogLimits = LogLimits { retention: KEEP_ALL, raft_bytes: 256 << 10 };

fn memory() -> Memory {
    Memory::within(16 << 20)
}

fn founder() -> (Peers, Option<NodeInfo>) {
    let dir = tempfile::tempdir().unwrap();
    let profile = Authority::open_or_create(&dir).unwrap().profile_for(&dir, "core", Role::Core);
    (Peers::new(profile.unwrap()), Some(NodeInfo::default()))
}

async fn open(dir: &TempDir) -> Result<Consensus> {
    Consensus::open(dir.path(), founder(), (KEEP_ALL, 0), 64 << 20).await
}

async fn open_within(dir: &TempDir, limits: LogLimits) -> Consensus {
    Consensus::start(dir.path(), founder(), (limits, 0), memory()).await.unwrap()
}

fn open_parts(dir: &TempDir, writes: WriteCount) -> (LogStore, Machine) {
    let (limits, token) = (LogLimits::new(KEEP_ALL), TaskTracker::new().token());
    open_storage(dir.path(), memory(), limits, writes, token).unwrap()
}

/// Proposes them all before waiting for any.
async fn write(core: &Consensus, seqs: RangeInclusive<u64>, row_bytes: usize) -> Result<()> {
    let mut answers = Vec::new();
    for seq in seqs {
        answers.push(core.propose(batch(seq, row_bytes)).await?);
    }
    try_join_all(answers).await.map(drop)
}

async fn purged_through(core: &Consensus, index: u64) -> u64 {
    let wait = core.0.raft.wait(Some(Duration::from_mins(1)));
    let metrics = wait.metrics(|metrics| metrics.purged.index() >= Some(index), "a purge").await;
    metrics.unwrap().purged.unwrap().index
}

fn log_id(term: u64, index: u64) -> LogId {
    LogId::new(LeaderId { term, node_id: 1 }, index)
}

/// Entry `n` holds batch `n`.
fn entries(term: u64, indexes: RangeInclusive<u64>, row_bytes: usize) -> Vec<Entry> {
    let payload =
        |seq| EntryPayload::Normal(Proposal::from_encoded(batch(seq, row_bytes).to_bytes()));
    indexes.map(|index| Entry { log_id: log_id(term, index), payload: payload(index) }).collect()
}

fn at(seq: u64) -> Position {
    if seq == 0 { Position::ORIGIN } else { Position { epoch: Epoch(1), seq } }
}

fn batch(seq: u64, row_bytes: usize) -> Batch {
    let time = Timestamp::from_micros(seq.cast_signed());
    let row = Some(Bytes::from(vec![seq as u8; row_bytes]));
    let mut batch = Batch::starting(at(seq - 1), time);
    batch.push(Commit {
        position: at(seq),
        time,
        author: "test".into(),
        priority: Priority::Foreground,
        effects: vec![Effect::Row { key: Table::Chunk.numbered(seq), row }],
    });
    batch
}

#[track_caller]
fn assert_holds(view: &View<RocksSnapshot>, batches: u64, row_bytes: usize) {
    assert_eq!(view.position(), at(batches));
    let rows = view.snapshot.scan(Table::Chunk.range(), Direction::Forward).map(Result::unwrap);
    let row = |seq| (Table::Chunk.numbered(seq), Bytes::from(vec![seq as u8; row_bytes]));
    assert!(rows.eq((1..=batches).map(row)));
}

/// The commit log has exactly these batches.
#[track_caller]
fn assert_history(view: &View<RocksSnapshot>, seqs: RangeInclusive<u64>, row_bytes: usize) {
    assert_eq!(view.log_floor(), at(seqs.start() - 1));
    let found = view.encoded_log_after(view.log_floor(), usize::MAX).unwrap();
    assert!(found.into_iter().eq(seqs.map(|seq| batch(seq, row_bytes).to_bytes())));
}

/// Those of the first generation, in order.
fn segments(dir: &TempDir) -> Vec<PathBuf> {
    let log = dir.path().join("log/0");
    names(&log).into_iter().filter(|name| name != "synced").map(|name| log.join(name)).collect()
}

/// A copy of an idle node's folder is what killing it would leave.
fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        if entry.path().is_dir() {
            copy(&entry.path(), &to.join(entry.file_name()));
        } else if let Err(error) = fs::copy(entry.path(), to.join(entry.file_name())) {
            // RocksDB removes obsolete files in the background.
            assert_eq!(error.kind(), io::ErrorKind::NotFound, "{error}");
        }
    }
}

fn names(dir: &Path) -> Vec<String> {
    let name = |entry: fs::DirEntry| entry.file_name().into_string().unwrap();
    let mut names = Vec::from_iter(fs::read_dir(dir).unwrap().map(Result::unwrap).map(name));
    names.sort();
    names
}
