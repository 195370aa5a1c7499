//! The standard library's interface to files, over the volumes that are mounted.
//!
//! One worker has a volume to itself. So there are no permissions and no links, every file is open
//! for both reading and writing, and a lock need only keep out the worker's other files.

use std::collections::BTreeSet;
use std::ffi::OsString;
pub use std::fs::TryLockError;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use futures::channel::{mpsc, oneshot};
use parking_lot::Mutex;

use crate::volume::{Entry, FileId, Volume};

static MOUNTS: Mutex<Vec<Arc<Mounted>>> = Mutex::new(Vec::new());

/// Asks whether the browser has cleared a volume, by sending the place for the answer.
type Lookups = mpsc::UnboundedSender<oneshot::Sender<bool>>;

/// A volume, as the folder `root`.
pub(crate) struct Mounted {
    root: PathBuf,
    pub volume: Mutex<Volume>,
    /// How large the volume may grow, once that is known.
    pub max_bytes: Mutex<Option<u64>>,
    locked: Mutex<BTreeSet<FileId>>,
    lookups: Lookups,
}

impl Mounted {
    pub fn attach(root: &Path, volume: Volume, lookups: Lookups) -> Arc<Self> {
        let (max_bytes, locked) = Default::default();
        let mounted =
            Arc::new(Self { root: root.into(), volume: volume.into(), max_bytes, locked, lookups });
        MOUNTS.lock().push(mounted.clone());
        mounted
    }

    pub fn detach(self: &Arc<Self>) {
        MOUNTS.lock().retain(|other| !Arc::ptr_eq(other, self));
        self.lookups.close_channel();
    }

    /// The answer is cancelled if the volume has been detached.
    pub fn is_cleared(&self) -> oneshot::Receiver<bool> {
        let (answer, answered) = oneshot::channel();
        self.lookups.unbounded_send(answer).ok();
        answered
    }
}

/// The innermost volume that holds `path`, and its name there.
pub(crate) fn resolve(path: &Path) -> io::Result<(Arc<Mounted>, String)> {
    let mounts = MOUNTS.lock();
    let holders = mounts.iter().filter_map(|it| Some((it, path.strip_prefix(&it.root).ok()?)));
    let (mounted, rest) =
        holders.min_by_key(|(_, rest)| rest.as_os_str().len()).ok_or_else(|| {
            io::Error::new(ErrorKind::NotFound, "it is in no folder that the browser has opened")
        })?;
    let names = rest.components().map(|component| match component {
        Component::Normal(name) => name.to_str(),
        _ => None,
    });
    let names = names.collect::<Option<Vec<_>>>().ok_or(ErrorKind::InvalidFilename)?;
    Ok((mounted.clone(), names.join("/")))
}

fn with_volume<T>(
    path: &Path,
    work: impl FnOnce(&mut Volume, &str) -> io::Result<T>,
) -> io::Result<T> {
    let (mounted, name) = resolve(path)?;
    work(&mut mounted.volume.lock(), &name)
}

pub fn exists(path: impl AsRef<Path>) -> io::Result<bool> {
    with_volume(path.as_ref(), |volume, name| Ok(volume.entry(name).is_ok()))
}

pub fn metadata(path: impl AsRef<Path>) -> io::Result<Metadata> {
    with_volume(path.as_ref(), |volume, name| Ok(Metadata::of(volume, volume.entry(name)?)))
}

pub use metadata as symlink_metadata;

pub fn read(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.read_to_end(&mut bytes).map(|_| bytes)
}

pub fn read_to_string(path: impl AsRef<Path>) -> io::Result<String> {
    io::read_to_string(File::open(path)?)
}

pub fn read_dir(path: impl AsRef<Path>) -> io::Result<std::vec::IntoIter<io::Result<DirEntry>>> {
    let names = with_volume(path.as_ref(), |volume, name| volume.list(name))?;
    let entries = names.iter().map(|name| Ok(DirEntry(path.as_ref().join(name))));
    Ok(Vec::from_iter(entries).into_iter())
}

pub fn create_dir_all(path: impl AsRef<Path>) -> io::Result<()> {
    with_volume(path.as_ref(), Volume::create_folders)
}

pub use create_dir_all as create_private_dir_all;

pub(crate) fn make_dir_private(_dir: &Path) -> io::Result<()> {
    Ok(())
}

pub fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
    let ((mounted, from), (other, to)) = (resolve(from.as_ref())?, resolve(to.as_ref())?);
    if !Arc::ptr_eq(&mounted, &other) {
        return Err(ErrorKind::CrossesDevices.into());
    }
    mounted.volume.lock().rename(&from, &to)
}

pub fn remove_file(path: impl AsRef<Path>) -> io::Result<()> {
    with_volume(path.as_ref(), Volume::remove_file)
}

/// This is how an edge is wiped, so the files' bytes have left the volume when it returns.
pub fn remove_dir_all(path: impl AsRef<Path>) -> io::Result<()> {
    with_volume(path.as_ref(), |volume, name| {
        volume.remove_folder(name).and_then(|()| volume.compact())
    })
}

