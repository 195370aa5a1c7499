//! Congestion control: Cubic, told only of losses that mean congestion, and with a way out for a
//! connection's last packet.
//!
//! quinn holds back the packet that closes a connection while data waits on a full congestion
//! window, and a closed connection reads no acknowledgements that would free it. So a busy peer
//! would never hear why it was cut off, and would wait out the idle timeout instead. Lifting the
//! window at that moment lets the packet go.

mod loss;

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foreshore_runtime::time::StdInstant as Instant;
use quinn::Connection;
use quinn::congestion::{Controller, ControllerFactory, CubicConfig};
use quinn_proto::RttEstimator;

use self::loss::LossClassifier;

/// quinn does not pace a window of this size.
pub(crate) const UNLIMITED: u64 = 1 << 32;

/// Makes each connection's controller.
#[derive(Debug, Default)]
pub(crate) struct Congestion {
    all_closing: Arc<AtomicBool>,
}

impl Congestion {
    /// For connections over TCP, which controls congestion itself.
    pub(crate) fn unlimited() -> Arc<Self> {
        let congestion = Self::default();
        congestion.lift_all_windows();
        Arc::new(congestion)
    }

    /// To be called just before closing every connection that this has controlled.
    pub(crate) fn lift_all_windows(&self) {
        self.all_closing.store(true, Ordering::Relaxed);
    }
}

/// To be called just before closing `connection`.
pub(crate) fn lift_window(connection: &Connection) {
    if let Ok(controller) = connection.congestion_state().into_any().downcast::<FilteredCubic>() {
        controller.closing.store(true, Ordering::Relaxed);
    }
}

impl ControllerFactory for Congestion {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        let inner = Arc::new(CubicConfig::default()).build(now, mtu);
        let (closing, all_closing) = (Arc::default(), self.all_closing.clone());
        Box::new(FilteredCubic { inner, losses: LossClassifier::default(), closing, all_closing })
    }
}

struct FilteredCubic {
    inner: Box<dyn Controller>,
    losses: LossClassifier,
    /// Shared with clones, which are all that quinn hands out.
    closing: Arc<AtomicBool>,
    all_closing: Arc<AtomicBool>,
}

impl Controller for FilteredCubic {
    fn window(&self) -> u64 {
        if self.closing.load(Ordering::Relaxed) || self.all_closing.load(Ordering::Relaxed) {
            return UNLIMITED;
        }
        self.inner.window()
    }

    fn initial_window(&self) -> u64 {
        self.inner.initial_window()
    }

    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet: u64) {
        self.inner.on_sent(now, bytes, last_packet);
    }

    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, idle: bool, rtt: &RttEstimator) {
        self.losses.delivered(bytes, rtt.get(), rtt.min());
        self.inner.on_ack(now, sent, bytes, idle, rtt);
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, idle: bool, largest: Option<u64>) {
        self.inner.on_end_acks(now, in_flight, idle, largest);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, persistent: bool, lost: u64) {
        // With nothing lost, a router has said outright that it is congested.
        if self.losses.is_congestion(lost, self.inner.window()) || persistent || lost == 0 {
            self.inner.on_congestion_event(now, sent, persistent, lost);
        }
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.inner.on_mtu_update(mtu);
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        let (closing, all_closing) = (self.closing.clone(), self.all_closing.clone());
        Box::new(Self {
            inner: self.inner.clone_box(),
            losses: self.losses.clone(),
            closing,
            all_closing,
        })
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
