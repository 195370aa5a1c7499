//! The file format of segments and manifests: arrays aligned to cache lines, then a table of their
//! offsets, then a checksum of the whole.
//!
//! Numbers are in the machine's byte order, and nothing is synced. The files are derived from the
//! store, so one that is torn, damaged or from another kind of machine is rebuilt.

use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use foreshore_model::steps::pause;
use foreshore_model::{Error, Result};
use foreshore_storage::fs::File;

use self::contents::Contents;

/// Changes with the layout of any of these files.
const MAGIC: u64 = u64::from_be_bytes(*b"FSHVEC01");
const ALIGNMENT: usize = 64;
const WRITE_BUFFER: usize = 2 << 20;
/// How much of a file is checked in one step.
const HASHED_BYTES: usize = 1 << 20;

fn failed(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::internal(format!("{}: {cause}", path.display()))
}

pub struct SectionWriter {
    path: PathBuf,
    out: BufWriter<File>,
    hasher: blake3::Hasher,
    /// Where each finished section starts and ends, and where the open one starts.
    bounds: Vec<u64>,
}

impl SectionWriter {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).create_new(true).open(path);
        let out =
            BufWriter::with_capacity(WRITE_BUFFER, file.map_err(|cause| failed(path, cause))?);
        Ok(Self { path: path.into(), out, hasher: blake3::Hasher::new(), bounds: vec![0] })
    }

    /// Adds to the open section.
    pub fn append<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        let bytes = bytemuck::cast_slice(values);
        self.hasher.update(bytes);
        self.out.write_all(bytes).map_err(|cause| failed(&self.path, cause))
    }

    /// Adds to the open section and ends it.
    pub fn section<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        self.append(values)?;
        let end = self.hasher.count();
        let next = end.next_multiple_of(ALIGNMENT as u64);
        self.bounds.extend([end, next]);
        self.append(&[0u8; ALIGNMENT][..(next - end) as usize])
    }

    pub fn finish(mut self) -> Result<Sections> {
        let mut table = std::mem::take(&mut self.bounds);
        table.pop();
        table.extend([table.len() as u64, MAGIC]);
        self.append(&table)?;
        let Self { path, mut out, hasher, .. } = self;
        let mapped = out
            .write_all(hasher.finalize().as_bytes())
            .and_then(|()| Sections::map(&out.into_inner()?));
        mapped.map_err(|cause| failed(&path, cause))
    }
}

pub struct Sections {
    map: Contents,
    sections: Vec<Range<usize>>,
}

impl Sections {
    /// Reads the whole file once to verify its checksum. An intact file may still be the wrong one,
    /// so `has_shape` checks the structure that its reader relies on.
    pub async fn open(path: &Path, has_shape: impl FnOnce(&Self) -> Option<bool>) -> Result<Self> {
        let file = File::open(path)
            .and_then(|file| Self::map(&file))
            .map_err(|cause| failed(path, cause))?;
        let (content, checksum) = file.map.split_at(file.map.len() - blake3::OUT_LEN);
        let mut hasher = blake3::Hasher::new();
        for part in content.chunks(HASHED_BYTES) {
            hasher.update(part);
            pause().await;
        }
        if hasher.finalize() != *checksum {
            return Err(failed(path, "its checksum is wrong"));
        }
        match has_shape(&file) {
            Some(true) => Ok(file),
            _ => Err(failed(path, "its parts do not fit together")),
        }
    }

    fn map(file: &File) -> io::Result<Self> {
        let map = contents::of(file)?;
        let sections = table(&map)
            .ok_or_else(|| io::Error::other("it is cut short, or no file of an index"))?;
        Ok(Self { map, sections })
    }

    pub(crate) fn count(&self) -> usize {
        self.sections.len()
    }

    /// None if there is no such section, or it is no list of `T`.
    pub fn try_get<T: Pod>(&self, section: usize) -> Option<&[T]> {
        bytemuck::try_cast_slice(self.map.get(self.sections.get(section)?.clone())?).ok()
    }

    #[inline]
    pub fn get<T: Pod>(&self, section: usize) -> &[T] {
        bytemuck::cast_slice(&self.map[self.sections[section].clone()])
    }
}

fn table(file: &[u8]) -> Option<Vec<Range<usize>>> {
    let words: &[u64] =
        bytemuck::try_cast_slice(file.get(..file.len().checked_sub(blake3::OUT_LEN)?)?).ok()?;
    let [rest @ .., count, MAGIC] = words else { return None };
    let bounds = rest.get(rest.len().checked_sub(usize::try_from(*count).ok()?)?..)?;
    Some(bounds.as_chunks().0.iter().map(|[start, end]| *start as usize..*end as usize).collect())
}

#[cfg(not(target_arch = "wasm32"))]
mod contents {
    pub use memmap2::Mmap as Contents;

    #[allow(unsafe_code)]
    pub fn of(file: &super::File) -> std::io::Result<Contents> {
        // SAFETY: the file is in a folder that this node has locked, and is never written again.
        unsafe { Contents::map(file) }
    }
}

#[cfg(target_arch = "wasm32")]
mod contents {
    use std::io;

    use foreshore_storage::fs::{File, FileExt};

    /// In words, so that every section is aligned. A whole file is a whole number of them.
    pub struct Contents(Vec<u64>);

    pub fn of(file: &File) -> io::Result<Contents> {
        let count = usize::try_from(file.metadata()?.len() / 8).unwrap_or(usize::MAX);
        let mut words = Vec::new();
        words.try_reserve_exact(count)?;
        words.resize(count, 0);
        file.read_exact_at(bytemuck::cast_slice_mut(&mut words), 0).map(|()| Contents(words))
    }

    impl std::ops::Deref for Contents {
        type Target = [u8];

        #[inline]
        fn deref(&self) -> &[u8] {
            bytemuck::cast_slice(&self.0)
        }
    }
}
