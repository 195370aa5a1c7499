//! One feed's stream.
//!
//! QUIC would take as much as the edge allows, which is megabytes, and keep it until it is acknowledged.
//! So bytes are lent to QUIC and not copied, a feed learns of each acknowledgement when QUIC drops them,
//! and it keeps within its [window](super::budget).
//!
//! A frame that does not fit waits in the [spool](super::spool), and enters the window in parts. Bulk
//! frames go on to QUIC only as the [throttle](super::throttle) admits them.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::{Error, Result};
use foreshore_net::FrameWriter;
use futures::future::BoxFuture;
use tokio::time::{Instant, Sleep, sleep};

use super::budget::{ALLOWANCE, Budget, Charge, MAX_WINDOW, OVERHEAD, OWN_WINDOW, Throughput};
use super::cursor::Outgoing;
use super::frames::{Acknowledged, Encoding, Frame, Held};
use super::machine::Room;
use super::spool::{Spool, Spooled};
use super::throttle::{Bulk, Throttle};
use crate::dispatch::{Cut, FrameKey};

const LEAST_PIECE: usize = OWN_WINDOW / 4;
const MAX_PIECE: usize = 32 << 10;
/// The most that is read from the spool at once.
const MAX_PART: usize = 256 << 10;
/// A copy that keeps up with the log regardless of its window stops at this many frames.
const MAX_FRAMES: usize = 1_024;
/// A level feed's messages are a burst if they are over this fraction of what it has lately sent.
const BURST_FRACTION: usize = 8;
/// An edge may hold part of the budget for this long without progress, even if the budget is short.
const STALL_LIMIT: Duration = Duration::from_secs(5);
const STALL_INTERVAL: Duration = Duration::from_secs(1);

/// A frame is lent in pieces, so that a link shows progress before a large frame has crossed it. On a
/// slow link they are small, or it would seem to have stalled, and would lose that frame each time.
fn piece_bytes(earned: usize) -> usize {
    (earned / 4).clamp(LEAST_PIECE, MAX_PIECE)
}

/// What all of a node's links use.
pub(super) struct Shared {
    pub budget: Arc<Budget>,
    pub spool: Arc<Spool>,
    pub throttle: Arc<Throttle>,
    /// How many feeds have lost their streams for holding part of the budget without progress.
    pub resets: AtomicU64,
}

/// Part of a frame, as QUIC holds it.
struct Piece {
    bytes: Bytes,
    /// Its length, and for the last of a frame the frame's overhead.
    weight: u64,
    acknowledged: Arc<Acknowledged>,
    _charge: Option<Arc<Charge>>,
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.acknowledged.add(self.weight);
    }
}

/// Watches a feed that holds part of the budget.
struct Stall {
    acknowledged: u64,
    since: Instant,
    timer: Pin<Box<Sleep>>,
}

pub(super) struct Link<'a> {
    id: u64,
    writer: &'a mut FrameWriter,
    shared: &'a Shared,
    /// Frames wait here to be split into pieces, and those wait for QUIC to take them.
    unsplit: VecDeque<(Frame, Option<Bulk>)>,
    unwritten: VecDeque<Bytes>,
    /// The wait for a place. It is polled before all else, since it may have been given one.
    admission: Option<BoxFuture<'static, usize>>,
    /// A part that is on its way from the spool.
    reading: Option<BoxFuture<'static, Result<Held>>>,
    /// The weight of all frames so far, of what has entered the window, of all pieces, and of what had
    /// entered with the last charge.
    queued: u64,
    entered: u64,
    split: u64,
    charged_through: u64,
    acknowledged: Arc<Acknowledged>,
    /// What had been queued at some moment, while not all of that is acknowledged.
    awaited: Option<(u64, Instant)>,
    throughput: Throughput,
    behind_since: Option<Instant>,
    stall: Option<Stall>,
    is_reset: bool,
}

