//! Making the edge known to its other upstreams before it needs them.
//!
//! A relay takes an edge on when that edge first connects, and needs the core to do so. A fallback is
//! often first wanted during an outage, so the edge connects to each once beforehand.

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use foreshore_runtime::time::sleep;

use crate::node::EdgeNode;

/// For the handshake, and for a relay to ask the core about this edge.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Jitter makes each pause up to twice as long as this says.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(1))
    .with_max_delay(Duration::from_mins(1))
    .with_jitter()
    .without_max_times();

/// Runs until each configured upstream has welcomed the edge.
pub(crate) async fn run(node: Arc<EdgeNode>) {
    let (mut unaware, mut status) = (node.upstreams.clone(), node.writer.status.clone());
    let (mut pauses, mut pause) = (PAUSES.build(), Duration::ZERO);
    while !unaware.is_empty() {
        if status.wait_for(|status| status.is_live).await.is_err() {
            return;
        }
        if let Some(current) = node.client.session() {
            unaware.retain(|address| address != current.dialled());
        }
        // A fleet's edges have different turns, and so connect one after another.
        sleep(pause + node.client.turn()).await;
        pause = pauses.next().expect("the pauses have no end");
        for address in std::mem::take(&mut unaware) {
            let welcomed = node.client.open_spare(&address, TIMEOUT).await;
            match welcomed {
                Ok(_) => tracing::info!("upstream {address} knows this edge"),
                Err(cause) => {
                    tracing::debug!("upstream {address} may not know this edge: {cause}");
                    pause = pause.max(cause.retry_after().unwrap_or_default());
                    unaware.push(address);
                }
            }
        }
    }
}
