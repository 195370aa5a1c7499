//! Bearer tokens, with which a member that has no certificate uses the HTTP port.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use foreshore_model::catalog::BearerToken;
use foreshore_model::{Error, ErrorKind, Result, Role};

use super::{Peer, certificate};

/// Names the layout, and lets a scanner find one that has leaked.
const MARK: &str = "fsb1";

/// The secret ends with a checksum of its random part and the name.
const RANDOM_BYTES: usize = 28;

/// As text it is `fsb1` and then, in URL-safe base64, the secret and the member's name.
#[derive(Clone)]
pub struct Token {
    name: String,
    secret: [u8; 32],
}

impl Token {
    /// A token with a new random secret.
    pub fn new(name: impl Into<String>) -> Self {
        let mut token = Self { name: name.into(), secret: rand::random() };
        let checksum = token.checksum();
        token.secret[RANDOM_BYTES..].copy_from_slice(&checksum);
        token
    }

    fn checksum(&self) -> [u8; 32 - RANDOM_BYTES] {
        let hash = blake3::hash(&[&self.secret[..RANDOM_BYTES], self.name.as_bytes()].concat());
        std::array::from_fn(|byte| hash.as_bytes()[byte])
    }

    /// Rewords a node's denial of this token if the fault may lie in the text. A token from format 1
    /// has no checksum, so only the catalog can refuse one.
    pub fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Denied || self.secret[RANDOM_BYTES..] == self.checksum() {
            return error;
        }
        Error::denied("this node knows no such token; check that it was copied whole and unchanged")
    }

    /// All that any node keeps of the secret, in hex.
    pub fn secret_hash(&self) -> String {
        certificate::hex(blake3::derive_key("foreshore bearer token", &self.secret))
    }

    /// What stands in the catalog in place of a key's fingerprint, and can never be taken for one.
    pub fn member_key(secret_hash: &str) -> String {
        [BearerToken::KEY_PREFIX, secret_hash].concat()
    }

    /// Who its bearer is, if the catalog agrees. The role that counts is the catalog's.
    pub fn bearer(&self) -> Peer {
        let key = Self::member_key(&self.secret_hash());
        Peer { name: self.name.clone(), role: Role::Client, key }
    }

    fn decode(text: &str) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(text.strip_prefix(MARK)?).ok()?;
        let (secret, name) = bytes.split_first_chunk()?;
        let name = str::from_utf8(name).ok()?;
        foreshore_model::limits::check_name("member", name).ok()?;
        Some(Self { name: name.into(), secret: *secret })
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = [&self.secret, self.name.as_bytes()].concat();
        write!(f, "{MARK}{}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::decode(text.trim()).ok_or_else(|| {
            Error::denied(format!(
                "this is not a token, or it is cut short: a token starts with {MARK} and comes \
                 from `foreshore token`"
            ))
        })
    }
}
