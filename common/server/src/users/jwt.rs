//! Checking a JSON Web Token against the catalog's issuers. It does no I/O, and is given its time.
//!
//! Until the signature has been checked, the token only chooses among the catalog's keys. Each of
//! those serves one algorithm, and whatever else the header says of keys is ignored.
//!
//! The `jsonwebtoken` crate has no backend for ring, so it would need `is_signature` as it stands. It
//! also takes its backend from a global, which belongs to the application that embeds an edge, and
//! its time from this machine's clock, where expiry goes by the core's.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use foreshore_model::user::{self, Issuer, Jwt, KeyMaterial, KeySource, User};
use foreshore_model::{Claims, Error, Result, Timestamp, limits};
use foreshore_state::Catalog;
use ring::signature::{
    ECDSA_P256_SHA256_FIXED, ED25519, RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents,
    UnparsedPublicKey,
};
use serde_json::Value;

const ALGORITHMS: [&str; 3] = ["RS256", "ES256", "EdDSA"];
/// A provider may set `nbf` to the present, by a clock that is a little ahead. `exp` has no leeway.
const NOT_BEFORE_LEEWAY: Duration = Duration::from_secs(10);

/// A token whose signature and times are good.
#[derive(Clone, Debug)]
pub struct Verified {
    /// The user's name.
    pub name: String,
    pub user: Arc<User>,
    pub expires_at: Timestamp,
    /// The key that signed it. The token is good only while its issuer has that key.
    pub key: Option<KeyMaterial>,
}

/// A later catalog may accept the token in all but the last case.
#[derive(Debug)]
pub(super) enum Refusal {
    UnknownIssuer(Error),
    /// With the issuer's name.
    UnknownKey(String),
    /// The key with its id has not signed it. The issuer of this name may have replaced that key.
    WrongKey(String, Error),
    Other(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::UnknownIssuer(error) | Refusal::WrongKey(_, error) | Refusal::Other(error) => {
                error
            }
            Refusal::UnknownKey(_) => unknown_key(),
        }
    }
}

fn unknown_key() -> Error {
    Error::denied("the token is signed with a key that its issuer does not publish")
}

pub(super) fn expired(at: Timestamp) -> Error {
    Error::expired(format!("the token expired at {at}"))
}

fn malformed() -> Error {
    Error::denied("this is not a signed JWT, or it is cut short")
}

fn decode(text: &str) -> Result<Vec<u8>> {
    BASE64_URL_SAFE_NO_PAD.decode(text).map_err(|_| malformed())
}

fn object(part: &str) -> Result<Claims> {
    serde_json::from_slice(&decode(part)?).map_err(|_| malformed())
}

pub(super) fn verify(token: &Jwt, catalog: &Catalog, now: Timestamp) -> Result<Verified, Refusal> {
    let text = token.as_str();
    limits::JWT.check(text.len()).map_err(|error| Error::denied(error.message()))?;
    let (signed, signature) = text.rsplit_once('.').ok_or_else(malformed)?;
    let (header, claims) = signed.split_once('.').ok_or_else(malformed)?;
    let (header, claims, signature) = (object(header)?, object(claims)?, decode(signature)?);

    let algorithm = algorithm_of(&header)?;
    let issuer = issuer_of(&claims, catalog).map_err(Refusal::UnknownIssuer)?;
    let id = header.get("kid").and_then(Value::as_str);
    let is_named =
        |key: &&user::PublicKey| id.is_none() || key.id.is_none() || key.id.as_deref() == id;
    let mut named = issuer.keys.iter().filter(is_named).map(|key| &key.material);
    let has_signed = |key: &&KeyMaterial| {
        key.algorithm() == algorithm && is_signature(key, signed.as_bytes(), &signature)
    };
    let Some(key) = named.find(has_signed) else {
        return Err(explain_mismatch(issuer, id, algorithm));
    };

    let expires_at = check_times(&claims, now)?;
    let subject = claims.get("sub").and_then(Value::as_str).unwrap_or_default();
    let name = user::name(&issuer.name, subject);
    // Written out again, so that a claim which is there twice means the same to every reader.
    let claims = Value::Object(claims).to_string().into();
    let user = User { issuer: issuer.name.clone(), claims, token: Some(token.clone()) };
    Ok(Verified { name, user: Arc::new(user), expires_at, key: Some(key.clone()) })
}

