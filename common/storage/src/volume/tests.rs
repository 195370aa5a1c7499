//! A volume against a model, on a device that fills up, is killed and loses power.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use parking_lot::Mutex;
use rand::prelude::*;

use super::blocks::BLOCK_BYTES;
use super::{Entry, FileId, Volume};
use crate::log::File;

/// A power cut keeps or loses each piece of this size by itself.
const SECTOR_BYTES: usize = 16;

enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

impl Change {
    fn apply(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Write(at, new) => {
                bytes.resize(bytes.len().max(at + new.len()), 0);
                bytes[*at..][..new.len()].copy_from_slice(new);
            }
            Self::Resize(size) => bytes.resize(*size, 0),
        }
    }
}

#[derive(Default)]
struct Disk {
    bytes: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Change>,
    quota: Option<usize>,
    /// How many more changes and flushes succeed before the process is killed.
    life: Option<usize>,
    flushes: usize,
}

impl Disk {
    fn step(&mut self) -> io::Result<()> {
        if let Some(life) = &mut self.life {
            *life = life.checked_sub(1).ok_or_else(|| io::Error::other("killed"))?;
        }
        Ok(())
    }

    fn change(&mut self, change: Change) {
        change.apply(&mut self.bytes);
        self.unsynced.push(change);
    }

    fn cut_power(&mut self, random: &mut StdRng) {
        let kept = [0.0, 0.5, 0.9].choose(random).copied().unwrap();
        for change in self.unsynced.drain(..).filter(|_| random.random_bool(kept)) {
            change.apply(&mut self.durable);
        }
        self.bytes = self.durable.clone();
    }
}

#[derive(Default)]
struct Device(Mutex<Disk>);

impl Device {
    fn holding(bytes: &[u8]) -> Arc<Self> {
        let disk = Disk { bytes: bytes.into(), durable: bytes.into(), ..Disk::default() };
        Arc::new(Self(disk.into()))
    }

    fn bytes(&self) -> Vec<u8> {
        self.0.lock().bytes.clone()
    }
}

impl File for Device {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.lock().bytes.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        out.copy_from_slice(&self.0.lock().bytes[offset as usize..][..out.len()]);
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut disk = self.0.lock();
        assert!(offset as usize + bytes.len() <= disk.bytes.len(), "space is taken before a write");
        disk.step()?;
        for (at, sector) in
            (offset as usize..).step_by(SECTOR_BYTES).zip(bytes.chunks(SECTOR_BYTES))
        {
            disk.change(Change::Write(at, sector.into()));
        }
        Ok(())
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        let (mut disk, size) = (self.0.lock(), size as usize);
        disk.step()?;
        if size > disk.bytes.len() && disk.quota.is_some_and(|quota| size > quota) {
            return Err(ErrorKind::StorageFull.into());
        }
        disk.change(Change::Resize(size));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut disk = self.0.lock();
        disk.step()?;
        disk.durable = disk.bytes.clone();
        disk.unsynced.clear();
        disk.flushes += 1;
        Ok(())
    }
}

fn read(volume: &Volume, file: FileId) -> Vec<u8> {
    let mut bytes = vec![0xff; volume.size(file) as usize];
    // In two parts, so that one starts within a block.
    let (head, tail) = bytes.split_at_mut(volume.size(file) as usize / 3);
    assert_eq!(volume.read(file, 0, head).unwrap(), head.len());
    assert_eq!(volume.read(file, head.len() as u64, tail).unwrap(), tail.len());
    bytes
}

fn write(volume: &mut Volume, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let file = volume.open_file(name, true)?;
    let written = volume.write(file, offset, bytes);
    volume.close_file(file);
    written
}

/// Each name, and for a file its id and its bytes.
type Tree = BTreeMap<String, Option<(FileId, Vec<u8>)>>;

fn tree(volume: &Volume) -> Tree {
    let content = |name: &str| match volume.entry(name).unwrap() {
        Entry::Folder => None,
        Entry::File(file) => Some((file, read(volume, file))),
    };
    volume.descendants("").iter().map(|name| (name.clone(), content(name))).collect()
}

