//! A node's data folder: one process at a time, and a way for local clients to find it.
//!
//! Two files are locked. `lock` keeps other nodes out, and only nodes touch it. `address` says
//! where the node listens, and is believed only while it is locked. Each start locks a new one
//! before moving it into place, so a client that tests that lock is never in a node's way.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use foreshore_model::{Error, Result, Role};
use serde::{Deserialize, Serialize};

use crate::files::{self, FileLock};
use crate::{Listener, Profile};

const LABEL: &str = "folder.json";
const LOCK: &str = "lock";
const ADDRESS: &str = "address";
const PORT: &str = "port";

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
    /// Takes `dir` for a node of `kind`, creating it if need be. A folder of another kind or a
    /// later format is refused untouched.
    pub fn lock(dir: impl AsRef<Path>, kind: Role) -> Result<Self> {
        let dir = dir.as_ref();
        Self::try_lock(dir, kind)?.ok_or_else(|| {
            Error::internal(format!(
                "the folder {} is in use by a running node; stop it, or choose another folder",
                dir.display()
            ))
        })
    }

    /// As [`Folder::lock`]. None if a node has it.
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

    /// Binds the node's socket and announces it. For port 0 it tries the port that it had last, so
    /// that the members who know that one still find it after a restart.
    pub fn listen(&self, address: SocketAddr, profile: &Profile) -> Result<Listener> {
        let path = self.path.join(PORT);
        let last = fs::read_to_string(&path).ok().and_then(|port| port.parse().ok());
        let again =
            last.filter(|_| address.port() == 0).map(|port| SocketAddr::new(address.ip(), port));
        let listener = match again.map(|again| Listener::bind(again, profile)) {
            Some(Ok(listener)) => listener,
            _ => Listener::bind(address, profile)?,
        };
        if last != Some(listener.address().port()) {
            files::write_atomically(&path, listener.address().port().to_string())?;
        }
        self.announce(listener.address()).map(|()| listener)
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
    let found = match files::read_json::<Label>(&dir.join(LABEL), FORMAT)? {
        Some(label) => label.kind,
        None if Profile::exists(dir) => Profile::load(dir)?.member().role,
        None => kind,
    };
    if found == kind {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the folder {} belongs to a member whose role is {found}, not {kind}; choose another folder",
        dir.display()
    )))
}

pub(crate) fn loopback_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

pub(crate) fn belongs_to_node(dir: &Path) -> bool {
    files::may_exist(&dir.join(LABEL))
}

/// Where the node that holds `dir` listens; None if it does not yet.
pub(crate) fn announced(dir: &Path) -> Result<Option<SocketAddr>> {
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
