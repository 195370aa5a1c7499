//! Migrating an edge's folder of format 1, with a crash or a power cut at every step, or with damage.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_edge::EdgeOptions;
use foreshore_edge::machines::{Platform, WriterHandle};
use foreshore_state::keys::number_in;
use foreshore_state::{Row, Table};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};

use crate::disk::Disk;
use crate::rng::SeededRng;
use crate::rows::rows_in;
use crate::scheduler::Time;

const COMMIT_LOG_TABLE: u8 = 32;
const OWN_TABLES: [Table; 4] = [Table::Outcome, Table::Outbox, Table::Rejected, Table::Undone];

/// The rows of a file of format 1, without their checksums.
pub fn stored_rows(file: &Path) -> Vec<Row> {
    let database = Database::open(file).unwrap();
    let table = TableDefinition::<&[u8], &[u8]>::new("rows");
    let table = database.begin_read().unwrap().open_table(table).unwrap();
    let rows = table.iter().unwrap().map(Result::unwrap).map(|(key, row)| {
        let (row, _checksum) = row.value().split_last_chunk::<4>().unwrap();
        (Bytes::copy_from_slice(key.value()), Bytes::copy_from_slice(row))
    });
    rows.collect()
}

/// Panics unless the edge in `folder` keeps its own rows and its commit log, wherever its first
/// start is cut short. Returns the first byte of each of those rows' keys.
pub fn upgrade_edge(folder: &Path) -> Vec<u8> {
    let (sound, options) =
        (Disk::new(SeededRng::new(1), Time::default()), EdgeOptions::new("edge"));
    for name in ["log.redb", "state-1.redb"] {
        sound.add_file(&options.dir.join(name), fs::read(folder.join(name)).unwrap());
    }
    let mut own = stored_rows(&folder.join("log.redb"));
    own.retain(|(key, _)| !Table::Meta.holds(key));
    let tables = own.iter().map(|(key, _)| key[0]).collect();
    let batches = own.extract_if(.., |(key, _)| key[0] == COMMIT_LOG_TABLE);
    let batches = Vec::from_iter(batches.map(|(_, batch)| batch));

    for (step, loses_power) in (1..).flat_map(|step| [(step, false), (step, true)]) {
        let disk = sound.duplicate();
        disk.fail_after(Some(step));
        drop(WriterHandle::open(&options, Arc::new(disk.boot())));
        let was_cut_short = disk.has_failed();
        disk.halt();
        if loses_power {
            disk.lose_power();
        }

        let opened = WriterHandle::open(&options, Arc::new(disk.boot()));
        let (writer, _running) = opened.unwrap_or_else(|error| panic!("step {step}: {error}"));
        let view = writer.views.borrow().clone();
        let found = OWN_TABLES.iter().flat_map(|table| rows_in(&view.snapshot, table.range()));
        assert_eq!(Vec::from_iter(found), own, "step {step}");
        assert_eq!(view.encoded_log_after(view.log_floor(), usize::MAX), Ok(batches.clone()));
        assert!(view.held.is_some() && !disk.exists(&options.dir.join("log.redb")).unwrap());
        assert!(disk.read_files(&options.dir.join("damage")).is_empty(), "step {step}");
        if !was_cut_short {
            break;
        }
    }
    tables
}

/// Flips one bit after another in the `log.redb` of `folder`, whose outbox must be long. Panics
/// unless each start keeps the entries that are readable and reports the rest. Returns the kinds of
/// loss that were met.
pub fn salvage_edge(folder: &Path) -> BTreeSet<&'static str> {
    const PAGE: usize = 4096;
    let (without_log, options) =
        (Disk::new(SeededRng::new(1), Time::default()), EdgeOptions::new("edge"));
    let [sound, state] = ["log.redb", "state-1.redb"].map(|it| fs::read(folder.join(it)).unwrap());
    without_log.add_file(&options.dir.join("state-1.redb"), state);
    let mut outbox = stored_rows(&folder.join("log.redb"));
    outbox.retain(|(key, _)| Table::Outbox.holds(key));

    // Every branch, where its first pointer has its checksum, and a sample of all that is written.
    let branches = (PAGE..sound.len()).step_by(PAGE).filter(|at| sound[*at] == 2).map(|at| at + 8);
    let written = Vec::from_iter((0..sound.len()).filter(|at| sound[*at] != 0));
    let sample = written.iter().copied().step_by(written.len() / 60);
    let mut seen = BTreeSet::new();
    for offset in branches.chain(sample) {
        let (disk, mut damaged) = (without_log.duplicate(), sound.clone());
        damaged[offset] ^= 4;
        disk.add_file(&options.dir.join("log.redb"), damaged);
        let opened = WriterHandle::open(&options, Arc::new(disk.boot()));
        let (writer, _running) = match opened {
            Ok(opened) => opened,
            Err(error) => {
                let is_root = error.message().contains("none of its rows can be found");
                assert!(is_root && seen.insert("the root"), "byte {offset}: {error}");
                continue;
            }
        };

        let found = rows_in(&writer.views.borrow().snapshot, Table::Outbox.range());
        let lost = Vec::from_iter(outbox.iter().filter(|row| !found.contains(row)));
        assert_eq!(found.len() + lost.len(), outbox.len(), "byte {offset}");
        let reports = disk.read_files(&options.dir.join("damage"));
        let report = String::from_iter(reports.iter().map(|it| String::from_utf8_lossy(it)));
        assert_eq!(disk.exists(&options.dir.join("log.redb.damaged")).unwrap(), !report.is_empty());
        let Some((first, row)) = lost.first() else {
            seen.insert(if report.is_empty() { "nothing" } else { "other rows" });
            continue;
        };
        let entry = number_in(first).unwrap();
        let is_named = report.contains(&format!("lost outbox entries: {entry}"));
        assert!(is_named || report.contains("entries may be lost"), "byte {offset}: {report}");
        assert!(lost.len() * row.len() <= PAGE, "byte {offset} cost more than one leaf");
        let is_in_row =
            (0..row.len()).any(|at| sound[offset.saturating_sub(at)..].starts_with(row));
        assert!(!is_in_row || lost.len() == 1, "byte {offset} cost more than its own entry");
        if is_in_row && !report.contains("may be lost") {
            assert!(writer.views.borrow().held.is_some(), "byte {offset} cost the edge its data");
            seen.insert("one entry");
        }
    }
    seen
}

/// Upgrades a `log.redb` whose mark says that `synced` writes were acknowledged. Returns how many
/// entries wait afterwards, and the reports of damage.
pub fn upgrade_marked_log(log: Vec<u8>, synced: u64) -> (usize, String) {
    let (disk, options) = (Disk::new(SeededRng::new(1), Time::default()), EdgeOptions::new("edge"));
    let mark = [synced, !synced].map(u64::to_le_bytes).concat();
    disk.add_file(&options.dir.join("log.redb"), log);
    disk.add_file(&options.dir.join("log.synced"), mark);
    let (writer, _running) = WriterHandle::open(&options, Arc::new(disk.boot())).unwrap();
    let waiting = rows_in(&writer.views.borrow().snapshot, Table::Outbox.range()).len();
    let reports = disk.read_files(&options.dir.join("damage")).concat();
    (waiting, String::from_utf8(reports).unwrap())
}
