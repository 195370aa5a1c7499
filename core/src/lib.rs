//! The Foreshore core: the one authoritative copy of the data.
//!
//! ```text
//! request -> admission -> sequencer -> Raft log -> apply -> reply
//!                                                    `-> commit log -> edges
//! ```

mod admin;
mod calls;
mod deliveries;
mod members;
mod node;
mod options;
mod raft;
mod rocks;
mod sequencer;
mod sightings;
mod sweeper;

use std::net::SocketAddr;
use std::sync::Arc;

use foreshore_model::{Error, Result, Role};
use foreshore_serve::{Server, Service, keep_indexed};
use foreshore_wire::{Authority, Folder};
use tokio_util::task::AbortOnDropHandle;

use self::node::CoreNode;
pub use self::options::CoreOptions;

/// The name of the core's own identity, which its folder gives to whoever can read it.
const OWN_NAME: &str = "core";

/// A running core. It lives on the tokio runtime that started it.
pub struct Core {
    node: Arc<CoreNode>,
    server: Server,
    housekeeping: AbortOnDropHandle<()>,
    folder: Folder,
}

impl Core {
    /// Opens the data folder, or founds a cluster in it. Returns once requests are being served.
    pub async fn start(options: CoreOptions) -> Result<Self> {
        let folder = Folder::lock(&options.dir, Role::Core)?;
        let authority = Authority::open_or_create(folder.path())?;
        let profile = authority.profile_for(folder.path(), OWN_NAME, Role::Core)?;
        let listener = folder.listen(options.listen, &profile)?;
        let address = options.public_address(listener.address());
        let node = CoreNode::open(&options, authority, profile.member().clone(), address).await?;
        let server = Server::start(listener, Service::new(node.clone()), options.bytes_in_flight());
        let own = node.clone();
        let housekeeping = AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::join!(
                sweeper::keep_house(own.clone()),
                sightings::keep_watch(own.clone()),
                keep_indexed(own)
            );
        }));
        Ok(Self { node, server, housekeeping, folder })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// Resolves, with the cause, if the core cannot go on and must be shut down.
    pub async fn failed(&self) -> Error {
        tokio::select! {
            biased;
            cause = self.node.consensus.failed() => cause,
            () = self.node.inbox.stopped() => Error::internal("the sequencer has stopped"),
        }
    }

    /// Stops serving, and releases the folder.
    pub async fn shutdown(self) -> Result<()> {
        let Self { node, server, housekeeping, folder } = self;
        housekeeping.abort();
        housekeeping.await.ok();
        server.close().await;
        node.inbox.close().await;
        let outcome = node.consensus.shutdown().await;
        drop((server, node));
        drop(folder);
        outcome
    }
}
