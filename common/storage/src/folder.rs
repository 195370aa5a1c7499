//! A node's data folder: one process at a time, and a way for local clients to find it.
//!
//! Two files are locked. `lock` keeps other nodes out, and only nodes touch it. `address` says
//! where the node listens, and is believed only while it is locked. Each start locks a new one
//! before moving it into place, so a client that tests that lock is never in a node's way.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use foreshore_model::{Error, Result, Role};
use serde::{Deserialize, Serialize};

use crate::files::{self, FileLock};
use crate::fs::{self, File, TryLockError};

const LABEL: &str = "folder.json";
const LOCK: &str = "lock";
const ADDRESS: &str = "address";
const PORT: &str = "port";
/// The folder in which a user's edge keeps all that it stores.
pub const SIGNED_IN: &str = "signed-in";

/// The version of everything in a data folder.
const FORMAT: u32 = 2;

#[derive(PartialEq, Serialize, Deserialize)]
struct Label {
    format: u32,
    kind: Role,
}

/// A data folder that this process holds, until it is dropped.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    address: FileLock,
    _lock: FileLock,
}

impl Folder {
    /// Takes `dir` for a node of `kind`, creating it if need be. None if a node has it. A folder of
    /// another kind or a later format is refused untouched.
    pub fn try_lock(dir: &Path, kind: Role) -> Result<Option<Self>> {
        check_kind(dir, kind)?;
        files::create_folder(dir)?;
        let Some(lock) = FileLock::take(&dir.join(LOCK))? else { return Ok(None) };
        // Another node may have come and gone since the first look.
        check_kind(dir, kind)?;

        let path = dir.join(ADDRESS);
        let draft = path.with_added_extension("tmp");
        let Some(address) = FileLock::take(&draft)? else { return Ok(None) };
        fs::rename(&draft, &path).map_err(|error| files::failed("write", &path, &error))?;
        // Before anything of this format is written, so that an earlier release refuses the folder.
        let label = Label { format: FORMAT, kind };
        if files::read_json(&dir.join(LABEL), FORMAT)?.as_ref() != Some(&label) {
            files::write_json(&dir.join(LABEL), &label)?;
        }
        Ok(Some(Self { path: dir.into(), address, _lock: lock }))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The port that the node listened on when it last ran.
    pub fn last_port(&self) -> Option<u16> {
        fs::read_to_string(self.path.join(PORT)).ok()?.parse().ok()
    }

    pub fn save_port(&self, port: u16) -> Result<()> {
        if self.last_port() == Some(port) {
            return Ok(());
        }
        files::write_atomically(self.path.join(PORT), port.to_string())
    }

    /// Records where clients on this machine can reach the node.
    pub fn announce(&self, mut address: SocketAddr) -> Result<()> {
        if address.ip().is_unspecified() {
            address.set_ip(loopback_like(address.ip()));
        }
        (&self.address.0)
            .write_all(format!("{address}\n").as_bytes())
            .map_err(|error| files::failed("write", &self.path.join(ADDRESS), &error))
    }
}

fn check_kind(dir: &Path, kind: Role) -> Result<()> {
    let label = files::read_json::<Label>(&dir.join(LABEL), FORMAT)?;
    label.map_or(Ok(()), |label| check_role(dir, label.kind, kind))
}

/// The error for a folder that a running node has locked.
pub fn in_use(dir: &Path) -> Error {
    Error::internal(format!(
        "the folder {} is in use by a running node; stop it, or choose another folder",
        dir.display()
    ))
}

/// Refuses a node of `kind` the folder of a member whose role was `found`.
pub fn check_role(dir: &Path, found: Role, kind: Role) -> Result<()> {
    if found == kind {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the folder {} belongs to a member whose role is {found}, not {kind}; choose another folder",
        dir.display()
    )))
}

pub fn loopback_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

pub fn belongs_to_node(dir: &Path) -> bool {
    files::may_exist(&dir.join(LABEL))
}

pub fn belongs_to_user(dir: &Path) -> bool {
    files::may_exist(&dir.join(SIGNED_IN))
}

/// Where the node that holds `dir` listens; None if it does not yet.
pub fn announced(dir: &Path) -> Result<Option<SocketAddr>> {
    let path = dir.join(ADDRESS);
    let unreadable = |error| files::failed("read", &path, &error);
    let stopped =
        || Error::unavailable(format!("no node is running in {}; start it first", dir.display()));
    let file = match File::open(&path) {
        Ok(file) => file,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(stopped()),
        Err(error) => return Err(unreadable(error)),
    };
    match file.try_lock_shared() {
        Ok(()) => Err(stopped()),
        Err(TryLockError::Error(error)) => Err(unreadable(error)),
        Err(TryLockError::WouldBlock) => {
            let lines = io::read_to_string(file).map_err(unreadable)?;
            let whole = lines.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
            Ok(whole.rev().find_map(|line| line.parse().ok()))
        }
    }
}
