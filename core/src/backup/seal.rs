//! A key under a passphrase: Argon2id, then ChaCha20-Poly1305.

use argon2::{Algorithm, Argon2, Params, Version};
use base64::prelude::*;
use foreshore_model::{Error, Result};
use foreshore_protocol::Secret;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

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
pub struct Sealed {
    memory_kib: u32,
    passes: u32,
    salt: String,
    ciphertext: String,
}

impl Sealed {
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
    Error::internal(format!("the backup's sealed key is malformed: {why}"))
}
