//! Creating, storing and unlocking a repository's data key.
//!
//! A repository has one key, unless two first backups began at once. Each key is stored twice, since
//! nothing can be restored without it.

use std::collections::BTreeSet;

use bytes::Bytes;
use foreshore_model::{Error, ErrorKind, Result};
use foreshore_protocol::Secret;
use foreshore_server::blocking;
use object_store::path::Path;

use super::crypto::{DataKey, EncryptedSecret, Passphrase, WrappedKey};
use super::layout::{KEYS, backup_path, hash, is_hash, json, path};
use super::manifest::Backup;
use super::repository::{Contents, CreateOptions, Repository};

const COPY: &str = ".copy";

/// Of a manifest or a segment, from its name.
fn hash_in(name: &str) -> &str {
    name.rsplit('_').next().unwrap_or_default().trim_end_matches(".json")
}

fn copies(name: &str) -> [Path; 2] {
    [path(KEYS, name), path(KEYS, &format!("{name}{COPY}"))]
}

impl Repository {
    /// The keys that have a whole copy, and what is wrong with the other copies.
    pub(super) async fn wrapped_keys(&self) -> Result<(Vec<WrappedKey>, Vec<Error>)> {
        let (listed, mut keys, mut faults) = (self.list(KEYS).await?, Vec::new(), Vec::new());
        let names = listed.keys().map(|name| name.trim_end_matches(COPY));
        for name in BTreeSet::from_iter(names.filter(|name| is_hash(name))) {
            let mut whole = Vec::new();
            for copy in copies(name) {
                match self.get_checked(&copy, name).await {
                    Ok(bytes) => whole.push(bytes),
                    Err(fault) if fault.kind() == ErrorKind::Internal => faults.push(fault),
                    Err(error) => return Err(error),
                }
            }
            let has_both_copies = whole.len() == 2;
            keys.extend(whole.pop().map(|bytes| WrappedKey { bytes, has_both_copies }));
        }
        Ok((keys, faults))
    }

    /// The same repository, with its keys. Fails if it has any, and `passphrase` opens none.
    pub(super) async fn unlock(
        &self,
        contents: &Contents,
        passphrase: &Passphrase,
    ) -> Result<Self> {
        let (wrapped, passphrase) = (contents.keys.clone(), passphrase.clone());
        let opening = blocking(move || {
            let (mut keys, mut failure) = (Vec::new(), None);
            for key in wrapped {
                match key.open(&passphrase) {
                    Ok(key) => keys.push(key),
                    Err(error) => failure = Some(error),
                }
            }
            failure.filter(|_| keys.is_empty()).map_or(Ok(keys), Err)
        });
        Ok(self.with_keys(opening.await?))
    }

    /// For an unlocked repository: makes its first key, or replaces a copy that is damaged or missing.
    /// `authority` is the cluster's key.
    pub(super) async fn ensure_key(
        self,
        contents: &Contents,
        authority: &Secret,
        CreateOptions { passphrase, start_anew, .. }: &CreateOptions,
    ) -> Result<Self> {
        for key in contents.keys.iter().filter(|key| !key.has_both_copies) {
            self.put_key(&key.bytes).await?;
        }
        if !self.keys.is_empty() {
            return Ok(self);
        }
        if !start_anew && contents.backups.iter().any(Backup::is_encrypted) {
            return Err(Error::not_found(format!(
                "the key of the backups in {} is missing from {KEYS}/, or damaged; put that folder \
                 back from a copy. To give those backups up, run `backup create` with --start-anew",
                self.url
            )));
        }
        let follows_format_1 = self.proves_format_1(contents, authority, passphrase).await?;
        let mut earlier_objects = BTreeSet::new();
        if follows_format_1 {
            earlier_objects.extend(contents.backups.iter().map(|it| hash_in(&it.name).to_owned()));
            earlier_objects.extend(contents.log.iter().map(|it| it.hash.clone()));
        }
        let key =
            DataKey { name: String::new(), key: rand::random(), follows_format_1, earlier_objects };
        let secret = Secret(serde_json::to_string(&key).expect("it is plain data"));
        let passphrase = passphrase.clone();
        let bytes = json(&blocking(move || EncryptedSecret::new(&secret, &passphrase)).await?);
        self.put_key(&bytes).await?;
        Ok(self.with_keys(vec![DataKey { name: hash(&bytes), ..key }]))
    }

    /// Whether there is a backup in plain text. Fails unless the newest holds the cluster's key under
    /// `passphrase`. That it opens is too little, since so would a file taken from `keys/`.
    async fn proves_format_1(
        &self,
        contents: &Contents,
        authority: &Secret,
        passphrase: &Passphrase,
    ) -> Result<bool> {
        let Some(newest) = contents.backups.iter().rfind(|it| !it.is_encrypted()) else {
            return Ok(false);
        };
        let (location, backup, passphrase) = (self.clone(), newest.clone(), passphrase.clone());
        if blocking(move || location.authority(&backup, &passphrase)).await? != *authority {
            let why = "it is not encrypted, and does not hold this cluster's key";
            return Err(self.damaged(&backup_path(&newest.name), why));
        }
        Ok(true)
    }

    async fn put_key(&self, bytes: &Bytes) -> Result<()> {
        for copy in copies(&hash(bytes)) {
            self.put(&copy, bytes.clone()).await?;
        }
        Ok(())
    }

    /// False if the repository has been emptied or exchanged since it was unlocked.
    pub(super) async fn still_has_key(&self) -> Result<bool> {
        Ok(self.get_if_there(&path(KEYS, &self.writing_key()?.name)).await?.is_some())
    }

    fn writing_key(&self) -> Result<&DataKey> {
        self.keys.first().ok_or_else(|| Error::internal("the place has not been unlocked"))
    }

    pub(super) fn encrypt(&self, context: &[u8], plain: &[u8]) -> Result<Bytes> {
        Ok(self.writing_key()?.encrypt(context, plain))
    }

    /// `path` is where `object` is from.
    pub(super) fn decrypt(&self, path: &Path, context: &[u8], object: &[u8]) -> Result<Bytes> {
        let plain = self.keys.iter().find_map(|key| key.decrypt(context, object));
        plain.ok_or_else(|| {
            self.damaged(path, format!("it was altered, or its key is missing from {KEYS}/"))
        })
    }

    /// Nothing proves who wrote an object in plain text, so a repository takes only those from before its key.
    pub(super) fn check_plain_text(&self, path: &Path) -> Result<()> {
        let hash = hash_in(path.filename().unwrap_or_default());
        if self.keys.is_empty() || self.keys.iter().any(|key| key.earlier_objects.contains(hash)) {
            return Ok(());
        }
        let is_upgraded = self.keys.iter().any(|key| key.follows_format_1);
        let since = if is_upgraded { " since its first encrypted backup" } else { "" };
        let why = format!("it is not encrypted, and all that was written to this place{since} is");
        Err(self.damaged(path, why))
    }
}
