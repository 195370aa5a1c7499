//! The file format of segments and manifests: arrays aligned to cache lines, then a table of their
//! offsets, then a checksum of the whole.
//!
//! Numbers are in the machine's byte order, and nothing is synced. The files are derived from the
//! store, so one that is torn, damaged or from another kind of machine is rebuilt.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use foreshore_model::{Error, Result};
use memmap2::Mmap;

/// Changes with the layout of any of these files.
const MAGIC: u64 = u64::from_be_bytes(*b"FSHVEC01");
const ALIGNMENT: usize = 64;
const WRITE_BUFFER: usize = 2 << 20;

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
    map: Mmap,
    sections: Vec<Range<usize>>,
}

impl Sections {
    /// Reads the whole file once to verify its checksum. An intact file may still be the wrong one,
    /// so `has_shape` checks the structure that its reader relies on.
    pub fn open(path: &Path, has_shape: impl FnOnce(&Self) -> Option<bool>) -> Result<Self> {
        let file = File::open(path)
            .and_then(|file| Self::map(&file))
            .map_err(|cause| failed(path, cause))?;
        let (content, checksum) = file.map.split_at(file.map.len() - blake3::OUT_LEN);
        if blake3::hash(content) != *checksum {
            return Err(failed(path, "its checksum is wrong"));
        }
        match has_shape(&file) {
            Some(true) => Ok(file),
            _ => Err(failed(path, "its parts do not fit together")),
        }
    }

    #[allow(unsafe_code)]
    fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the file is in a folder that this node has locked, and is never written again.
        let map = unsafe { Mmap::map(file)? };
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
