//! What one backup is made of.
//!
//! A manifest shows only what listing and pruning need, and what the names of the objects tell
//! anyway: times, positions, a size, and which chunks it uses. That part is authenticated, and the
//! rest is encrypted.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use foreshore_model::{Position, Result, Timestamp};
use foreshore_protocol::Secret;
use serde::{Deserialize, Serialize};

use super::repository::{Repository, backup_path, hash, json};
use super::seal::{Passphrase, Sealed};
use super::source::Description;
use crate::raft::StoreFile;

pub const CHUNK_BYTES: u64 = 4 << 20;

/// A complete backup.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Backup {
    #[serde(skip)]
    pub name: String,
    pub taken: Timestamp,
    /// The last commit that it holds.
    pub position: Position,
    /// That commit's time.
    pub time: Timestamp,
    pub(super) cluster: String,
    /// From where it made the archived log lead up to `position`, if it could.
    pub(super) log_since: Option<Position>,
    #[serde(flatten)]
    body: Body,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
enum Body {
    /// `ciphertext` is a [`Private`], in base64.
    Encrypted { bytes: u64, chunks: Vec<String>, ciphertext: String },
    /// Format 1, whose chunks are in plain text.
    Plain { authority: Sealed, files: Vec<SavedFile> },
}

#[derive(Serialize, Deserialize)]
struct Private {
    authority: Secret,
    files: Vec<SavedFile>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedFile {
    #[serde(flatten)]
    pub file: StoreFile,
    /// The name of each [`CHUNK_BYTES`] of it.
    pub chunks: Vec<String>,
}

impl Backup {
    /// Of the state, including what it shares with other backups.
    pub fn bytes(&self) -> u64 {
        match &self.body {
            Body::Encrypted { bytes, .. } => *bytes,
            Body::Plain { files, .. } => files.iter().map(|saved| saved.file.len).sum(),
        }
    }

    /// False for one of format 1.
    pub fn is_encrypted(&self) -> bool {
        matches!(self.body, Body::Encrypted { .. })
    }

    pub(super) fn chunks(&self) -> Vec<&str> {
        match &self.body {
            Body::Encrypted { chunks, .. } => chunks.iter().map(String::as_str).collect(),
            Body::Plain { files, .. } => chunks_of(files).collect(),
        }
    }

    /// All that can be read without the key.
    fn public_part(&self) -> Bytes {
        let Self { taken, position, time, cluster, log_since, .. } = self;
        json(&(taken, position, time, cluster, log_since, self.bytes(), self.chunks()))
    }
}

pub fn chunks_of(files: &[SavedFile]) -> impl Iterator<Item = &str> {
    files.iter().flat_map(|saved| &saved.chunks).map(String::as_str)
}

impl SavedFile {
    /// Each chunk's name, and its length before encryption.
    pub fn sized_chunks(&self) -> impl Iterator<Item = (&str, u64)> {
        let lens = (0..self.file.len)
            .step_by(CHUNK_BYTES as usize)
            .map(|at| CHUNK_BYTES.min(self.file.len - at));
        self.chunks.iter().map(String::as_str).zip(lens)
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
