//! Reading a JSON Web Key Set.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use foreshore_model::user::{KeyMaterial, PublicKey};
use foreshore_model::{Error, Result, limits};
use serde::Deserialize;
use serde_json::Value;

const LONGEST_KEY_ID: usize = 256;

/// The keys that can check a signature, in a fixed order. A set may have keys of other kinds and uses
/// too, and those are left out, as is any private part.
pub(super) fn parse(json: &[u8]) -> Result<Vec<PublicKey>> {
    #[derive(Deserialize)]
    struct Set {
        keys: Vec<Value>,
    }
    limits::JWKS.check(json.len())?;
    let Set { keys } = serde_json::from_slice(json).map_err(|cause| {
        // Such a cause could quote a private key. An error of syntax gives only its place.
        if cause.is_data() {
            return Error::invalid("a JWKS is a JSON object with a list named `keys`");
        }
        Error::invalid(format!("a JWKS is a JSON object, and this is not valid JSON: {cause}"))
    })?;
    let mut keys = Vec::from_iter(keys.iter().filter_map(usable));
    limits::ISSUER_KEYS.check(keys.len())?;
    if keys.is_empty() {
        return Err(Error::invalid(
            "the JWKS has no signing key for RS256 (of 2048 to 8192 bits), ES256 or EdDSA (Ed25519)",
        ));
    }
    // Some providers shuffle them, which is no reason for a commit.
    keys.sort_by_cached_key(|key| format!("{key:?}"));
    Ok(keys)
}

fn usable(key: &Value) -> Option<PublicKey> {
    let text = |name: &str| key.get(name).and_then(Value::as_str);
    let bytes = |name: &str| BASE64_URL_SAFE_NO_PAD.decode(text(name)?.trim_end_matches('=')).ok();
    let coordinate = |name: &str| {
        bytes(name).filter(|it| it.len() == 32).map(|it| BASE64_URL_SAFE_NO_PAD.encode(it))
    };
    // Some providers write a zero in front, as for a signed number.
    let number = |name: &str, lengths: std::ops::RangeInclusive<usize>| {
        let digits = Vec::from_iter(bytes(name)?.into_iter().skip_while(|byte| *byte == 0));
        lengths.contains(&digits.len()).then(|| BASE64_URL_SAFE_NO_PAD.encode(digits))
    };
    let material = match (text("kty")?, text("crv")) {
        ("RSA", _) => KeyMaterial::Rs256 { n: number("n", 256..=1024)?, e: number("e", 1..=4)? },
        ("EC", Some("P-256")) => KeyMaterial::Es256 { x: coordinate("x")?, y: coordinate("y")? },
        ("OKP", Some("Ed25519")) => KeyMaterial::EdDsa { x: coordinate("x")? },
        _ => return None,
    };
    let operations = key.get("key_ops").and_then(Value::as_array);
    let is_for_it = text("use").is_none_or(|purpose| purpose == "sig")
        && operations.is_none_or(|all| all.iter().any(|it| *it == "verify"))
        && text("alg").is_none_or(|algorithm| algorithm == material.algorithm())
        && text("kid").is_none_or(|id| id.len() <= LONGEST_KEY_ID);
    is_for_it.then(|| PublicKey { id: text("kid").map(Into::into), material })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_malformed_set_is_refused_with_its_cause_and_none_of_its_text() {
        for (json, cause) in [
            (r#"{"keys": ["secret",]}"#, "trailing comma at line 1 column 20"),
            (r#"{"keys": "secret"}"#, "a list named `keys`"),
        ] {
            let error = parse(json.as_bytes()).unwrap_err();
            assert!(
                error.message().contains(cause) && !error.message().contains("secret"),
                "{error}"
            );
        }
    }

    #[test]
    fn only_the_public_part_of_a_key_for_signing_with_a_known_algorithm_is_taken() {
        let text = |bytes: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(bytes);
        let (x, n) = (text(&[7; 32]), text(&[0xff; 256]));
        let padded = text(&[&[0][..], &[0xff; 256]].concat());
        let unusable = [
            json!({"kty": "oct", "k": x}),
            json!({"kty": "RSA", "n": text(&[0xff; 128]), "e": "AQAB"}),
            json!({"kty": "RSA", "n": n, "e": "AQAB", "alg": "PS256"}),
            json!({"kty": "RSA", "n": n, "e": "AQAB", "use": "enc"}),
            json!({"kty": "EC", "crv": "secp256k1", "x": x, "y": x}),
            json!({"kty": "OKP", "crv": "X25519", "x": x}),
            json!({"kty": "OKP", "crv": "Ed25519", "x": x, "key_ops": ["deriveKey"]}),
            json!("text"),
        ];
        let set = |keys: &[Value]| parse(json!({"keys": keys}).to_string().as_bytes());
        assert!(set(&unusable).unwrap_err().message().contains("no signing key"));

        let rsa = json!({"kty": "RSA", "kid": "a", "n": padded, "e": "AQAB", "d": "secret"});
        let material = KeyMaterial::Rs256 { n, e: "AQAB".into() };
        let keys = set(&[&unusable[..], &[rsa]].concat()).unwrap();
        assert_eq!(keys, [PublicKey { id: Some("a".into()), material }]);
    }
}
