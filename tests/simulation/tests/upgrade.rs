use std::fs;
use std::path::Path;
use std::process::Command;

use foreshore_simulation::{
    recover_edge, salvage_edge, stored_rows, upgrade_edge, upgrade_marked_log,
};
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
    commit(&Database::open(file).unwrap(), more(pending, counters));
    dir
}

fn commit(database: &Database, new_rows: Vec<Row>) {
    let txn = database.begin_write().unwrap();
    let mut rows = txn.open_table(TableDefinition::<&[u8], &[u8]>::new("rows")).unwrap();
    for (key, row) in new_rows {
        let checksum = crc32fast::hash(&[&key[..], &row].concat()).to_le_bytes();
        rows.insert(&key[..], &[&row[..], &checksum].concat()[..]).unwrap();
    }
    drop(rows);
    txn.commit().unwrap();
}

#[test]
fn an_edge_reports_every_loss_wherever_its_recovery_is_cut_short() {
    let [commit, entry, end] = recover_edge(edge_with(|_, _| Vec::new()).path());
    assert!(commit.contains("no outbox entry was lost\ncommits were lost"), "{commit}");
    assert!(entry.contains("lost outbox entries: ") && !entry.contains("commits"), "{entry}");
    assert!(end.contains("outbox entries may be lost after"), "{end}");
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

#[test]
fn the_sync_mark_tells_an_unfinished_last_commit_from_a_damaged_one() {
    const PAGE: usize = 4096;
    const BRANCH: u8 = 2;
    let writes = |count: u8| vec![(meta_key("writes"), vec![count].into())];
    // Enough rows for the tree to have a branch.
    let outcomes = (0..100).map(|n| (Table::Outcome.key(&[n]), vec![n; 200].into()));
    let edge = edge_with(|_, _| outcomes.chain(writes(100)).collect());
    let file = edge.path().join("log.redb");
    // Closing would make one more commit, with the same rows as the last.
    let database = Database::open(&file).unwrap();
    let before = fs::read(&file).unwrap();
    commit(&database, writes(101));
    let sound = fs::read(&file).unwrap();
    let with_new_branches = |damage: fn(&mut [u8])| {
        let mut log = sound.clone();
        let pages = log.chunks_mut(PAGE).enumerate().filter(|(number, page)| {
            page[0] == BRANCH && before.chunks(PAGE).nth(*number) != Some(&page[..])
        });
        assert!(pages.map(|(_, page)| damage(page)).count() > 0);
        log
    };

    assert_eq!(upgrade_marked_log(sound.clone(), 101), (1, String::new()));
    let wiped = with_new_branches(|page| page.fill(0));
    assert_eq!(upgrade_marked_log(wiped.clone(), 100), (1, String::new()));
    let (waiting, report) = upgrade_marked_log(wiped, 101);
    assert!(waiting == 1 && report.contains("entries may be lost after"), "{waiting}: {report}");
    let (waiting, report) = upgrade_marked_log(with_new_branches(|page| page[8] ^= 1), 101);
    assert!(waiting == 1 && report.contains("log.redb is corrupt"), "{waiting}: {report}");
}
