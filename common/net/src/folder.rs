//! Opening a node's folder for the member that it holds, and listening on its behalf.

use std::path::Path;

use foreshore_model::{Result, Role};
use foreshore_storage::Folder;
use foreshore_storage::folder::{belongs_to_node, check_role, in_use};

use crate::trust::Profile;

/// Takes `dir` for a node of `kind`, creating it if need be. A folder of another kind of member, or
/// of a later format, is refused untouched.
pub fn lock_folder(dir: impl AsRef<Path>, kind: Role) -> Result<Folder> {
    try_lock_folder(dir.as_ref(), kind)?.ok_or_else(|| in_use(dir.as_ref()))
}

/// As [`lock_folder`]. None if a node has it.
pub fn try_lock_folder(dir: &Path, kind: Role) -> Result<Option<Folder>> {
    // A client's folder has a profile, and no label. A browser has none, and need not link their reader.
    if cfg!(not(target_arch = "wasm32")) && !belongs_to_node(dir) && Profile::exists(dir) {
        check_role(dir, Profile::load(dir)?.member().role, kind)?;
    }
    Folder::try_lock(dir, kind)
}

/// Binds the node's socket and announces it in the folder. For port 0 it tries the port that it had
/// last, so that the members who know that one still find it after a restart.
#[cfg(not(target_arch = "wasm32"))]
pub fn listen(
    folder: &Folder,
    address: std::net::SocketAddr,
    profile: &Profile,
) -> Result<crate::Listener> {
    use crate::Listener;

    let last = folder.last_port().filter(|_| address.port() == 0);
    let listener = match last.map(|port| Listener::bind((address.ip(), port).into(), profile)) {
        Some(Ok(listener)) => listener,
        Some(Err(cause)) => {
            tracing::warn!(
                "listening on another port than before, which members must be told: {cause}"
            );
            Listener::bind(address, profile)?
        }
        None => Listener::bind(address, profile)?,
    };
    folder.save_port(listener.address().port())?;
    folder.announce(listener.address()).map(|()| listener)
}
