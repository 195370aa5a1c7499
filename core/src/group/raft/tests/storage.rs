use std::pin::pin;
use std::sync::Arc;

use futures::{FutureExt, TryStreamExt, stream};
use openraft::storage::{IOFlushed, RaftLogStorage, RaftLogStorageExt, RaftStateMachine};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::type_config::TypeConfigExt;
use openraft::{RaftLogReader, RaftSnapshotBuilder, StorageError};
use tokio::sync::Semaphore;

use super::*;
use crate::group::raft::applied::AppliedMark;
use crate::group::raft::machine;
use crate::group::raft::record::Record;
use crate::group::raft::types::{Types, Vote};

type Parts = (LogStore, Machine);

fn parts(dir: &TempDir) -> Parts {
    open_parts(dir, WriteCount::default())
}

async fn apply(machine: &mut Machine, indexes: RangeInclusive<u64>) {
    let entries = entries(1, indexes, 10).into_iter().map(|entry| Ok((entry, None)));
    machine.apply(stream::iter(entries)).await.unwrap();
}

async fn commit((log, machine): &mut Parts, indexes: RangeInclusive<u64>) {
    log.blocking_append(entries(1, indexes.clone(), 10)).await.unwrap();
    apply(machine, indexes).await;
}

/// A node with a blank first entry, and these entries applied.
async fn node(dir: &TempDir, applied: RangeInclusive<u64>) -> Parts {
    let mut parts = parts(dir);
    let blank = Entry { log_id: log_id(0, 0), payload: EntryPayload::Blank };
    parts.0.blocking_append([blank]).await.unwrap();
    commit(&mut parts, applied).await;
    parts
}

async fn snapshot(machine: &mut Machine) -> machine::Snapshot {
    machine.get_snapshot_builder().await.build_snapshot().await.unwrap();
    machine.get_current_snapshot().await.unwrap().unwrap()
}

struct Fresh;

