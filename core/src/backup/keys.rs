//! The data key of a place, which encrypts all that is stored there, and is itself kept under the passphrase.
//!
//! Encryption is deterministic: an object's salt is a keyed hash of its content. So backups share
//! the chunks that are equal, and an object can be named by the hash of its ciphertext, which lets
//! it be checked and pruned without the passphrase.
//!
//! A place has one key, unless two first backups began at once. Each key is stored twice, since
//! nothing can be restored without it.

use std::collections::BTreeSet;
use std::fmt;

use bytes::Bytes;
use foreshore_model::{Error, ErrorKind, Result};
use foreshore_protocol::Secret;
use foreshore_server::blocking;
use object_store::path::Path;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, MAX_TAG_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

use super::create::CreateOptions;
use super::manifest::Backup;
use super::repository::{Contents, KEYS, Repository, backup_path, hash, is_hash, json, path};
use super::seal::{Passphrase, Sealed};

/// How an encrypted object begins. A zstd frame does not.
const MAGIC: &[u8] = b"FSB2";
const SALT_BYTES: usize = blake3::OUT_LEN;
const HEADER_BYTES: usize = MAGIC.len() + SALT_BYTES;
/// What encryption adds to an object.
pub const OVERHEAD: u64 = (HEADER_BYTES + MAX_TAG_LEN) as u64;
const COPY: &str = ".copy";

#[derive(Serialize, Deserialize)]
pub struct DataKey {
    /// Of its file in the place.
    #[serde(skip)]
    name: String,
    key: [u8; 32],
    /// Whether the place held backups in plain text before it had a key. If not, any is a forgery.
    follows_format_1: bool,
    /// If it did, the hashes of the manifests and segments that were there.
    #[serde(default)]
    earlier_objects: BTreeSet<String>,
}

impl fmt::Debug for DataKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataKey").field("name", &self.name).finish_non_exhaustive()
    }
}

impl DataKey {
    /// `context` is authenticated, and not stored.
    fn encrypt(&self, context: &[u8], plain: &[u8]) -> Bytes {
        let salt = blake3::Hasher::new_keyed(&self.subkey("foreshore backup 2 salt"))
            .update(blake3::hash(context).as_bytes())
            .update(plain)
            .finalize();
        let mut object = Vec::with_capacity(plain.len() + OVERHEAD as usize);
        [MAGIC, salt.as_bytes(), plain].iter().for_each(|part| object.extend_from_slice(part));
        let (cipher, nonce) = self.cipher(salt.as_bytes());
        let tag = cipher
            .seal_in_place_separate_tag(nonce, Aad::from(context), &mut object[HEADER_BYTES..])
            .expect("no object is too long for the cipher");
        object.extend_from_slice(tag.as_ref());
        object.into()
    }

    fn decrypt(&self, context: &[u8], object: &[u8]) -> Option<Bytes> {
        let (salt, ciphertext) = object.strip_prefix(MAGIC)?.split_at_checked(SALT_BYTES)?;
        let ((cipher, nonce), mut plain) = (self.cipher(salt), ciphertext.to_vec());
        let len = cipher.open_in_place(nonce, Aad::from(context), &mut plain).ok()?.len();
        Some(Bytes::from(plain).slice(..len))
    }

    /// Each salt makes a key for one message, so the nonce can be constant.
    fn cipher(&self, salt: &[u8]) -> (LessSafeKey, Nonce) {
        let key = blake3::keyed_hash(&self.subkey("foreshore backup 2 cipher"), salt);
        let key = UnboundKey::new(&CHACHA20_POLY1305, key.as_bytes()).expect("it has 32 bytes");
        (LessSafeKey::new(key), Nonce::assume_unique_for_key([0; 12]))
    }

    fn subkey(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, &self.key)
    }
}

/// A data key under the passphrase, as its file holds it.
#[derive(Clone, Debug)]
pub struct WrappedKey {
    bytes: Bytes,
    has_both_copies: bool,
}

impl WrappedKey {
    fn open(&self, passphrase: &Passphrase) -> Result<DataKey> {
        let malformed = |why| Error::internal(format!("a key in {KEYS}/ is malformed: {why}"));
        let sealed: Sealed = serde_json::from_slice(&self.bytes).map_err(malformed)?;
        let key = serde_json::from_str(&sealed.open(passphrase)?.0).map_err(malformed)?;
        Ok(DataKey { name: hash(&self.bytes), ..key })
    }
}

pub fn is_encrypted(object: &[u8]) -> bool {
    object.starts_with(MAGIC)
}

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

    /// The same place, with its keys. Fails if it has any, and `passphrase` opens none.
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

    /// For an unlocked place: makes its first key, or replaces a copy that is damaged or missing.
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
        let bytes = json(&blocking(move || Sealed::new(&secret, &passphrase)).await?);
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
        let (place, backup, passphrase) = (self.clone(), newest.clone(), passphrase.clone());
        if blocking(move || place.authority(&backup, &passphrase)).await? != *authority {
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

    /// False if the place has been emptied or exchanged since it was unlocked.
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

    /// Nothing proves who wrote an object in plain text, so a place takes only those from before its key.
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

#[cfg(test)]
mod tests {
    use super::*;

    fn key(byte: u8) -> DataKey {
        let (name, earlier_objects) = Default::default();
        DataKey { name, key: [byte; 32], follows_format_1: false, earlier_objects }
    }

    #[test]
    fn an_object_opens_only_unaltered_under_its_key_and_in_its_context() {
        let object = key(1).encrypt(b"log", b"tea");
        assert_eq!(object.len() as u64, 3 + OVERHEAD);
        assert_eq!(key(1).decrypt(b"log", &object).unwrap(), "tea");
        assert_eq!(key(2).decrypt(b"log", &object), None);
        assert_eq!(key(1).decrypt(b"chunks", &object), None);
        for at in 0..object.len() {
            let mut altered = object.to_vec();
            altered[at] ^= 1;
            assert_eq!(key(1).decrypt(b"log", &altered), None);
            assert_eq!(key(1).decrypt(b"log", &object[..at]), None);
        }
    }

    #[test]
    fn a_salt_is_repeated_only_for_the_same_key_context_and_content() {
        let salt = |byte, context: &str, plain: &str| {
            key(byte).encrypt(context.as_bytes(), plain.as_bytes()).slice(..HEADER_BYTES)
        };
        assert_eq!(salt(1, "a", "bc"), salt(1, "a", "bc"));
        for other in [salt(2, "a", "bc"), salt(1, "b", "bc"), salt(1, "a", "b"), salt(1, "ab", "c")]
        {
            assert_ne!(other, salt(1, "a", "bc"));
        }
    }
}
