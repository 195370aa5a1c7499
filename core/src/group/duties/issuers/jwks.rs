//! Reading a provider's public keys: its discovery document, and its JSON Web Key Set.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use foreshore_model::user::{KeyMaterial, KeySource, PublicKey};
use foreshore_model::{Error, Result, limits};
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use serde_json::Value;

use crate::http_client::{client_for, explain, is_loopback};

/// For one document. Two fit within a request's usual timeout.
const TIMEOUT: Duration = Duration::from_secs(4);
const LONGEST_KEY_ID: usize = 256;

pub(super) async fn fetch(issuer: &str, source: &KeySource) -> Result<Vec<PublicKey>> {
    let url = match source {
        KeySource::Url(url) => check_url(url, "the URL of the JWKS")?,
        KeySource::Discovery => discover(issuer).await?,
        KeySource::Fixed => return Err(Error::internal("the issuer's keys are not fetched")),
    };
    parse(&get(url, "the JWKS").await?)
}

/// The URL of the issuer's keys.
async fn discover(issuer: &str) -> Result<Url> {
    #[derive(Deserialize)]
    struct Discovery {
        issuer: String,
        jwks_uri: String,
    }
    let url = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
    let url = check_url(&url, "an issuer with no JWKS given")?;
    let found: Discovery =
        serde_json::from_slice(&get(url.clone(), "the discovery document").await?).map_err(
            |cause| Error::invalid(format!("the discovery document: {:.200}", cause.to_string())),
        )?;
    if found.issuer != issuer {
        return Err(Error::invalid(format!(
            "the provider calls itself {:?}, and the issuer must be exactly that",
            format!("{:.200}", found.issuer)
        )));
    }
    let keys = check_url(&found.jwks_uri, "the provider's `jwks_uri`")?;
    if is_loopback(&keys) && !is_loopback(&url) {
        return Err(Error::invalid("the provider's `jwks_uri` names the core's own machine"));
    }
    Ok(keys)
}

/// Whoever could change the keys on their way could be any user.
fn check_url(text: &str, what: &str) -> Result<Url> {
    limits::URL.check(text.len())?;
    let is_safe = |url: &Url| url.scheme() == "https" || url.scheme() == "http" && is_loopback(url);
    Url::parse(text).ok().filter(is_safe).ok_or_else(|| {
        Error::invalid(format!("{what} must be an https URL, or an http one on this machine"))
    })
}

async fn get(url: Url, what: &str) -> Result<Vec<u8>> {
    let failed = |cause: String| Error::unavailable(format!("cannot fetch {what}: {cause}"));
    let request = client_for(&url, TIMEOUT)?.get(url).send();
    let mut response = request.await.map_err(|error| failed(explain(error)))?;
    let status = response.status();
    if !status.is_success() {
        let error = failed(format!("the provider answered {status}"));
        // Asking again does not mend a mistaken address.
        let is_mistaken = status.is_redirection() || status == StatusCode::NOT_FOUND;
        return Err(if is_mistaken { Error::invalid(error.message()) } else { error });
    }
    let mut body = Vec::new();
    while let Some(part) = response.chunk().await.map_err(|error| failed(explain(error)))? {
        limits::JWKS.check(body.len() + part.len())?;
        body.extend_from_slice(&part);
    }
    Ok(body)
}

/// The keys that can check a signature, in a fixed order. A set may have keys of other kinds and uses
/// too, and those are left out, as is any private part.
pub(super) fn parse(json: &[u8]) -> Result<Vec<PublicKey>> {
    #[derive(Deserialize)]
    struct Set {
        keys: Vec<Value>,
    }
    limits::JWKS.check(json.len())?;
    // The cause could quote a private key.
    let Set { keys } = serde_json::from_slice(json)
        .map_err(|_| Error::invalid("a JWKS is a JSON object with a list named `keys`"))?;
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

    #[test]
    fn keys_come_over_plain_http_only_from_this_machine() {
        for (url, is_taken) in [
            ("https://idp.example/keys", true),
            ("http://127.0.0.1:9/keys", true),
            ("http://idp.example/keys", false),
            ("file:///keys.json", false),
            ("idp", false),
        ] {
            assert_eq!(check_url(url, "it").is_ok(), is_taken, "{url}");
        }
    }
}
