//! How a node's process ends: by a signal, by a failure, or by starting itself again.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::Duration;

use foreshore::units::format_size;
use foreshore::{Error, Result};
use foreshore_storage::free_bytes;
use futures::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

const FREE_BYTES_TO_RESTART: u64 = 16 << 20;
const DISK_POLL: Duration = Duration::from_secs(1);

/// The signals that ask a node, or a command that has to clean up, to stop.
pub struct Stop(Vec<Signal>);

impl Stop {
    /// SIGTERM, SIGINT and `others`.
    pub fn on(others: &[SignalKind]) -> Result<Self> {
        let kinds = [&[SignalKind::terminate(), SignalKind::interrupt()], others].concat();
        (kinds.into_iter().map(signal).collect::<io::Result<_>>().map(Self))
            .map_err(|cause| Error::internal(format!("cannot listen for signals: {cause}")))
    }

    /// The output of `work`, or `None` if a signal comes first.
    pub async fn unless_signalled<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let asked = select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv())));
        tokio::select! {
            output = work => Some(output),
            _ = asked => None,
        }
    }

    /// Waits for `shutdown`, which another signal cuts short, and returns the first thing to fail.
    pub async fn finish(
        &mut self,
        failure: Option<Error>,
        shutdown: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        tracing::info!("stopping");
        let cut_short = || Err(Error::internal("stopped at once; the next start will recover"));
        let stopped = self.unless_signalled(shutdown).await.unwrap_or_else(cut_short);
        failure.map_or(stopped, Err)
    }
}

/// If a full disk has stopped the node, waits for room and runs the same command again.
///
/// After a failed write, no store can be sure of what it has in memory. A new process trusts only
/// the disk, and recovers as it would from a crash.
pub async fn restart_after_full_disk(
    outcome: Result<()>,
    dir: &Path,
    mut stop: Stop,
) -> Result<()> {
    let Err(error) = outcome else { return Ok(()) };
    // RocksDB and redb report the OS error only as text.
    if !["No space left on device", "quota exceeded"].iter().any(|it| error.message().contains(it))
    {
        return Err(error);
    }
    tracing::error!("{error}; starting again once {} are free", format_size(FREE_BYTES_TO_RESTART));
    let room = async {
        tokio::time::sleep(DISK_POLL).await;
        while free_bytes(dir).is_some_and(|free| free < FREE_BYTES_TO_RESTART) {
            tokio::time::sleep(DISK_POLL).await;
        }
    };
    if stop.unless_signalled(room).await.is_none() {
        return Err(error);
    }
    let cause = match std::env::current_exe() {
        Ok(program) => std::process::Command::new(program).args(std::env::args_os().skip(1)).exec(),
        Err(cause) => cause,
    };
    Err(Error::internal(format!("{error}; and it cannot start again: {cause}")))
}
