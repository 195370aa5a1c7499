//! Real Foreshore processes on loopback, for the whole-system tests, the demo and the benchmarks.
//!
//! A failure to set the scene panics, with the node's log where there is one.

mod cli;
mod cluster;
mod cores;
mod interrupt;
mod issuer;
mod process;
mod proxy;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use cli::{Cli, Output};
pub use cluster::{Cluster, grant, scopes};
pub use cores::Cores;
pub use interrupt::unless_interrupted;
pub use issuer::{AUDIENCE, Algorithm, TestIssuer};
pub use process::Process;
pub use proxy::{Conditions, Lane, Proxy};

/// How long anything that must happen may take. It is generous, since it is only reached on failure.
pub const WAIT_LIMIT: Duration = Duration::from_secs(60);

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

/// Says why a test cannot run here. Under CI it fails, so that a green run has skipped nothing.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "under CI no test may be skipped, but {reason}");
    // Past the test harness, which would hide it.
    writeln!(std::io::stderr(), "skipped: {reason}").ok();
}

/// A public file that is not in the repository: in `FORESHORE_DATA`, or else in `../shared/data`.
pub fn real_file(name: &str) -> Option<String> {
    let beside_checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data");
    let named = std::env::var_os("FORESHORE_DATA").map(PathBuf::from);
    let path = named.as_ref().unwrap_or(&beside_checkout).join(name);
    if !path.is_file() {
        assert!(named.is_none(), "FORESHORE_DATA is set, and there is no {}", path.display());
        skip(&format!("there is no {}", path.display()));
        return None;
    }
    Some(path.to_str().unwrap().into())
}

/// Waits until `check` gives something, and panics if it never does.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = check().await {
            return found;
        }
        assert!(started.elapsed() < WAIT_LIMIT, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
