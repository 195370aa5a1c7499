use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, fs, io};

use foreshore_model::Result;
use tempfile::TempDir;

use super::*;

struct Folder {
    dir: TempDir,
    segment_bytes: u64,
}

/// The first byte of each record that an opening found, or None for damage.
type Contents = Vec<Option<u8>>;

impl Folder {
    fn new(segment_bytes: u64) -> Self {
        Self { dir: TempDir::new().unwrap(), segment_bytes }
    }

    fn open_with(&self, visit: impl FnMut(Found) -> Result<()>) -> Result<Log> {
        let config = Config { segment_bytes: self.segment_bytes, salt: rand::random() };
        Log::open(NativeDir::open(self.dir.path())?, config, visit)
    }

    fn open(&self) -> (Log, Contents) {
        let mut contents = Vec::new();
        let log = self.open_with(|found| {
            contents.push(if let Found::Record(it) = found { Some(it.payload[0]) } else { None });
            Ok(())
        });
        (log.unwrap(), contents)
    }

    fn segments(&self) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.dir.path()).unwrap().map(|entry| entry.unwrap().path());
        let mut segments = Vec::from_iter(paths.filter(|path| path.extension().is_some()));
        segments.sort();
        segments
    }

    fn mark(&self) -> PathBuf {
        self.dir.path().join("synced")
    }
}

/// The size of each record that [`write`] makes.
const RECORD: usize = 14 + 20;

fn write(log: &mut Log, numbers: &[u8]) {
    for &number in numbers {
        log.append(7, &[&[number], &[number; 19]]);
    }
    log.sync().unwrap();
}

fn all(numbers: impl IntoIterator<Item = u8>) -> Contents {
    numbers.into_iter().map(Some).collect()
}

fn scanned(reader: &Reader, step: usize) -> Vec<u8> {
    reader.scan(reader.start(), step).map(|record| record.unwrap().payload[0]).collect()
}

#[test]
fn synced_records_are_read_back_in_any_steps_and_after_reopening() {
    let folder = Folder::new(100);
    let (mut log, _) = folder.open();
    (0..10).for_each(|n| write(&mut log, &[2 * n, 2 * n + 1]));
    log.append(7, &[b"never synced"]);
    assert_eq!(folder.segments().len(), 5);
    for step in [0, 20, RECORD, RECORD + 15, 1 << 20] {
        assert_eq!(scanned(log.reader(), step), Vec::from_iter(0..20));
    }
    assert_eq!(folder.open().1, all(0..20));
}

#[test]
fn a_write_that_lost_any_byte_in_a_crash_is_dropped_whole_and_never_comes_back() {
    for lost in 0..3 * RECORD {
        let folder = Folder::new(1 << 20);
        let (mut log, _) = folder.open();
        write(&mut log, &[1]);
        let mark = fs::read(folder.mark()).unwrap();
        write(&mut log, &[2, 3, 4]);
        fs::write(folder.mark(), mark).unwrap();
        let path = &folder.segments()[0];
        let mut bytes = fs::read(path).unwrap();
        bytes[RECORD + lost] ^= 0xff;
        fs::write(path, bytes).unwrap();

        let (mut log, contents) = folder.open();
        assert_eq!(contents, all([1]));
        write(&mut log, &[5]);
        assert_eq!(folder.open().1, all([1, 5]));
    }
}

#[test]
fn damage_to_any_byte_is_named_and_costs_only_its_own_record() {
    for (damaged, has_mark) in (0..8 * RECORD).flat_map(|at| [(at, true), (at, false)]) {
        // Without the mark, the last write cannot be told from a torn one.
        if !has_mark && damaged >= 6 * RECORD {
            continue;
        }
        let folder = Folder::new(4 * RECORD as u64);
        let (mut log, _) = folder.open();
        (0..4).for_each(|n| write(&mut log, &[2 * n, 2 * n + 1]));
        let path = &folder.segments()[damaged / (4 * RECORD)];
        let mut bytes = fs::read(path).unwrap();
        bytes[damaged % (4 * RECORD)] ^= 0x10;
        fs::write(path, &bytes).unwrap();
        if !has_mark {
            fs::remove_file(folder.mark()).unwrap();
        }

        let named = format!("{} is corrupt", path.display());
        let read: Result<Vec<_>> = log.reader().scan(0, 1 << 10).collect();
        assert!(read.unwrap_err().message().contains(&named));
        let refuse = |found| if let Found::Damage(it) = found { Err(it.error) } else { Ok(()) };
        assert!(folder.open_with(refuse).err().unwrap().message().contains(&named));
        assert_eq!(fs::read(path).unwrap(), bytes);

        let mut expected = all(0..9);
        expected[damaged / RECORD] = None;
        write(&mut folder.open().0, &[8]);
        assert_eq!(folder.open().1, expected);
    }
}