impl<'a> Link<'a> {
    /// `id` is that of the request for the feed.
    pub fn new(id: u64, writer: &'a mut FrameWriter, shared: &'a Shared) -> Self {
        Self {
            id,
            writer,
            shared,
            unsplit: VecDeque::new(),
            unwritten: VecDeque::new(),
            admission: None,
            reading: None,
            queued: 0,
            entered: 0,
            split: 0,
            charged_through: 0,
            acknowledged: Arc::default(),
            awaited: None,
            throughput: Throughput::new(Instant::now()),
            behind_since: None,
            stall: None,
            is_reset: false,
        }
    }

    fn frame_key(&self) -> FrameKey {
        (self.id, self.writer.compresses())
    }

    /// Whether the frame that it would send for `cut` is in the spool already.
    pub fn can_share(&self, cut: &Cut) -> bool {
        cut.kept_frame(self.frame_key()).is_some_and(|frame| self.shared.spool.holds(&frame))
    }

    fn is_written(&self) -> bool {
        self.split == self.queued && self.unwritten.is_empty()
    }

    fn holds_charge(&self) -> bool {
        self.acknowledged.get() < self.charged_through
    }

    /// Since when this has been finding some of the same bytes unacknowledged.
    pub fn unacknowledged_since(&mut self, now: Instant) -> Option<Instant> {
        let acknowledged = self.acknowledged.get();
        self.awaited.take_if(|(queued, _)| acknowledged >= *queued);
        if acknowledged < self.queued {
            self.awaited.get_or_insert((self.queued, now));
        }
        self.awaited.map(|(_, since)| since)
    }

    /// Its window, and how much it holds.
    fn measure(&mut self, now: Instant) -> (usize, usize) {
        let acknowledged = self.acknowledged.get();
        self.throughput.update(acknowledged, now);
        (
            self.shared.budget.window(self.throughput.earned()),
            (self.entered - acknowledged) as usize,
        )
    }

    /// None while the feed should make no more messages.
    pub fn room(&mut self, now: Instant) -> Option<Room> {
        let (window, held) = self.measure(now);
        if held >= window || !self.is_written() {
            return None;
        }
        let bytes = window - held;
        // Making room in the spool blocks, so that is left for a turn.
        let most = match self.shared.spool.is_full() {
            true => bytes.min(self.shared.budget.free()).max(ALLOWANCE.saturating_sub(held)),
            false => usize::MAX,
        };
        Some(Room { bytes, most })
    }

    /// Whether it has as much queued as any feed may.
    pub fn is_at_limit(&self) -> bool {
        self.queued - self.acknowledged.get() >= MAX_WINDOW as u64
            || self.unsplit.len() >= MAX_FRAMES
    }

    fn encoding(&self, compress_chunks: bool) -> Encoding {
        Encoding {
            key: self.frame_key(),
            compress_chunks,
            earned: self.throughput.earned(),
            entered: (self.entered == self.queued).then_some(self.entered),
            acknowledged: self.acknowledged.clone(),
        }
    }

    /// How to encode what a turn brings, and how to send it.
    pub fn begin_turn(&mut self, now: Instant) -> (Encoding, Bulk) {
        self.throughput.update(self.acknowledged.get(), now);
        let since = *self.behind_since.get_or_insert(now);
        (self.encoding(self.writer.compresses_bulk()), Bulk::behind_for(now - since))
    }

    /// Queues what a turn has brought.
    pub fn end_turn(&mut self, frames: Vec<Frame>, bulk: Bulk) {
        let bytes = |frame: &Frame| match frame {
            Frame::Held(held) => held.bytes.len(),
            Frame::Spooled(spooled, _) => spooled.bytes,
        };
        let bulk = (frames.iter().map(bytes).sum::<usize>() > LEAST_PIECE).then_some(bulk);
        frames.into_iter().for_each(|frame| self.queue(frame, bulk));
    }

    /// For a feed that is level.
    pub fn note_level(&mut self, has_commits: bool) {
        self.behind_since = None;
        if has_commits {
            self.shared.throttle.note_level_send();
        }
    }

