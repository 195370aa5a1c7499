//! How far the outbox has got on one connection, and the wait of a copy for it.

use foreshore_model::{Error, Result};
use foreshore_server::stopping;
use tokio::sync::watch;

use crate::writer::WriterHandle;

/// How far the outbox has got in the present session.
#[derive(Clone, Debug, Default)]
pub struct Uplink {
    /// The last entry that the core has decided.
    pub decided: u64,
    /// Why the last attempt to reach the core failed, if it did.
    pub failure: Option<Error>,
}

/// Waits until the core has decided each patch that a copy may include, since the edge would show it
/// twice. Those that are queued meanwhile are later than the copy. `held_up` is told of each failure
/// to reach the core, and may end the wait.
pub async fn wait_for_patches(
    writer: &WriterHandle,
    mut uplink: watch::Receiver<Uplink>,
    held_up: impl Fn(Error) -> Result<()>,
) -> Result<()> {
    let newest = writer.views.borrow().pending.position().pending;
    loop {
        let Uplink { decided, failure } = uplink.borrow_and_update().clone();
        if newest <= decided
            || writer.patch_before_copy(newest).await?.is_none_or(|entry| entry <= decided)
        {
            return Ok(());
        }
        if let Some(cause) = failure {
            held_up(cause.context("the copy waits for the core to decide a queued patch"))?;
        }
        uplink.changed().await.map_err(|_| stopping())?;
    }
}
