//! Running the writer in a browser, on the thread that also takes its requests.
//!
//! A thread's queue fills while it syncs. Here nothing is queued meanwhile: requests and the feed wait
//! in the browser, as events. So the writer lets those in before each step, and they share its sync.

use std::time::Duration;

use foreshore_model::Result;
use foreshore_runtime::time::timeout;
use foreshore_runtime::{Handle, until_idle};
pub(super) use tokio::sync::mpsc::{
    UnboundedReceiver as Receiver, UnboundedSender as Sender, unbounded_channel as channel,
};

use super::WriterLoop;

pub(super) fn start(mut writer_loop: WriterLoop, held: impl Send + 'static) -> Result<()> {
    Handle::root().spawn(async move {
        let outcome = run(&mut writer_loop).await;
        writer_loop.close(held, outcome);
    });
    Ok(())
}

async fn run(writer_loop: &mut WriterLoop) -> Result<()> {
    loop {
        let wait = writer_loop.writer.replica.next_timeout().unwrap_or(Duration::MAX);
        let first = match wait {
            // A timer would take milliseconds.
            Duration::ZERO => None,
            _ => match timeout(wait, writer_loop.queue.recv()).await {
                Ok(None) => return Ok(()),
                received => received.ok().flatten(),
            },
        };
        until_idle().await;
        if !writer_loop.step_from(first)? {
            return Ok(());
        }
    }
}