    /// For messages that were not made in a turn. They are written once the link is waited on.
    pub fn send(&mut self, messages: Vec<Outgoing>) {
        let bytes: usize = messages.iter().map(|message| message.event().weight()).sum();
        let usual = OWN_WINDOW.max(self.throughput.earned() / BURST_FRACTION);
        let bulk = (bytes > usual).then_some(Bulk::Burst);
        let (shared, encoding) = (self.shared, self.encoding(self.writer.compresses()));
        for frame in encoding.encode(messages, &shared.budget, &shared.spool) {
            self.queue(frame, bulk);
        }
    }

    fn queue(&mut self, mut frame: Frame, bulk: Option<Bulk>) {
        let is_next = self.split == self.queued;
        match &mut frame {
            Frame::Held(held) => {
                self.queued += held.bytes.len() as u64;
                self.enter(held.bytes.len(), held.charge.is_some());
                if is_next && bulk.is_none() {
                    self.split_off(held, usize::MAX);
                    return;
                }
            }
            Frame::Spooled(spooled, _) => self.queued += spooled.bytes as u64,
        }
        self.unsplit.push_back((frame, bulk));
    }

    /// Takes bytes that were queued into the window, and adds their overhead.
    fn enter(&mut self, bytes: usize, is_charged: bool) {
        self.queued += OVERHEAD as u64;
        self.entered += (bytes + OVERHEAD) as u64;
        if is_charged {
            self.charged_through = self.entered;
        }
    }

    /// Makes pieces of up to `most` bytes from the start of `held`. Returns how many bytes that was.
    fn split_off(&mut self, held: &mut Held, most: usize) -> usize {
        let (total, size) = (held.bytes.len().min(most), piece_bytes(self.throughput.earned()));
        for start in (0..total).step_by(size) {
            let bytes = held.bytes.split_to(size.min(total - start));
            let weight = (bytes.len() + if held.bytes.is_empty() { OVERHEAD } else { 0 }) as u64;
            let acknowledged = self.acknowledged.clone();
            let piece = Piece { bytes, weight, acknowledged, _charge: held.charge.clone() };
            self.split += weight;
            self.unwritten.push_back(Bytes::from_owner(piece));
        }
        total
    }

    /// Starts to read up to `most` bytes of a frame, after the first `start`. Returns how many.
    ///
    /// It takes what the budget will lend, or else what is left of the allowance. Zero means that the
    /// feed holds at least its own window, so an acknowledgement is to come.
    fn read(&mut self, frame: &Arc<Spooled>, start: usize, most: usize, held: usize) -> usize {
        let wanted = most.min(frame.bytes - start).min(MAX_PART);
        let own = if held < OWN_WINDOW { ALLOWANCE - OVERHEAD - held } else { 0 };
        let charge = if wanted > own { self.shared.budget.charge(wanted + OVERHEAD) } else { None };
        let bytes = if charge.is_some() { wanted } else { wanted.min(own) };
        if bytes > 0 {
            self.enter(bytes, charge.is_some());
            let part = frame.clone().read(start..start + bytes);
            self.reading =
                Some(Box::pin(async move { part.await.map(|bytes| Held { bytes, charge }) }));
        }
        bytes
    }

