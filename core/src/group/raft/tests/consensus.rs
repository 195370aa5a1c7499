use foreshore_model::ErrorKind;
use foreshore_state::{Replica, Store};
use futures::FutureExt;

use super::*;
use crate::group::rocks::RocksStore;

/// The position that a crash would leave the state at.
fn flushed(dir: &TempDir) -> Position {
    let state = TempDir::new().unwrap();
    copy(&dir.path().join("state/0"), state.path());
    let store = RocksStore::open(state.path(), &memory()).unwrap();
    Replica::load(&store.snapshot().unwrap()).unwrap().position
}

#[tokio::test(flavor = "multi_thread")]
async fn each_start_holds_one_election() {
    let dir = TempDir::new().unwrap();
    for start in 1..=2 {
        let core = open(&dir).await.unwrap();
        write(&core, start..=start, 1).await.unwrap();
        let metrics = core.0.raft.wait(None).metrics(|_| true, "the term").await.unwrap();
        assert_eq!(metrics.current_term, start);
        core.shutdown().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_is_in_the_view_when_it_is_answered() {
    let on_any_thread = tokio::spawn(async {
        let dir = TempDir::new().unwrap();
        let core = open(&dir).await.unwrap();
        assert!(core.leads_alone());
        for seq in 1..=20 {
            tokio::spawn(core.propose(batch(seq, 10)).await.unwrap()).await.unwrap().unwrap();
            assert_holds(&core.views().borrow(), seq, 10);
            core.confirm_leader().await.unwrap();
        }
        core.shutdown().await.unwrap();
    });
    on_any_thread.await.unwrap();
}

#[tokio::test]
async fn proposals_beyond_the_bytes_in_flight_wait_and_keep_their_order() {
    let dir = TempDir::new().unwrap();
    let core = open(&dir).await.unwrap();
    write(&core, 1..=12, 6 << 20).await.unwrap();
    assert_holds(&core.views().borrow(), 12, 6 << 20);
    core.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_snapshot_that_does_not_fit_is_a_problem_until_one_fits_or_the_core_advances() {
    let dir = TempDir::new().unwrap();
    let core = open(&dir).await.unwrap();
    core.check_snapshot_fits(1 << 60).unwrap_err();
    assert!(core.snapshot_problem().unwrap().contains("`cluster remove`"));
    core.check_snapshot_fits(1).unwrap();
    assert_eq!(core.snapshot_problem(), None);
    core.check_snapshot_fits(1 << 60).unwrap_err();
    write(&core, 1..=1, 1).await.unwrap();
    assert_eq!(core.snapshot_problem(), None);
    core.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_batch_that_does_not_extend_the_state_is_fenced() {
    let dir = TempDir::new().unwrap();
    let core = open(&dir).await.unwrap();
    write(&core, 1..=2, 10).await.unwrap();
    let deposed = Batch { after: Position { epoch: Epoch(9), seq: 2 }, ..batch(3, 99) };
    for stray in [batch(2, 99), batch(4, 99), deposed] {
        let error = core.propose(stray).await.unwrap().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert_holds(&core.views().borrow(), 2, 10);
    }
    write(&core, 3..=3, 10).await.unwrap();
    assert_holds(&core.views().borrow(), 3, 10);
    core.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_restart_replays_what_was_never_flushed() {
    let (dir, crashed) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let core = open(&dir).await.unwrap();
    write(&core, 1..=100, 100).await.unwrap();
    write(&core, 50..=50, 1).await.unwrap_err();
    write(&core, 101..=200, 100).await.unwrap();
    copy(dir.path(), crashed.path());
    assert_eq!(flushed(&crashed), Position::ORIGIN);

    let restarted = open(&crashed).await.unwrap();
    assert_holds(&restarted.views().borrow(), 200, 100);
    assert_history(&restarted.view(), 1..=200, 100);
    assert_eq!(restarted.0.raft.node_id(), core.0.raft.node_id());
    write(&restarted, 201..=201, 100).await.unwrap();
    try_join_all([core.shutdown(), restarted.shutdown()]).await.unwrap();
}

#[tokio::test]
async fn a_shutdown_flushes_refuses_writes_and_frees_the_folder() {
    let dir = TempDir::new().unwrap();
    let core = open(&dir).await.unwrap();
    write(&core, 1..=5, 10).await.unwrap();
    core.shutdown().await.unwrap();
    assert_eq!(flushed(&dir), at(5));
    assert!(!core.leads_alone());
    assert!(core.failed().now_or_never().is_none());
    assert_eq!(write(&core, 6..=6, 10).await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(core.confirm_leader().await.unwrap_err().kind(), ErrorKind::Unavailable);
    drop(core);

    let core = open(&dir).await.unwrap();
    assert_holds(&core.views().borrow(), 5, 10);
    core.shutdown().await.unwrap();
}

#[tokio::test]
async fn the_log_is_purged_by_bytes_and_only_as_far_as_the_state_is_flushed() {
    let dir = TempDir::new().unwrap();
    let core = open_within(&dir, SMALL_LOG).await;
    write(&core, 1..=7, 32 << 10).await.unwrap();
    core.shutdown().await.unwrap();
    assert_eq!(core.0.raft.wait(None).metrics(|_| true, "").await.unwrap().purged, None);
    drop(core);

    // The bytes written before a restart still count.
    let core = open_within(&dir, SMALL_LOG).await;
    write(&core, 8..=8, 32 << 10).await.unwrap();
    let first = purged_through(&core, 1).await;

    // That purge may have needed no more than the shutdown flushed. The next one does.
    write(&core, 9..=15, 32 << 10).await.unwrap();
    let purged = purged_through(&core, first + 1).await;
    write(&core, 16..=16, 32 << 10).await.unwrap();
    let crashed = TempDir::new().unwrap();
    copy(dir.path(), crashed.path());
    let state = flushed(&crashed).seq;
    assert!((8..16).contains(&state), "flushed through {state}, purged through index {purged}");

    let restarted = open_within(&crashed, SMALL_LOG).await;
    assert_holds(&restarted.views().borrow(), 16, 32 << 10);
    assert!(names(crashed.path()).iter().eq(["log", "state", "voter"]), "no checkpoint is kept");
    try_join_all([core.shutdown(), restarted.shutdown()]).await.unwrap();
}

#[tokio::test]
async fn the_commit_log_keeps_to_its_retention() {
    let dir = TempDir::new().unwrap();
    let retention = Retention { bytes: 10_000, ..KEEP_ALL };
    let core = Consensus::open(dir.path(), founder(), (retention, 0), 0).await.unwrap();
    for seq in 1..=30 {
        write(&core, seq..=seq, 1000).await.unwrap();
    }
    let view = core.views().borrow().clone();
    assert_eq!(view.log_after(at(15), 1).unwrap_err().kind(), ErrorKind::HistoryLost);
    assert_eq!(view.log_after(at(25), 1).unwrap(), batch(26, 1000));
    core.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_failed_disk_stops_the_node_and_is_named() {
    let dir = TempDir::new().unwrap();
    let core = open_within(&dir, SMALL_LOG).await;
    fs::remove_dir_all(dir.path().join("state")).unwrap();
    write(&core, 1..=1, SMALL_LOG.raft_bytes as usize).await.unwrap();
    let error = core.failed().await;
    assert!(error.message().contains("No such file or directory"), "{error}");
    assert!(error.message().contains(dir.path().to_str().unwrap()), "{error}");
    assert!(!core.leads_alone());
    assert_eq!(write(&core, 2..=2, 10).await.unwrap_err().kind(), ErrorKind::Unavailable);
    core.shutdown().await.unwrap_err();
}

#[tokio::test]
async fn half_of_a_data_folder_is_refused() {
    let parts = [("log", "log"), ("log/0", "log"), ("log/raft", "log"), ("state", "state")];
    for (lost, named) in parts {
        let dir = TempDir::new().unwrap();
        let core = open_within(&dir, SMALL_LOG).await;
        write(&core, 1..=1, SMALL_LOG.raft_bytes as usize).await.unwrap();
        purged_through(&core, 1).await;
        core.shutdown().await.unwrap();
        drop(core);
        fs::rename(dir.path().join(lost), dir.path().join("elsewhere")).unwrap();
        let error = open(&dir).await.err().unwrap();
        assert!(error.message().contains(&format!("{named} is missing")), "{error}");
    }
}

#[tokio::test]
async fn a_torn_last_write_is_dropped_but_damage_before_it_is_refused() {
    let dir = TempDir::new().unwrap();
    let core = open(&dir).await.unwrap();
    for seq in 1..=9 {
        write(&core, seq..=seq, 1000).await.unwrap();
    }
    let mark_before_the_last = fs::read(dir.path().join("log/0/synced")).unwrap();
    write(&core, 10..=10, 1000).await.unwrap();
    let crash = |damage: fn(&mut Vec<u8>)| {
        let crashed = TempDir::new().unwrap();
        copy(dir.path(), crashed.path());
        let segment = segments(&crashed).pop().unwrap();
        let mut bytes = fs::read(&segment).unwrap();
        damage(&mut bytes);
        fs::write(segment, bytes).unwrap();
        crashed
    };
    let assert_refused = async |dir: &TempDir| {
        let error = open(dir).await.err().unwrap();
        let named = format!("{} is corrupt", segments(dir)[0].display());
        assert!(error.message().contains(&named) && error.message().contains("backup"), "{error}");
    };

    let tear = |it: &mut Vec<u8>| it.truncate(it.iter().rposition(|it| *it != 0).unwrap() - 100);
    assert_refused(&crash(tear)).await;
    let torn = crash(tear);
    fs::write(torn.path().join("log/0/synced"), mark_before_the_last).unwrap();
    let restarted = open(&torn).await.unwrap();
    assert_holds(&restarted.views().borrow(), 9, 1000);

    assert_refused(&crash(|bytes| bytes[5000] ^= 1)).await;
    try_join_all([core.shutdown(), restarted.shutdown()]).await.unwrap();
}
