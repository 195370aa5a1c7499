//! The secret that a sink shares with its endpoint.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;

/// As text it is `whsec_` and then base64, which is what Standard Webhooks libraries take.
pub struct SigningKey([u8; 32]);

impl SigningKey {
    pub fn random() -> Self {
        Self(rand::random())
    }

    pub fn bytes(&self) -> Bytes {
        self.0.to_vec().into()
    }
}

impl fmt::Display for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "whsec_{}", BASE64_STANDARD.encode(self.0))
    }
}
