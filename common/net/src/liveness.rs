//! Noticing that a peer has gone, on a connection that may be quiet.
//!
//! QUIC's keep-alive and idle timeout are fixed when a connection is made, and an edge learns only
//! later whether it is to keep quiet. So edges and nodes give QUIC a long timeout, and keep the usual
//! one themselves, for as long as they have reason to expect a packet. Any other client gives QUIC the
//! usual timeout, which then holds for both sides.
//!
//! Silence is counted in ticks, so a process that was itself frozen does not blame its peer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::Duration;

use foreshore_model::Error;
use foreshore_runtime::time::sleep;
use quinn::{Connection, ConnectionStats};
use tokio::sync::Notify;

use crate::closing;
use crate::transport::{self, CLIENT_WINDOW, IDLE, KEEP_ALIVE, NODE_WINDOW};

/// How many frames have been sent that call for an acknowledgement. QUIC probes for a lost packet
/// with a ping or a demand for an acknowledgement, and need not send it again.
pub(crate) fn frames_sent(stats: &ConnectionStats) -> u64 {
    let sent = &stats.frame_tx;
    sent.stream + sent.max_data + sent.ping + sent.immediate_ack
}

fn received_and_sent(connection: &Connection) -> (u64, u64) {
    let stats = connection.stats();
    (stats.udp_rx.datagrams, frames_sent(&stats))
}

/// What an edge's session shares with [`watch_upstream`].
#[derive(Debug, Default)]
pub(crate) struct Quietness {
    pub is_quiet: AtomicBool,
    idle_ticks: AtomicU32,
}

impl Quietness {
    /// For how long, since it last heard from its upstream, the edge had nothing to say.
    pub fn idle_time(&self) -> Duration {
        KEEP_ALIVE * self.idle_ticks.load(Relaxed)
    }
}

/// An edge's side. It pings each second unless it is quiet, and resolves when what it has sent has
/// had no answer for [`IDLE`].
pub(crate) async fn watch_upstream(connection: Connection, quietness: Arc<Quietness>) -> Error {
    let (mut before, mut silence) = (received_and_sent(&connection), Duration::ZERO);
    while silence < IDLE {
        sleep(KEEP_ALIVE).await;
        let (received, sent) = received_and_sent(&connection);
        if received > before.0 {
            silence = Duration::ZERO;
            quietness.idle_ticks.store(0, Relaxed);
        } else if sent > before.1 || !silence.is_zero() {
            silence += KEEP_ALIVE;
        } else {
            quietness.idle_ticks.fetch_add(1, Relaxed);
        }
        before = (received, sent);
        if !quietness.is_quiet.load(Relaxed) || silence > KEEP_ALIVE {
            transport::ping(&connection, CLIENT_WINDOW);
        }
    }
    closing::timed_out()
}

/// Resolves when a ping goes unanswered after the browser has slept, been frozen or changed networks.
/// The node has often given the connection up by then, and nothing else would show that for [`IDLE`].
#[cfg(target_arch = "wasm32")]
pub(crate) async fn watch_resumptions(connection: Connection) -> Error {
    let mut resumed = foreshore_runtime::resumptions();
    while resumed.changed().await.is_ok() {
        // What has been waiting in the browser may be old.
        foreshore_runtime::until_idle().await;
        let (before, _) = received_and_sent(&connection);
        transport::ping(&connection, CLIENT_WINDOW);
        sleep(KEEP_ALIVE + 3 * connection.rtt()).await;
        foreshore_runtime::until_idle().await;
        if received_and_sent(&connection).0 == before {
            break;
        }
    }
    Error::unavailable("the connection was lost while the browser was asleep or offline")
}

/// A node's side, for one connection.
#[derive(Debug, Default)]
pub struct Watchdog {
    pauses: AtomicUsize,
    resumed: Notify,
}

/// While this lasts, the peer may be silent, and its watchdog sets no timer.
#[derive(Debug)]
pub struct WatchdogPause<'a>(&'a Watchdog);

impl Watchdog {
    /// Resolves when the peer has been silent for too long. Halfway there it starts to ping, since an
    /// edge may not have heard that a pause is over.
    pub async fn run(&self, connection: &Connection) -> Error {
        let (mut before, mut silence) = (0, Duration::ZERO);
        while silence < IDLE {
            sleep(KEEP_ALIVE).await;
            while self.pauses.load(Relaxed) > 0 {
                self.resumed.notified().await;
                silence = Duration::ZERO;
            }
            let (received, _) = received_and_sent(connection);
            silence = if received > before { Duration::ZERO } else { silence + KEEP_ALIVE };
            before = received;
            if silence >= IDLE / 2 {
                transport::ping(connection, NODE_WINDOW);
            }
        }
        closing::timed_out()
    }

    pub fn pause(&self) -> WatchdogPause<'_> {
        self.pauses.fetch_add(1, Relaxed);
        WatchdogPause(self)
    }
}

impl Drop for WatchdogPause<'_> {
    fn drop(&mut self) {
        self.0.pauses.fetch_sub(1, Relaxed);
        self.0.resumed.notify_one();
    }
}
