//! Waiting for the log to reach the disk, which lets a core that is alone commit while it syncs.
//!
//! A leader with no other core tells Raft that its proposals are stored as soon as they are queued.
//! Raft then commits them during the sync, where it would otherwise start after it. Nobody can act on
//! that commit too early, because it has only two ways out, and both wait for the disk:
//!
//! - The state machine applies an entry only once it is [`Synced`].
//! - A call to another core needs a [`PeerPermit`], which waits for all that was reported early.
//!   While any permit exists, nothing more is.

use std::sync::Arc;

use foreshore_model::{Error, Result};
use tokio::sync::watch;

/// Follows the index after the last entry on disk.
#[derive(Clone)]
pub struct Synced(pub(super) watch::Receiver<Result<u64>>);

impl Synced {
    /// Returns once the entries before index `end` are on disk.
    pub async fn wait(&mut self, end: u64) -> Result<()> {
        match self.0.wait_for(|synced| !synced.as_ref().is_ok_and(|synced| *synced < end)).await {
            Ok(synced) => synced.clone().map(drop),
            Err(_) => Err(Error::internal("the Raft log has closed")),
        }
    }
}

/// Which entries Raft was told of before they were synced, and whether more may be.
#[derive(Default)]
pub(super) struct EarlyReports {
    /// The index after the last such entry.
    end: u64,
    /// Each permit has a clone.
    permits: Arc<()>,
}

impl EarlyReports {
    /// Whether this leader's own proposals, which end before index `end`, may be reported now.
    pub fn allow(&mut self, end: u64) -> bool {
        let is_alone = Arc::strong_count(&self.permits) == 1;
        if is_alone {
            self.end = end;
        }
        is_alone
    }

    pub fn permit(&self, synced: Synced) -> PeerPermit {
        PeerPermit { synced, end: self.end, _permit: self.permits.clone() }
    }
}

/// Held for as long as Raft may call another core.
pub struct PeerPermit {
    synced: Synced,
    end: u64,
    _permit: Arc<()>,
}

impl PeerPermit {
    /// Returns once all that Raft believes to be on this core's disk is there.
    pub async fn wait(&self) -> Result<()> {
        self.synced.clone().wait(self.end).await
    }
}
