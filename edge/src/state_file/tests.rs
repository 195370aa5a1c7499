use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use bytes::Bytes;
use foreshore_state::{Direction, Snapshot};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use redb::backends::FileBackend;
use tempfile::TempDir;

use super::backend::Backend;
use super::buffered::{BufferedFile, Writeback};
use super::checked::CheckedFile;
use super::format::PAGE;
use super::*;
use crate::platform::Native;

type Rows = BTreeMap<Bytes, Bytes>;

struct Folder {
    platform: Arc<dyn Platform>,
    path: PathBuf,
    _dir: TempDir,
}

impl Folder {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { platform: Arc::new(Native), path: dir.path().join("rows.redb"), _dir: dir }
    }

    /// With a closed file that has these rows.
    fn with(rows: &Rows) -> Self {
        let folder = Self::new();
        folder.open(1 << 20).write(&puts(rows)).unwrap();
        folder
    }

    fn open(&self, memory: usize) -> StateFile {
        StateFile::open(&self.platform, &self.path, memory).unwrap()
    }

    /// Whether a start keeps the file.
    fn passes(&self, check: Check) -> bool {
        StateFile::remove_if_corrupt(&self.platform, &self.path, check).unwrap();
        self.path.exists()
    }

    fn flip(&self, offset: usize, bits: u8) {
        let file = fs::File::options().read(true).write(true).open(&self.path).unwrap();
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset as u64).unwrap();
        file.write_all_at(&[byte[0] ^ bits], offset as u64).unwrap();
    }

    fn size(&self) -> u64 {
        self.path.metadata().unwrap().blocks() * 512
    }
}

fn key(n: u32) -> Bytes {
    format!("\x02a shared prefix/{n:06}").into()
}

fn rows(count: u32, size: usize) -> Rows {
    (0..count).map(|n| (key(n), format!("{n:>size$}").into())).collect()
}

fn puts(rows: &Rows) -> Vec<Edit> {
    rows.iter().map(|(key, row)| Edit::Put(key.clone(), row.clone())).collect()
}

fn scan(snapshot: &FileSnapshot) -> Result<Rows> {
    snapshot.scan(Bytes::new()..Bytes::from_static(&[255]), Direction::Forward).collect()
}

fn get_each(snapshot: &FileSnapshot, rows: &Rows) -> Result<()> {
    rows.iter().try_for_each(|(key, row)| {
        snapshot.get(key).map(|found| assert_eq!(found.as_ref(), Some(row)))
    })
}

fn assert_holds(snapshot: &FileSnapshot, rows: &Rows) {
    assert!(scan(snapshot).unwrap() == *rows);
    let (range, mut visited) = (key(1_000)..key(19_000), Vec::new());
    let collect = |key: &[u8], row: &[u8]| {
        visited.push((Bytes::copy_from_slice(key), Bytes::copy_from_slice(row)));
        Ok(std::ops::ControlFlow::Continue(()))
    };
    snapshot.visit(range.clone(), collect).unwrap();
    assert!(visited.iter().map(|(key, row)| (key, row)).eq(rows.range(range)));
    for start in (0..20_000).step_by(1_999) {
        let range = key(start)..key(start + 150);
        let found = snapshot.scan(range.clone(), Direction::Backward).map(Result::unwrap);
        assert!(found.eq(rows.range(range).rev().map(|(key, row)| (key.clone(), row.clone()))));
    }
    get_each(snapshot, rows).unwrap();
}

/// Makes the same random write to both. Keys share long prefixes, and are prefixes of each other.
fn write_at_random(file: &StateFile, rows: &mut Rows, random: &mut StdRng) {
    let mut edits = Vec::new();
    for _ in 0..random.random_range(1..60) {
        let n = random.random_range(0..20_000);
        let row = Bytes::from(vec![n as u8; [0, 100, 100, 900, 9_000][random.random_range(0..5)]]);
        let under = |rest: &[u8]| Bytes::from([&key(n)[..], rest].concat());
        match random.random_range(0..40) {
            0 => edits.push(Edit::Clear(key(n)..key(n + 300))),
            1 => edits.extend((n..n + 200).map(|n| Edit::Put(key(n), "among others".into()))),
            2 => edits.extend((0..100).map(|len| Edit::Put(under(&vec![0; len]), "run".into()))),
            3 => edits.push(Edit::Put(under(&[7; 5_000]), row)),
            4..14 => edits.push(Edit::Delete(key(n))),
            _ => edits.push(Edit::Put(key(n), row)),
        }
    }
    file.write(&edits).unwrap();
    for edit in edits {
        match edit {
            Edit::Put(key, row) => drop(rows.insert(key, row)),
            Edit::Delete(key) => drop(rows.remove(&key)),
            Edit::Clear(range) => rows.retain(|key, _| !range.contains(key)),
        }
    }
}

