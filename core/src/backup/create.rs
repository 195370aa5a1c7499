//! Taking a backup: the files that the repository lacks, the log since its newest commit, and last
//! the manifest.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use foreshore_model::codec::Decode;
use foreshore_model::commit::Batch;
use foreshore_model::{Error, Position, Result, Timestamp};
use foreshore_net::Client;
use foreshore_protocol::Topic;
use tokio::task::JoinSet;

use super::crypto::OVERHEAD;
use super::layout::{CHUNK_BYTES, CHUNKS, Job, path};
use super::manifest::{Backup, SavedFile};
use super::marker::Marker;
use super::repository::{Contents, CreateOptions, Repository, TRANSFERS};
use super::source::{Description, Part, Source};
use crate::group::raft::StoreFile;

const PRUNING_POLL: Duration = Duration::from_secs(1);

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
        foreshore_server::lower_thread_priority();
        let (client, contents) = (Client::for_folder(node)?, self.contents().await?);
        let created = async {
            let channel = client.open_channel(Topic::Backup, timeout).await?;
            let (source, about) = Source::over(channel, contents.log_wanted_after()).await?;
            self.save(&contents, source, about, SystemTime::now().into(), options).await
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
        taken: Timestamp,
        options: &CreateOptions,
    ) -> Result<Created> {
        let claimed = self.claim(contents, &about.cluster, &about.authority, options).await?;
        // Chunks in plain text are never reused, so that they go when their backups do.
        let last = contents.backups.last().filter(|last| last.is_encrypted());
        let earlier = last.and_then(|last| claimed.files(last).ok()).unwrap_or_default();
        let marker = Marker::place(self, Job::Backup, taken).await?;
        let saving = async {
            while marker.meets(Job::Pruning).await? {
                tokio::time::sleep(PRUNING_POLL).await;
            }
            let mut transfer = Transfer::begin(&claimed, source, options).await?;
            let mut files = Vec::new();
            for file in &about.files {
                files.push(transfer.file(file.clone(), &earlier).await?);
            }
            let log_since = about.has_log.then(|| contents.log_wanted_after());
            if let Some(since) = log_since {
                transfer.log(since, about.position).await?;
            }
            let (bytes_added, is_current) = (transfer.finish().await?, about.is_current);
            let backup = claimed.put_backup(about, taken, log_since, files).await?;
            Ok(Created { backup, bytes_added, is_current })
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
    /// The stored length of each chunk that need not be written.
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

    async fn file(&mut self, file: StoreFile, earlier: &[SavedFile]) -> Result<SavedFile> {
        // Tables and closed segments never change, and a checkpoint links to them, so one that looks
        // the same is.
        let extension = Path::new(&file.name).extension();
        let is_linked = extension.is_some_and(|it| it == "sst" || it == "blob" || it == "log");
        let is_whole = |it: &&SavedFile| {
            it.sized_chunks().all(|(hash, len)| self.present.get(hash) == Some(&(len + OVERHEAD)))
        };
        let same = earlier.iter().find(|saved| is_linked && saved.file == file);
        if let Some(saved) = same.filter(is_whole) {
            return Ok(saved.clone());
        }

        let mut chunks = Vec::new();
        for offset in (0..file.len).step_by(CHUNK_BYTES as usize) {
            let part = Part::Chunk { file: file.name.clone(), offset };
            let bytes = self.source.read(part, self.rate).await?;
            if bytes.len() as u64 != CHUNK_BYTES.min(file.len - offset) {
                return Err(Error::internal(format!(
                    "the core's {} changed while it was read",
                    file.name
                )));
            }
            let (hash, bytes) = self.repository.encrypt_chunk(&bytes)?;
            let len = bytes.len() as u64;
            if self.present.insert(hash.clone(), len) != Some(len) {
                self.await_uploads(TRANSFERS - 1).await?;
                let (repository, path) = (self.repository.clone(), path(CHUNKS, &hash));
                self.uploads.spawn(async move { repository.put(&path, bytes).await });
                self.bytes_added += len;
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
