//! A running node as another protocol's server sees it: the same grants, admission and meters as
//! over QUIC, whichever kind of node it is.

use std::sync::Arc;

use foreshore_model::cluster::NodeUrls;
use foreshore_model::user::Jwt;
use foreshore_model::{Query, Result, Timestamp, Watch};
use foreshore_net::Peer;
use foreshore_protocol::{Context, Reply, Request};
use futures::future::BoxFuture;
use tokio::time::Instant;

use crate::admission::Pool;
use crate::slots::{ConnectionCounts, Slots};
use crate::users::StreamGuard;
use crate::{Events, FeedCounts, Identity, Lane, Meters, Node, Service, Updates, WebSockets};

/// A [`Service`] without its node's type.
pub trait DynService: Send + Sync {
    /// The time for a request's id.
    fn now(&self) -> Timestamp;

    /// The fingerprint of the cluster's authority, in hex.
    fn cluster(&self) -> &str;

    /// Where the cores take WebSockets. Only a core knows.
    fn core_urls(&self) -> NodeUrls;

    fn pool(&self) -> &Pool;

    fn connections(&self) -> ConnectionCounts;

    fn websockets(&self) -> &WebSockets;

    fn feeds(&self) -> FeedCounts;

    fn meters(&self) -> &Meters;

    /// Checks that the peer is a member that this node serves, and notes that it was seen.
    fn identify(&self, peer: Peer) -> BoxFuture<'_, Result<Identity>>;

    /// Checks a user's token.
    fn identify_user(&self, token: Jwt) -> BoxFuture<'_, Result<Identity>>;

    fn administers(&self, identity: &Identity) -> bool;

    fn answer<'a>(
        &'a self,
        request: Request,
        options: RequestOptions<'a>,
    ) -> BoxFuture<'a, Result<Reply>>;

    fn watch<'a>(
        &'a self,
        watch: Watch,
        options: RequestOptions<'a>,
    ) -> BoxFuture<'a, Result<Events>>;

    fn live<'a>(
        &'a self,
        query: Query,
        options: RequestOptions<'a>,
    ) -> BoxFuture<'a, Result<Updates>>;
}

/// The sender of a request, with its context, deadline and priority.
pub struct RequestOptions<'a> {
    pub identity: &'a Identity,
    pub context: Context,
    pub deadline: Instant,
    pub lane: Lane,
}

pub(crate) struct PooledService<N: Node> {
    pub service: Arc<Service<N>>,
    pub pool: Pool,
    pub slots: Slots,
    pub websockets: WebSockets,
    pub cluster: String,
}

impl<N: Node> DynService for PooledService<N> {
    fn now(&self) -> Timestamp {
        self.service.request_time()
    }

    fn cluster(&self) -> &str {
        &self.cluster
    }

    fn core_urls(&self) -> NodeUrls {
        self.service.node.notices().map(|notices| notices.borrow().urls.clone()).unwrap_or_default()
    }

    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn connections(&self) -> ConnectionCounts {
        self.slots.counts()
    }

    fn websockets(&self) -> &WebSockets {
        &self.websockets
    }

    fn feeds(&self) -> FeedCounts {
        self.service.feeds.counts()
    }

    fn meters(&self) -> &Meters {
        &self.service.meters
    }

    fn identify(&self, peer: Peer) -> BoxFuture<'_, Result<Identity>> {
        Box::pin(async move {
            let identity = self.service.identify(Identity::Peer(peer.into())).await?;
            let node = &self.service.node;
            drop(node.presence().enter(identity.name(node.member())));
            Ok(identity)
        })
    }

    fn identify_user(&self, token: Jwt) -> BoxFuture<'_, Result<Identity>> {
        Box::pin(async move { self.service.identify_user(&token).await })
    }

    fn administers(&self, identity: &Identity) -> bool {
        let node = &self.service.node;
        identity.member(node.member(), node.view().catalog()).is_ok_and(|it| it.role.administers())
    }

    fn answer<'a>(
        &'a self,
        request: Request,
        options: RequestOptions<'a>,
    ) -> BoxFuture<'a, Result<Reply>> {
        let RequestOptions { identity, context, deadline, lane } = options;
        Box::pin(async move {
            // A large value takes many requests under one header.
            self.service.token_time_left(identity)?;
            self.service.check_token_may_send(identity, &request)?;
            let timing = self.service.meters.start(request.rules().kind);
            let reply = self.service.answer(identity, request, context, deadline, lane).await;
            timing.stop(&reply);
            reply
        })
    }

    fn watch<'a>(
        &'a self,
        watch: Watch,
        options: RequestOptions<'a>,
    ) -> BoxFuture<'a, Result<Events>> {
        let RequestOptions { identity, context, deadline, .. } = options;
        Box::pin(async move {
            let events = self.service.watch(identity, watch, context, deadline).await?;
            let events = StreamGuard::new(identity).wrap(events.into_events());
            Ok(self.service.until_token_expires(identity, events))
        })
    }

    fn live<'a>(
        &'a self,
        query: Query,
        options: RequestOptions<'a>,
    ) -> BoxFuture<'a, Result<Updates>> {
        let RequestOptions { identity, context, deadline, .. } = options;
        Box::pin(async move {
            let updates = self.service.live(identity, query, context, deadline).await?;
            Ok(self.service.until_token_expires(identity, StreamGuard::new(identity).wrap(updates)))
        })
    }
}
