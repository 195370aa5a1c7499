//! One feed's stream, and how much it may have in flight.
//!
//! QUIC would take as much as the edge's window allows, which is megabytes, and keep it until it is
//! acknowledged. So frames are lent to QUIC and not copied, and a feed learns of each acknowledgement
//! when QUIC drops the bytes. A feed's *window* is what its edge acknowledged in the last second or
//! two. It doubles with each round trip on a fast link, stays small on a slow one, and shrinks by itself
//! if the edge freezes. What is in flight beyond a small allowance is charged to the node's [`Budget`].

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::feed::FeedEvent;
use foreshore_model::{Error, Result};
use foreshore_net::{FrameWriter, Frames};
use foreshore_protocol::Reply;
use futures::task::AtomicWaker;
use tokio::time::{Instant, Sleep, sleep};

use super::budget::{Budget, Charge, OVERHEAD};
use super::cursor::Outgoing;
use super::machine::Room;

/// What each feed may have in flight outside the budget.
const ALLOWANCE: usize = 32 << 10;
/// The window of an edge that has acknowledged nothing lately. A feed stops only once it has passed its
/// window, so this leaves room in the allowance for one more message.
const LEAST_WINDOW: usize = ALLOWANCE / 2;
/// What each feed may add while the budget is plentiful, so that a burst need not wait for round trips.
const AMPLE_WINDOW: usize = 1 << 20;
/// More than QUIC's window for a stream, so that this one never holds a lone edge back.
const MAX_WINDOW: usize = 8 << 20;
const PERIOD: Duration = Duration::from_secs(1);
const LEAST_PIECE: usize = LEAST_WINDOW / 4;
const MAX_PIECE: usize = 32 << 10;
/// An edge may hold a share of the budget for this long without progress, even while others wait.
const STALL_LIMIT: Duration = Duration::from_secs(5);

/// A frame is lent in pieces, so that a link shows progress before a large frame has crossed it. On a
/// slow link they are small, or it would seem to have stalled, and would lose that frame each time.
fn piece_bytes(earned_window: usize) -> usize {
    (earned_window / 4).clamp(LEAST_PIECE, MAX_PIECE)
}

/// An encoded message, with its charge unless it is within the allowance.
pub(super) struct Frame {
    bytes: Bytes,
    charge: Option<Arc<Charge>>,
}

/// All that it takes to encode a feed's next messages, on any thread.
#[derive(Clone, Copy)]
pub(super) struct Encoding {
    id: u64,
    compress: bool,
    compress_chunks: bool,
    allowance: usize,
}

impl Encoding {
    pub fn encode(
        self,
        messages: Vec<Outgoing>,
        budget: &Arc<Budget>,
    ) -> impl Iterator<Item = Frame> {
        let mut allowance = self.allowance;
        messages.into_iter().map(move |message| {
            let bytes = match message {
                Outgoing::Own(event) => self.frame(event),
                Outgoing::Shared(cut) => {
                    cut.frame((self.id, self.compress), || self.frame(cut.event.clone()))
                }
            };
            let left = allowance.checked_sub(bytes.len() + OVERHEAD);
            allowance = left.unwrap_or(allowance);
            Frame { charge: left.is_none().then(|| Arc::new(budget.charge(&bytes))), bytes }
        })
    }

    fn frame(self, event: FeedEvent) -> Bytes {
        let is_chunk = matches!(event, FeedEvent::Chunk { .. });
        let mut frames = Frames::new(if is_chunk { self.compress_chunks } else { self.compress });
        frames.push_reply(self.id, &Reply::Feed(event));
        frames.into_bytes()
    }
}

#[derive(Default)]
struct Acknowledged {
    bytes: AtomicU64,
    /// Set only while the feed waits for room, so that other acknowledgements wake nothing.
    waker: AtomicWaker,
}

/// Part of a frame, as QUIC holds it.
struct Piece {
    bytes: Bytes,
    acknowledged: Arc<Acknowledged>,
    _charge: Option<Arc<Charge>>,
}

impl Piece {
    fn weight(&self) -> u64 {
        (self.bytes.len() + OVERHEAD) as u64
    }
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.acknowledged.bytes.fetch_add(self.weight(), Release);
        self.acknowledged.waker.wake();
    }
}

/// Counts what was acknowledged in the current period and the one before.
struct Throughput {
    period_end: Instant,
    /// The totals at the start of each of those periods, and at the last look.
    before_last: u64,
    before_current: u64,
    seen: u64,
}

impl Throughput {
    fn new(now: Instant) -> Self {
        Self { period_end: now + PERIOD, before_last: 0, before_current: 0, seen: 0 }
    }

