//! A folder of format 1 that was killed, with entries that its state lacks.

use std::collections::BTreeMap;

use foreshore_state::meta_key;
use openraft::RaftLogReader;
use rocksdb::{DB, Options};

use super::*;
use crate::group::raft::folders::Folders;
use crate::group::raft::migration::{Migration, RaftLog};
use crate::group::raft::record::Record;
use crate::group::raft::types::{Applied, RaftMembership, StoredMembership, Vote};

const ROW: usize = 1000;

fn create(dir: &Path, families: &[&str]) -> DB {
    let mut options = Options::default();
    options.create_if_missing(true);
    options.create_missing_column_families(true);
    fs::create_dir_all(dir).unwrap();
    DB::open_cf(&options, dir, families).unwrap()
}

/// The state has applied batch 20, and has history from 3. Raft has the entries `held`. Returns the
/// Raft log's count of writes.
fn format_1(dir: &TempDir, held: RangeInclusive<u64>) -> u64 {
    let state = create(&dir.path().join("state/0"), &["commits", "outcomes"]);
    for seq in 1..=20 {
        state.put(Table::Chunk.numbered(seq), vec![seq as u8; ROW]).unwrap();
    }
    for batch in (3..=20).map(|seq| batch(seq, ROW)) {
        let key = [&[32], &batch.through.seq.to_be_bytes()[..]].concat();
        state.put_cf(state.cf_handle("commits").unwrap(), key, batch.to_bytes()).unwrap();
    }
    let replica = ((at(20), batch(20, 0).time), (at(2), 20_000u64));
    state.put(meta_key("replica"), replica.to_bytes()).unwrap();
    let members = RaftMembership::new(vec![[1].into()], BTreeMap::from([(1, NodeInfo::default())]));
    let last_membership = StoredMembership::new(Some(log_id(1, 1)), members.unwrap());
    let applied = Applied { last_log_id: Some(log_id(1, 20)), last_membership };
    state.put(meta_key("raft"), applied.to_row()).unwrap();

    let raft = create(&dir.path().join("raft"), &["entries"]);
    raft.put("node", 1u64.to_row()).unwrap();
    raft.put("vote", Vote::new(7, 2).to_row()).unwrap();
    raft.put("purged", log_id(1, held.start() - 1).to_row()).unwrap();
    for entry in entries(1, held, ROW) {
        let key = entry.log_id.index.to_be_bytes();
        raft.put_cf(raft.cf_handle("entries").unwrap(), key, entry.to_row()).unwrap();
    }
    fs::write(dir.path().join("voter"), "1").unwrap();
    raft.latest_sequence_number()
}

fn run_steps(dir: &TempDir, steps: usize) {
    let folders = Folders::open(dir.path(), memory()).unwrap();
    let migration = Migration { folders: &folders, limits: SMALL_LOG, raft_log: RaftLog::Required };
    Migration::STEPS[..steps].iter().for_each(|step| step(&migration).unwrap());
}

async fn assert_opens_whole(dir: &TempDir, old_writes: u64, last: u64) {
    let writes = WriteCount::default();
    let (log, machine) = open_parts(dir, writes.clone());
    assert_eq!((log.node(), log.last()), (1, Some(log_id(1, last))));
    assert_eq!(log.reader().read_vote().await.unwrap(), Some(Vote::new(7, 2)));
    assert!(writes.get() > old_writes);
    assert_history(&machine.views().borrow(), 3..=20, ROW);
    // No batch is stored twice.
    assert!(log.reader().segments().end() < (last - 2) * (ROW as u64 + 100));
    drop((log, machine));
    assert_eq!(names(dir.path()), ["log", "state", "voter"]);
    let families = DB::list_cf(&Options::default(), dir.path().join("state/0")).unwrap();
    assert_eq!(families, ["default", "outcomes"]);

    let core = open(dir).await.unwrap();
    assert_holds(&core.view(), last, ROW);
    assert_history(&core.view(), 3..=last, ROW);
    core.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_folder_opens_whole_after_any_step_of_its_migration() {
    for steps in 0..=Migration::STEPS.len() {
        let dir = TempDir::new().unwrap();
        let writes = format_1(&dir, 15..=25);
        run_steps(&dir, steps);
        assert_opens_whole(&dir, writes, 25).await;
    }
}

#[tokio::test]
async fn a_folder_opens_whole_after_half_a_step() {
    let cut_the_copy: fn(&Path) = |dir| {
        let segment = dir.join("log/0").join(&names(&dir.join("log/0"))[0]);
        fs::File::options().write(true).open(segment).unwrap().set_len(5000).unwrap();
    };
    let remove_some: fn(&Path) = |dir| fs::remove_file(dir.join("raft.copied/CURRENT")).unwrap();
    for (steps, half_a_step) in [(2, cut_the_copy), (4, remove_some)] {
        let dir = TempDir::new().unwrap();
        let writes = format_1(&dir, 15..=25);
        run_steps(&dir, steps);
        half_a_step(dir.path());
        assert_opens_whole(&dir, writes, 25).await;
    }
}

#[tokio::test]
async fn a_raft_log_that_a_snapshot_has_overtaken_takes_no_history_away() {
    let dir = TempDir::new().unwrap();
    let writes = format_1(&dir, 5..=10);
    assert_opens_whole(&dir, writes, 20).await;
}

#[tokio::test]
async fn a_folder_that_lacks_a_part_is_refused_and_opens_whole_once_that_is_back() {
    for parts in [&["raft"][..], &["state"], &["raft", "state"]] {
        let (dir, aside) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        let writes = format_1(&dir, 15..=25);
        for part in parts {
            fs::rename(dir.path().join(part), aside.path().join(part)).unwrap();
        }
        assert!(open(&dir).await.is_err());
        for part in parts {
            crate::files::remove(&dir.path().join(part)).unwrap();
            fs::rename(aside.path().join(part), dir.path().join(part)).unwrap();
        }
        assert_opens_whole(&dir, writes, 25).await;
    }
}