    /// Ready once QUIC has everything.
    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        // What the throttle has admitted. It is not saved for later.
        let mut admitted = 0;
        loop {
            if let Some(admission) = &mut self.admission {
                admitted = ready!(admission.as_mut().poll(cx));
                self.admission = None;
            }
            if let Some(reading) = &mut self.reading {
                let part = ready!(reading.as_mut().poll(cx));
                self.reading = None;
                let mut part = part.map_err(|error| self.reset(error))?;
                self.split_off(&mut part, usize::MAX);
            }
            while !self.unwritten.is_empty() {
                let taken = ready!(self.writer.poll_lend(cx, self.unwritten.make_contiguous()))?;
                self.unwritten.drain(..taken);
            }
            let Some((mut frame, bulk)) = self.unsplit.pop_front() else {
                (self.unsplit, self.unwritten) = (VecDeque::new(), VecDeque::new());
                return Poll::Ready(Ok(()));
            };
            let most = if bulk.is_some() { admitted } else { usize::MAX };
            let advanced = self.advance(&mut frame, most, cx);
            let is_finished = match &frame {
                Frame::Held(held) => held.bytes.is_empty(),
                Frame::Spooled(spooled, read) => *read == spooled.bytes,
            };
            if !is_finished {
                self.unsplit.push_front((frame, bulk));
            }
            admitted = admitted.saturating_sub(ready!(advanced));
            if let Some(bulk) = bulk.filter(|_| most == 0) {
                self.admission = Some(Box::pin(self.shared.throttle.clone().admit(bulk)));
            }
        }
    }

    /// Moves up to `most` bytes of the next frame towards QUIC, and says how many. Pending while the
    /// window has no room, even if `most` is zero, so that a feed asks for no place that it cannot use.
    fn advance(&mut self, frame: &mut Frame, most: usize, cx: &mut Context<'_>) -> Poll<usize> {
        let (spooled, start) = match frame {
            Frame::Held(held) => return Poll::Ready(self.split_off(held, most)),
            Frame::Spooled(spooled, start) => (&*spooled, start),
        };
        self.acknowledged.waker.register(cx.waker());
        let (window, held) = self.measure(Instant::now());
        if held < window {
            let bytes = self.read(spooled, *start, most.min(window), held);
            *start += bytes;
            if bytes > 0 || most == 0 {
                return Poll::Ready(bytes);
            }
        }
        self.writer.note_held_back();
        Poll::Pending
    }

    /// Writes what QUIC will take. Fails if the stream has ended, or has had to give way.
    fn poll(&mut self, cx: &mut Context<'_>) -> Result<()> {
        if let Poll::Ready(outcome) = self.poll_write(cx) {
            outcome?;
        }
        self.poll_stall(cx)
    }

    /// An edge that has stopped would keep what it had earned for good, and others' windows smaller.
    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Result<()> {
        if !self.holds_charge() {
            self.stall = None;
            return Ok(());
        }
        let acknowledged = self.acknowledged.get();
        let stall = self.stall.get_or_insert_with(|| Stall {
            acknowledged,
            since: Instant::now(),
            timer: Box::pin(sleep(STALL_INTERVAL)),
        });
        while stall.timer.as_mut().poll(cx).is_ready() {
            let now = Instant::now();
            stall.timer.as_mut().reset(now + STALL_INTERVAL);
            // An edge that has acknowledged every piece is waiting for this node.
            if acknowledged != stall.acknowledged || acknowledged == self.split {
                (stall.acknowledged, stall.since) = (acknowledged, now);
            } else if now - stall.since >= STALL_LIMIT && !self.shared.budget.is_plentiful() {
                self.shared.resets.fetch_add(1, Relaxed);
                return Err(self.reset(Error::unavailable("the edge stopped reading its feed")));
            }
        }
        Ok(())
    }

    /// Only a reset ends a stream inside a frame, and makes QUIC give up what it holds. The edge then
    /// asks for its feed again.
    fn reset(&mut self, cause: Error) -> Error {
        self.writer.reset();
        self.is_reset = true;
        cause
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
        self.wait_until(|link| link.is_reset || link.is_written() && !link.holds_charge()).await
    }

    async fn wait_until(&mut self, is_met: fn(&mut Self) -> bool) -> Result<()> {
        poll_fn(|cx| -> Poll<Result<()>> {
            self.acknowledged.waker.register(cx.waker());
            self.poll(cx)?;
            if is_met(self) {
                self.acknowledged.waker.take();
                return Poll::Ready(Ok(()));
            }
            // The throttle says nothing of how fast the link is.
            if self.admission.is_none() {
                self.writer.note_held_back();
            }
            Poll::Pending
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_of_a_kibibyte_a_second_or_more_carries_each_piece_within_the_stall_limit() {
        for bytes_per_second in (10..30).map(|power| 1usize << power) {
            let piece = piece_bytes(2 * bytes_per_second);
            let crossing = Duration::from_secs_f64(piece as f64 / bytes_per_second as f64);
            assert!(crossing < STALL_LIMIT, "{crossing:?} at {bytes_per_second}");
        }
    }
}