/// Runs maintenance on a clock that skips ahead, until `is_done` or for a simulated hour.
fn maintain(file: &StateFile, mut is_done: impl FnMut(&Maintained) -> bool) -> bool {
    let mut now = Duration::ZERO;
    while now < Duration::from_hours(1) {
        let maintained = file.maintain(now).unwrap();
        if is_done(&maintained) {
            return true;
        }
        match maintained.next.unwrap() {
            next if next - now > Duration::from_millis(20) => now = next,
            _ => {
                std::thread::sleep(Duration::from_micros(200));
                now += Duration::from_millis(1);
            }
        }
    }
    false
}

#[test]
fn a_state_file_holds_to_a_btreemap() {
    foreshore_state::conformance::assert_store_conforms(|| {
        let folder = Folder::new();
        (folder.open(1 << 20), folder)
    });
}

#[test]
fn gets_agree_with_scans_in_a_deep_tree_whatever_room_there_is_for_branches() {
    let mut rows = rows(20_000, 100);
    let (folder, mut random) = (Folder::with(&rows), StdRng::seed_from_u64(1));
    for memory in [0, 20 << 10, 8 << 20] {
        let file = folder.open(memory);
        let (before, rows_before) = (file.snapshot().unwrap(), rows.clone());
        (0..15).for_each(|_| write_at_random(&file, &mut rows, &mut random));
        let after = file.snapshot().unwrap();
        assert_holds(&after, &rows);
        assert_holds(&before, &rows_before);
        for absent in (0..20_300).map(key).chain([&[1][..], &[2], &[3]].map(Bytes::from)) {
            assert_eq!(after.get(&absent).unwrap().is_some(), rows.contains_key(&absent));
        }
    }
}

#[test]
fn a_file_cannot_be_opened_twice() {
    let folder = Folder::new();
    let first = folder.open(0);
    assert!(StateFile::open(&folder.platform, &folder.path, 0).is_err());
    drop(first);
    folder.open(0);
}

#[test]
fn damage_to_any_page_before_or_after_opening_is_named_and_changes_no_answer() {
    let rows = rows(60, 100);
    let folder = Folder::with(&rows);
    let whole = fs::read(&folder.path).unwrap();
    let pages = (0..).step_by(PAGE).zip(whole.chunks(PAGE)).skip(1).filter(|(_, it)| it[0] != 0);
    // A page starts with its kind, then its count and offsets. Some are redb's lists of free pages.
    let offsets = pages.flat_map(|(start, _)| [0, 3, 6, 10].map(|within| (start + within, 0x10)));
    // Which commit is the last and how it was made, the sizes of pages and regions, and the roots.
    let header = [(9, 1), (9, 2), (9, 4), (13, 1), (16, 1), (22, 1), (28, 1), (72, 1), (200, 1)];

    // How often the damage was met in opening, a get, a scan and a write.
    let mut named = [0; 4];
    for (offset, bits) in offsets.chain(header) {
        for (is_open, work) in [false, true].into_iter().flat_map(|it| [1, 2, 3].map(|n| (it, n))) {
            fs::write(&folder.path, &whole).unwrap();
            let early = is_open.then(|| folder.open(0));
            folder.flip(offset, bits);
            let Ok(file) =
                early.map_or_else(|| StateFile::open(&folder.platform, &folder.path, 0), Ok)
            else {
                assert!(!folder.passes(Check::Start { memory: 0 }), "at {offset}");
                named[0] += 1;
                continue;
            };
            let snapshot = file.snapshot().unwrap();
            let outcome = match work {
                1 => get_each(&snapshot, &rows),
                2 => scan(&snapshot).map(|found| assert!(found == rows, "at {offset}")),
                _ => file.write(&puts(&rows)),
            };
            if let Err(error) = outcome {
                assert!(is_damage(&error) && error.message().contains("rows.redb"), "{error}");
                assert!(file.check_intact().is_err() && file.write(&[]).is_err());
                named[work] += 1;
            }
        }
    }
    assert!(!named.contains(&0), "too little was damaged: {named:?}");
}

#[test]
fn a_read_that_the_system_refuses_while_opening_counts_as_damage() {
    let folder = Folder::with(&rows(1, 1));
    let unreadable = fs::File::options().write(true).open(&folder.path).unwrap();
    let file = BufferedFile::new(Box::new(FileBackend::new(unreadable)), Writeback::Paced);
    let opened = Backend::open(CheckedFile::new(file, 0, || ()));
    assert!(is_unreadable(&opened.err().unwrap().into()));
}

#[test]
fn a_page_that_a_lost_write_left_as_it_was_is_damage() {
    let (old, new) = (rows(500, 100), rows(500, 101));
    let folder = Folder::with(&old);
    let stale = fs::read(&folder.path).unwrap();
    let leaf = stale.chunks(PAGE).find(|page| page.windows(22).any(|it| it[..] == key(250)[1..]));
    folder.open(0).write(&puts(&new)).unwrap();
    let mut bytes = fs::read(&folder.path).unwrap();
    let pages = bytes.chunks_mut(PAGE).filter(|page| page[0] == 1);
    let pages = pages.filter(|page| page.windows(101).any(|it| it == new[&key(250)]));
    pages.for_each(|page| page.copy_from_slice(leaf.unwrap()));
    fs::write(&folder.path, bytes).unwrap();

    let snapshot = folder.open(0).snapshot().unwrap();
    assert!(is_damage(&snapshot.get(&key(250)).unwrap_err()));
    assert!(is_damage(&scan(&snapshot).unwrap_err()));
    drop(snapshot);
    // Nor may a write carry it into a new commit.
    assert!(is_damage(&folder.open(0).write(&[Edit::Delete(key(250))]).unwrap_err()));
}