impl StoreBuilder<Types, LogStore, Machine, TempDir> for Fresh {
    async fn build(
        &self,
    ) -> std::result::Result<(TempDir, LogStore, Machine), StorageError<Types>> {
        let dir = TempDir::new().unwrap();
        let (log, machine) = parts(&dir);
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
    let (mut log, mut machine) = node(&dir, 1..=5).await;
    machine.get_snapshot_builder().await.build_snapshot().await.unwrap();
    drop(machine);
    log.blocking_append(entries(1, 6..=40, ROW)).await.unwrap();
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
    check(parts(&dir).0).await;
}

/// Whether Raft is told at once that `entry` is stored.
fn is_reported_early(log: &mut LogStore, entry: Entry) -> bool {
    let (tell, told) = Types::oneshot();
    log.append([entry], IOFlushed::signal(tell)).now_or_never().unwrap().unwrap();
    told.now_or_never().is_some()
}

#[tokio::test]
async fn a_commit_that_is_ahead_of_the_disk_is_neither_shown_nor_sent() {
    let own = |index| {
        let permit = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
        let proposal = Proposal::new(batch(index, 10), batch(index, 10).to_bytes(), permit);
        Entry { log_id: log_id(1, index), payload: EntryPayload::Normal(proposal) }
    };
    let dir = TempDir::new().unwrap();
    let (mut log, machine) = node(&dir, 1..=1).await;
    let mark = AppliedMark::open(&dir.path().join("log"), &mut log, machine.last_applied());
    let (mut machine, reader) = (machine.guarded_by(mark.unwrap()), log.reader());
    let views = machine.views();

    let stalled = reader.stall_disk();
    assert!(is_reported_early(&mut log, own(2)));
    assert!(!is_reported_early(&mut log, entries(1, 3..=3, 10).remove(0)), "it is a follower's");
    let permit = reader.peer_permit();
    assert!(!is_reported_early(&mut log, own(4)), "another core may be called");
    let (mut applying, mut calling) = (pin!(apply(&mut machine, 2..=2)), pin!(permit.wait()));
    assert!((&mut applying).now_or_never().is_none() && (&mut calling).now_or_never().is_none());
    assert_eq!(views.borrow().position(), at(1));

    drop(stalled);
    calling.await.unwrap();
    applying.await;
    assert_eq!(views.borrow().position(), at(2));
}

#[tokio::test]
async fn a_snapshot_replaces_the_state_and_its_history_while_old_views_stay_readable() {
    let (leader_dir, dir) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let (mut leader, mut follower) = (node(&leader_dir, 1..=9).await, node(&dir, 1..=3).await);
    let (views, before) = (follower.1.views(), TempDir::new().unwrap());
    let old = views.borrow().clone();
    copy(dir.path(), before.path());

    leader.0.blocking_append(entries(1, 10..=12, 10)).await.unwrap();
    let sent = snapshot(&mut leader.1).await;
    apply(&mut leader.1, 10..=12).await;
    follower.1.install_snapshot(&sent.meta, sent.snapshot).await.unwrap();
    assert_holds(&views.borrow(), 9, 10);
    assert_history(&views.borrow(), 1..=9, 10);
    assert_holds(&old, 3, 10);
    assert_history(&old, 1..=3, 10);

    // A crash now leaves both states, and the next start keeps the newer.
    let crashed = TempDir::new().unwrap();
    copy(dir.path(), crashed.path());
    assert_eq!(names(&crashed.path().join("state")), ["0", "1"]);
    let (log, restarted) = parts(&crashed);
    assert_holds(&restarted.views().borrow(), 9, 10);
    assert_history(&restarted.views().borrow(), 1..=9, 10);
    assert_eq!((restarted.last_applied(), log.last()), (Some(log_id(1, 9)), Some(log_id(1, 9))));
    assert_eq!(names(&crashed.path().join("state")), ["1"]);

    // A crash after the log is in place, and before the state is, changes nothing.
    copy(&dir.path().join("log/1"), &before.path().join("log/1"));
    assert_eq!(parts(&before).0.last(), Some(log_id(1, 3)));
    assert_eq!(names(&before.path().join("log")), ["0", "raft"]);

    drop(old);
    assert_eq!(names(&dir.path().join("state")), ["1"]);
    commit(&mut follower, 10..=10).await;
    assert_holds(&views.borrow(), 10, 10);
    assert_history(&views.borrow(), 1..=10, 10);
}

#[tokio::test]
async fn a_snapshot_keeps_the_entries_that_follow_it() {
    let (leader_dir, dir) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let (mut leader, mut follower) = (node(&leader_dir, 1..=9).await, node(&dir, 1..=3).await);
    follower.0.blocking_append(entries(1, 4..=12, 10)).await.unwrap();
    let sent = snapshot(&mut leader.1).await;
    follower.1.install_snapshot(&sent.meta, sent.snapshot).await.unwrap();
    drop(follower);

    let (log, mut machine) = parts(&dir);
    let kept = log.reader().try_get_log_entries(10..).await.unwrap();
    assert!(kept.iter().map(Record::to_row).eq(entries(1, 10..=12, 10).iter().map(Record::to_row)));
    apply(&mut machine, 10..=12).await;
    assert_history(&machine.views().borrow(), 1..=12, 10);
}

#[tokio::test]
async fn a_snapshot_that_is_not_what_it_claims_changes_nothing() {
    let (leader_dir, dir) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let (mut leader, mut follower) = (node(&leader_dir, 1..=9).await, node(&dir, 1..=3).await);
    let mut sent = snapshot(&mut leader.1).await;
    sent.meta.last_log_id = Some(log_id(1, 20));
    follower.1.install_snapshot(&sent.meta, sent.snapshot).await.unwrap_err();
    assert_holds(&follower.1.views().borrow(), 3, 10);
    assert_eq!(names(&dir.path().join("state")), ["0"]);
    assert!(names(&leader_dir.path().join("checkpoints")).is_empty());
}

#[tokio::test]
async fn the_count_of_writes_rises_with_each_change_and_survives_a_restart() {
    let (leader_dir, dir) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let sent = snapshot(&mut node(&leader_dir, 1..=9).await.1).await;
    let writes = WriteCount::default();
    let (mut log, mut machine) = open_parts(&dir, writes.clone());
    let mut counts = vec![writes.get()];
    log.blocking_append(entries(1, 1..=5, 10_000)).await.unwrap();
    counts.push(writes.get());
    log.save_vote(&Vote::new(2, 1)).await.unwrap();
    counts.push(writes.get());
    log.truncate_after(Some(log_id(1, 2))).await.unwrap();
    counts.push(writes.get());
    machine.install_snapshot(&sent.meta, sent.snapshot).await.unwrap();
    counts.push(writes.get());
    assert!(counts.is_sorted_by(|a, b| a < b), "{counts:?}");

    drop((log, machine));
    let reopened = WriteCount::default();
    let _parts = open_parts(&dir, reopened.clone());
    assert_eq!(reopened.get(), writes.get());
}

#[tokio::test]
async fn an_entry_is_not_shown_before_this_cores_log_has_synced_it() {
    let dir = TempDir::new().unwrap();
    let (mut log, machine) = parts(&dir);
    log.blocking_append(entries(1, 1..=3, 10)).await.unwrap();
    log.truncate_after(Some(log_id(1, 2))).await.unwrap();
    let mark = AppliedMark::open(&dir.path().join("log"), &mut log, None).unwrap();
    let mut machine = machine.guarded_by(mark);
    let views = machine.views();

    let mut applying = std::pin::pin!(apply(&mut machine, 1..=3));
    assert!(applying.as_mut().now_or_never().is_none());
    assert_holds(&views.borrow(), 0, 10);
    log.blocking_append(entries(1, 3..=3, 10)).await.unwrap();
    applying.await;
    assert_holds(&views.borrow(), 3, 10);
}
