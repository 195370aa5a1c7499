//! Real Foreshore processes on loopback, for the whole-system tests, the demo and the benchmarks.
//!
//! A failure to set the scene panics, with the node's log where there is one.

mod cli;
mod cluster;
mod interrupt;
mod process;
mod proxy;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use cli::{Cli, Output};
pub use cluster::{Cluster, grant, scopes};
pub use interrupt::unless_interrupted;
pub use process::Process;
pub use proxy::{Conditions, Proxy};

/// How long anything that must happen may take. It is generous, since it is only reached on failure.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The `foreshore` binary of the same build as this program.
pub fn binary() -> PathBuf {
    let program = std::env::current_exe().expect("this program has a path");
    let found = program
        .ancestors()
        .skip(1)
        .take(2)
        .map(|dir| dir.join("foreshore"))
        .find(|it| it.is_file());
    found.expect("the foreshore binary has not been built; use ./x")
}

/// A built plugin, such as `counter`.
pub fn plugin(name: &str) -> PathBuf {
    let beside_binary =
        || binary().ancestors().nth(2).expect("it is in a target folder").join("plugins");
    let folder = std::env::var_os("FORESHORE_PLUGINS").map_or_else(beside_binary, PathBuf::from);
    let path = folder.join(name).with_extension("wasm");
    assert!(path.is_file(), "{} has not been built; use ./x", path.display());
    path
}

/// Waits until `check` gives something, and panics if it never does.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = check().await {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
