//! Refusing a bearer token once it has expired.
//!
//! Its expiry is in its member's entry, so an edge that is cut off needs only its own estimate of the
//! core's time. No commit marks the moment, so what outlasts one request looks at the clock itself.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::Result;
use foreshore_runtime::time::timeout;
use futures::stream::{self, BoxStream, StreamExt};

use crate::{Identity, Node, Service};

/// A node's clock can jump, and a replaced token's expiry comes closer. So a quiet stream looks at
/// both this often.
const CLOCK_CHECK: Duration = Duration::from_secs(5);

impl<N: Node> Service<N> {
    /// Fails for a token that has expired. None for an identity that is no token, or has no expiry.
    pub(crate) fn token_time_left(&self, identity: &Identity) -> Result<Option<Duration>> {
        let Identity::Peer(peer) = identity else { return Ok(None) };
        let view = self.node.view();
        let member = view.catalog().members.get(&peer.name);
        member.map_or(Ok(None), |member| member.time_left(&peer.key, self.request_time()))
    }

    /// Ends `items` with an error when the token expires. None of them gets through after that.
    pub(crate) fn until_token_expires<T: Send + 'static>(
        self: &Arc<Self>,
        identity: &Identity,
        items: BoxStream<'static, Result<T>>,
    ) -> BoxStream<'static, Result<T>> {
        stream::try_unfold((self.clone(), identity.clone(), items), next).boxed()
    }
}

type Guarded<N, T> = (Arc<Service<N>>, Identity, BoxStream<'static, Result<T>>);

async fn next<N: Node, T>(
    (service, identity, mut items): Guarded<N, T>,
) -> Result<Option<(T, Guarded<N, T>)>> {
    loop {
        let left = service.token_time_left(&identity)?.unwrap_or(CLOCK_CHECK);
        let polled = timeout(left.min(CLOCK_CHECK), items.next()).await;
        if let Ok(item) = polled {
            service.token_time_left(&identity)?;
            return Ok(item.transpose()?.map(|item| (item, (service, identity, items))));
        }
    }
}
