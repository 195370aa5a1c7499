//! Reading and writing the objects in a repository for backups. All that is read is checked.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use foreshore_model::commit::Batch;
use foreshore_model::{Error, ErrorKind, Position, Result, Timestamp};
use foreshore_protocol::Secret;
use foreshore_server::blocking;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};

use super::crypto::{DataKey, Passphrase, WrappedKey, is_encrypted};
use super::folder::BackupFolder;
use super::layout::{BACKUPS, CHUNKS, LABEL, LOG, backup_path, hash, is_hash, json, path};
use super::location::Location;
use super::manifest::{Backup, Body, Private, SavedFile, chunks_of};
use super::segment::Segment;
use super::source::Description;

const FORMAT: u32 = 2;
/// How many objects are on their way at once.
pub const TRANSFERS: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Label {
    format: u32,
    #[serde(default)]
    cluster: String,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CreateOptions {
    pub passphrase: Passphrase,
    /// The most bytes a second to read from the core. Zero is no limit.
    pub rate: u64,
    /// Writes every chunk, even those that the repository has, which repairs damaged ones.
    pub full: bool,
    /// Makes a new key where that of the earlier backups is lost.
    pub start_anew: bool,
}

impl CreateOptions {
    pub fn new(passphrase: Passphrase) -> Self {
        Self { passphrase, rate: 64 << 20, full: false, start_anew: false }
    }
}

/// A folder or a bucket that holds the backups of one cluster.
#[derive(Clone, Debug)]
pub struct Repository {
    store: Arc<dyn ObjectStore>,
    /// None for a bucket.
    folder: Option<BackupFolder>,
    pub(super) url: Arc<str>,
    /// Empty until it is unlocked.
    pub(super) keys: Arc<[DataKey]>,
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
    label: Option<Label>,
    pub(super) keys: Vec<WrappedKey>,
    pub(super) damaged_keys: Vec<Error>,
    pub(super) log: Vec<Segment>,
}

impl Contents {
    /// The newest commit that it holds, in a backup or in the log.
    pub fn newest(&self) -> Option<(Timestamp, Position)> {
        let backups = self.backups.iter().map(|it| (it.time, it.position));
        let log = self.log.iter().map(|it| (it.last_time, it.through));
        backups.chain(log).max_by_key(|(time, position)| (*time, position.seq))
    }

    pub(super) fn holds(&self, commit: Position) -> bool {
        self.backups.iter().any(|it| it.position == commit)
            || self.log.iter().any(|it| it.holds(commit))
    }

    /// The one that its label names.
    pub(super) fn cluster(&self) -> Option<&String> {
        self.label.as_ref().map(|label| &label.cluster)
    }
}

impl Repository {
    /// `url` is a path, `file:///PATH` or `s3://BUCKET/PREFIX`. S3's keys, region and endpoint come
    /// from the usual `AWS_` variables.
    pub fn open(url: &str) -> Result<Self> {
        let location = Location::parse(url)?;
        Ok(Self {
            folder: location.folder()?,
            store: location.open()?,
            url: url.into(),
            keys: [].into(),
        })
    }

    /// Makes a folder that is missing, but not a bucket. The node or profile in `node` remembers
    /// each folder that it has used, and refuses one whose backups are gone, unless told to `start_anew`.
    pub fn open_to_write(url: &str, node: &std::path::Path, start_anew: bool) -> Result<Self> {
        let location = Location::parse(url)?;
        let folder = location.folder()?.map(|folder| folder.used_by(node));
        folder.iter().try_for_each(|folder| folder.make(start_anew))?;
        Ok(Self { folder, store: location.open()?, url: url.into(), keys: [].into() })
    }

    /// Refuses a later format.
    pub async fn contents(&self) -> Result<Contents> {
        let mut contents = Contents { label: self.label().await?, ..Contents::default() };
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
        // A file that is still being written has a suffix.
        contents.log.retain(|it| is_hash(&it.hash));
        contents.log.sort_by_key(|it| (it.first_time, it.last_time));
        // After the objects, since a key is written before anything that needs it.
        (contents.keys, contents.damaged_keys) = self.wrapped_keys().await?;
        contents.unfinished = self.unfinished_backups().await?;
        contents
            .unfinished
            .retain(|began| contents.backups.last().is_none_or(|it| it.taken < *began));
        Ok(contents)
    }

    /// None if it is missing or damaged, which only `verify` minds.
    async fn label(&self) -> Result<Option<Label>> {
        let bytes = self.get_if_there(&LABEL.into()).await?;
        match bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            Some(Label { format, .. }) if format > FORMAT => Err(Error::invalid(format!(
                "{} has format {format}, and this release reads up to {FORMAT}; use a later release",
                self.url
            ))),
            label => Ok(label.filter(|it| it.format > 0)),
        }
    }

    /// Takes the repository for `cluster`, unless it is another's, and gives it with the key to write with.
    pub(super) async fn claim(
        &self,
        contents: &Contents,
        cluster: &str,
        authority: &Secret,
        options: &CreateOptions,
    ) -> Result<Self> {
        let owner = contents.backups.last().map(|it| &it.cluster).or(contents.cluster());
        if owner.is_some_and(|owner| owner != cluster) {
            let url = &self.url;
            return Err(Error::invalid(format!(
                "{url} holds another cluster's backups; choose another place"
            )));
        }
        let unlocked = self.unlock(contents, &options.passphrase).await?;
        self.prepare().await?;
        let claimed = unlocked.ensure_key(contents, authority, options).await?;
        // The format in it keeps an earlier release from adding plain text.
        let label = Label { format: FORMAT, cluster: cluster.into() };
        if contents.label.as_ref() != Some(&label) {
            self.put(&LABEL.into(), json(&label)).await?;
        }
        Ok(claimed)
    }

    /// False if the repository has been emptied, unmounted or exchanged since it was claimed.
    pub(super) async fn is_still_claimed(&self) -> Result<bool> {
        Ok(self.label().await?.is_some() && self.still_has_key().await?)
    }

    /// Makes it ready for writing.
    pub(super) async fn prepare(&self) -> Result<()> {
        let Some(folder) = self.folder.clone() else { return Ok(()) };
        blocking(move || folder.prepare()).await
    }

    pub(super) fn with_keys(&self, keys: Vec<DataKey>) -> Self {
        Self { keys: keys.into(), ..self.clone() }
    }

    /// A chunk's name, and the bytes to store under it.
    pub(super) fn encrypt_chunk(&self, plain: &[u8]) -> Result<(String, Bytes)> {
        self.encrypt(CHUNKS.as_bytes(), plain).map(|object| (hash(&object), object))
    }

    pub(super) async fn chunk(&self, name: &str, decrypt: bool) -> Result<Bytes> {
        let path = path(CHUNKS, name);
        let object = self.get_checked(&path, name).await?;
        if decrypt { self.decrypt(&path, CHUNKS.as_bytes(), &object) } else { Ok(object) }
    }

    /// As it is stored.
    pub(super) async fn segment_object(&self, segment: &Segment) -> Result<Bytes> {
        self.get_checked(&path(LOG, &segment.to_string()), &segment.hash).await
    }

    pub(super) async fn segment(&self, segment: &Segment) -> Result<Batch> {
        let (path, object) = (path(LOG, &segment.to_string()), self.segment_object(segment).await?);
        if is_encrypted(&object) {
            segment.unpack(&self.decrypt(&path, LOG.as_bytes(), &object)?)
        } else {
            self.check_plain_text(&path).and_then(|()| segment.unpack(&object))
        }
    }

    /// Returns how many bytes that took.
    pub(super) async fn put_log(&self, batch: &Batch) -> Result<u64> {
        let mut stored = 0;
        for (segment, plain) in Segment::pack(batch)? {
            let object = self.encrypt(LOG.as_bytes(), &plain)?;
            let name = Segment { hash: hash(&object), ..segment }.to_string();
            stored += object.len() as u64;
            self.put(&path(LOG, &name), object).await?;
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
        if let Some(folder) = self.folder.clone() {
            let object = path.to_string();
            return blocking(move || folder.write(&object, &bytes)).await;
        }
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

    pub(super) async fn get_if_there(&self, path: &Path) -> Result<Option<Bytes>> {
        match async { self.store.get(path).await?.bytes().await }.await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            read => read.map(Some).map_err(|cause| self.failed("read", path, &cause)),
        }
    }

    pub(super) async fn get_checked(&self, path: &Path, expected: &str) -> Result<Bytes> {
        match self.get_if_there(path).await? {
            Some(bytes) if hash(&bytes) == expected => Ok(bytes),
            Some(_) => Err(self.damaged(path, "its checksum is wrong")),
            None => Err(self.damaged(path, "it is missing")),
        }
    }

    pub(super) fn damaged(&self, path: &Path, why: impl std::fmt::Display) -> Error {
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

impl Repository {
    pub(super) async fn backup(&self, name: &str) -> Result<Backup> {
        let (path, expected) = (backup_path(name), name.rsplit('_').next().unwrap_or_default());
        let backup = serde_json::from_slice(&self.get_checked(&path, expected).await?);
        Ok(Backup { name: name.into(), ..backup.map_err(|why| self.damaged(&path, why))? })
    }

    pub(super) async fn put_backup(
        &self,
        Description { cluster, authority, position, time, .. }: Description,
        taken: Timestamp,
        log_since: Option<Position>,
        files: Vec<SavedFile>,
    ) -> Result<Backup> {
        let body = Body::Encrypted {
            bytes: files.iter().map(|saved| saved.file.len).sum(),
            chunks: BTreeSet::from_iter(chunks_of(&files)).into_iter().map(String::from).collect(),
            ciphertext: String::new(),
        };
        let mut backup =
            Backup { name: String::new(), taken, position, time, cluster, log_since, body };
        let private = self.encrypt(&backup.public_part(), &json(&Private { authority, files }))?;
        if let Body::Encrypted { ciphertext, .. } = &mut backup.body {
            *ciphertext = BASE64_STANDARD.encode(private);
        }
        let (bytes, time) = (json(&backup), taken.to_string());
        let second = time.split(['.', 'Z']).next().unwrap_or_default().replace(['-', ':'], "");
        backup.name = format!("{second}Z_{}", hash(&bytes));
        self.put(&backup_path(&backup.name), bytes).await.map(|()| backup)
    }

    pub(super) fn files(&self, backup: &Backup) -> Result<Vec<SavedFile>> {
        match &backup.body {
            Body::Encrypted { ciphertext, .. } => Ok(self.private(backup, ciphertext)?.files),
            Body::Plain { files, .. } => {
                self.check_plain_text(&backup_path(&backup.name)).map(|()| files.clone())
            }
        }
    }

    /// The cluster's key.
    pub(super) fn authority(&self, backup: &Backup, passphrase: &Passphrase) -> Result<Secret> {
        match &backup.body {
            Body::Encrypted { ciphertext, .. } => Ok(self.private(backup, ciphertext)?.authority),
            Body::Plain { authority, .. } => authority.open(passphrase),
        }
    }

    fn private(&self, backup: &Backup, ciphertext: &str) -> Result<Private> {
        let path = backup_path(&backup.name);
        let object = BASE64_STANDARD.decode(ciphertext).map_err(|why| self.damaged(&path, why))?;
        let plain = self.decrypt(&path, &backup.public_part(), &object)?;
        serde_json::from_slice(&plain).map_err(|why| self.damaged(&path, why))
    }
}
