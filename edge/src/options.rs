//! An edge's options, and how its memory budget is divided.

use std::any::Any;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{FilteredScope, FilteredScopes, Result, Rows, Scope, Scopes};
use foreshore_net::{Listener, Profile, SignIn};
use foreshore_server::Server;
use foreshore_storage::Folder;

/// A browser's defaults are smaller. WebAssembly never gives memory back, phones end a tab that takes
/// much, and the log there serves no other edge.
const IS_BROWSER: bool = cfg!(target_arch = "wasm32");

/// How an edge runs. Any of it can change at a restart.
#[derive(Clone)]
#[non_exhaustive]
#[must_use]
pub struct EdgeOptions {
    /// The edge's folder, made if it is missing.
    pub dir: PathBuf,
    /// Needed at the first start. One that the folder has redeemed already is ignored.
    pub ticket: Option<String>,
    /// For a user's edge, in place of a ticket. It is needed at every start.
    pub sign_in: Option<SignIn>,
    /// Another process ran the edge until now. If its user has signed out, it is not made anew.
    #[doc(hidden)]
    pub is_takeover: bool,
    /// The scopes to keep. If there are none, and nothing in `follow_where`, all that the grant allows.
    pub follow: Option<Scopes>,
    /// Further items to keep, by their values.
    pub follow_where: FilteredScopes,
    /// Cores or relays in order of preference, each as `HOST:PORT` or a `ws://` or `wss://` URL. The
    /// core's own addresses, if empty.
    pub upstreams: Vec<String>,
    /// Where to serve clients and further edges, if anywhere: `Some(address.into())`.
    pub listen: Option<ListenAddress>,
    /// The WebSocket URLs of its HTTP port, which only the command gives an edge.
    #[doc(hidden)]
    pub urls: Vec<String>,
    /// Members to be ready to serve offline before they first connect, or `*` for all. An edge that
    /// listens is ready for its clients in any case, but not for other edges.
    pub serve: Vec<String>,
    /// Has it learn of a client only when that client first connects, which needs the core.
    pub clients_on_demand: bool,
    /// How much of the commit log to keep, for watchers and further edges.
    pub log_bytes: u64,
    /// How long commits stay in that log.
    pub log_age: Duration,
    /// What the caches, the overlay, requests in flight and connections may take together.
    pub memory_budget: u64,
    /// The bound on queued and rejected writes together.
    pub outbox_bytes: u64,
    /// Is called on the edge's threads after it has copied or caught up, for an allocator that keeps
    /// freed memory for each thread.
    #[doc(hidden)]
    pub release_memory: Option<fn()>,
}

impl EdgeOptions {
    /// The defaults, for an edge in `dir`.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            ticket: None,
            sign_in: None,
            is_takeover: false,
            follow: None,
            follow_where: FilteredScopes::default(),
            upstreams: Vec::new(),
            listen: None,
            urls: Vec::new(),
            serve: Vec::new(),
            clients_on_demand: false,
            log_bytes: if IS_BROWSER { 8 << 20 } else { 128 << 20 },
            log_age: Duration::from_hours(7 * 24),
            memory_budget: if IS_BROWSER { 128 << 20 } else { 512 << 20 },
            outbox_bytes: if IS_BROWSER { 32 << 20 } else { 128 << 20 },
            release_memory: None,
        }
    }

    /// Sets the ticket to join with.
    pub fn ticket(self, ticket: impl Into<String>) -> Self {
        Self { ticket: Some(ticket.into()), ..self }
    }

    /// Makes it a user's edge. Its folder then opens only for that user, until it is wiped.
    pub fn sign_in(self, sign_in: SignIn) -> Self {
        Self { sign_in: Some(sign_in), ..self }
    }

    /// Has it keep only these scopes.
    pub fn follow(self, scopes: Scopes) -> Self {
        Self { follow: Some(scopes), ..self }
    }

    /// Has it keep the items of `scope` that match `filter`, which is a [`Filter`](foreshore_model::Filter)
    /// or its text. It then keeps nothing else, except by [`Self::follow`] or another call of this.
    pub fn follow_where(self, scope: Scope, filter: impl Into<String>) -> Self {
        let added = [FilteredScope::new(scope, filter)];
        Self { follow_where: self.follow_where.iter().cloned().chain(added).collect(), ..self }
    }

    pub(crate) fn subscription(&self) -> Rows {
        let whole = match &self.follow {
            None if self.follow_where.is_empty() => Scopes::all(),
            follow => follow.clone().unwrap_or_default(),
        };
        Rows { whole, filtered: self.follow_where.clone() }
    }

    pub(crate) fn memory(&self) -> Memory {
        let sixteenth = usize::try_from(self.memory_budget).unwrap_or(usize::MAX) / 16;
        Memory { rows: 6 * sixteenth, pages: 2 * sixteenth, overlay: sixteenth }
    }

    #[cfg(not(target_arch = "wasm32"))]
    pub(crate) fn bytes_in_flight(&self) -> u64 {
        self.memory_budget / 4
    }

    /// Only a sixteenth is kept free for this, since most edges have few connections.
    #[cfg(not(target_arch = "wasm32"))]
    pub(crate) fn connection_bytes(&self) -> u64 {
        self.memory_budget / 16 * 7
    }

    /// For commits that wait for their subscribers.
    pub(crate) fn dispatch_bytes(&self) -> u64 {
        self.memory_budget / 64
    }

    pub(crate) fn feed_bytes(&self) -> u64 {
        self.memory_budget / 32
    }
}

/// A UDP address for an edge to listen on. Make one from a [`SocketAddr`] with `into`, or from text
/// with `parse`.
///
/// It carries the code that serves others, so a program that makes none is smaller by that much.
#[derive(Clone, Copy, Debug)]
pub struct ListenAddress {
    pub(crate) address: SocketAddr,
    pub(crate) bind: fn(&Folder, SocketAddr, &Profile) -> Result<Listener>,
    /// Makes the certificate that a user's edge listens with.
    pub(crate) local_profile: fn(&Path) -> Result<Profile>,
    /// Takes the edge's `Service`, whose type depends on this module.
    pub(crate) serve: fn(Listener, Arc<dyn Any + Send + Sync>, &EdgeOptions) -> Server,
}

impl ListenAddress {
    /// The address as it was given. Port 0 stands for any free one.
    pub fn address(self) -> SocketAddr {
        self.address
    }
}

/// The bytes that a state file may take in memory.
#[derive(Clone, Copy)]
pub(crate) struct Memory {
    /// The cache for gets.
    pub rows: usize,
    /// The branches, the page cache and redb's cache.
    pub pages: usize,
    /// There can be two: one being flushed, and one filling.
    pub overlay: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_budget_allows_4096_connections() {
        assert_eq!(EdgeOptions::new("edge").connection_bytes(), 4_096 * (56 << 10));
    }
}
