//! Taking a backup: the files that the repository lacks, the log since its newest commit, and last
//! the manifest.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use foreshore_model::codec::Decode;
use foreshore_model::commit::Batch;
use foreshore_model::{Error, Position, Result, Timestamp};
use foreshore_serve::blocking;
use foreshore_wire::{Client, Topic};
use tokio::task::JoinSet;

use super::manifest::{Backup, CHUNK_BYTES, SavedFile};
use super::marker::{Job, Marker};
use super::repository::{CHUNKS, Contents, Repository, TRANSFERS, hash, path};
use super::seal::{Passphrase, Sealed};
use super::source::{Description, Part, Source};
use crate::raft::StoreFile;

const PRUNING_POLL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CreateOptions {
    pub passphrase: Passphrase,
    /// The most bytes a second to read from the core. Zero is no limit.
    pub rate: u64,
    /// Writes every chunk, even those that the repository has, which repairs damaged ones.
    pub full: bool,
}

impl CreateOptions {
    pub fn new(passphrase: Passphrase) -> Self {
        Self { passphrase, rate: 64 << 20, full: false }
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Created {
    pub backup: Backup,
    pub bytes_added: u64,
    /// False if no majority told the core what the newest commit is, so that it may lack some.
    pub is_current: bool,
}

impl Repository {
    /// Backs up the core that `node`, an administrator's folder, talks to. The calling thread drops
    /// to background priority for good.
    pub async fn create(
        &self,
        node: &Path,
        timeout: Duration,
        options: &CreateOptions,
    ) -> Result<Created> {
        foreshore_serve::give_way();
        let (client, contents) = (Client::for_folder(node)?, self.contents().await?);
        let created = async {
            let talk = client.converse(Topic::Backup, timeout).await?;
            let (source, about) = Source::over(talk, contents.log_wanted_after()).await?;
            self.save(&contents, source, about, options).await
        };
        let created = created.await;
        client.close().await;
        created
    }

    pub(super) async fn save(
        &self,
        contents: &Contents,
        source: Source,
        about: Description,
        options: &CreateOptions,
    ) -> Result<Created> {
        self.claim(contents, &about.cluster).await?;
        let (key, passphrase) = (about.authority.clone(), options.passphrase.clone());
        let authority = blocking(move || Sealed::new(&key, &passphrase)).await?;
        let taken = Timestamp::from(SystemTime::now());
        let marker = Marker::place(self, Job::Backup, taken).await?;
        let saving = async {
            while marker.meets(Job::Pruning).await? {
                tokio::time::sleep(PRUNING_POLL).await;
            }
            let mut transfer = Transfer::begin(self, source, options).await?;
            let mut files = Vec::new();
            for file in about.files {
                files.push(transfer.file(file, contents).await?);
            }
            let log_since = about.has_log.then(|| contents.log_wanted_after());
            if let Some(since) = log_since {
                transfer.log(since, about.position).await?;
            }
            let bytes_added = transfer.finish().await?;
            let Description { cluster, position, time, is_current, .. } = about;
            let backup = Backup {
                name: String::new(),
                taken,
                position,
                time,
                cluster,
                log_since,
                authority,
                files,
            };
            Ok(Created { backup: self.put_backup(backup).await?, bytes_added, is_current })
        };
        marker.during(saving).await
    }
}

impl Contents {
    pub(super) fn log_wanted_after(&self) -> Position {
        self.newest().map_or(Position::ORIGIN, |(_, position)| position)
    }
}

struct Transfer<'a> {
    repository: &'a Repository,
    source: Source,
    rate: u64,
    /// The length of each chunk that need not be written.
    present: HashMap<String, u64>,
    uploads: JoinSet<Result<()>>,
    bytes_added: u64,
}

impl<'a> Transfer<'a> {
    async fn begin(
        repository: &'a Repository,
        source: Source,
        options: &CreateOptions,
    ) -> Result<Self> {
        let listed = if options.full { HashMap::new() } else { repository.list(CHUNKS).await? };
        let present = listed.into_iter().map(|(hash, object)| (hash, object.size)).collect();
        let rate = options.rate;
        Ok(Self { repository, source, rate, present, uploads: JoinSet::new(), bytes_added: 0 })
    }

    async fn file(&mut self, file: StoreFile, contents: &Contents) -> Result<SavedFile> {
        // Tables never change, and a checkpoint links to them, so one that looks the same is.
        let is_table =
            Path::new(&file.name).extension().is_some_and(|it| it == "sst" || it == "blob");
        let mut earlier = contents.backups.last().into_iter().flat_map(|backup| &backup.files);
        let is_whole = |it: &&SavedFile| {
            it.sized_chunks().all(|(hash, len)| self.present.get(hash) == Some(&len))
        };
        if let Some(saved) = earlier.find(|saved| is_table && saved.file == file).filter(is_whole) {
            return Ok(saved.clone());
        }

        let mut chunks = Vec::new();
        for offset in (0..file.len).step_by(CHUNK_BYTES as usize) {
            let part = Part::Chunk { file: file.name.clone(), offset };
            let bytes = self.source.read(part, self.rate).await?;
            let (hash, len) = (hash(&bytes), bytes.len());
            if len as u64 != CHUNK_BYTES.min(file.len - offset) {
                return Err(Error::internal(format!(
                    "the core's {} changed while it was read",
                    file.name
                )));
            }
            if self.present.insert(hash.clone(), len as u64) != Some(len as u64) {
                self.await_uploads(TRANSFERS - 1).await?;
                let (repository, path) = (self.repository.clone(), path(CHUNKS, &hash));
                self.uploads.spawn(async move { repository.put(&path, bytes).await });
                self.bytes_added += len as u64;
            }
            chunks.push(hash);
        }
        Ok(SavedFile { file, chunks })
    }

    async fn log(&mut self, mut after: Position, through: Position) -> Result<()> {
        while after != through {
            let bytes = self.source.read(Part::Log { after }, self.rate).await?;
            let batch = Batch::from_bytes(bytes)?;
            self.bytes_added += self.repository.put_log(&batch).await?;
            after = batch.through;
        }
        Ok(())
    }

    async fn await_uploads(&mut self, left: usize) -> Result<()> {
        while self.uploads.len() > left
            && let Some(upload) = self.uploads.join_next().await
        {
            upload.map_err(|cause| Error::internal(format!("an upload failed: {cause}")))??;
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<u64> {
        self.await_uploads(0).await.map(|()| self.bytes_added)
    }
}
