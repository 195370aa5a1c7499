//! From what a user calls a place for backups to the store that it is.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Result};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, RetryConfig};
use reqwest::Url;

use crate::raft::failed;

const RETRY_TIME: Duration = Duration::from_mins(1);

pub enum Place {
    Folder(PathBuf),
    Bucket(Arc<dyn ObjectStore>),
}

impl Place {
    /// Touches neither the disk nor the network.
    pub fn parse(text: &str) -> Result<Self> {
        let unknown = || {
            Error::invalid("backups go to a folder, to file:///FOLDER, or to s3://BUCKET/PREFIX")
        };
        if text.is_empty() || text.starts_with("~/") {
            return Err(unknown().context("give the folder's full path"));
        }
        if !text.contains("://") && !text.starts_with("file:") && !text.starts_with("s3:") {
            return Ok(Self::Folder(text.into()));
        }
        // Left as they are, these would cut a name short.
        let url =
            Url::parse(&text.replace('#', "%23").replace('?', "%3F")).map_err(|_| unknown())?;
        match url.scheme() {
            "file" => url.to_file_path().map(Self::Folder).map_err(|()| unknown()),
            "s3" if url.username().is_empty() && url.password().is_none() => {
                bucket(url.host_str().ok_or_else(unknown)?, url.path()).map(Self::Bucket)
            }
            _ => Err(unknown()),
        }
    }

    pub fn make(&self) -> Result<()> {
        let Self::Folder(dir) = self else { return Ok(()) };
        DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(failed("create", dir))
    }

    pub fn open(self) -> Result<Arc<dyn ObjectStore>> {
        match self {
            Self::Bucket(store) => Ok(store),
            Self::Folder(dir) if dir.is_dir() => match LocalFileSystem::new_with_prefix(&dir) {
                Ok(store) => Ok(Arc::new(store.with_fsync(true))),
                Err(cause) => Err(Error::internal(cause.to_string())),
            },
            Self::Folder(dir) => {
                Err(Error::not_found(format!("there is no folder {}", dir.display())))
            }
        }
    }
}

fn bucket(name: &str, prefix: &str) -> Result<Arc<dyn ObjectStore>> {
    let builder = AmazonS3Builder::from_env();
    let setting = |key| builder.get_config_value(&key).filter(|value| !value.is_empty());
    // Without keys, the library would go asking the network for some.
    if setting(AmazonS3ConfigKey::AccessKeyId)
        .and(setting(AmazonS3ConfigKey::SecretAccessKey))
        .is_none()
    {
        return Err(Error::invalid(
            "for S3, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and AWS_REGION or AWS_ENDPOINT_URL",
        ));
    }
    let endpoint = setting(AmazonS3ConfigKey::S3Endpoint).or(setting(AmazonS3ConfigKey::Endpoint));
    if endpoint.as_ref().is_some_and(|it| !it.starts_with("http://") && !it.starts_with("https://"))
    {
        return Err(Error::invalid("AWS_ENDPOINT_URL must start with https:// or http://"));
    }
    install_tls();
    let store = builder
        .with_bucket_name(name)
        .with_allow_http(endpoint.is_some_and(|it| it.starts_with("http://")))
        .with_retry(RetryConfig { max_retries: 6, retry_timeout: RETRY_TIME, ..Default::default() })
        .build()
        .map_err(|cause| Error::invalid(format!("the S3 settings are wrong: {cause}")))?;
    let prefix = object_store::path::Path::from_url_path(prefix)
        .map_err(|cause| Error::invalid(cause.to_string()))?;
    Ok(Arc::new(PrefixStore::new(store, prefix)))
}

/// Has HTTP clients use the TLS that QUIC does.
pub(crate) fn install_tls() {
    // It fails only if the process has one already.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, as docs/security.md says")]
    rustls::crypto::ring::default_provider().install_default().ok();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_named_by_a_path_or_a_url() {
        for (text, path) in [
            ("a b/c%20", "a b/c%20"),
            ("file:///a%20b/c", "/a b/c"),
            ("file:///a b/#1?", "/a b/#1?"),
            ("file://localhost/a", "/a"),
            ("file:/a", "/a"),
        ] {
            assert!(matches!(Place::parse(text), Ok(Place::Folder(dir)) if dir == *path), "{text}");
        }
    }

    #[test]
    fn any_other_url_is_refused_and_not_repeated() {
        for text in [
            "",
            "ftp://host/a",
            "file://host/a",
            "s3://",
            "s3:/bucket/a",
            "~/backups",
            "s3://id:SECRET@bucket/a",
        ] {
            let error = Place::parse(text).err().unwrap().to_string();
            assert!(error.contains("s3://BUCKET") && !error.contains("SECRET"), "{text}");
        }
    }
}
