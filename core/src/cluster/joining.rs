//! A new core's first steps. It has redeemed its ticket like any member, and now needs a seat and
//! the authority's key. The key is saved last, so a folder without it simply asks again.

use std::time::Duration;

use foreshore_model::Result;
use foreshore_model::cluster::Join;
use foreshore_net::Profile;
use foreshore_protocol::{Context, Reply, Request, Secret};
use foreshore_server::Node;
use tokio::time::{Instant, sleep};

use crate::node::CoreNode;
use crate::raft::{NodeId, Seat, client_of_cores};

const ASKING_TIME: Duration = Duration::from_secs(20);
/// After this a new core says that it is ready, and goes on catching up.
const SEATING_TIME: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(50);

/// Returns the authority's key.
pub(crate) async fn ask_for_seat(profile: &Profile, id: NodeId, seat: &Seat) -> Result<Secret> {
    let client = client_of_cores(profile, profile.addresses().to_vec());
    let join = Join { id, address: seat.address.clone(), standby: seat.standby };
    let deadline = Instant::now() + ASKING_TIME;
    let answer = loop {
        match client.request(Request::Join(join.clone()), Context::default(), ASKING_TIME).await {
            Err(error) if error.is_transient() && Instant::now() < deadline => sleep(POLL).await,
            answer => break answer,
        }
    };
    client.close().await;
    match answer.map_err(|error| error.context("cannot join the cluster"))? {
        Reply::Authority(key) => Ok(key),
        other => Err(other.unexpected()),
    }
}

pub(crate) async fn wait_until_seated(node: &CoreNode) {
    let is_seated = || {
        let roster = node.consensus.roster();
        let votes = roster.voters.contains(&node.consensus.id()) && !roster.is_changing;
        (votes || node.fellowship.seat.standby) && node.fresh_as_of().is_some()
    };
    let deadline = Instant::now() + SEATING_TIME;
    while !is_seated() {
        if Instant::now() >= deadline {
            let address = &node.fellowship.seat.address;
            return tracing::warn!(
                "this core has not caught up yet; if `cluster status` shows no progress, check that \
                 the others can reach {address} over UDP"
            );
        }
        sleep(POLL).await;
    }
}
