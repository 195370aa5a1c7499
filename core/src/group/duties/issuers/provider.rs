//! Fetching a provider's public keys: its discovery document, and its JSON Web Key Set.

use std::time::Duration;

use foreshore_model::user::{KeySource, PublicKey};
use foreshore_model::{Error, Result, limits};
use reqwest::{StatusCode, Url};
use serde::Deserialize;

use super::jwks;
use crate::http_client::{client_for, explain, is_loopback};

/// For one document. Two fit within a request's usual timeout.
const TIMEOUT: Duration = Duration::from_secs(4);

pub(super) async fn fetch(issuer: &str, source: &KeySource) -> Result<Vec<PublicKey>> {
    let url = match source {
        KeySource::Url(url) => check_url(url, "the URL of the JWKS")?,
        KeySource::Discovery => discover(issuer).await?,
        KeySource::Fixed => return Err(Error::internal("the issuer's keys are not fetched")),
    };
    jwks::parse(&get(url, "the JWKS").await?)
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

#[cfg(test)]
mod tests {
    use super::*;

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
