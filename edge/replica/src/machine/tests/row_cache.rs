//! The row cache, in front of the overlay and the state file.

use super::*;

fn key() -> Bytes {
    Table::Chunk.key(b"a")
}

/// An edge that has synced a row, and has read it once.
fn with_cached_row(storage: &Memory) -> TestReplica {
    drop(with_notes(storage));
    let mut replica = open_caching(storage, 1 << 20);
    commit(&mut replica, "a", "first");
    replica.sync().unwrap();
    assert_eq!(row(&replica, "a").unwrap(), "first");
    replica
}

fn cached(replica: &TestReplica) -> Option<Bytes> {
    let (cache, revision) = replica.state.cache().unwrap();
    cache.get(&key(), revision, || Ok(None)).unwrap()
}

#[test]
fn a_commit_corrects_a_cached_row_and_each_snapshot_keeps_its_own() {
    let mut replica = with_cached_row(&Memory::default());
    assert_eq!(cached(&replica).unwrap(), "first");
    let published = replica.snapshot();

    commit(&mut replica, "a", "second");
    assert_eq!(row(&replica, "a").unwrap(), "second");
    assert_eq!(published.get(&key()).unwrap().unwrap(), "first");

    replica.sync().unwrap();
    assert_eq!(published.get(&key()).unwrap().unwrap(), "first");
    assert_eq!(cached(&replica).unwrap(), "second");

    replica.state.flush_now(&replica.log, Duration::ZERO).unwrap();
    assert_eq!(cached(&replica).unwrap(), "second");
}

#[test]
fn a_repair_leaves_no_old_row_in_the_cache() {
    let mut replica = with_cached_row(&Memory::default());
    let (held, position) = (replica.state.held().unwrap(), replica.replica.position);
    replica.repair(&held, position, Table::Chunk.range(), vec![(key(), "right".into())]).unwrap();
    assert_eq!(row(&replica, "a").unwrap(), "right");
}