    fn recent(&mut self, total: u64, now: Instant) -> usize {
        if now >= self.period_end {
            let was_idle = now >= self.period_end + PERIOD;
            self.before_last = if was_idle { self.seen } else { self.before_current };
            (self.before_current, self.period_end) = (self.seen, now + PERIOD);
        }
        self.seen = total;
        (total - self.before_last).min(MAX_WINDOW as u64) as usize
    }
}

/// Watches a feed that holds a share of the budget.
struct Stall {
    acknowledged: u64,
    since: Instant,
    timer: Pin<Box<Sleep>>,
}

pub(super) struct Link<'a> {
    id: u64,
    writer: &'a mut FrameWriter,
    budget: &'a Arc<Budget>,
    unwritten: VecDeque<Bytes>,
    /// The weight of all pieces so far, and of those up to the last that was charged.
    queued: u64,
    charged_through: u64,
    acknowledged: Arc<Acknowledged>,
    /// What had been queued at some moment, while not all of that is acknowledged.
    awaited: Option<(u64, Instant)>,
    throughput: Throughput,
    stall: Option<Stall>,
}

impl<'a> Link<'a> {
    /// `id` is that of the request for the feed.
    pub fn new(id: u64, writer: &'a mut FrameWriter, budget: &'a Arc<Budget>) -> Self {
        let (unwritten, queued, charged_through, acknowledged, awaited, stall) = Default::default();
        let throughput = Throughput::new(Instant::now());
        Self {
            id,
            writer,
            budget,
            unwritten,
            queued,
            charged_through,
            acknowledged,
            awaited,
            throughput,
            stall,
        }
    }

    fn acknowledged(&self) -> u64 {
        self.acknowledged.bytes.load(Acquire)
    }

    fn in_flight(&self) -> usize {
        (self.queued - self.acknowledged()) as usize
    }

    /// Since when this has been finding some of the same bytes unacknowledged.
    pub fn unacknowledged_since(&mut self, now: Instant) -> Option<Instant> {
        let acknowledged = self.acknowledged();
        self.awaited.take_if(|(queued, _)| acknowledged >= *queued);
        if acknowledged < self.queued {
            self.awaited.get_or_insert((self.queued, now));
        }
        self.awaited.map(|(_, since)| since)
    }

    fn holds_share(&self) -> bool {
        self.acknowledged() < self.charged_through
    }

    /// The window that the edge has earned by what it has acknowledged.
    pub fn earned_window(&mut self, now: Instant) -> usize {
        MAX_WINDOW.min(LEAST_WINDOW + self.throughput.recent(self.acknowledged(), now))
    }

    fn window(&mut self, now: Instant) -> usize {
        let unearned = if self.budget.is_plentiful() { AMPLE_WINDOW } else { 0 };
        MAX_WINDOW.min(self.earned_window(now) + unearned)
    }

    /// None while the feed should make no more messages.
    pub fn room(&mut self, now: Instant) -> Option<Room> {
        let (window, in_flight) = (self.window(now), self.in_flight());
        let most =
            if self.budget.is_spent() { ALLOWANCE.saturating_sub(in_flight) } else { usize::MAX };
        (self.unwritten.is_empty() && in_flight < window)
            .then(|| Room { bytes: window - in_flight, most })
    }

    /// Whether it has as much in flight as any feed may.
    pub fn is_at_limit(&self) -> bool {
        self.in_flight() >= MAX_WINDOW
    }

    fn encoding(&self) -> Encoding {
        let (compress, allowance) =
            (self.writer.compresses(), ALLOWANCE.saturating_sub(self.in_flight()));
        Encoding { id: self.id, compress, compress_chunks: compress, allowance }
    }

    /// For a turn, which may bring a chunk of a copy.
    pub fn bulk_encoding(&self) -> Encoding {
        Encoding { compress_chunks: self.writer.compresses_bulk(), ..self.encoding() }
    }

    /// The messages are written once the link is waited on.
    pub fn send(&mut self, messages: Vec<Outgoing>) {
        self.encoding().encode(messages, self.budget).for_each(|frame| self.queue(frame));
    }

    pub fn queue(&mut self, Frame { bytes, charge }: Frame) {
        let is_charged = charge.is_some();
        let most = match bytes.len() > LEAST_PIECE {
            true => piece_bytes(self.earned_window(Instant::now())),
            false => LEAST_PIECE,
        };
        let mut rest = bytes;
        while !rest.is_empty() {
            let bytes = rest.split_to(rest.len().min(most));
            let piece =
                Piece { bytes, acknowledged: self.acknowledged.clone(), _charge: charge.clone() };
            self.queued += piece.weight();
            self.unwritten.push_back(Bytes::from_owner(piece));
        }
        if is_charged {
            self.charged_through = self.queued;
        }
    }

