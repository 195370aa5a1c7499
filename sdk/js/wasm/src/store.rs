//! An edge's folder in the origin-private file system, from mounting it to removing it.
//!
//! A store has a random id, which goes when it is wiped or cleared. A tab that has used one store
//! refuses any other, since it would silently lack that tab's queued writes.

use std::path::{Path, PathBuf};

use foreshore::{Db, EdgeOptions, Error, Result};
use foreshore_storage::browser::{self, Mount};
use foreshore_storage::{files, folder};

const ID: &str = "store-id";

pub struct Store {
    dir: PathBuf,
    mount: Mount,
}

impl Store {
    async fn mount(dir: &Path) -> Result<Self> {
        Ok(Self { dir: dir.to_owned(), mount: browser::mount(dir).await? })
    }

    /// Starts the edge in it, and gives its id too.
    pub async fn open(options: EdgeOptions, expected: Option<&str>) -> Result<(Self, Db, String)> {
        let store = Self::mount(&options.dir).await?;
        match store.start(options, expected).await {
            Ok((db, id)) => Ok((store, db, id)),
            Err(error) => {
                store.close().await.ok();
                Err(error)
            }
        }
    }

    async fn start(&self, options: EdgeOptions, expected: Option<&str>) -> Result<(Db, String)> {
        let path = self.dir.join(folder::SIGNED_IN).join(ID);
        let found = files::read_if_there(&path)?;
        let found = found.map(|id| String::from_utf8_lossy(&id).into_owned());
        if expected.is_some() && expected != found.as_deref() {
            return Err(Error::denied(
                "the edge's store is gone, since its user has signed out or the browser has \
                 cleared this site's storage; open it again for a new copy",
            ));
        }
        let db = Db::open(options).await?;
        if let Some(id) = found {
            return Ok((db, id));
        }
        let id = format!("{:016x}", rand::random::<u64>());
        if let Err(error) = files::write_atomically(&path, &id) {
            db.close().await;
            return Err(error);
        }
        Ok((db, id))
    }

    /// Resolves if it takes no more changes.
    pub fn failed(&self) -> impl Future<Output = Error> + use<> {
        self.mount.failed()
    }

    /// A store that is nobody's is removed, with whatever a wipe left in its free space.
    pub async fn close(self) -> Result<()> {
        let is_used = folder::belongs_to_user(&self.dir);
        self.mount.close().await;
        if is_used { Ok(()) } else { browser::remove(&self.dir).await }
    }
}

pub async fn wipe(dir: &Path, force: bool) -> Result<()> {
    if force {
        return browser::remove(dir).await;
    }
    let store = Store::mount(dir).await?;
    let wiped = if folder::belongs_to_user(dir) { Db::wipe(dir, false).await } else { Ok(()) };
    wiped.and(store.close().await)
}
