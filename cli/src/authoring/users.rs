//! The users of a project's cases. They sign in as any user does, with tokens from an issuer whose key
//! lasts only for the run.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use foreshore::user::NewIssuer;
use foreshore::{Db, Error, Grant, Result, SignIn, Timestamp};
use foreshore_model::Claims;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::{Value, json};

/// The claims that a case cannot choose in its `claims`.
pub const OWN_CLAIMS: [&str; 4] = ["iss", "aud", "exp", "sub"];
/// The issuer's name, its `iss` and its audience.
const ISSUER: &str = "test";
const TOKEN_LIFE: Duration = Duration::from_hours(24);

pub struct Users {
    key: Ed25519KeyPair,
    url: String,
    timeout: Duration,
}

impl Users {
    /// Adds the issuer to the core of `admin`. `timeout` is for each user's requests.
    pub async fn new(admin: &Db, timeout: Duration) -> Result<Self> {
        let key = Ed25519KeyPair::from_seed_unchecked(&rand::random::<[u8; 32]>())
            .map_err(|cause| Error::internal(format!("cannot make a key: {cause}")))?;
        let x = BASE64_URL_SAFE_NO_PAD.encode(key.public_key());
        let keys = json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "x": x}]});
        let issuer = NewIssuer::new(ISSUER, ISSUER, ISSUER, Grant::everything());
        admin.add_issuer(issuer.jwks(keys.to_string())).await?;
        Ok(Self { key, url: admin.cluster_url().await?, timeout })
    }

    pub async fn sign_in(&self, mut claims: Claims) -> Result<Db> {
        let expiry = Timestamp::from(SystemTime::now()) + TOKEN_LIFE;
        claims.insert("iss".into(), ISSUER.into());
        claims.insert("aud".into(), ISSUER.into());
        claims.insert("exp".into(), (expiry.as_micros() / 1_000_000).into());
        let parts = [json!({"alg": "EdDSA"}), Value::Object(claims)];
        let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature = BASE64_URL_SAFE_NO_PAD.encode(self.key.sign(signed.as_bytes()));
        let sign_in = SignIn::with_token(&self.url, format!("{signed}.{signature}"));
        Db::sign_in_within(sign_in, self.timeout).await
    }
}
