//! An edge's folder in a browser: a [`Volume`] in one file of the origin-private file system.
//!
//! [`mount`] opens that file's access handle, which only a dedicated worker can have, and only one at
//! a time. From then on [`crate::fs`] works in the folder, and waits for nothing. The handle is given
//! views of the module's memory, so no byte is copied on its way to or from the browser.
//!
//! Chromium lets a handle go on writing to a file that has been deleted with the site's data, and only
//! an asynchronous lookup shows that. So each acknowledgement waits for one: see [`check_not_cleared`].
//! A task makes one at intervals too. It also compacts the volume, and reads the site's quota.

use std::io::{self, ErrorKind};
use std::iter;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foreshore_model::{Error, Result};
use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use js_sys::futures::{future_to_promise, spawn_local};
use js_sys::{Function, Object, Promise};
use wasm_bindgen::prelude::*;

use crate::fs::mounted::{Mounted, resolve};
use crate::log::File;
use crate::volume::Volume;

/// The folder that has the files of all of the site's edges.
const FOLDER: &str = "foreshore";
const FULL: &str = "the browser's storage for this site is full";
const CLEARED: &str =
    "the browser has cleared this site's storage; open the edge again for a new copy";

/// A tab that has closed can keep its handle for a while. This many tries take about ten seconds.
const OPEN_TRIES: u32 = 400;
const OPEN_DELAY_MS: u32 = 25;
const MAINTENANCE_INTERVAL_MS: u32 = 2_000;
/// How much a compaction moves before the worker's other tasks get a turn.
const COMPACTION_STEP_BYTES: usize = 4 << 20;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_name = setTimeout)]
    fn set_timeout(callback: &Function, milliseconds: u32);

    #[wasm_bindgen(catch, js_namespace = ["navigator", "storage"], js_name = getDirectory)]
    fn root_directory() -> Result<Promise, JsValue>;
    #[wasm_bindgen(catch, js_namespace = ["navigator", "storage"])]
    fn estimate() -> Result<Promise, JsValue>;

    type Estimate;
    #[wasm_bindgen(method, getter)]
    fn quota(this: &Estimate) -> Option<f64>;
    #[wasm_bindgen(method, getter)]
    fn usage(this: &Estimate) -> Option<f64>;

    type Options;
    #[wasm_bindgen(method, setter)]
    fn set_create(this: &Options, create: bool);
    #[wasm_bindgen(method, setter)]
    fn set_at(this: &Options, offset: f64);

    type DirectoryHandle;
    #[wasm_bindgen(catch, method, js_name = getDirectoryHandle)]
    fn directory(this: &DirectoryHandle, name: &str, options: &Options)
    -> Result<Promise, JsValue>;
    #[wasm_bindgen(catch, method, js_name = getFileHandle)]
    fn file(this: &DirectoryHandle, name: &str, options: &Options) -> Result<Promise, JsValue>;
    #[wasm_bindgen(catch, method, js_name = removeEntry)]
    fn remove_entry(this: &DirectoryHandle, name: &str) -> Result<Promise, JsValue>;

    #[derive(Clone)]
    type FileHandle;
    #[wasm_bindgen(catch, method, js_name = createSyncAccessHandle)]
    fn open(this: &FileHandle) -> Result<Promise, JsValue>;
    #[wasm_bindgen(catch, method, js_name = getFile)]
    fn look_up(this: &FileHandle) -> Result<Promise, JsValue>;

    type AccessHandle;
    #[wasm_bindgen(catch, method)]
    fn read(this: &AccessHandle, out: &mut [u8], options: &Options) -> Result<f64, JsValue>;
    #[wasm_bindgen(catch, method)]
    fn write(this: &AccessHandle, bytes: &[u8], options: &Options) -> Result<f64, JsValue>;
    #[wasm_bindgen(catch, method, js_name = getSize)]
    fn size(this: &AccessHandle) -> Result<f64, JsValue>;
    #[wasm_bindgen(catch, method)]
    fn truncate(this: &AccessHandle, size: f64) -> Result<(), JsValue>;
    #[wasm_bindgen(catch, method)]
    fn flush(this: &AccessHandle) -> Result<(), JsValue>;
    #[wasm_bindgen(catch, method)]
    fn close(this: &AccessHandle) -> Result<(), JsValue>;
}

async fn sleep(milliseconds: u32) {
    Promise::new(&mut |resolve, _| set_timeout(&resolve, milliseconds)).await.ok();
}

/// What an asynchronous call comes to, whether it throws at once or later.
async fn settled<T: JsCast>(call: Result<Promise, JsValue>) -> io::Result<T> {
    call.map_err(to_io_error)?.await.map(T::unchecked_from_js).map_err(to_io_error)
}