/// Makes one random change to both. Returns whether it has synced. The model has the change even if
/// the volume has failed.
fn change(volume: &mut Volume, model: &mut Tree, random: &mut StdRng) -> io::Result<bool> {
    let folders = ["", "first/", "second/"];
    let folders =
        folders.iter().filter(|it| it.is_empty() || model.contains_key(&it[..it.len() - 1]));
    let names =
        Vec::from_iter(folders.flat_map(|it| ["log", "state", "x"].map(|n| format!("{it}{n}"))));
    let [name, other] = [(); 2].map(|()| names.choose(random).unwrap().clone());
    let [folder, other_folder] =
        if random.random() { ["first", "second"] } else { ["second", "first"] };
    let at = random.random_range(0..6 * BLOCK_BYTES);
    let [has_folder, has_other] = [folder, other_folder].map(|name| model.contains_key(name));
    match (random.random_range(0..16), model.get_mut(&name).and_then(Option::as_mut)) {
        (0..=9, None) => {
            let file = volume.open_file(&name, true)?;
            volume.close_file(file);
            model.insert(name, Some((file, Vec::new())));
        }
        (0..=5, Some((file, bytes))) => {
            let at = if random.random() { at } else { bytes.len().min(8 * BLOCK_BYTES) };
            let new = vec![random.random_range(1..0xff); random.random_range(1..3 * BLOCK_BYTES)];
            Change::Write(at, new.clone()).apply(bytes);
            volume.write(*file, at as u64, &new)?;
        }
        (6 | 7, Some((file, bytes))) => {
            bytes.resize(at, 0);
            volume.resize(*file, at as u64)?;
        }
        (8, Some(_)) => {
            model.remove(&name);
            volume.remove_file(&name)?;
        }
        (9, Some(_)) => {
            let moved = model.remove(&name).unwrap();
            model.insert(other.clone(), moved);
            volume.rename(&name, &other)?;
        }
        (10 | 11, _) if !has_folder => {
            model.insert(folder.into(), None);
            volume.create_folders(folder)?;
        }
        (10 | 11, _) if !has_other => {
            let renamed = |(name, it): (String, _)| (name.replace(folder, other_folder), it);
            *model = std::mem::take(model).into_iter().map(renamed).collect();
            volume.rename(folder, other_folder)?;
        }
        (10 | 11, _) => {
            model.retain(|name, _| !name.starts_with(folder));
            volume.remove_folder(folder)?;
        }
        (12 | 13, _) => volume.compact_some(2 * BLOCK_BYTES).map(drop)?,
        _ => return volume.sync().map(|()| true),
    }
    Ok(false)
}

/// Whether `found` has the names and sizes of a tree in `history`, and each byte is one that its own
/// file has had at that place since the last sync.
fn is_explained(found: &Tree, history: &[Tree]) -> bool {
    let fits = |file: FileId, bytes: &[u8]| {
        let versions = history.iter().flat_map(|tree| tree.values().flatten());
        let versions = Vec::from_iter(versions.filter(|(id, _)| *id == file));
        let has_had = |(at, byte)| versions.iter().any(|(_, it)| it.get(at).unwrap_or(&0) == byte);
        bytes.iter().enumerate().all(has_had)
    };
    let mut candidates = history.iter().filter(|tree| tree.keys().eq(found.keys()));
    candidates.any(|tree| {
        tree.values().zip(found.values()).all(|pair| match pair {
            (Some((file, then)), Some((_, now))) => then.len() == now.len() && fits(*file, now),
            (then, now) => then.is_none() && now.is_none(),
        })
    })
}

#[test]
fn a_crash_at_any_point_keeps_all_that_was_synced_and_shows_no_file_the_bytes_of_another() {
    let (mut refusals, mut long_tables) = (0, 0);
    for seed in 0..100 {
        let (mut random, device) = (StdRng::seed_from_u64(seed), Arc::new(Device::default()));
        let mut history = vec![Tree::new()];
        for _ in 0..12 {
            let disk = || device.0.lock();
            disk().quota = None;
            disk().life = Some(random.random_range(0..120));
            match Volume::open(device.clone()) {
                Err(error) => assert_eq!(error.to_string(), "killed", "seed {seed}"),
                Ok(mut volume) => {
                    disk().quota = seed.is_multiple_of(3).then_some(20 * BLOCK_BYTES);
                    let mut model = tree(&volume);
                    assert!(is_explained(&model, &history), "seed {seed}");
                    history = vec![model.clone()];
                    loop {
                        let mut next = model.clone();
                        match change(&mut volume, &mut next, &mut random) {
                            Err(error) if error.kind() == ErrorKind::StorageFull => refusals += 1,
                            Err(error) => {
                                assert_eq!(error.to_string(), "killed", "seed {seed}");
                                history.push(next);
                                break;
                            }
                            Ok(has_synced) => {
                                history.retain(|_| !has_synced);
                                history.push(next.clone());
                                model = next;
                            }
                        }
                        assert_eq!(tree(&volume), model, "seed {seed}");
                    }
                    long_tables += usize::from(volume.table.blocks().next().is_some());
                }
            }
            if random.random() {
                disk().cut_power(&mut random);
            }
        }
    }
    assert!(refusals > 0 && long_tables > 0, "{refusals} and {long_tables}");
}

#[test]
fn a_removed_file_is_read_until_it_is_closed_and_then_leaves_no_byte_or_name_behind() {
    let device = Arc::new(Device::default());
    let mut volume = Volume::open(device.clone()).unwrap();
    let secret = b"secret".repeat(100);
    volume.create_folders("user/log").unwrap();
    write(&mut volume, "user/log/secret", 0, &secret).unwrap();
    write(&mut volume, "label", 0, b"edge").unwrap();
    let open = volume.open_file("user/log/secret", false).unwrap();
    volume.rename("user", "gone").unwrap();
    volume.remove_folder("gone").unwrap();
    volume.compact().unwrap();
    write(&mut volume, "later", 1, b"x").unwrap();
    assert_eq!(read(&volume, open), secret);

    volume.close_file(open);
    volume.sync().unwrap();
    write(&mut volume, "reuser", 0, b"y").unwrap();
    volume.compact().unwrap();
    assert_eq!(volume.list("").unwrap(), ["label", "later", "reuser"]);
    assert_eq!(device.bytes().len(), (2 + 3) * BLOCK_BYTES);
    assert!(!device.bytes().windows(6).any(|bytes| bytes == b"secret"));
}

