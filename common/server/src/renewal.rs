//! Replacing a node's certificate long before it ends, while the node serves.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::Result;
use foreshore_net::Listener;
use foreshore_protocol::{Reply, Request};
use tokio::time::{Instant, sleep};

use crate::{Node, RequestContext, blocking};

/// The clock can jump, and a sleeping machine's timers stand still, so it is read again this often.
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) async fn run_renewal<N: Node>(node: Arc<N>, listener: Arc<Listener>) {
    loop {
        let left = listener.profile().renewal_time().since(node.now());
        if left.is_zero() {
            match renew(&node, &listener).await {
                Ok(()) => tracing::info!("renewed this node's certificate"),
                Err(offline) if offline.is_transient() => {}
                Err(error) => {
                    tracing::warn!("cannot renew this node's certificate: {error}");
                    sleep(LONGEST_PAUSE).await;
                }
            }
        }
        sleep(left.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}

async fn renew<N: Node>(node: &Arc<N>, listener: &Arc<Listener>) -> Result<()> {
    let request = Request::Renew { signing_request: listener.profile().signing_request()? };
    let listener = listener.clone();
    match node.handle(request, RequestContext::own(&**node, Instant::now() + TIMEOUT)).await? {
        Reply::Certificate(issued) => blocking(move || listener.present(&issued)).await,
        other => Err(other.unexpected()),
    }
}
