//! Parsing a backup location, which is a path or a URL, into an object store.

use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::PathBuf;
use std::sync::Arc;

use foreshore_model::{Error, Result};
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use reqwest::Url;

use super::bucket;
use super::folder::BackupFolder;
use crate::files::failed;

pub enum Location {
    Folder(PathBuf),
    Bucket(Arc<dyn ObjectStore>),
}

impl Location {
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
                bucket::open(url.host_str().ok_or_else(unknown)?, url.path()).map(Self::Bucket)
            }
            _ => Err(unknown()),
        }
    }

    /// None for a bucket.
    pub fn folder(&self) -> Result<Option<BackupFolder>> {
        let Self::Folder(dir) = self else { return Ok(None) };
        BackupFolder::new(dir).map(Some)
    }

    pub fn open(self) -> Result<Arc<dyn ObjectStore>> {
        let dir = match self {
            Self::Bucket(store) => return Ok(store),
            Self::Folder(dir) => dir,
        };
        match std::fs::read_dir(&dir) {
            Ok(_) => match LocalFileSystem::new_with_prefix(&dir) {
                Ok(store) => Ok(Arc::new(store.with_fsync(true))),
                Err(cause) => Err(Error::internal(cause.to_string())),
            },
            Err(cause) if matches!(cause.kind(), NotFound | NotADirectory) => {
                Err(Error::not_found(format!("there is no folder {}", dir.display())))
            }
            Err(cause) => Err(failed("open", &dir)(cause)),
        }
    }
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
            assert!(
                matches!(Location::parse(text), Ok(Location::Folder(dir)) if dir == *path),
                "{text}"
            );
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
            let error = Location::parse(text).err().unwrap().to_string();
            assert!(error.contains("s3://BUCKET") && !error.contains("SECRET"), "{text}");
        }
    }
}