    /// Writes what QUIC will take. Fails if the stream has ended, or has stalled.
    fn poll(&mut self, cx: &mut Context<'_>) -> Result<()> {
        while !self.unwritten.is_empty()
            && let Poll::Ready(taken) = self.writer.poll_lend(cx, self.unwritten.make_contiguous())
        {
            self.unwritten.drain(..taken?);
        }
        if self.unwritten.is_empty() {
            self.unwritten = VecDeque::new();
        }
        self.poll_stall(cx)
    }

    /// Only a reset makes QUIC give up what it holds. The edge then asks for its feed again.
    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Result<()> {
        if !self.holds_share() {
            self.stall = None;
            return Ok(());
        }
        let acknowledged = self.acknowledged();
        let start =
            || Stall { acknowledged, since: Instant::now(), timer: Box::pin(sleep(PERIOD)) };
        let stall = self.stall.get_or_insert_with(start);
        while stall.timer.as_mut().poll(cx).is_ready() {
            let now = Instant::now();
            stall.timer.as_mut().reset(now + PERIOD);
            if stall.acknowledged != acknowledged {
                (stall.acknowledged, stall.since) = (acknowledged, now);
            } else if now - stall.since >= STALL_LIMIT && self.budget.is_contended() {
                self.writer.reset();
                self.budget.resets.fetch_add(1, Relaxed);
                return Err(Error::unavailable("the edge stopped reading its feed"));
            }
        }
        Ok(())
    }

    /// Keeps writing until `event` has happened.
    pub async fn wait_for<T>(&mut self, mut event: impl Future<Output = T> + Unpin) -> Result<T> {
        poll_fn(|cx| -> Poll<Result<T>> {
            self.poll(cx)?;
            Pin::new(&mut event).poll(cx).map(Ok)
        })
        .await
    }

    pub async fn wait_for_room(&mut self) -> Result<()> {
        self.wait_until(|link| link.room(Instant::now()).is_some()).await
    }

    /// Waits until QUIC has all the frames, and none is charged any longer.
    pub async fn drain(&mut self) -> Result<()> {
        self.wait_until(|link| link.unwritten.is_empty() && !link.holds_share()).await
    }

    async fn wait_until(&mut self, is_met: fn(&mut Self) -> bool) -> Result<()> {
        poll_fn(|cx| -> Poll<Result<()>> {
            self.acknowledged.waker.register(cx.waker());
            self.poll(cx)?;
            if is_met(self) {
                self.acknowledged.waker.take();
                return Poll::Ready(Ok(()));
            }
            self.writer.note_held_back();
            Poll::Pending
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn throughput_counts_the_last_second_or_two_and_forgets_the_rest() {
        let start = Instant::now();
        let mut throughput = Throughput::new(start);
        let mut recent =
            |total, millis| throughput.recent(total, start + Duration::from_millis(millis));
        assert_eq!([recent(100, 500), recent(300, 900), recent(700, 1_500)], [100, 300, 700]);
        assert_eq!([recent(800, 2_600), recent(800, 3_700), recent(800, 4_800)], [500, 100, 0]);
        assert_eq!([recent(900, 4_900), recent(900, 60_000)], [100, 0]);
    }

    #[test]
    fn a_link_of_a_kibibyte_a_second_or_more_carries_each_piece_within_the_stall_limit() {
        for bytes_per_second in (10..30).map(|power| 1usize << power) {
            let piece = piece_bytes(LEAST_WINDOW + 2 * bytes_per_second);
            let crossing = Duration::from_secs_f64(piece as f64 / bytes_per_second as f64);
            assert!(crossing < STALL_LIMIT, "{crossing:?} at {bytes_per_second}");
        }
    }

    #[test]
    fn only_frames_beyond_the_allowance_are_charged() {
        let budget = Budget::new(1 << 20);
        let encoding =
            Encoding { id: 1, compress: false, compress_chunks: false, allowance: ALLOWANCE };
        let batch = |bytes| Outgoing::Own(FeedEvent::Batch(vec![0; bytes].into()));
        let messages = Vec::from([20 << 10, 20 << 10, 100].map(batch));
        let frames = Vec::from_iter(encoding.encode(messages, &budget));
        let is_charged = Vec::from_iter(frames.iter().map(|frame| frame.charge.is_some()));
        assert_eq!(is_charged, [false, true, false]);
        assert_eq!(budget.taken(), frames[1].bytes.len() + OVERHEAD);
    }
}
