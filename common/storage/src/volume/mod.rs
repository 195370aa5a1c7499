//! A small file system within one file, for a browser.
//!
//! A browser reads and writes an open file synchronously, but opens and creates files only
//! asynchronously and slowly, and has no dependable way to rename one or to sync a folder. So an
//! edge's whole folder is a [`Volume`] in one file, the *device*. Nothing here knows of the browser.
//!
//! The device is a series of blocks. The *table* gives each name, and each file's size and blocks. It
//! is in memory, and a *commit* writes all of it to the device. A file's bytes are overwritten in
//! place, so a sync that changes no size and no name is one flush of the device.
//!
//! - After a crash, the names and sizes are those of one moment, no earlier than the last sync.
//! - A block that a file gives up is not used again until a commit, so no file shows another's bytes.
//! - What has never been written reads as zeros. A whole block of that takes no space.
//! - A file that is removed or replaced can be read until it is closed.
//! - When the device is full, a write fails and changes nothing. Files can still be removed.
//! - [Compaction](Volume::compact) moves the last blocks into the gaps, and cuts the device short.
//!   That gives space back, and leaves nothing of a removed file's bytes.

mod blocks;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use foreshore_model::sort_by;

use self::blocks::{BLOCK_BYTES, Block, Blocks, HOLE, extents, offset_of};
use self::table::{Row, Table};
use crate::log::File;

/// It bounds the memory for a file's list of blocks.
const MAX_FILE_BYTES: u64 = 1 << 38;

pub type FileId = u64;

/// What a name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Folder,
    File(FileId),
}

struct Inode {
    size: u64,
    /// As many as `size` needs. In the last, the bytes beyond `size` may be anything.
    blocks: Vec<Block>,
    /// One for its name, if it has one, and one for each time that it is open.
    references: u32,
}

/// Names are paths with `/` between their parts. The root's is empty.
pub struct Volume {
    blocks: Blocks,
    table: Table,
    names: BTreeMap<String, Entry>,
    files: BTreeMap<FileId, Inode>,
    last_file: FileId,
    /// The table on the device is out of date.
    is_changed: bool,
}

fn blocks_for(size: u64) -> io::Result<usize> {
    let count = size.div_ceil(BLOCK_BYTES as u64) as usize;
    if size <= MAX_FILE_BYTES { Ok(count) } else { Err(ErrorKind::FileTooLarge.into()) }
}

/// The block that holds `offset`, as an index into a file's list, and how far into it that lies.
fn locate(offset: u64) -> (usize, usize) {
    ((offset / BLOCK_BYTES as u64) as usize, (offset % BLOCK_BYTES as u64) as usize)
}

impl Inode {
    /// Must precede any growth that leaves a gap.
    fn clear_tail(&self, blocks: &mut Blocks) -> io::Result<()> {
        match (self.blocks.last(), locate(self.size)) {
            (Some(&last), (_, used @ 1..)) if last != HOLE => blocks.clear(last, used),
            _ => Ok(()),
        }
    }
}

impl Volume {
    /// An empty device is made a volume. The error for a damaged one is `InvalidData`.
    pub fn open(device: Arc<dyn File>) -> io::Result<Self> {
        let mut blocks = Blocks::open(device)?;
        let (table, rows) = Table::open(&mut blocks)?;
        let (names, files) = (BTreeMap::from([(String::new(), Entry::Folder)]), BTreeMap::new());
        let mut volume = Self { blocks, table, names, files, last_file: 0, is_changed: false };
        for Row { name, file } in rows {
            let entry = file.map_or(Entry::Folder, |(size, blocks)| {
                Entry::File(volume.add_inode(size, blocks))
            });
            volume.names.insert(name, entry);
        }
        Ok(volume)
    }

    fn add_inode(&mut self, size: u64, blocks: Vec<Block>) -> FileId {
        self.last_file += 1;
        self.files.insert(self.last_file, Inode { size, blocks, references: 1 });
        self.last_file
    }

    pub fn entry(&self, name: &str) -> io::Result<Entry> {
        self.names.get(name).copied().ok_or(ErrorKind::NotFound.into())
    }

    fn check_folder(&self, name: &str) -> io::Result<()> {
        match self.entry(name)? {
            Entry::Folder => Ok(()),
            Entry::File(_) => Err(ErrorKind::NotADirectory.into()),
        }
    }

    fn check_parent(&self, name: &str) -> io::Result<()> {
        self.check_folder(name.rsplit_once('/').map_or("", |(parent, _)| parent))
    }

    /// The names at any depth in `folder`, as seen from it.
    fn descendants(&self, folder: &str) -> Vec<String> {
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        let within = self.names.range(prefix.clone()..).map_while(|it| it.0.strip_prefix(&prefix));
        within.filter(|name| !name.is_empty()).map(String::from).collect()
    }

