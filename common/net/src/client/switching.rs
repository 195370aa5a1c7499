//! Moving a connection between UDP and a WebSocket to the same node.
//!
//! Either way, a spare connection is made first, and the client moves only once that one works. A
//! false alarm thus costs a handshake, and fails no request.

use std::future::pending;
use std::sync::{Arc, Weak};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use foreshore_model::{Error, Transport};
use foreshore_runtime::time::{sleep, timeout};
use quinn::Connection;

use super::failover::{POLL, goes_unanswered};
use super::session::{ConnectionHandle, Session};
use super::{CONNECT_TIMEOUT, Link, Shared};
use crate::dial::HANDSHAKE_TIMEOUT;
use crate::transport::{self, CLIENT_WINDOW};

/// How much longer than a few round trips UDP may be silent before a WebSocket is tried.
const SUSPECT_AFTER: Duration = Duration::from_millis(300);
/// Between attempts to go back to UDP. Jitter makes each pause up to twice as long as this says.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(1))
    .with_max_delay(Duration::from_secs(15))
    .with_jitter()
    .without_max_times();
/// Time for a first packet to be repeated once.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long UDP must go on working, since some firewalls let only a handshake through. It takes in a
/// keep-alive and the wait for its answer.
const TRIAL: Duration = Duration::from_secs(2);

/// Runs until the client has left `session`, or that has ended.
pub(super) async fn run(client: Weak<Shared>, session: ConnectionHandle, is_edge: bool) {
    let switching = async {
        if session.tunnel.is_none() {
            leave_silent_udp(&client, &session).await;
        } else if !is_edge {
            // What is in flight finishes where it is. An edge moves by itself, and its feed first.
            let spare = find_udp(&client, &session).await;
            if let Some(client) = client.upgrade() {
                client.replace(&session, spare);
            }
        }
    };
    tokio::select! {
        _ = session.connection.closed() => {}
        () = switching => {}
    }
}

async fn leave_silent_udp(client: &Weak<Shared>, session: &ConnectionHandle) -> Option<()> {
    let connection = &session.connection;
    loop {
        goes_unanswered(connection, SUSPECT_AFTER).await;
        let (heard, turn) = (received(connection), turn_on(client, session)?);
        let opening = async {
            // The node may only be busy, and then a fleet must not dial all at once.
            sleep(turn).await;
            let opening = {
                let client = client.upgrade()?;
                let mut dialler = client.dialler();
                dialler.head_start = Duration::ZERO;
                client.open_spare(dialler, &session.dialled, CONNECT_TIMEOUT)
            };
            opening.await.ok()
        };
        let spare = tokio::select! {
            spare = opening => spare,
            () = is_heard_again(connection, heard) => continue,
        };
        let is_silent = received(connection) == heard;
        match spare.filter(|it| is_silent && it.transport() == Transport::WebSocket) {
            Some(spare) => {
                client.upgrade()?.replace(session, spare);
                let cause = format!("{} has fallen silent over UDP", session.dialled);
                session.close_for(Error::unavailable(cause));
                return Some(());
            }
            // If UDP works, this draws an answer, or the reset of a node that has restarted.
            None => transport::ping(connection, CLIENT_WINDOW),
        }
    }
}

/// A spare session over UDP to the node of `session`, once there can be one. It never resolves unless
/// that session is the client's own, and has fallen back to a WebSocket.
pub(super) async fn find_udp(client: &Weak<Shared>, session: &ConnectionHandle) -> Session {
    let mut pauses = PAUSES.build();
    while let Some(turn) = turn_on(client, session).filter(|_| session.has_fallen_back()) {
        sleep(pauses.next().expect("the pauses have no end") + turn).await;
        if let Some(spare) = try_udp(client, &session.dialled).await {
            return spare;
        }
    }
    pending().await
}

async fn try_udp(client: &Weak<Shared>, address: &str) -> Option<Session> {
    let opening = {
        let client = client.upgrade()?;
        let mut dialler = client.dialler();
        (dialler.fallbacks, dialler.spacing) = (Arc::default(), HANDSHAKE_TIMEOUT);
        client.open_spare(dialler, address, ATTEMPT_TIMEOUT)
    };
    let spare = opening.await.ok()?;
    let silence = timeout(TRIAL, goes_unanswered(&spare.handle().connection, SUSPECT_AFTER)).await;
    (silence.is_err() && spare.is_open()).then_some(spare)
}

/// How long the client is to wait before it dials. None if it has left `session`.
fn turn_on(client: &Weak<Shared>, session: &ConnectionHandle) -> Option<Duration> {
    let client = client.upgrade()?;
    let link = client.link.lock();
    link.is_on(session).then(|| client.schedule.lock().turn())
}

fn received(connection: &Connection) -> u64 {
    connection.stats().udp_rx.datagrams
}

async fn is_heard_again(connection: &Connection, heard: u64) {
    while received(connection) == heard {
        sleep(POLL).await;
    }
}

impl Link {
    fn is_on(&self, session: &ConnectionHandle) -> bool {
        let id = session.connection.stable_id();
        matches!(self, Self::Up(own) if own.handle().connection.stable_id() == id && own.is_open())
    }
}

impl Shared {
    /// Sends further requests on `spare`, unless the client has left `old` meanwhile, or was closed.
    fn replace(self: &Arc<Self>, old: &ConnectionHandle, spare: Session) {
        let mut link = self.link.lock();
        if link.is_on(old) {
            self.use_session(&mut link, spare.clone());
            drop(link);
            self.start_failover(&spare);
        }
    }
}