#[test]
fn the_checksums_in_memory_do_not_grow_with_the_file() {
    let rows = rows(4_000, 2_500);
    let folder = Folder::with(&rows);
    let file = folder.open(1 << 20);
    file.write(&puts(&rows)).unwrap();
    // redb lists the pages that a write has replaced, until later commits free them.
    (0..3).for_each(|_| file.write(&[]).unwrap());
    let snapshot = file.snapshot().unwrap();
    assert_holds(&snapshot, &rows);
    let noted = snapshot.database().backend.noted_pages();
    assert!(noted < 100, "{noted} of over 4,000 pages");
}

#[test]
fn staged_edits_reach_snapshots_and_the_disk_with_the_next_write_and_never_in_part() {
    let (folder, rows) = (Folder::new(), rows(12_000, 1_000));
    let file = StateFile::open_staged(&folder.platform, &folder.path).unwrap();
    for chunk in puts(&rows).chunks(500) {
        file.stage(&Vec::from_iter(chunk.iter().map(EditRef::from))).unwrap();
    }
    let after_a_kill = || {
        let copy = Folder::new();
        fs::copy(&folder.path, &copy.path).unwrap();
        scan(&copy.open(0).snapshot().unwrap()).unwrap()
    };
    assert!(folder.size() > 8 << 20, "the pages wait in memory");
    assert!(scan(&file.snapshot().unwrap()).unwrap().is_empty() && after_a_kill().is_empty());
    file.write(&[]).unwrap();
    assert_holds(&file.snapshot().unwrap(), &rows);
    assert!(after_a_kill() == rows);
}

#[test]
fn damage_that_a_start_misses_and_nobody_reads_is_found_by_the_scrub_and_remembered() {
    let rows = rows(3_000, 100);
    for n in [400, 1_500, 2_999] {
        let folder = Folder::with(&rows);
        let bytes = fs::read(&folder.path).unwrap();
        folder.flip(bytes.windows(100).position(|it| it == rows[&key(n)]).unwrap(), 1);
        assert!(folder.passes(Check::Start { memory: 0 }));

        let file = folder.open(0);
        assert!(maintain(&file, |_| file.check_intact().is_err()));
        drop(file);
        assert!(!folder.passes(Check::Start { memory: 0 }));
        assert!(!damage_mark(&folder.path).exists());
    }
}

#[test]
fn an_intact_file_is_neither_condemned_nor_compacted_and_loses_its_mark() {
    let folder = Folder::with(&rows(3_000, 100));
    fs::write(damage_mark(&folder.path), "").unwrap();
    assert!(folder.passes(Check::Start { memory: 0 }) && !damage_mark(&folder.path).exists());
    let file = folder.open(1 << 20);
    assert!(!maintain(&file, |it| it.is_replaced || file.check_intact().is_err()));
}

#[test]
fn compaction_gives_space_back_and_keeps_the_writes_made_meanwhile() {
    let mut rows = rows(20_000, 1_000);
    let (folder, mut random) = (Folder::with(&rows), StdRng::seed_from_u64(2));
    let (file, largest) = (folder.open(1 << 20), folder.size());
    let (old, old_rows) = (file.snapshot().unwrap(), rows.clone());
    let gone = (0..20_000).filter(|n| n % 20 != 0).map(key);
    let deletes = gone.inspect(|key| drop(rows.remove(key))).map(Edit::Delete);
    file.write(&Vec::from_iter(deletes)).unwrap();

    let mut writes = 0;
    assert!(maintain(&file, |maintained| {
        if compacted(&folder.path).exists() && writes < 12 && random.random_ratio(1, 2) {
            write_at_random(&file, &mut rows, &mut random);
            writes += 1;
        }
        maintained.is_replaced
    }));
    assert!(writes > 0 && folder.size() < largest / 3, "{writes}, {}", folder.size());
    write_at_random(&file, &mut rows, &mut random);
    assert_holds(&file.snapshot().unwrap(), &rows);
    assert_holds(&old, &old_rows);
    drop((file, old));
    assert!(folder.passes(Check::Whole));
    assert_holds(&folder.open(0).snapshot().unwrap(), &rows);
}

#[test]
fn a_write_far_larger_than_the_cache_writes_each_page_about_once() {
    let rows = rows(20_000, 100);
    let folder = Folder::with(&rows);
    let file = folder.open(2 << 20);
    let scattered = Vec::from_iter(puts(&rows).into_iter().step_by(10));
    file.write(&scattered).unwrap();
    let snapshot = file.snapshot().unwrap();
    let (size, written) = (
        snapshot.with_tree(|tree| tree.size()).unwrap(),
        snapshot.database().backend.written_bytes(),
    );
    assert!(written < size * 5 / 4, "{written} bytes were written for {size}");
}
