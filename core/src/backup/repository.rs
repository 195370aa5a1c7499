//! Reading and writing the objects in a place for backups. All that is read is checked.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::commit::Batch;
use foreshore_model::{Error, ErrorKind, Position, Result, Timestamp};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};

use super::manifest::Backup;
use super::place::Place;
use super::segment::Segment;

const FORMAT: u32 = 1;
const HASH_DIGITS: usize = 40;
pub const LABEL: &str = "foreshore-backup.json";
pub const BACKUPS: &str = "backups";
pub const CHUNKS: &str = "chunks";
pub const LOG: &str = "log";
/// How many objects are on their way at once.
pub const TRANSFERS: usize = 4;

#[derive(Serialize, Deserialize)]
struct Label {
    format: u32,
    #[serde(default)]
    cluster: String,
}

/// A folder or a bucket that holds the backups of one cluster.
#[derive(Clone, Debug)]
pub struct Repository {
    store: Arc<dyn ObjectStore>,
    pub(super) url: Arc<str>,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Contents {
    /// Oldest first.
    pub backups: Vec<Backup>,
    /// The backups whose list of files cannot be read, by name.
    pub damaged: Vec<(String, Error)>,
    /// When each backup began that is newer than all those, and is running or was interrupted.
    pub unfinished: Vec<Timestamp>,
    pub(super) cluster: Option<String>,
    pub(super) log: Vec<Segment>,
}

impl Contents {
    /// The newest commit that it holds, in a backup or in the log.
    pub fn newest(&self) -> Option<(Timestamp, Position)> {
        let backups = self.backups.iter().map(|it| (it.time, it.position));
        let log = self.log.iter().map(|it| (it.last_time, it.through));
        backups.chain(log).max_by_key(|(time, position)| (*time, position.seq))
    }
}

impl Repository {
    /// `url` is a path, `file:///PATH` or `s3://BUCKET/PREFIX`. S3's keys, region and endpoint come
    /// from the usual `AWS_` variables.
    pub fn open(url: &str) -> Result<Self> {
        Ok(Self { store: Place::parse(url)?.open()?, url: url.into() })
    }

    /// Makes a folder that is missing, but not a bucket.
    pub fn open_or_create(url: &str) -> Result<Self> {
        let place = Place::parse(url)?;
        place.make()?;
        Ok(Self { store: place.open()?, url: url.into() })
    }

    /// Refuses a later format.
    pub async fn contents(&self) -> Result<Contents> {
        let mut contents = Contents { cluster: self.cluster().await?, ..Contents::default() };
        let listed = self.list(BACKUPS).await?.into_keys();
        let mut names =
            Vec::from_iter(listed.filter_map(|it| Some(it.strip_suffix(".json")?.to_owned())));
        // Other tools leave files such as `._NAME` beside the real ones.
        names.retain(|name| {
            name.split_once("Z_")
                .is_some_and(|(time, hash)| !time.starts_with('.') && is_hash(hash))
        });
        names.sort();
        for name in names {
            match self.backup(&name).await {
                Ok(backup) => contents.backups.push(backup),
                Err(error) if error.is_transient() => return Err(error),
                // It has just been pruned.
                Err(_) if !self.list(BACKUPS).await?.contains_key(&format!("{name}.json")) => {}
                Err(error) => contents.damaged.push((name, error)),
            }
        }
        contents.backups.sort_by_key(|backup| backup.taken);
        contents.log =
            self.list(LOG).await?.keys().filter_map(|name| Segment::parse(name)).collect();
        contents.log.sort_by_key(|it| (it.first_time, it.last_time));
        contents.unfinished = self.unfinished_backups().await?;
        contents
            .unfinished
            .retain(|began| contents.backups.last().is_none_or(|it| it.taken < *began));
        Ok(contents)
    }

    /// None if the label is missing or damaged, which only `verify` minds.
    pub(super) async fn cluster(&self) -> Result<Option<String>> {
        let label = match self.get(&LABEL.into()).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => serde_json::from_slice::<Label>(&bytes?).ok(),
        };
        match label {
            Some(Label { format, .. }) if format > FORMAT => Err(Error::invalid(format!(
                "{} has format {format}, and this release reads up to {FORMAT}; use a later release",
                self.url
            ))),
            label => Ok(label.filter(|it| it.format == FORMAT).map(|it| it.cluster)),
        }
    }

    /// Takes the place for `cluster`, unless it is another's.
    pub(super) async fn claim(&self, contents: &Contents, cluster: &str) -> Result<()> {
        let owner = contents.backups.last().map(|it| &it.cluster).or(contents.cluster.as_ref());
        if owner.is_some_and(|owner| owner != cluster) {
            let url = &self.url;
            return Err(Error::invalid(format!(
                "{url} holds another cluster's backups; choose another place"
            )));
        }
        if contents.cluster.as_deref() == Some(cluster) {
            return Ok(());
        }
        self.put(&LABEL.into(), json(&Label { format: FORMAT, cluster: cluster.into() })).await
    }

