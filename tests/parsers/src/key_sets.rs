//! An identity provider's JSON Web Key Set.

/// Compiled from the core's file, as those of `core_sources` are.
#[path = "../../../core/src/group/duties/issuers/jwks.rs"]
mod jwks;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use foreshore_model::ErrorKind::Invalid;
use foreshore_model::user::{KeyMaterial, PublicKey};
use serde_json::{Value, json};

use crate::{Budget, Parser, accepted};

pub const KEY_SETS: Parser = Parser { seeds, check };

/// An object can be five bytes, and is a node of a B-tree in memory.
const BUDGET: Budget = Budget { fixed: 16 << 10, per_byte: 160 };
const PRIVATE_PART: &str = "cHJpdmF0ZQ";

fn seeds() -> Vec<Vec<u8>> {
    let number = |len: usize| BASE64_URL_SAFE_NO_PAD.encode(vec![0xa7_u8; len]);
    let rsa = json!({"kty": "RSA", "kid": "a", "use": "sig", "n": number(256), "e": "AQAB"});
    let p256 =
        json!({"kty": "EC", "crv": "P-256", "alg": "ES256", "x": number(32), "y": number(32)});
    let ed25519 = json!({"kty": "OKP", "crv": "Ed25519", "key_ops": ["verify"], "x": number(32), "d": PRIVATE_PART});
    let secret = json!({"kty": "oct", "k": PRIVATE_PART});
    let sets = [json!([rsa]), json!([p256, ed25519]), json!([secret, ed25519, rsa, p256])];
    sets.map(|keys| json!({"keys": keys}).to_string().into_bytes()).into()
}

fn check(input: &[u8]) -> bool {
    let parsed = BUDGET.hold(input.len(), || jwks::parse(input));
    if let Err(error) = &parsed {
        assert!(!error.message().contains(PRIVATE_PART), "{error:?} quotes a key");
    }
    let Some(keys) = accepted(parsed, Invalid) else { return false };
    let reversed = json!({"keys": Vec::from_iter(keys.iter().rev().map(written))});
    assert_eq!(jwks::parse(reversed.to_string().as_bytes()), Ok(keys));
    true
}

fn written(PublicKey { id, material }: &PublicKey) -> Value {
    match material {
        KeyMaterial::Rs256 { n, e } => json!({"kid": id, "kty": "RSA", "n": n, "e": e}),
        KeyMaterial::Es256 { x, y } => {
            json!({"kid": id, "kty": "EC", "crv": "P-256", "x": x, "y": y})
        }
        KeyMaterial::EdDsa { x } => json!({"kid": id, "kty": "OKP", "crv": "Ed25519", "x": x}),
    }
}