fn full() -> io::Error {
    io::Error::new(ErrorKind::StorageFull, FULL)
}

fn to_io_error(thrown: JsValue) -> io::Error {
    let Some(error) = thrown.dyn_ref::<js_sys::Error>() else {
        return io::Error::other(format!("{thrown:?}"));
    };
    let name = String::from(error.name());
    let kind = match &name[..] {
        "QuotaExceededError" => return full(),
        "NotFoundError" => ErrorKind::NotFound,
        // The second is Safari's name for a file that another handle holds.
        "NoModificationAllowedError" | "InvalidStateError" => ErrorKind::ResourceBusy,
        _ => ErrorKind::Other,
    };
    io::Error::new(kind, format!("{name}: {}", String::from(error.message())))
}

struct Device {
    handle: AccessHandle,
    /// One object serves every read and write.
    options: Options,
}

impl Device {
    /// Calls `part` with how much is done, until it has read or written `count` bytes from `offset` on.
    fn transfer(
        &self,
        (offset, count): (u64, usize),
        stalled: fn() -> io::Error,
        mut part: impl FnMut(usize) -> Result<f64, JsValue>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < count {
            self.options.set_at((offset + done as u64) as f64);
            let more = part(done).map_err(to_io_error)?;
            // A count beyond what was asked for can only be an error code.
            if !(1.0..=(count - done) as f64).contains(&more) {
                return Err(stalled());
            }
            done += more as usize;
        }
        Ok(())
    }
}

impl File for Device {
    fn size(&self) -> io::Result<u64> {
        self.handle.size().map(|size| size as u64).map_err(to_io_error)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let cut_short = || ErrorKind::UnexpectedEof.into();
        self.transfer((offset, out.len()), cut_short, |done| {
            self.handle.read(&mut out[done..], &self.options)
        })
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.transfer((offset, bytes.len()), full, |done| {
            self.handle.write(&bytes[done..], &self.options)
        })
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.handle.truncate(size as f64).map_err(to_io_error)
    }

    fn sync(&self) -> io::Result<()> {
        self.handle.flush().map_err(to_io_error)
    }
}

/// Options that create what is missing.
fn creating() -> Options {
    let options: Options = Object::new().unchecked_into();
    options.set_create(true);
    options
}

/// The folder that holds the file for `dir`, and that file's name.
async fn locate(dir: &Path) -> Result<(DirectoryHandle, String)> {
    let path = PathBuf::from_iter(dir.components());
    let name = path.to_str().filter(|_| path.file_name().is_some());
    let name =
        name.ok_or_else(|| Error::invalid(format!("{dir:?} cannot name an edge's folder")))?;
    let root: DirectoryHandle = settled(root_directory()).await.map_err(|cause| {
        Error::invalid(format!(
            "the browser gives this page no storage ({cause}); an edge needs https or localhost, \
             and some browsers store nothing in a private window"
        ))
    })?;
    let folder = settled(root.directory(FOLDER, &creating())).await;
    let folder = folder.map_err(|cause| failed("open", dir, &cause))?;
    Ok((folder, js_sys::encode_uri_component(name).into()))
}

fn failed(doing: &str, dir: &Path, cause: &io::Error) -> Error {
    let dir = dir.display();
    match cause.kind() {
        ErrorKind::ResourceBusy => Error::unavailable(format!(
            "cannot {doing} {dir}: another tab or worker has it open ({cause})"
        )),
        ErrorKind::InvalidData => Error::invalid(format!(
            "{dir} is damaged: {cause}; wipe it by force for a new copy, without its queued writes"
        )),
        _ => Error::internal(format!("cannot {doing} {dir}: {cause}")),
    }
}

/// Repeats `attempt` while another handle holds the file.
async fn once_released(attempt: impl Fn() -> Result<Promise, JsValue>) -> io::Result<JsValue> {
    for _ in 1..OPEN_TRIES {
        match settled(attempt()).await {
            Err(cause) if cause.kind() == ErrorKind::ResourceBusy => sleep(OPEN_DELAY_MS).await,
            outcome => return outcome,
        }
    }
    settled(attempt()).await
}

/// A folder that this worker has open, until it is closed or the worker ends.
pub struct Mount {
    dir: PathBuf,
    mounted: Arc<Mounted>,
    file: FileHandle,
    device: Arc<Device>,
    /// Resolves with the reason why the volume takes no more changes.
    maintenance: Promise,
}