#[test]
fn a_missing_segment_is_damage_and_its_addresses_are_not_used_again() {
    for (missing, expected) in [(1, [Some(0), None, Some(2)]), (2, [Some(0), Some(1), None])] {
        let folder = Folder::new(1);
        let (mut log, _) = folder.open();
        (0..3).for_each(|n| write(&mut log, &[n]));
        fs::remove_file(&folder.segments()[missing]).unwrap();
        let (reopened, contents) = folder.open();
        assert_eq!((contents, reopened.end()), (expected.to_vec(), log.end()));
    }
}

#[test]
fn a_copy_of_a_record_inside_a_value_is_not_taken_for_one() {
    let (other, folder) = (Folder::new(1 << 20), Folder::new(1 << 20));
    write(&mut other.open().0, &[1, 2]);
    let mut forged = fs::read(&other.segments()[0]).unwrap();
    forged.truncate(2 * RECORD);
    let (mut log, _) = folder.open();
    log.append(7, &[&forged[14..]]);
    log.sync().unwrap();
    let path = &folder.segments()[0];
    let mut bytes = fs::read(path).unwrap();
    bytes[0] = 0;
    fs::write(path, bytes).unwrap();
    assert_eq!(folder.open().1, [None]);
}

#[test]
fn a_truncation_keeps_just_what_is_before_it_even_within_a_write() {
    for kept in 0..=9 {
        let folder = Folder::new(100);
        let (mut log, _) = folder.open();
        (0..3).for_each(|n| write(&mut log, &[3 * n, 3 * n + 1, 3 * n + 2]));
        log.truncate(u64::from(kept) * RECORD as u64).unwrap();
        let (mut log, contents) = folder.open();
        assert_eq!(contents, all(0..kept));
        write(&mut log, &[20]);
        fs::remove_file(folder.mark()).unwrap();
        assert_eq!(folder.open().1, all((0..kept).chain([20])));
    }
}

#[test]
fn removed_segments_stay_readable_for_an_earlier_reader() {
    let folder = Folder::new(1);
    let (mut log, _) = folder.open();
    (0..4).for_each(|n| write(&mut log, &[n]));
    let earlier = log.reader().clone();
    log.remove_before(2 * RECORD as u64 + 1).unwrap();
    assert_eq!(scanned(log.reader(), 100), [2, 3]);
    assert_eq!(scanned(&earlier, 100), [0, 1, 2, 3]);
    log.start_segment().unwrap();
    log.remove_before(log.end()).unwrap();
    let (reopened, contents) = folder.open();
    assert_eq!((contents, reopened.end()), (Vec::new(), earlier.end()));
}

/// A folder or a file, in which no segment's second block can be read.
struct BadBlock<T: ?Sized>(Arc<T>);

impl fmt::Display for BadBlock<dyn Dir> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Dir for BadBlock<dyn Dir> {
    fn list(&self) -> io::Result<Vec<String>> {
        self.0.list()
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(BadBlock(self.0.open(name)?)))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.remove(name)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync()
    }
}

impl File for BadBlock<dyn File> {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        match offset < 8192 && offset + out.len() as u64 > 4096 {
            true => Err(io::Error::other("a bad sector")),
            false => self.0.read(offset, out),
        }
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write(offset, bytes)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.0.resize(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync()
    }
}

#[test]
fn a_block_that_cannot_be_read_is_damage_even_in_the_last_write_and_even_if_it_held_zeros() {
    for (records, expected) in [(3, &[Some(0), None, Some(2)][..]), (2, &[Some(0), None])] {
        let folder = Folder::new(1 << 20);
        let (mut log, _) = folder.open();
        for (number, zeros) in [100, 9_000, 100].into_iter().enumerate().take(records) {
            log.append(7, &[&[number as u8], &vec![0; zeros]]);
            log.sync().unwrap();
        }
        fs::remove_file(folder.mark()).unwrap();

        let dir = Arc::new(BadBlock(NativeDir::open(folder.dir.path()).unwrap()));
        let mut contents = Contents::new();
        let log = Log::open(dir, Config { segment_bytes: 1 << 20, salt: 1 }, |found| {
            contents.push(if let Found::Record(it) = found { Some(it.payload[0]) } else { None });
            Ok(())
        });
        contents.dedup();
        assert_eq!(contents, expected);
        let error = log.unwrap().reader().read(0, 1 << 20).unwrap_err();
        assert!(error.message().contains("is corrupt") && error.message().contains("a bad sector"));
    }
}