/// Makes every earlier creation, removal and rename in `dir` durable.
pub fn sync_dir(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

/// What is left of the site's quota. None until the browser has said.
pub fn free_bytes(dir: &Path) -> Option<u64> {
    let (mounted, _) = resolve(dir).ok()?;
    let max_bytes = (*mounted.max_bytes.lock())?;
    Some(max_bytes.saturating_sub(mounted.volume.lock().used_bytes()))
}

/// For the name of a draft, which must differ from any that a crash has left.
pub(crate) fn random_suffix() -> u32 {
    (js_sys::Math::random() * f64::from(u32::MAX)) as u32
}

pub struct DirEntry(PathBuf);

impl DirEntry {
    pub fn path(&self) -> PathBuf {
        self.0.clone()
    }

    pub fn file_name(&self) -> OsString {
        self.0.file_name().unwrap_or_default().into()
    }
}

pub struct Metadata {
    is_dir: bool,
    len: u64,
    allocated_bytes: u64,
}

impl Metadata {
    fn of(volume: &Volume, entry: Entry) -> Self {
        let (len, allocated_bytes) = match entry {
            Entry::Folder => (0, 0),
            Entry::File(file) => (volume.size(file), volume.allocated_bytes(file)),
        };
        Self { is_dir: entry == Entry::Folder, len, allocated_bytes }
    }

    pub fn is_dir(&self) -> bool {
        self.is_dir
    }

    #[expect(clippy::len_without_is_empty, reason = "as in the standard library")]
    pub fn len(&self) -> u64 {
        self.len
    }
}

pub trait MetadataExt {
    /// The space that the file takes, in units of 512 bytes.
    fn blocks(&self) -> u64;
}

impl MetadataExt for Metadata {
    fn blocks(&self) -> u64 {
        self.allocated_bytes / 512
    }
}

#[derive(Default)]
pub struct OpenOptions {
    create: bool,
    create_new: bool,
    truncate: bool,
}

/// Options for writing to a file.
pub fn private() -> OpenOptions {
    OpenOptions::default()
}

impl OpenOptions {
    pub fn read(&mut self, _read: bool) -> &mut Self {
        self
    }

    pub fn write(&mut self, _write: bool) -> &mut Self {
        self
    }

    pub fn create(&mut self, create: bool) -> &mut Self {
        self.create = create;
        self
    }

    pub fn create_new(&mut self, create_new: bool) -> &mut Self {
        self.create_new = create_new;
        self
    }

    pub fn truncate(&mut self, truncate: bool) -> &mut Self {
        self.truncate = truncate;
        self
    }

    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<File> {
        let (mounted, name) = resolve(path.as_ref())?;
        let (mut volume, create) = (mounted.volume.lock(), self.create || self.create_new);
        let entry = match volume.entry(&name) {
            Ok(_) if self.create_new => return Err(ErrorKind::AlreadyExists.into()),
            Ok(Entry::Folder) if !create => Entry::Folder,
            _ => Entry::File(volume.open_file(&name, create)?),
        };
        drop(volume);
        let file = File { mounted, entry, position: AtomicU64::new(0), has_lock: false.into() };
        if self.truncate {
            file.set_len(0)?;
        }
        Ok(file)
    }
}

/// An open file, or a folder that is open in order to be synced.
pub struct File {
    mounted: Arc<Mounted>,
    entry: Entry,
    position: AtomicU64,
    has_lock: AtomicBool,
}

impl File {
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::options().open(path)
    }

    pub fn options() -> OpenOptions {
        OpenOptions::default()
    }

    fn id(&self) -> io::Result<FileId> {
        match self.entry {
            Entry::File(file) => Ok(file),
            Entry::Folder => Err(ErrorKind::IsADirectory.into()),
        }
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        Ok(Metadata::of(&self.mounted.volume.lock(), self.entry))
    }

    pub fn set_len(&self, len: u64) -> io::Result<()> {
        self.mounted.volume.lock().resize(self.id()?, len)
    }

    pub fn sync_all(&self) -> io::Result<()> {
        self.mounted.volume.lock().sync()
    }

    pub fn sync_data(&self) -> io::Result<()> {
        self.sync_all()
    }

    pub fn try_lock(&self) -> Result<(), TryLockError> {
        if !self.mounted.locked.lock().insert(self.id().map_err(TryLockError::Error)?) {
            return Err(TryLockError::WouldBlock);
        }
        self.has_lock.store(true, Relaxed);
        Ok(())
    }

    /// As exclusive as [`File::try_lock`]. It serves only to test for that lock.
    pub fn try_lock_shared(&self) -> Result<(), TryLockError> {
        self.try_lock()
    }

    pub fn unlock(&self) -> io::Result<()> {
        if self.has_lock.swap(false, Relaxed) {
            self.mounted.locked.lock().remove(&self.id()?);
        }
        Ok(())
    }
}

impl Drop for File {
    fn drop(&mut self) {
        if let Entry::File(file) = self.entry {
            self.unlock().ok();
            self.mounted.volume.lock().close_file(file);
        }
    }
}

impl std::fmt::Debug for File {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a file in {}", self.mounted.root.display())
    }
}

pub trait FileExt {
    fn read_exact_at(&self, out: &mut [u8], offset: u64) -> io::Result<()>;

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
}

impl FileExt for File {
    fn read_exact_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        let count = self.mounted.volume.lock().read(self.id()?, offset, out)?;
        if count == out.len() { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.mounted.volume.lock().write(self.id()?, offset, bytes)
    }
}

impl Read for File {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let position = self.position.load(Relaxed);
        let count = self.mounted.volume.lock().read(self.id()?, position, out)?;
        self.position.fetch_add(count as u64, Relaxed);
        Ok(count)
    }
}

impl Write for &File {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all_at(bytes, self.position.load(Relaxed))?;
        self.position.fetch_add(bytes.len() as u64, Relaxed);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Write for File {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