/// Opens the folder `dir`. One that the browser has cleared, or has never had, is empty.
pub async fn mount(dir: &Path) -> Result<Mount> {
    let (folder, name) = locate(dir).await?;
    let open = async {
        let file: FileHandle = settled(folder.file(&name, &creating())).await?;
        let handle = once_released(|| file.open()).await?.unchecked_into();
        let device = Arc::new(Device { handle, options: Object::new().unchecked_into() });
        let volume = Volume::open(device.clone()).inspect_err(|_| drop(device.handle.close()))?;
        let (lookups, askers) = mpsc::unbounded();
        let mounted = Mounted::attach(dir, volume, lookups);
        spawn_local(answer_lookups(mounted.clone(), file.clone(), askers));
        let own = mounted.clone();
        let maintenance = future_to_promise(async move {
            let Err(cause) = maintain(&own).await;
            Ok(cause.to_string().into())
        });
        Ok(Mount { dir: dir.to_owned(), mounted, file, device, maintenance })
    };
    open.await.map_err(|cause| failed("open", dir, &cause))
}

/// Deletes the folder `dir`, which is not mounted, however damaged it is.
pub async fn remove(dir: &Path) -> Result<()> {
    let (folder, name) = locate(dir).await?;
    match once_released(|| folder.remove_entry(&name)).await {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(failed("remove", dir, &cause)),
        _ => Ok(()),
    }
}

/// Fails if the browser had cleared the folder that holds `path` before this call. A write that passes
/// can thus be taken to precede any clearing. So the lookup need not follow the sync, and may overlap it.
pub async fn check_not_cleared(path: &Path) -> Result<()> {
    if let Ok((mounted, _)) = resolve(path)
        && mounted.is_cleared().await == Ok(true)
    {
        // The write may have been delivered meanwhile.
        return Err(Error::outcome_unknown(CLEARED));
    }
    Ok(())
}

async fn is_gone(file: &FileHandle) -> bool {
    let found = settled::<JsValue>(file.look_up()).await;
    found.is_err_and(|cause| cause.kind() == ErrorKind::NotFound)
}

/// Runs until the volume is detached. All who ask during one lookup share the next.
async fn answer_lookups(
    mounted: Arc<Mounted>,
    file: FileHandle,
    mut askers: mpsc::UnboundedReceiver<oneshot::Sender<bool>>,
) {
    while let Some(first) = askers.next().await {
        let others = Vec::from_iter(iter::from_fn(|| askers.try_recv().ok()));
        let is_cleared = is_gone(&file).await;
        if is_cleared {
            mounted.volume.lock().fail(CLEARED);
        }
        for asker in iter::once(first).chain(others) {
            asker.send(is_cleared).ok();
        }
    }
}

/// Runs until the volume takes no more changes.
async fn maintain(mounted: &Mounted) -> io::Result<std::convert::Infallible> {
    loop {
        let used = mounted.volume.lock().used_bytes();
        if let Ok(estimate) = settled::<Estimate>(estimate()).await
            && let Some((quota, usage)) = estimate.quota().zip(estimate.usage())
        {
            *mounted.max_bytes.lock() = Some(used.saturating_add((quota - usage) as u64));
        }
        sleep(MAINTENANCE_INTERVAL_MS).await;
        mounted.is_cleared().await.ok();
        // A step that fails and leaves the volume usable is tried again in the next round.
        let step = || mounted.volume.lock().compact_some(COMPACTION_STEP_BYTES);
        while step().unwrap_or(false) {
            sleep(0).await;
        }
        mounted.volume.lock().check_writable()?;
    }
}

impl Mount {
    /// Resolves if the folder takes no more changes: the browser has cleared it, or its disk has
    /// failed. The edge must then be closed, and the folder mounted again.
    pub fn failed(&self) -> impl Future<Output = Error> + use<> {
        let maintenance = self.maintenance.clone();
        async move {
            let cause = maintenance.await.ok().and_then(|cause| cause.as_string());
            Error::unavailable(cause.unwrap_or_default())
        }
    }

    /// Lets go of the folder, once the edge in it has closed.
    pub async fn close(self) {
        self.mounted.detach();
        // All that has been acknowledged is durable already.
        self.mounted.volume.lock().compact().ok();
        self.mounted.volume.lock().fail("the edge's folder has been closed");
        // Chromium blocks for good in closing the handle of a file that is gone, and keeps the name
        // locked. An empty file in its place prevents both. If all of the site's data went, the old
        // handle does not see that file, and has no lock on it either, so it is left open.
        if is_gone(&self.file).await {
            if let Ok((folder, name)) = locate(&self.dir).await {
                settled::<JsValue>(folder.file(&name, &creating())).await.ok();
            }
            if is_gone(&self.file).await {
                return;
            }
        }
        self.device.handle.close().ok();
    }
}
