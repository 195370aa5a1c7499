//! Running the writer on a thread of its own.

use std::sync::mpsc::RecvTimeoutError;
pub(super) use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use foreshore_model::{Error, Result};

use super::WriterLoop;

pub(super) fn start(mut writer_loop: WriterLoop, held: impl Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name("foreshore-writer".into()).spawn(move || {
        let outcome = run(&mut writer_loop);
        writer_loop.close(held, outcome);
    });
    thread
        .map(drop)
        .map_err(|cause| Error::internal(format!("cannot start the edge's writer: {cause}")))
}

fn run(writer_loop: &mut WriterLoop) -> Result<()> {
    loop {
        let timeout = writer_loop.writer.replica.next_timeout();
        let first = match writer_loop.queue.recv_timeout(timeout.unwrap_or(Duration::MAX)) {
            Ok(task) => Some(task),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        };
        if !writer_loop.step_from(first)? {
            return Ok(());
        }
    }
}