    async fn backup(&self, name: &str) -> Result<Backup> {
        let (path, expected) = (backup_path(name), name.rsplit('_').next().unwrap_or_default());
        let backup = serde_json::from_slice(&self.get_checked(&path, expected).await?);
        Ok(Backup { name: name.into(), ..backup.map_err(|why| self.damaged(&path, why))? })
    }

    /// Gives it its name.
    pub(super) async fn put_backup(&self, backup: Backup) -> Result<Backup> {
        let (bytes, time) = (json(&backup), backup.taken.to_string());
        let second = time.split(['.', 'Z']).next().unwrap_or_default().replace(['-', ':'], "");
        let name = format!("{second}Z_{}", hash(&bytes));
        self.put(&backup_path(&name), bytes).await.map(|()| Backup { name, ..backup })
    }

    pub(super) async fn chunk(&self, hash: &str) -> Result<Bytes> {
        self.get_checked(&path(CHUNKS, hash), hash).await
    }

    pub(super) async fn segment(&self, segment: &Segment) -> Result<Batch> {
        segment.unpack(&self.get_checked(&path(LOG, &segment.to_string()), &segment.hash).await?)
    }

    /// Returns how many bytes that took.
    pub(super) async fn put_log(&self, batch: &Batch) -> Result<u64> {
        let mut stored = 0;
        for (segment, bytes) in Segment::pack(batch)? {
            stored += bytes.len() as u64;
            self.put(&path(LOG, &segment.to_string()), bytes).await?;
        }
        Ok(stored)
    }

    pub(super) async fn list(&self, folder: &str) -> Result<HashMap<String, ObjectMeta>> {
        let named = |it: ObjectMeta| (it.location.filename().unwrap_or_default().to_owned(), it);
        let folder = Path::from(folder);
        let listing = self.store.list_with_delimiter(Some(&folder)).await;
        Ok(listing
            .map_err(|cause| self.failed("list", &folder, &cause))?
            .objects
            .into_iter()
            .map(named)
            .collect())
    }

    pub(super) async fn put(&self, path: &Path, bytes: Bytes) -> Result<()> {
        let put = self.store.put(path, bytes.into()).await;
        put.map(drop).map_err(|cause| self.failed("write", path, &cause))
    }

    pub(super) async fn delete(&self, paths: Vec<Path>) -> Result<()> {
        let delete = |path: Path| async move {
            match self.store.delete(&path).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
                Err(cause) => Err(self.failed("delete", &path, &cause)),
            }
        };
        stream::iter(paths).map(delete).buffer_unordered(TRANSFERS).try_collect().await
    }

    async fn get(&self, path: &Path) -> Result<Bytes> {
        let read = async { self.store.get(path).await?.bytes().await };
        read.await.map_err(|cause| self.failed("read", path, &cause))
    }

    async fn get_checked(&self, path: &Path, expected: &str) -> Result<Bytes> {
        match self.get(path).await {
            Ok(bytes) if hash(&bytes) != expected => {
                Err(self.damaged(path, "its checksum is wrong"))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(self.damaged(path, "it is missing"))
            }
            outcome => outcome,
        }
    }

    fn damaged(&self, path: &Path, why: impl std::fmt::Display) -> Error {
        Error::internal(format!("{path} in {} is damaged: {why}", self.url))
    }

    fn failed(&self, verb: &str, path: &Path, cause: &object_store::Error) -> Error {
        use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
        let kind = match cause {
            NotFound { .. } => ErrorKind::NotFound,
            PermissionDenied { .. } | Unauthenticated { .. } => ErrorKind::Denied,
            _ => ErrorKind::Unavailable,
        };
        Error::new(kind, format!("cannot {verb} {path} in {}: {cause}", self.url))
    }

    pub(super) fn holds_no_backup(&self, contents: &Contents) -> Error {
        let url = &self.url;
        match (contents.damaged.last(), contents.unfinished.last()) {
            (Some((_, error)), _) => error.clone(),
            (None, Some(began)) => Error::internal(format!(
                "{url} holds no complete backup: the one begun at {began} was interrupted, or is still running"
            )),
            (None, None) => Error::not_found(format!("{url} holds no backup")),
        }
    }
}

pub fn path(folder: &str, name: &str) -> Path {
    Path::from_iter([folder, name])
}

pub fn backup_path(name: &str) -> Path {
    path(BACKUPS, &format!("{name}.json"))
}

/// The first 160 bits of BLAKE3, in hex.
pub fn hash(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..HASH_DIGITS].into()
}

pub fn is_hash(name: &str) -> bool {
    name.len() == HASH_DIGITS && name.bytes().all(|it| it.is_ascii_hexdigit())
}

fn json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("its keys are strings").into()
}
