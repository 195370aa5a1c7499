//! The systems that Foreshore is measured against, a file each. One that is not installed is left out.

pub mod echo;
mod etcd;
pub mod fan_out;
mod go_client;
mod libraries;
mod lmdb;
mod memcached;
mod postgres;
mod quic;
mod valkey;

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};

pub use self::etcd::Etcd;
pub use self::libraries::{Redb, Sqlite};
pub use self::lmdb::Lmdb;
pub use self::memcached::Memcached;
pub use self::postgres::{Postgres, Replication};
pub use self::valkey::Valkey;

pub fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../peers").join(name)
}

/// Says so if it is not.
pub fn is_installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_found = std::env::split_paths(&path).any(|folder| folder.join(program).is_file());
    if !is_found {
        println!("  {program} is not on the PATH, so what needs it is left out");
    }
    is_found
}

pub fn free_port() -> u16 {
    let [port] = free_ports();
    port
}

fn free_ports<const N: usize>() -> [u16; N] {
    let held = [(); N].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port"));
    held.map(|listener| listener.local_addr().expect("it is bound").port())
}
