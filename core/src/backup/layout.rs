//! The names of the objects in a repository.

use bytes::Bytes;
use foreshore_model::Timestamp;
use object_store::path::Path;
use serde::Serialize;

const HASH_DIGITS: usize = 40;
pub const LABEL: &str = "foreshore-backup.json";
pub const BACKUPS: &str = "backups";
pub const CHUNKS: &str = "chunks";
pub const KEYS: &str = "keys";
pub const LOG: &str = "log";
pub const RUNNING: &str = "running";
pub const SUBFOLDERS: [&str; 5] = [BACKUPS, CHUNKS, KEYS, LOG, RUNNING];
pub const CHUNK_BYTES: u64 = 4 << 20;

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

pub fn json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("its keys are strings").into()
}

/// What a marker in `running/` stands for.
#[derive(Clone, Copy)]
pub enum Job {
    Backup,
    Pruning,
}

impl Job {
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Backup => "backup_",
            Self::Pruning => "pruning_",
        }
    }

    /// None unless `name` is a marker of this job.
    pub fn began(self, name: &str) -> Option<Timestamp> {
        let (micros, tag) = name.strip_prefix(self.prefix())?.split_once('_')?;
        u32::from_str_radix(tag, 16).ok().filter(|_| tag.len() == 8)?;
        micros.parse().ok().map(Timestamp::from_micros)
    }
}

pub fn is_marker(name: &str) -> bool {
    [Job::Backup, Job::Pruning].iter().any(|job| job.began(name).is_some())
}
