//! The folder of a user's edge, which belongs to that user until it is wiped.
//!
//! ```text
//! signed-in/user.json   the cluster and the user. It holds no token.
//! signed-in/local/      a key with which the folder's other processes reach the edge
//! signed-in/...         all else that the edge stores
//! signed-out/           what is left of an interrupted wipe
//! ```
//!
//! One rename gives the folder its user, and one takes away the user and the data together. So a
//! crash leaves all of the edge or none of it, and a wipe removes no file of the application's.

use std::path::{Path, PathBuf};
use std::time::Duration;

use foreshore_model::user::SignedIn;
use foreshore_model::{Error, Result, Role};
use foreshore_storage::fs::{self, File};
use foreshore_storage::{Folder, files, folder};
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};

use super::token::UserId;
use super::{SignIn, User};
use crate::trust::{Authority, Profile};

const RECORD: &str = "user.json";
const LOCAL: &str = "local";
const SIGNED_OUT: &str = "signed-out";
const FORMAT: u32 = 1;
/// Nobody could renew the local certificate.
const LOCAL_CERTIFICATE_LIFE: Duration = Duration::from_hours(300 * 365 * 24);

/// Whose a folder is.
#[derive(Debug, Serialize, Deserialize)]
pub struct UserFolder {
    format: u32,
    /// The fingerprint of the cluster's authority, in hex.
    cluster: String,
    user: UserId,
    /// As a node last saw the user.
    pub signed_in: SignedIn,
}

impl UserFolder {
    /// Where the edge in `dir` keeps its files.
    pub fn data(dir: &Path) -> PathBuf {
        dir.join(folder::SIGNED_IN)
    }

    /// None if `dir` is no user's.
    pub fn load(dir: &Path) -> Result<Option<Self>> {
        if !folder::belongs_to_user(dir) {
            return Ok(None);
        }
        let path = Self::data(dir).join(RECORD);
        let record = files::read_json(&path, FORMAT)?;
        let missing = || files::damaged(&path, "it is missing; restore it, or wipe the edge");
        record.map(Some).ok_or_else(missing)
    }

    /// Gives a folder that is nobody's to `user`, whom a node has welcomed.
    pub fn create(folder: &Folder, user: &User) -> Result<Self> {
        let record = Self::of(user)?;
        Self::finish_wipe(folder)?;
        let draft = folder.path().join(SIGNED_OUT);
        files::create_folder(&draft)?;
        files::write_json(&draft.join(RECORD), &record)?;
        rename(folder, SIGNED_OUT, folder::SIGNED_IN).map(|()| record)
    }

    /// Saves the newest grant and claims of `user`, whom `dir` has admitted.
    pub fn update(dir: &Path, user: &User) -> Result<()> {
        files::write_json(&Self::data(dir).join(RECORD), &Self::of(user)?)
    }

    fn of(user: &User) -> Result<Self> {
        let id = user.0.state.lock().id.clone();
        let known = id.zip(user.0.signed_in.borrow().clone());
        let (id, signed_in) = known.ok_or_else(|| Error::internal("the user has not signed in"))?;
        Ok(Self { format: FORMAT, cluster: user.url().authority(), user: id, signed_in })
    }

    /// Fails unless the folder, which is `dir`, is `user`'s. It needs no node, and takes a token that
    /// has expired.
    pub fn admit<'a>(&'a self, dir: &'a Path, user: &'a User) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let dir = dir.display();
            if self.cluster != user.url().authority() {
                return Err(Error::invalid(format!(
                    "{dir} holds an edge of another cluster; use a new folder, or wipe this one"
                )));
            }
            let id = user.id().await.map_err(|error| {
                error.context(format_args!(
                    "{dir} opens only for its user, so give a token, even one that has expired, or \
                     name the user"
                ))
            })?;
            if id != self.user {
                return Err(Error::denied(format!(
                    "{dir} belongs to another user than {id}; give each user a folder, or wipe \
                     this one"
                )));
            }
            user.0.signed_in.send_replace(Some(self.signed_in.clone()));
            Ok(())
        })
    }

    /// `sign_in`, for this folder's user only.
    pub fn restrict(&self, sign_in: SignIn) -> SignIn {
        SignIn { user: Some(self.user.clone()), ..sign_in }
    }

    /// Removes the user and all of the edge's files. The edge must have closed them.
    pub fn wipe(folder: &Folder) -> Result<()> {
        Self::finish_wipe(folder)?;
        if folder::belongs_to_user(folder.path()) {
            rename(folder, folder::SIGNED_IN, SIGNED_OUT)?;
        }
        Self::finish_wipe(folder)
    }

    /// Removes what an interrupted wipe has left.
    pub fn finish_wipe(folder: &Folder) -> Result<()> {
        let remains = folder.path().join(SIGNED_OUT);
        if !files::may_exist(&remains) {
            return Ok(());
        }
        let removed = fs::remove_dir_all(&remains).and_then(|()| sync(folder));
        removed.map_err(|error| files::failed("remove", &remains, &error))
    }

    /// The identity with which the edge in `dir` listens. It is from an authority of the folder's
    /// own, so only those who can read the folder trust the edge, or are trusted by it.
    pub fn local_profile(dir: &Path) -> Result<Profile> {
        let local = Self::local(dir);
        let mut authority = Authority::open_or_create(&local)?;
        authority.certificate_life = LOCAL_CERTIFICATE_LIFE;
        authority.profile_for(&local, LOCAL, Role::Edge)
    }

    /// Where [`Self::local_profile`] is kept.
    pub(crate) fn local(dir: &Path) -> PathBuf {
        Self::data(dir).join(LOCAL)
    }
}

fn rename(folder: &Folder, from: &str, to: &str) -> Result<()> {
    let from = folder.path().join(from);
    let renamed = fs::rename(&from, folder.path().join(to)).and_then(|()| sync(folder));
    renamed.map_err(|error| files::failed("rename", &from, &error))
}

fn sync(folder: &Folder) -> std::io::Result<()> {
    File::open(folder.path())?.sync_all()
}
