//! Ending a program on a signal without leaving its processes and folders behind.

use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};

/// Runs `program`. Ctrl-C, SIGTERM or a hang-up drops it at its next pause, with all that it owns.
pub async fn unless_interrupted(program: impl Future<Output = ExitCode>) -> ExitCode {
    let [mut interrupt, mut terminate, mut hang_up] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()]
            .map(|kind| signal(kind).expect("signals can be caught"));
    tokio::select! {
        biased;
        _ = interrupt.recv() => ExitCode::from(130),
        _ = terminate.recv() => ExitCode::from(143),
        _ = hang_up.recv() => ExitCode::from(129),
        code = program => code,
    }
}
