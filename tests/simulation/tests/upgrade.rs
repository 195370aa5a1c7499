use std::path::Path;
use std::process::Command;

use foreshore_simulation::upgrade_edge;
use foreshore_state::Table;
use redb::{Database, ReadableTable, TableDefinition};

/// The fixture has no outcome and no rejected entry. For the latter, its pending one is copied.
fn add_missing_tables(file: &Path) {
    let database = Database::open(file).unwrap();
    let txn = database.begin_write().unwrap();
    let mut rows = txn.open_table(TableDefinition::<&[u8], &[u8]>::new("rows")).unwrap();
    let outbox = Table::Outbox.range();
    let pending = rows.range(&outbox.start[..]..&outbox.end[..]).unwrap().next().unwrap();
    let stored = pending.unwrap().1.value().to_vec();
    let rejected = (Table::Rejected.numbered(1_000), &stored[..stored.len() - 4]);
    for (key, row) in [rejected, (Table::Outcome.key(b"request"), &b"outcome"[..])] {
        let checksum = crc32fast::hash(&[&key, row].concat()).to_le_bytes();
        rows.insert(&key[..], &[row, &checksum].concat()[..]).unwrap();
    }
    drop(rows);
    txn.commit().unwrap();
}

#[test]
fn an_edge_of_format_1_keeps_all_it_had_wherever_its_migration_is_cut_short() {
    let dir = tempfile::tempdir().unwrap();
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/1.tar.gz");
    let mut tar = Command::new("tar");
    assert!(tar.arg("-xzf").arg(archive).arg("edge").current_dir(&dir).status().unwrap().success());
    let folder = dir.path().join("edge");
    add_missing_tables(&folder.join("log.redb"));

    let mut tables = upgrade_edge(&folder);
    tables.dedup();
    // Outcomes, commits, the outbox and the rejected list.
    assert_eq!(tables, [20, 32, 34, 35]);
}
