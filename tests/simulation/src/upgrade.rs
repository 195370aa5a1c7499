//! Migrating an edge's folder of format 1, with a crash or a power cut at every step.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_edge::EdgeOptions;
use foreshore_edge::machines::{Platform, WriterHandle};
use foreshore_state::{Row, Table};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};

use crate::disk::Disk;
use crate::rng::SeededRng;
use crate::rows::rows_in;
use crate::scheduler::Time;

const COMMIT_LOG_TABLE: u8 = 32;
const OWN_TABLES: [Table; 4] = [Table::Outcome, Table::Outbox, Table::Rejected, Table::Undone];

/// The rows of a file of format 1, without their checksums.
fn stored_rows(file: &Path) -> Vec<Row> {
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
