//! The log on real files. The state machine's tests damage them.

use std::cell::RefCell;
use std::time::Duration;

use foreshore_model::Priority;
use foreshore_model::codec::Encode;
use foreshore_model::commit::{Commit, Effect};
use foreshore_state::Store;
use foreshore_state::conformance::assert_store_conforms;
use foreshore_storage::log::NativeDir;
use tempfile::TempDir;

use super::*;
use crate::overlay::{Levels, RowIndex};

const RETENTION: u64 = 64 << 10;

fn open(dir: &TempDir, segment_bytes: u64) -> EdgeLog {
    let retention = Retention { bytes: RETENTION, age: Duration::from_hours(1) };
    let config = Config { retention, segment_bytes, recent_bytes: 300, salt: 1 };
    let (log, losses) = EdgeLog::open(NativeDir::open(dir.path()).unwrap(), config, false).unwrap();
    assert_eq!(losses.causes, []);
    log
}

/// Frees space after each write, and is then opened again.
struct Reopening(RefCell<EdgeLog>, TempDir);

struct Rows(RowReader, Levels<RowIndex, std::collections::BTreeMap<Bytes, Bytes>>);

impl Snapshot for Rows {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.1.get(&self.0, key)
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        self.1.scan(&self.0, range, direction)
    }

    fn visit(
        &self,
        range: KeyRange,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<std::ops::ControlFlow<()>>,
    ) -> Result<()> {
        self.1.visit(&self.0, range, &mut visit)
    }
}

impl Store for Reopening {
    type Snapshot = Rows;

    fn snapshot(&self) -> Result<Rows> {
        let log = self.0.borrow();
        let fresh = log.own.index.clone();
        Ok(Rows(log.reader.clone(), Levels { fresh, flushing: Default::default(), file: None }))
    }

    fn write(&self, edits: &[Edit]) -> Result<()> {
        let mut log = self.0.borrow_mut();
        *log = open(&self.1, 200);
        edits.iter().for_each(|edit| log.edit(edit.clone()));
        log.sync()?;
        log.reclaim(Position::ORIGIN).map(drop)
    }
}

#[test]
fn the_own_rows_hold_to_a_btreemap_as_they_are_carried_forward() {
    assert_store_conforms(|| {
        let dir = tempfile::tempdir().unwrap();
        (Reopening(open(&dir, 200).into(), dir), ())
    });
}

/// Appends a batch of about 8 KiB, as if it were flushed at once.
fn commit(log: &mut EdgeLog) {
    let (after, time) = (log.position(), Timestamp::default());
    let (mut batch, position) =
        (Batch::starting(after, time), Position { seq: after.seq + 1, ..after });
    let effects =
        vec![Effect::Row { key: Table::Item.key(b"k"), row: Some(vec![7; 8_000].into()) }];
    let (author, priority) = ("till".into(), Priority::Foreground);
    batch.push(Commit { position, time, author, priority, effects });
    log.append_batch(&batch, &batch.to_bytes());
    log.sync().unwrap();
    log.reclaim(position).unwrap();
}

#[test]
fn a_full_outbox_bounds_the_files_and_the_rewriting_and_costs_no_commits() {
    const SEGMENT: u64 = 32 << 10;
    let dir = tempfile::tempdir().unwrap();
    let on_disk = || -> u64 {
        let files = std::fs::read_dir(dir.path()).unwrap();
        files.map(|file| file.unwrap().metadata().unwrap().len()).sum()
    };
    let mut log = open(&dir, SEGMENT);
    for entry in 1..=500 {
        log.edit(Edit::Put(Table::Rejected.numbered(entry), vec![entry as u8; 1_000].into()));
        if entry % 10 == 0 {
            log.sync().unwrap();
        }
    }
    let (live, before) = (log.own.bytes(), log.end());
    for _ in 0..400 {
        commit(&mut log);
        assert!(on_disk() <= RETENTION + 2 * live + 3 * SEGMENT, "{} bytes", on_disk());
        assert!(log.position().seq < 8 || log.commits.batch_bytes() > RETENTION * 3 / 4);
    }
    let written = log.end() - before;
    assert!((400 * 8_000 + live..2 * 400 * 8_200).contains(&written), "{written} bytes");

    let mut log = open(&dir, SEGMENT);
    for entry in 1..=500 {
        let key = Table::Rejected.numbered(entry);
        assert_eq!(log.get(&key).unwrap().unwrap(), vec![entry as u8; 1_000]);
        log.edit(Edit::Delete(key));
    }
    log.sync().unwrap();
    log.reclaim(log.position()).unwrap();
    assert!(on_disk() <= RETENTION + 3 * SEGMENT, "{} bytes", on_disk());
}
