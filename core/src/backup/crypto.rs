//! The encryption of backups.
//!
//! A random *data key* encrypts every object, and is stored under the passphrase (Argon2id, then
//! ChaCha20-Poly1305). Encryption is deterministic: an object's salt is a keyed hash of its content. So
//! backups share the chunks that are equal, and an object can be named by the hash of its ciphertext,
//! which lets it be checked and pruned without the passphrase.

use std::collections::BTreeSet;
use std::fmt;

use argon2::{Algorithm, Argon2, Params, Version};
use base64::prelude::*;
use bytes::Bytes;
use foreshore_model::{Error, Result};
use foreshore_protocol::Secret;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, MAX_TAG_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

use super::layout::{KEYS, hash};

const MEMORY_KIB: u32 = 64 << 10;
const PASSES: u32 = 3;
/// How many times more than this release's cost a backup may ask of whoever opens it.
const HEADROOM: u32 = 16;

#[derive(Clone, Debug)]
pub struct Passphrase(Secret);

impl Passphrase {
    pub fn new(text: impl Into<String>) -> Result<Self> {
        let text = Some(text.into()).filter(|text| !text.trim().is_empty());
        text.map(|text| Self(Secret(text))).ok_or_else(|| Error::invalid("the passphrase is empty"))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EncryptedSecret {
    memory_kib: u32,
    passes: u32,
    salt: String,
    ciphertext: String,
}

impl EncryptedSecret {
    pub fn new(secret: &Secret, passphrase: &Passphrase) -> Result<Self> {
        let salt = BASE64_STANDARD.encode(rand::random::<[u8; 18]>());
        let blank =
            Self { memory_kib: MEMORY_KIB, passes: PASSES, salt, ciphertext: String::new() };
        let mut bytes = secret.0.clone().into_bytes();
        (blank.key(passphrase)?.seal_in_place_append_tag(nonce(), Aad::empty(), &mut bytes))
            .map_err(|_| Error::internal("cannot encrypt the key"))?;
        Ok(Self { ciphertext: BASE64_STANDARD.encode(bytes), ..blank })
    }

    pub fn open(&self, passphrase: &Passphrase) -> Result<Secret> {
        let mut bytes = BASE64_STANDARD.decode(&self.ciphertext).map_err(malformed)?;
        let plain = (self.key(passphrase)?.open_in_place(nonce(), Aad::empty(), &mut bytes))
            .map_err(|_| {
                Error::denied("the passphrase is not the one that the backup was made with")
            })?;
        str::from_utf8(plain).map(|text| Secret(text.into())).map_err(malformed)
    }

    fn key(&self, Passphrase(Secret(passphrase)): &Passphrase) -> Result<LessSafeKey> {
        if self.memory_kib > MEMORY_KIB * HEADROOM || self.passes > PASSES * HEADROOM {
            return Err(malformed("it asks for too much work"));
        }
        let (params, mut key) = (Params::new(self.memory_kib, self.passes, 1, None), [0; 32]);
        Argon2::new(Algorithm::Argon2id, Version::V0x13, params.map_err(malformed)?)
            .hash_password_into(passphrase.as_bytes(), self.salt.as_bytes(), &mut key)
            .map_err(malformed)?;
        UnboundKey::new(&CHACHA20_POLY1305, &key).map(LessSafeKey::new).map_err(malformed)
    }
}

/// Each salt makes a new key, which encrypts one message.
fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}

fn malformed(why: impl std::fmt::Display) -> Error {
    Error::internal(format!("the backup's encrypted key is malformed: {why}"))
}

/// How an encrypted object begins. A zstd frame does not.
const MAGIC: &[u8] = b"FSB2";
const SALT_BYTES: usize = blake3::OUT_LEN;
const HEADER_BYTES: usize = MAGIC.len() + SALT_BYTES;
/// What encryption adds to an object.
pub const OVERHEAD: u64 = (HEADER_BYTES + MAX_TAG_LEN) as u64;

#[derive(Serialize, Deserialize)]
pub struct DataKey {
    /// Of its file in the repository.
    #[serde(skip)]
    pub name: String,
    pub key: [u8; 32],
    /// Whether the repository held backups in plain text before it had a key. If not, any is a forgery.
    pub follows_format_1: bool,
    /// If it did, the hashes of the manifests and segments that were there.
    #[serde(default)]
    pub earlier_objects: BTreeSet<String>,
}

impl fmt::Debug for DataKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataKey").field("name", &self.name).finish_non_exhaustive()
    }
}

impl DataKey {
    /// `context` is authenticated, and not stored.
    pub fn encrypt(&self, context: &[u8], plain: &[u8]) -> Bytes {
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

    pub fn decrypt(&self, context: &[u8], object: &[u8]) -> Option<Bytes> {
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
    pub bytes: Bytes,
    pub has_both_copies: bool,
}

impl WrappedKey {
    pub fn open(&self, passphrase: &Passphrase) -> Result<DataKey> {
        let malformed = |why| Error::internal(format!("a key in {KEYS}/ is malformed: {why}"));
        let encrypted: EncryptedSecret = serde_json::from_slice(&self.bytes).map_err(malformed)?;
        let key = serde_json::from_str(&encrypted.open(passphrase)?.0).map_err(malformed)?;
        Ok(DataKey { name: hash(&self.bytes), ..key })
    }
}

pub fn is_encrypted(object: &[u8]) -> bool {
    object.starts_with(MAGIC)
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