#[test]
fn holes_take_no_space_and_a_full_device_takes_writes_again_after_a_removal() {
    let device = Arc::new(Device::default());
    device.0.lock().quota = Some(6 * BLOCK_BYTES);
    let mut volume = Volume::open(device.clone()).unwrap();
    let state = volume.open_file("state", true).unwrap();
    volume.resize(state, 1 << 20).unwrap();
    write(&mut volume, "log", 0, &[1; 4 * BLOCK_BYTES]).unwrap();
    volume.sync().unwrap();
    assert_eq!(volume.write(state, 9_000, b"row").unwrap_err().kind(), ErrorKind::StorageFull);
    volume.remove_file("log").unwrap();
    volume.write(state, 9_000, b"row").unwrap();
    assert_eq!(volume.allocated_bytes(state), BLOCK_BYTES as u64);
}

#[test]
fn a_sync_in_place_is_one_flush_and_a_failed_flush_ends_all_writing() {
    let device = Arc::new(Device::default());
    let mut volume = Volume::open(device.clone()).unwrap();
    write(&mut volume, "log", 0, &[0; 300]).unwrap();
    volume.sync().unwrap();
    let before = device.0.lock().flushes;
    write(&mut volume, "log", 100, b"record").unwrap();
    volume.sync().and_then(|()| volume.sync()).and_then(|()| volume.compact()).unwrap();
    assert_eq!(device.0.lock().flushes, before + 1);

    write(&mut volume, "log", 200, b"record").unwrap();
    device.0.lock().life = Some(0);
    volume.sync().unwrap_err();
    device.0.lock().life = None;
    assert!(volume.sync().is_err() && write(&mut volume, "log", 0, b"x").is_err());
}

#[test]
fn damage_to_one_table_costs_nothing_and_any_more_is_an_error_or_an_empty_volume() {
    let device = Arc::new(Device::default());
    let mut volume = Volume::open(device.clone()).unwrap();
    for name in ["old", "new"] {
        write(&mut volume, name, 0, &name.as_bytes().repeat(70)).unwrap();
        volume.sync().unwrap();
    }
    volume.remove_file("old").and_then(|()| volume.compact()).unwrap();
    let (whole, expected) = (device.bytes(), Some((1, b"new".repeat(70))));
    let open = |bytes: &[u8]| Volume::open(Device::holding(bytes)).map(|volume| tree(&volume));
    let flipped = |places: &[usize]| {
        let mut bytes = whole.clone();
        places.iter().for_each(|at| bytes[*at] ^= 1);
        bytes
    };
    for at in 0..2 * BLOCK_BYTES {
        assert_eq!(open(&flipped(&[at])).unwrap(), Tree::from([("new".into(), expected.clone())]));
    }
    let both = open(&flipped(&[33, BLOCK_BYTES + 33]));
    assert_eq!(both.unwrap_err().kind(), ErrorKind::InvalidData);
    for size in 0..whole.len() {
        match open(&whole[..size]) {
            Ok(tree) => assert!(tree.is_empty() && size < BLOCK_BYTES, "{size}"),
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidData, "{size}"),
        }
    }
}

#[test]
fn names_are_refused_as_a_native_file_system_refuses_them() {
    use ErrorKind::{DirectoryNotEmpty, InvalidInput, IsADirectory, NotADirectory, NotFound};

    let mut volume = Volume::open(Arc::new(Device::default())).unwrap();
    ["a/b", "a-b"].iter().for_each(|name| volume.create_folders(name).unwrap());
    write(&mut volume, "file", 0, b"x").unwrap();
    for (from, to, kind) in [
        ("missing", "other", NotFound),
        ("file", "missing/file", NotFound),
        ("file", "a", IsADirectory),
        ("a", "file", NotADirectory),
        ("a", "a/b/c", InvalidInput),
        ("a-b", "a", DirectoryNotEmpty),
    ] {
        assert_eq!(volume.rename(from, to).unwrap_err().kind(), kind, "{from} to {to}");
    }
    assert_eq!(volume.create_folders("file/a").unwrap_err().kind(), NotADirectory);
    assert_eq!(volume.open_file("missing/a", true).unwrap_err().kind(), NotFound);
    assert_eq!(volume.remove_file("a").unwrap_err().kind(), IsADirectory);
    assert_eq!(volume.list("").unwrap(), ["a", "a-b", "file"]);
    assert_eq!(volume.list("a").unwrap(), ["b"]);
}
