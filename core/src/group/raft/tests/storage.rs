use std::ops::RangeInclusive;

use foreshore_model::codec::Encode;
use futures::{FutureExt, TryStreamExt, stream};
use openraft::impls::leader_id_adv::LeaderId;
use openraft::storage::{RaftLogStorage, RaftLogStorageExt, RaftStateMachine};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{EntryPayload, RaftLogReader, RaftSnapshotBuilder, StorageError};
use tempfile::TempDir;
use tokio_util::task::TaskTracker;

use super::*;
use crate::group::raft::applied::AppliedMark;
use crate::group::raft::log::{LogStore, WriteCount};
use crate::group::raft::machine::{self, Machine};
use crate::group::raft::record::Record;
use crate::group::raft::types::{Entry, LogId, Proposal, Types};

fn open_log(dir: &TempDir) -> LogStore {
    LogStore::open(
        &dir.path().join("raft"),
        &memory(),
        u64::MAX,
        WriteCount::default(),
        TaskTracker::new().token(),
    )
    .unwrap()
}

fn open_machine(dir: &TempDir) -> Machine {
    Machine::open(dir.path(), memory(), KEEP_ALL, TaskTracker::new().token()).unwrap()
}

fn log_id(term: u64, index: u64) -> LogId {
    LogId::new(LeaderId { term, node_id: 1 }, index)
}

fn entries(term: u64, indexes: RangeInclusive<u64>, row_bytes: usize) -> Vec<Entry> {
    let payload =
        |seq| EntryPayload::Normal(Proposal::from_encoded(batch(seq, row_bytes).to_bytes()));
    indexes.map(|index| Entry { log_id: log_id(term, index), payload: payload(index) }).collect()
}

async fn apply(machine: &mut Machine, indexes: RangeInclusive<u64>) {
    let entries = entries(1, indexes, 10).into_iter().map(|entry| Ok((entry, None)));
    machine.apply(stream::iter(entries)).await.unwrap();
}

async fn snapshot(machine: &mut Machine) -> machine::Snapshot {
    machine.get_snapshot_builder().await.build_snapshot().await.unwrap();
    machine.get_current_snapshot().await.unwrap().unwrap()
}

struct Fresh;

impl StoreBuilder<Types, LogStore, Machine, TempDir> for Fresh {
    async fn build(&self) -> Result<(TempDir, LogStore, Machine), StorageError<Types>> {
        let dir = TempDir::new().unwrap();
        let (log, machine) = (open_log(&dir), open_machine(&dir));
        Ok((dir, log, machine))
    }
}

#[tokio::test]
async fn the_storage_passes_openrafts_suite() {
    Suite::test_all(Fresh).await.unwrap();
}

#[tokio::test]
async fn the_log_reads_the_same_from_memory_from_disk_and_after_a_restart() {
    // Four of these rows fill the memory for recent entries.
    const ROW: usize = 250 << 10;
    let dir = TempDir::new().unwrap();
    let mut log = open_log(&dir);
    log.blocking_append(entries(1, 1..=40, ROW)).await.unwrap();
    log.truncate_after(Some(log_id(1, 30))).await.unwrap();
    log.blocking_append(entries(2, 31..=33, ROW)).await.unwrap();
    log.purge(log_id(1, 5)).await.unwrap();

    let rows = |entries: &[Entry]| Vec::from_iter(entries.iter().map(Record::to_row));
    let expected = rows(&[entries(1, 6..=30, ROW), entries(2, 31..=33, ROW)].concat());
    let check = async |mut log: LogStore| {
        let state = log.get_log_state().await.unwrap();
        assert_eq!(state.last_purged_log_id, Some(log_id(1, 5)));
        assert_eq!(state.last_log_id, Some(log_id(2, 33)));
        let mut reader = log.reader();
        assert!(rows(&reader.try_get_log_entries(..).await.unwrap()) == expected);
        let streamed: Vec<_> = reader.entries_stream(..).await.try_collect().await.unwrap();
        assert!(rows(&streamed) == expected);
        assert!(rows(&reader.limited_get_log_entries(6, 34).await.unwrap()) == expected[..17]);
    };
    check(log).await;
    check(open_log(&dir)).await;
}

#[tokio::test]
async fn a_snapshot_replaces_the_state_while_old_views_stay_readable() {
    let (leader_dir, dir) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let (mut leader, mut follower) = (open_machine(&leader_dir), open_machine(&dir));
    apply(&mut leader, 1..=9).await;
    apply(&mut follower, 1..=3).await;
    let old = follower.views().borrow().clone();

    let sent = snapshot(&mut leader).await;
    apply(&mut leader, 10..=12).await;
    follower.install_snapshot(&sent.meta, sent.snapshot).await.unwrap();
    assert_holds(&follower.views().borrow(), 9, 10);
    assert_eq!(follower.views().borrow().log_after(at(4), 1).unwrap(), batch(5, 10));
    assert_holds(&old, 3, 10);

    // A crash now leaves both generations, and the next start keeps the newer.
    let crashed = TempDir::new().unwrap();
    copy(dir.path(), crashed.path());
    assert_eq!(names(&crashed.path().join("state")), ["0", "1"]);
    let restarted = open_machine(&crashed);
    assert_holds(&restarted.views().borrow(), 9, 10);
    assert_eq!(restarted.last_applied(), Some(log_id(1, 9)));
    assert_eq!(names(&crashed.path().join("state")), ["1"]);

    drop(old);
    assert_eq!(names(&dir.path().join("state")), ["1"]);
    apply(&mut follower, 10..=10).await;
    assert_holds(&follower.views().borrow(), 10, 10);
}

#[tokio::test]
async fn a_snapshot_that_is_not_what_it_claims_changes_nothing() {
    let (leader_dir, dir) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let (mut leader, mut follower) = (open_machine(&leader_dir), open_machine(&dir));
    apply(&mut leader, 1..=9).await;
    apply(&mut follower, 1..=3).await;
    let mut sent = snapshot(&mut leader).await;
    sent.meta.last_log_id = Some(log_id(1, 20));
    follower.install_snapshot(&sent.meta, sent.snapshot).await.unwrap_err();
    assert_holds(&follower.views().borrow(), 3, 10);
    assert_eq!(names(&dir.path().join("state")), ["0"]);
    assert!(names(&leader_dir.path().join("checkpoints")).is_empty());
}

#[tokio::test]
async fn an_entry_is_not_shown_before_this_cores_log_has_synced_it() {
    let dir = TempDir::new().unwrap();
    let mut log = open_log(&dir);
    log.blocking_append(entries(1, 1..=3, 10)).await.unwrap();
    log.truncate_after(Some(log_id(1, 2))).await.unwrap();
    let mark = AppliedMark::open(&dir.path().join("raft"), &mut log, None).unwrap();
    let mut machine = open_machine(&dir).guarded_by(mark);
    let views = machine.views();

    let mut applying = std::pin::pin!(apply(&mut machine, 1..=3));
    assert!(applying.as_mut().now_or_never().is_none());
    assert_holds(&views.borrow(), 0, 10);
    log.blocking_append(entries(1, 3..=3, 10)).await.unwrap();
    applying.await;
    assert_holds(&views.borrow(), 3, 10);
}
