//! Posting a message, signed as the Standard Webhooks specification has it.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use foreshore_model::{Error, NewSink, Result, Sink, limits};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Url, redirect};
use ring::hmac;

use super::{Endpoint, Letter, Problems};

const TIMEOUT: Duration = Duration::from_secs(30);
/// How much of a refusal's body is kept with its status.
const QUOTED_BYTES: usize = 200;

pub(super) struct Webhook {
    client: Client,
    url: Url,
    key: hmac::Key,
    sink: (u32, String),
    problems: Problems,
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

pub(crate) fn check_url(NewSink { url, allow_http, .. }: &NewSink) -> Result<Url> {
    limits::URL.check(url.len())?;
    let url =
        Url::parse(url).map_err(|cause| Error::invalid(format!("the sink's URL: {cause}")))?;
    match url.scheme() {
        "https" => Ok(url),
        "http" if *allow_http || is_loopback(&url) => Ok(url),
        "http" => Err(Error::invalid(
            "plain http would carry the data to another machine in the clear; use https, or --allow-http",
        )),
        _ => Err(Error::invalid("a sink's URL starts with https:// or http://")),
    }
}

fn signature(key: &hmac::Key, Letter { id, body }: &Letter, seconds: u64) -> String {
    let mut signed = hmac::Context::with_key(key);
    signed.update(format!("{id}.{seconds}.").as_bytes());
    signed.update(body);
    format!("v1,{}", BASE64_STANDARD.encode(signed.sign()))
}

/// With its causes, which is where reqwest says what happened, and without the URL, which may hold a secret.
fn explain(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}

impl Webhook {
    pub fn new(sink: &Sink, problems: Problems) -> Result<Self> {
        let url = check_url(&sink.settings)?;
        crate::backup::install_tls();
        // A redirect would take the data to somewhere that no administrator named.
        let mut client = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none());
        if is_loopback(&url) {
            client = client.no_proxy();
        }
        if url.scheme() == "http" {
            // Or a machine with no root certificates could not make a client at all.
            client = client.tls_certs_only([]);
        }
        let client = client.user_agent(concat!("foreshore/", env!("CARGO_PKG_VERSION"))).build();
        Ok(Self {
            client: client.map_err(|error| Error::internal(explain(error)))?,
            url,
            key: hmac::Key::new(hmac::HMAC_SHA256, &sink.key),
            sink: (sink.number, sink.settings.name.clone()),
            problems,
        })
    }

    async fn attempt(&self, letter: &Letter) -> Result<(), String> {
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let request = (self.client.post(self.url.clone()))
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", &letter.id)
            .header("webhook-timestamp", seconds)
            .header("webhook-signature", signature(&self.key, letter, seconds));
        let mut response = request.body(letter.body.clone()).send().await.map_err(explain)?;
        let status = response.status();
        // A short body is read whole by this, which lets the connection be used again.
        let body = response.chunk().await.ok().flatten().unwrap_or_default();
        if status.is_success() {
            return Ok(());
        }
        let quoted = String::from_utf8_lossy(&body[..body.len().min(QUOTED_BYTES)]);
        Err(format!("the endpoint answered {status} {}", quoted.trim()).trim_end().into())
    }
}

impl Endpoint for Webhook {
    async fn post(&self, letter: &Letter) -> Result<(), String> {
        let (outcome, (number, sink)) = (self.attempt(letter).await, &self.sink);
        let before = match &outcome {
            Ok(()) => self.problems.lock().remove(number),
            Err(cause) => self.problems.lock().insert(*number, cause.clone()),
        };
        match (before, &outcome) {
            (None, Err(cause)) => tracing::warn!(sink, ?cause, "the sink cannot deliver"),
            (Some(_), Ok(())) => tracing::info!(sink, "the sink delivers again"),
            _ => {}
        }
        outcome
    }
}
