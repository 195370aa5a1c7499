//! The settings for a location that is an S3 bucket, from the `AWS_` variables.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Result};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use reqwest::Url;

use crate::http_client::{install_tls, is_loopback};

const RETRY_TIME: Duration = Duration::from_mins(1);
/// It covers a whole request, and four chunks share the link. This lets them through at 20 KB a
/// second. TCP's keep-alive notices a dead link much sooner.
const REQUEST_TIMEOUT: &str = "15m";

pub fn open(name: &str, prefix: &str) -> Result<Arc<dyn ObjectStore>> {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        name.into_string().ok().zip(value.into_string().ok())
    };
    let builder = configure(std::env::vars_os().filter_map(text))?.with_bucket_name(name);
    install_tls();
    let store = builder
        .build()
        .map_err(|cause| Error::invalid(format!("the S3 settings are wrong: {cause}")))?;
    let prefix = object_store::path::Path::from_url_path(prefix)
        .map_err(|cause| Error::invalid(cause.to_string()))?;
    Ok(Arc::new(PrefixStore::new(store, prefix)))
}

fn configure(variables: impl Iterator<Item = (String, String)>) -> Result<AmazonS3Builder> {
    let mut builder = AmazonS3Builder::new()
        .with_config(Key::Client(ClientConfigKey::Timeout), REQUEST_TIMEOUT)
        .with_retry(RetryConfig { max_retries: 6, retry_timeout: RETRY_TIME, ..Default::default() })
        // Google Cloud Storage lacks it, and objects are deleted one by one anyway.
        .with_disable_bulk_delete(true);
    for (name, value) in variables.filter(|it| it.0.starts_with("AWS_") && !it.1.is_empty()) {
        if let Ok(key) = name.to_ascii_lowercase().parse() {
            builder = builder.with_config(key, value);
        }
    }
    check_credentials(&builder)?;
    let allows_http = allows_http(&builder)?;
    Ok(builder.with_allow_http(allows_http))
}

/// With none of these, the library would ask the instance metadata address, whatever is there.
fn check_credentials(builder: &AmazonS3Builder) -> Result<()> {
    let sources: [&[Key]; 5] = [
        &[Key::AccessKeyId, Key::SecretAccessKey],
        &[Key::WebIdentityTokenFile, Key::RoleArn],
        &[Key::ContainerCredentialsRelativeUri],
        &[Key::ContainerCredentialsFullUri, Key::ContainerAuthorizationTokenFile],
        &[Key::MetadataEndpoint],
    ];
    if sources.iter().any(|keys| keys.iter().all(|key| builder.get_config_value(key).is_some())) {
        return Ok(());
    }
    Err(Error::invalid(
        "for S3, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and AWS_REGION or AWS_ENDPOINT_URL; \
         a container's role works too, and an instance's with AWS_METADATA_ENDPOINT",
    ))
}

fn allows_http(builder: &AmazonS3Builder) -> Result<bool> {
    let setting = |key| builder.get_config_value(&key);
    let Some(endpoint) = setting(Key::S3Endpoint).or(setting(Key::Endpoint)) else {
        return Ok(false);
    };
    let is_asked_for = setting(Key::Client(ClientConfigKey::AllowHttp))
        .is_some_and(|it| it == "1" || it.eq_ignore_ascii_case("true"));
    match Url::parse(&endpoint) {
        Ok(url) if url.scheme() == "https" => Ok(false),
        Ok(url) if url.scheme() == "http" && (is_asked_for || is_loopback(&url)) => Ok(true),
        Ok(url) if url.scheme() == "http" => Err(Error::invalid(
            "AWS_ENDPOINT_URL is plain http to another machine, which lets others read and alter \
             the requests; use https, or set AWS_ALLOW_HTTP=true",
        )),
        _ => Err(Error::invalid("AWS_ENDPOINT_URL must start with https:// or http://")),
    }
}

/// These make no client, so no outcome of theirs can send a request.
#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: &str = "AWS_ACCESS_KEY_ID=id AWS_SECRET_ACCESS_KEY=secret";

    fn configured(variables: &str) -> Result<AmazonS3Builder> {
        let pairs = variables.split_whitespace().filter_map(|it| it.split_once('='));
        configure(pairs.map(|(name, value)| (name.into(), value.into())))
    }

    #[test]
    fn credentials_come_only_from_a_source_that_the_environment_names_in_full() {
        for named in [
            KEYS,
            "AWS_WEB_IDENTITY_TOKEN_FILE=token AWS_ROLE_ARN=role",
            "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=/role",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI=http://127.0.0.1 AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=token",
            "AWS_METADATA_ENDPOINT=http://127.0.0.1",
        ] {
            assert!(configured(named).is_ok(), "{named}");
        }
        for unnamed in [
            "AWS_REGION=eu-west-1",
            "AWS_ACCESS_KEY_ID= AWS_SECRET_ACCESS_KEY= AWS_METADATA_ENDPOINT=",
            "AWS_ROLE_ARN=role",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI=http://127.0.0.1",
        ] {
            let error = configured(unnamed).err().unwrap();
            assert!(error.message().contains("AWS_ACCESS_KEY_ID"), "{unnamed}");
        }
    }

    #[test]
    fn plain_http_leaves_the_machine_only_when_asked_to() {
        let allows = |variables: &str| {
            let builder = configured(&format!("{KEYS} {variables}"))?;
            Result::<_>::Ok(builder.get_config_value(&Key::Client(ClientConfigKey::AllowHttp)))
        };
        for (variables, expected) in [
            ("AWS_ENDPOINT_URL=http://127.0.0.1:9000", "true"),
            ("AWS_ENDPOINT_URL=http://store.invalid AWS_ALLOW_HTTP=true", "true"),
            ("AWS_ENDPOINT_URL=https://store.invalid", "false"),
        ] {
            assert_eq!(allows(variables).unwrap().unwrap(), expected, "{variables}");
        }
        for variables in [
            "AWS_ENDPOINT_URL=http://store.invalid",
            "AWS_ENDPOINT_URL=http://localhost.invalid AWS_ALLOW_HTTP=false",
            "AWS_ENDPOINT_URL=https://store.invalid AWS_ENDPOINT_URL_S3=http://store.invalid",
        ] {
            assert!(allows(variables).unwrap_err().message().contains("AWS_ALLOW_HTTP"));
        }
    }

    #[test]
    fn a_request_has_time_for_a_slow_line_unless_the_environment_says_otherwise() {
        let timeout = |variables: &str| {
            configured(variables).unwrap().get_config_value(&Key::Client(ClientConfigKey::Timeout))
        };
        assert_eq!(timeout(KEYS).unwrap(), "15m");
        assert_eq!(timeout(&format!("{KEYS} AWS_TIMEOUT=1h")).unwrap(), "1h");
    }
}
