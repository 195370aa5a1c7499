use std::path::Path;
use std::process::Command;

use foreshore_simulation::{salvage_edge, stored_rows, upgrade_edge};
use foreshore_state::keys::number_in;
use foreshore_state::{Row, Table, meta_key};
use redb::{Database, TableDefinition};
use tempfile::TempDir;

/// The fixture's edge, with the rows that `more` makes of its pending entry and its counters.
fn edge_with(more: impl FnOnce(Row, Row) -> Vec<Row>) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/1.tar.gz");
    let mut tar = Command::new("tar");
    tar.arg("-xzf").arg(archive).args(["--strip-components=1", "edge"]).current_dir(&dir);
    assert!(tar.status().unwrap().success());

    let file = dir.path().join("log.redb");
    let [pending, counters] = [Table::Outbox.key(&[]), meta_key("edge")]
        .map(|start| stored_rows(&file).into_iter().find(|(key, _)| *key >= start).unwrap());
    let database = Database::open(file).unwrap();
    let txn = database.begin_write().unwrap();
    let mut rows = txn.open_table(TableDefinition::<&[u8], &[u8]>::new("rows")).unwrap();
    for (key, row) in more(pending, counters) {
        let checksum = crc32fast::hash(&[&key[..], &row].concat()).to_le_bytes();
        rows.insert(&key[..], &[&row[..], &checksum].concat()[..]).unwrap();
    }
    drop(rows);
    txn.commit().unwrap();
    dir
}

#[test]
fn an_edge_of_format_1_keeps_all_it_had_wherever_its_migration_is_cut_short() {
    // The fixture has no outcome and no rejected entry.
    let edge = edge_with(|(_, pending), _| {
        let outcome = (Table::Outcome.key(b"request"), "outcome".into());
        vec![(Table::Rejected.numbered(1_000), pending), outcome]
    });
    let mut tables = upgrade_edge(edge.path());
    tables.dedup();
    // Outcomes, commits, the outbox and the rejected list.
    assert_eq!(tables, [20, 32, 34, 35]);
}

#[test]
fn damage_to_a_log_of_format_1_is_reported_and_costs_only_the_entries_that_it_touches() {
    const LAST: u8 = 120;
    let edge = edge_with(|(first, pending), (key, counters)| {
        let mut counters = counters.to_vec();
        let name = counters.windows(10).position(|it| it == b"last_entry").unwrap();
        counters[name + 10] = LAST;
        let entries = number_in(&first).unwrap()..=LAST.into();
        let copies = entries.map(|entry| (Table::Outbox.numbered(entry), pending.clone()));
        copies.chain([(key, counters.into())]).collect()
    });
    let seen = salvage_edge(edge.path());
    assert!(seen.contains("one entry"), "{seen:?}");
}
