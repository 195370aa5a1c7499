//! A history for tests: batch `n` is commit `n`, and sets row `n`.

mod consensus;
mod storage;

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use foreshore_model::commit::{Batch, Commit, Effect};
use foreshore_model::{Epoch, Position, Priority, Role, Timestamp};
use foreshore_net::Authority;
use foreshore_state::{Direction, Retention, Snapshot, Table, View};

use super::{NodeInfo, Peers};
use crate::group::rocks::{Memory, RocksSnapshot};

const KEEP_ALL: Retention = Retention { bytes: u64::MAX, age: Duration::from_hours(1) };

fn memory() -> Memory {
    Memory::within(16 << 20)
}

fn founder() -> (Peers, Option<NodeInfo>) {
    let dir = tempfile::tempdir().unwrap();
    let profile = Authority::open_or_create(&dir).unwrap().profile_for(&dir, "core", Role::Core);
    (Peers::new(profile.unwrap()), Some(NodeInfo::default()))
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
