//! The commit log's share of the segments: what is kept, what is freed, and what travels with a state.

use super::*;
use crate::group::raft::Offline;

const ROW: usize = 10_000;

fn retaining(bytes: u64) -> LogLimits {
    LogLimits { retention: Retention { bytes, ..KEEP_ALL }, ..SMALL_LOG }
}

async fn write_singly(core: &Consensus, seqs: RangeInclusive<u64>) {
    for seq in seqs {
        write(core, seq..=seq, ROW).await.unwrap();
    }
}

async fn shrinks_to(dir: &TempDir, bytes: u64) {
    let size = |path: &PathBuf| path.metadata().map_or(0, |it| it.len());
    let shrinking = async {
        while segments(dir).iter().map(size).sum::<u64>() > bytes {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_mins(1), shrinking).await.unwrap();
}

#[tokio::test]
async fn history_outlives_a_purge_and_its_segments_go_with_its_retention() {
    let dir = TempDir::new().unwrap();
    let core = open_within(&dir, retaining(1 << 20)).await;
    write_singly(&core, 1..=200).await;
    purged_through(&core, 170).await;
    shrinks_to(&dir, 1100 << 10).await;
    assert_history(&core.view(), core.view().log_floor().seq + 1..=200, ROW);
    assert!(core.view().log_floor().seq < 102);
    core.shutdown().await.unwrap();
    drop(core);

    // With no history wanted, what is left is what Raft needs.
    let core = open_within(&dir, retaining(0)).await;
    shrinks_to(&dir, 300 << 10).await;
    write_singly(&core, 201..=205).await;
    let crashed = TempDir::new().unwrap();
    copy(dir.path(), crashed.path());
    let restarted = open_within(&crashed, retaining(0)).await;
    assert_holds(&restarted.view(), 205, ROW);
    try_join_all([core.shutdown(), restarted.shutdown()]).await.unwrap();
}

#[tokio::test]
async fn damage_to_what_the_state_has_flushed_costs_only_the_history_before_it() {
    let dir = TempDir::new().unwrap();
    let core = open(&dir).await.unwrap();
    write_singly(&core, 1..=9).await;
    core.shutdown().await.unwrap();
    drop(core);
    let mut bytes = fs::read(&segments(&dir)[0]).unwrap();
    bytes[4 * ROW + ROW / 2] ^= 1;
    fs::write(&segments(&dir)[0], bytes).unwrap();

    for last in [9, 10] {
        let core = open(&dir).await.unwrap();
        assert_holds(&core.view(), last, ROW);
        assert_history(&core.view(), 6..=last, ROW);
        write_singly(&core, last + 1..=last + 1).await;
        core.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_restored_checkpoint_has_its_own_history_and_none_that_came_later() {
    let (dir, restored) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let core = open_within(&dir, retaining(1 << 20)).await;
    write_singly(&core, 1..=9).await;
    // As if more were applied between the copy of the state and that of the log.
    let (state, _) = core.checkpoint().await.unwrap();
    write(&core, 10..=12, 1).await.unwrap();
    let (log, _) = core.checkpoint().await.unwrap();
    let into = Offline::first_state(restored.path()).unwrap();
    for (checkpoint, is_log) in [(state, false), (log, true)] {
        for name in names(checkpoint.path()) {
            if foreshore_storage::log::is_log_file(&name) == is_log {
                fs::copy(checkpoint.path().join(&name), into.join(&name)).unwrap();
            }
        }
    }
    let mut data = Offline::open_restored(restored.path()).unwrap();
    data.apply(&batch(10, ROW)).unwrap();
    data.bootstrap(NodeInfo::default()).unwrap();

    for last in [10, 11] {
        let core = open(&restored).await.unwrap();
        assert_history(&core.view(), 1..=last, ROW);
        write_singly(&core, last + 1..=last + 1).await;
        core.shutdown().await.unwrap();
    }
    core.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_recovery_keeps_the_history_though_it_is_interrupted() {
    let (dir, survivor) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let core = open(&dir).await.unwrap();
    write_singly(&core, 1..=9).await;
    copy(dir.path(), survivor.path());
    for last in [10, 11] {
        let mut data = Offline::open(survivor.path()).unwrap();
        data.apply_whole_log().unwrap();
        data.apply(&batch(last, ROW)).unwrap();
        if last == 11 {
            data.bootstrap(NodeInfo::default()).unwrap();
        }
    }
    let recovered = open(&survivor).await.unwrap();
    assert_ne!(recovered.id(), core.id());
    write_singly(&recovered, 12..=12).await;
    assert_holds(&recovered.view(), 12, ROW);
    assert_history(&recovered.view(), 1..=12, ROW);
    try_join_all([core.shutdown(), recovered.shutdown()]).await.unwrap();
}