fn algorithm_of(header: &Claims) -> Result<&str> {
    if header.contains_key("crit") {
        return Err(Error::denied("the token's header needs an extension, in `crit`"));
    }
    match header.get("alg").and_then(Value::as_str).unwrap_or_default() {
        algorithm if ALGORITHMS.contains(&algorithm) => Ok(algorithm),
        other => Err(Error::denied(format!(
            "the token's algorithm is {:?}, and must be RS256, ES256 or EdDSA",
            format!("{other:.32}")
        ))),
    }
}

/// The first by name that takes the token. Every node that serves users has them all, so all agree.
fn issuer_of<'a>(claims: &Claims, catalog: &'a Catalog) -> Result<&'a Issuer> {
    if let Some(issuer) = catalog.issuers.values().find(|issuer| issuer.accepts(claims)) {
        return Ok(issuer);
    }
    let shown =
        |claim: &str| format!("{:.200}", claims.get(claim).unwrap_or(&Value::Null).to_string());
    Err(Error::denied(format!(
        "this cluster takes no token with the issuer {} and the audience {}; `auth add` adds those",
        shown("iss"),
        shown("aud")
    )))
}

/// Says why none of the issuer's keys has signed a token.
fn explain_mismatch(issuer: &Issuer, id: Option<&str>, algorithm: &str) -> Refusal {
    let same_id =
        Vec::from_iter(issuer.keys.iter().filter(|it| id.is_some() && it.id.as_deref() == id));
    let is_fixed = issuer.source == KeySource::Fixed;
    let denial = match same_id.first() {
        None if is_fixed => unknown_key(),
        None => return Refusal::UnknownKey(issuer.name.clone()),
        Some(_) if same_id.iter().any(|key| key.material.algorithm() == algorithm) => {
            Error::denied("the token's signature is wrong")
        }
        Some(key) => Error::denied(format!(
            "the token's algorithm is {algorithm}, and its key is for {}",
            key.material.algorithm()
        )),
    };
    if is_fixed { denial.into() } else { Refusal::WrongKey(issuer.name.clone(), denial) }
}

fn is_signature(key: &KeyMaterial, message: &[u8], signature: &[u8]) -> bool {
    // A number that does not decode makes a key that verifies nothing.
    let bytes = |number: &str| decode(number).unwrap_or_default();
    let outcome =
        match key {
            KeyMaterial::Rs256 { n, e } => RsaPublicKeyComponents { n: bytes(n), e: bytes(e) }
                .verify(&RSA_PKCS1_2048_8192_SHA256, message, signature),
            KeyMaterial::Es256 { x, y } => {
                // The uncompressed form of a point.
                let point = [vec![4], bytes(x), bytes(y)].concat();
                UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, point).verify(message, signature)
            }
            KeyMaterial::EdDsa { x } => {
                UnparsedPublicKey::new(&ED25519, bytes(x)).verify(message, signature)
            }
        };
    outcome.is_ok()
}

/// Returns when the token expires.
fn check_times(claims: &Claims, now: Timestamp) -> Result<Timestamp> {
    let time = |claim: &str| {
        let seconds = claims.get(claim).and_then(Value::as_f64);
        seconds.map(|seconds| Timestamp::from_micros((seconds * 1e6) as i64)).ok_or_else(|| {
            Error::denied(format!("the token's `{claim}` is missing, or is not a number"))
        })
    };
    let expires_at = time("exp")?;
    if claims.contains_key("nbf") && time("nbf")? > now + NOT_BEFORE_LEEWAY {
        return Err(Error::denied(format!("the token is not valid before {}", time("nbf")?)));
    }
    if now < expires_at { Ok(expires_at) } else { Err(expired(expires_at)) }
}

#[cfg(test)]
mod tests {
    use foreshore_model::ErrorKind::{Denied, Expired};
    use foreshore_model::Grant;
    use foreshore_model::user::PublicKey;
    use foreshore_state::Entry;
    use ring::signature::{Ed25519KeyPair, KeyPair};
    use serde_json::json;