    pub fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        self.check_folder(folder)?;
        Ok(self.descendants(folder).into_iter().filter(|name| !name.contains('/')).collect())
    }

    /// Creates whichever of `name` and the folders above it are missing.
    pub fn create_folders(&mut self, name: &str) -> io::Result<()> {
        self.blocks.check_writable()?;
        for end in name.match_indices('/').map(|(end, _)| end).chain([name.len()]) {
            if self.entry(&name[..end]).is_err() {
                self.link(&name[..end], Entry::Folder);
            }
            self.check_folder(&name[..end])?;
        }
        Ok(())
    }

    /// Replaces whatever has the name.
    fn link(&mut self, name: &str, entry: Entry) {
        self.unlink(name);
        self.names.insert(name.into(), entry);
    }

    fn unlink(&mut self, name: &str) {
        self.is_changed = true;
        if let Some(Entry::File(file)) = self.names.remove(name) {
            self.close_file(file);
        }
    }

    /// It replaces a file with a file, or an empty folder with a folder.
    pub fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        self.blocks.check_writable()?;
        let entry = self.entry(from)?;
        self.check_parent(to)?;
        let is_within = to.strip_prefix(from).is_some_and(|rest| rest.starts_with('/'));
        match (entry, self.entry(to)) {
            _ if from == to => return Ok(()),
            _ if from.is_empty() || is_within => return Err(ErrorKind::InvalidInput.into()),
            (Entry::File(_), Ok(Entry::Folder)) => return Err(ErrorKind::IsADirectory.into()),
            (Entry::Folder, Ok(_)) if !self.list(to)?.is_empty() => {
                return Err(ErrorKind::DirectoryNotEmpty.into());
            }
            _ => {}
        }
        let below = self.descendants(from).into_iter().map(|name| format!("/{name}"));
        for rest in below.chain([String::new()]) {
            let entry = self.names.remove(&format!("{from}{rest}")).expect("it was just found");
            self.link(&format!("{to}{rest}"), entry);
        }
        Ok(())
    }

    pub fn remove_file(&mut self, name: &str) -> io::Result<()> {
        self.blocks.check_writable()?;
        if self.entry(name)? == Entry::Folder {
            return Err(ErrorKind::IsADirectory.into());
        }
        self.unlink(name);
        Ok(())
    }

    /// Removes a folder other than the root, and all that is in it.
    pub fn remove_folder(&mut self, name: &str) -> io::Result<()> {
        self.blocks.check_writable()?;
        self.check_folder(name)?;
        if name.is_empty() {
            return Err(ErrorKind::ResourceBusy.into());
        }
        self.descendants(name).iter().for_each(|below| self.unlink(&format!("{name}/{below}")));
        self.unlink(name);
        Ok(())
    }

    /// The id can be used until it is given to [`Volume::close_file`].
    pub fn open_file(&mut self, name: &str, create: bool) -> io::Result<FileId> {
        if create && self.entry(name).is_err() {
            self.blocks.check_writable()?;
            self.check_parent(name)?;
            let file = self.add_inode(0, Vec::new());
            self.link(name, Entry::File(file));
        }
        let Entry::File(file) = self.entry(name)? else {
            return Err(ErrorKind::IsADirectory.into());
        };
        self.inode(file).0.references += 1;
        Ok(file)
    }

    pub fn close_file(&mut self, file: FileId) {
        let (inode, blocks) = self.inode(file);
        inode.references -= 1;
        if inode.references == 0 {
            blocks.release(inode.blocks.drain(..));
            self.files.remove(&file);
        }
    }

    fn inode(&mut self, file: FileId) -> (&mut Inode, &mut Blocks) {
        (self.files.get_mut(&file).expect("it is open, or has a name"), &mut self.blocks)
    }

    pub fn size(&self, file: FileId) -> u64 {
        self.files[&file].size
    }

    /// The space that a file takes, its holes left out.
    pub fn allocated_bytes(&self, file: FileId) -> u64 {
        offset_of(self.files[&file].blocks.iter().filter(|it| **it != HOLE).count() as Block)
    }

    /// How large the device is once it has been compacted.
    pub fn used_bytes(&self) -> u64 {
        offset_of(self.blocks.used())
    }

    /// Fills as much of `out` as the file has, and returns that count.
    pub fn read(&self, file: FileId, offset: u64, out: &mut [u8]) -> io::Result<usize> {
        let inode = &self.files[&file];
        let count = inode.size.saturating_sub(offset).min(out.len() as u64) as usize;
        if count > 0 {
            let (first, skip) = locate(offset);
            let span = &inode.blocks[first..blocks_for(offset + count as u64)?];
            for (at, part) in extents(span, skip, count) {
                match at {
                    Some(at) => self.blocks.read(at, &mut out[part])?,
                    None => out[part].fill(0),
                }
            }
        }
        Ok(count)
    }

    pub fn write(&mut self, file: FileId, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.blocks.check_writable()?;
        if bytes.is_empty() {
            return Ok(());
        }
        let end = offset.saturating_add(bytes.len() as u64);
        let (last, (first, skip)) = (blocks_for(end)?, locate(offset));
        let had = &self.files[&file].blocks;
        let mut span = Vec::from_iter((first..last).map(|at| had.get(at).copied().unwrap_or(HOLE)));
        let holes = Vec::from_iter((0..span.len()).filter(|at| span[*at] == HOLE));
        let zeros_from = self.blocks.end();
        let new = self.allocate(holes.len())?;

        let (inode, blocks) = self.inode(file);
        let mut fill = || {
            if offset > inode.size {
                inode.clear_tail(blocks)?;
            }
            for (&at, &block) in holes.iter().zip(&new) {
                span[at] = block;
                let start = at * BLOCK_BYTES;
                let is_covered = skip <= start && start + BLOCK_BYTES <= skip + bytes.len();
                if !is_covered && block < zeros_from {
                    blocks.clear(block, 0)?;
                }
            }
            extents(&span, skip, bytes.len()).try_for_each(|(at, part)| {
                blocks.write(at.expect("every hole has been given a block"), &bytes[part])
            })
        };
        // The file gets the new blocks only once they hold nothing of another's.
        if let Err(error) = fill() {
            blocks.release(new);
            return Err(error);
        }
        if !new.is_empty() || end > inode.size {
            inode.size = inode.size.max(end);
            inode.blocks.resize(inode.blocks.len().max(last), HOLE);
            inode.blocks[first..last].copy_from_slice(&span);
            self.is_changed = true;
        }
        Ok(())
    }

    fn allocate(&mut self, count: usize) -> io::Result<Vec<Block>> {
        match self.blocks.allocate(count) {
            Err(_) if self.blocks.has_released() => {
                self.sync().and_then(|()| self.blocks.allocate(count))
            }
            outcome => outcome,
        }
    }

    /// Growing a file takes no space.
    pub fn resize(&mut self, file: FileId, size: u64) -> io::Result<()> {
        self.blocks.check_writable()?;
        let (count, (inode, blocks)) = (blocks_for(size)?, self.inode(file));
        if size == inode.size {
            return Ok(());
        } else if size > inode.size {
            inode.clear_tail(blocks)?;
            inode.blocks.resize(count, HOLE);
        } else {
            blocks.release(inode.blocks.drain(count..));
        }
        inode.size = size;
        self.is_changed = true;
        Ok(())
    }

    /// Makes every file and every name durable.
    pub fn sync(&mut self) -> io::Result<()> {
        self.blocks.check_writable()?;
        if !self.needs_commit() {
            return self.blocks.flush_if_written();
        }
        let content = |entry: &Entry| match entry {
            Entry::Folder => None,
            Entry::File(file) => Some((self.files[file].size, &self.files[file].blocks[..])),
        };
        // The root comes first.
        let rows = self.names.iter().skip(1).map(|(name, entry)| (&name[..], content(entry)));
        self.table.commit(&mut self.blocks, &table::encode_rows(rows))?;
        self.is_changed = false;
        Ok(())
    }

    fn needs_commit(&self) -> bool {
        self.is_changed || self.blocks.has_released()
    }

    /// Commits, and makes the device no larger than its files need.
    pub fn compact(&mut self) -> io::Result<()> {
        while self.compact_some(usize::MAX)? {}
        Ok(())
    }

    /// A step of [`Volume::compact`] that moves about `bytes`. Returns whether there are more.
    pub fn compact_some(&mut self, bytes: usize) -> io::Result<bool> {
        self.blocks.check_writable()?;
        if self.needs_commit() {
            self.sync()?;
        }
        let used = self.blocks.used();
        if used == self.blocks.end() {
            return Ok(false);
        }
        let all = self.files.values_mut().flat_map(|it| &mut it.blocks).chain(self.table.blocks());
        let mut beyond = Vec::from_iter(all.filter(|block| **block >= used));
        sort_by(&mut beyond, Ord::cmp);
        // The last go first, so that each step shortens the device. Neighbours keep their order.
        let staying = beyond.len().saturating_sub(bytes.div_ceil(BLOCK_BYTES));
        for block in beyond.drain(staying..) {
            *block = self.blocks.relocate(*block)?;
        }
        self.sync()?;
        self.blocks.trim()?;
        Ok(self.blocks.used() < self.blocks.end())
    }

    /// Refuses every change from here on, for this reason.
    pub fn fail(&mut self, cause: &str) {
        self.blocks.fail(cause);
    }

    /// Fails if the volume refuses every change.
    pub fn check_writable(&self) -> io::Result<()> {
        self.blocks.check_writable()
    }
}
