//! Posting a message, signed as the Standard Webhooks specification has it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use foreshore_engine::sink::{Failure, FailureKind};
use foreshore_model::{Result, Sink};
use jiff::fmt::rfc2822::DateTimeParser;
use parking_lot::Mutex;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Client, StatusCode, Url};
use ring::hmac;

use super::messages::WebhookMessage;
use super::sender::Endpoint;
use crate::group::requests::admin::sinks::check_url;
use crate::http_client::{client_for, explain};

const TIMEOUT: Duration = Duration::from_secs(30);
/// So that one mistaken header does not stop a sink for good.
const LONGEST_RETRY_AFTER: Duration = Duration::from_hours(1);
/// How much of a refusal's body is kept with its status.
const QUOTED_BYTES: usize = 200;

/// Why each failing sink cannot deliver, by its number.
pub(super) type Problems = Arc<Mutex<HashMap<u32, String>>>;

pub(super) struct Webhook {
    client: Client,
    url: Url,
    key: hmac::Key,
    sink: (u32, String),
    problems: Problems,
}

fn signature(
    key: &hmac::Key,
    WebhookMessage { id, body }: &WebhookMessage,
    seconds: u64,
) -> String {
    let mut signed = hmac::Context::with_key(key);
    signed.update(format!("{id}.{seconds}.").as_bytes());
    signed.update(body);
    format!("v1,{}", BASE64_STANDARD.encode(signed.sign()))
}

/// A wrong key or address, such as 401 or 404, is the same for every message, so it is an outage.
fn failure_kind(status: StatusCode) -> FailureKind {
    match status {
        StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY => FailureKind::Refused,
        StatusCode::PAYLOAD_TOO_LARGE => FailureKind::TooLarge,
        StatusCode::GONE => FailureKind::Gone,
        _ => FailureKind::Unavailable,
    }
}

/// The header is a number of seconds, or a date.
fn parse_retry_after(text: &str) -> Option<Duration> {
    let until_date = || {
        let date = DateTimeParser::new().parse_timestamp(text).ok()?;
        SystemTime::from(date).duration_since(SystemTime::now()).ok()
    };
    let wait = text.parse().ok().map(Duration::from_secs).or_else(until_date)?;
    Some(wait.min(LONGEST_RETRY_AFTER))
}

impl Webhook {
    pub fn new(sink: &Sink, problems: Problems) -> Result<Self> {
        let url = check_url(&sink.settings)?;
        Ok(Self {
            client: client_for(&url, TIMEOUT)?,
            url,
            key: hmac::Key::new(hmac::HMAC_SHA256, &sink.key),
            sink: (sink.number, sink.settings.name.clone()),
            problems,
        })
    }
}

impl Endpoint for Webhook {
    async fn post(&self, message: &WebhookMessage) -> Result<(), Failure> {
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let request = (self.client.post(self.url.clone()))
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", &message.id)
            .header("webhook-timestamp", seconds)
            .header("webhook-signature", signature(&self.key, message, seconds));
        let mut response = (request.body(message.body.clone()).send().await)
            .map_err(|error| Failure::new(FailureKind::Unavailable, explain(error)))?;
        let status = response.status();
        // A short body is read whole by this, which lets the connection be used again.
        let body = response.chunk().await.ok().flatten().unwrap_or_default();
        if status.is_success() {
            return Ok(());
        }
        let quoted = String::from_utf8_lossy(&body[..body.len().min(QUOTED_BYTES)]);
        let cause = format!("the endpoint answered {status} {}", quoted.trim());
        let header = response.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok());
        let retry_after = header.and_then(parse_retry_after).unwrap_or_default();
        Err(Failure { retry_after, ..Failure::new(failure_kind(status), cause.trim_end()) })
    }

    fn report(&self, problem: Option<&str>) {
        let (number, sink) = &self.sink;
        let before = match problem {
            None => self.problems.lock().remove(number),
            Some(cause) => self.problems.lock().insert(*number, cause.into()),
        };
        match (before, problem) {
            (None, Some(cause)) => tracing::warn!(sink, ?cause, "the sink cannot deliver"),
            (Some(_), None) => tracing::info!(sink, "the sink goes on"),
            _ => {}
        }
    }
}