    use super::*;

    const NOW: Timestamp = Timestamp::from_micros(1_000_000_000);

    fn pair(seed: u8) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap()
    }

    fn catalog() -> Catalog {
        let material =
            KeyMaterial::EdDsa { x: BASE64_URL_SAFE_NO_PAD.encode(pair(1).public_key()) };
        let issuer = Issuer {
            name: "idp".into(),
            issuer: "https://idp.example".into(),
            audience: "app".into(),
            source: KeySource::Discovery,
            keys: vec![PublicKey { id: Some("one".into()), material }],
            grant: Grant::default(),
            revoked: Default::default(),
        };
        let mut catalog = Catalog::default();
        catalog.observe(&Entry::Issuer("idp").key(), Some(&Entry::encode(&issuer))).unwrap();
        catalog
    }

    /// A good token, but for `changes` to its header and its claims. Null removes a field.
    fn token(seed: u8, changes: [Value; 2]) -> Jwt {
        let good = [
            json!({"alg": "EdDSA", "kid": "one"}),
            json!({"iss": "https://idp.example", "aud": "app", "sub": "ann", "exp": 1_001}),
        ];
        let parts = good.into_iter().zip(changes).map(|(mut part, changes)| {
            let fields = part.as_object_mut().unwrap();
            fields.extend(changes.as_object().unwrap().clone());
            fields.retain(|_, value| !value.is_null());
            BASE64_URL_SAFE_NO_PAD.encode(part.to_string())
        });
        let signed = Vec::from_iter(parts).join(".");
        let signature = BASE64_URL_SAFE_NO_PAD.encode(pair(seed).sign(signed.as_bytes()));
        Jwt::new(format!("{signed}.{signature}"))
    }

    #[test]
    fn a_good_token_gives_its_user_and_its_expiry() {
        for changes in [
            [json!({}), json!({})],
            [json!({"kid": null}), json!({"aud": ["other", "app"], "nbf": 1_005})],
        ] {
            let verified = verify(&token(1, changes), &catalog(), NOW).unwrap();
            assert_eq!(verified.name, "idp:ann");
            assert_eq!(verified.expires_at, NOW + Duration::from_secs(1));
        }
    }

    #[test]
    fn a_token_with_any_one_fault_is_refused_with_the_cause() {
        for (seed, header, claims, kind, cause) in [
            (1, json!({"alg": "none"}), json!({}), Denied, "algorithm is \"none\""),
            (1, json!({"alg": "HS256"}), json!({}), Denied, "must be RS256"),
            (1, json!({"alg": "ES256"}), json!({}), Denied, "its key is for EdDSA"),
            (1, json!({"crit": ["b64"]}), json!({}), Denied, "crit"),
            (1, json!({"kid": "two"}), json!({}), Denied, "does not publish"),
            (2, json!({}), json!({}), Denied, "signature is wrong"),
            (2, json!({}), json!({"exp": 1}), Denied, "signature is wrong"),
            (1, json!({}), json!({"iss": "https://idp.example/"}), Denied, "takes no token"),
            (1, json!({}), json!({"aud": ["other"]}), Denied, "takes no token"),
            (1, json!({}), json!({"aud": null}), Denied, "takes no token"),
            (1, json!({}), json!({"exp": null}), Denied, "`exp` is missing"),
            (1, json!({}), json!({"nbf": "soon"}), Denied, "`nbf`"),
            (1, json!({}), json!({"nbf": 1_011, "exp": 2_000}), Denied, "not valid before"),
            (1, json!({}), json!({"exp": 1_000}), Expired, "expired at"),
        ] {
            let refusal = verify(&token(seed, [header, claims]), &catalog(), NOW).unwrap_err();
            let refusal = Error::from(refusal);
            assert!(refusal.kind() == kind && refusal.message().contains(cause), "{refusal:?}");
        }
        for text in ["", "a.b", "e30.e30.e30.e30", &"e".repeat(limits::JWT.max + 1)] {
            let refusal = verify(&Jwt::new(text), &catalog(), NOW).unwrap_err();
            assert_eq!(Error::from(refusal).kind(), Denied);
        }
    }
}
