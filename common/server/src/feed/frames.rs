//! Encodes a feed's messages, and decides where each frame waits: in the feed's window, or in the spool.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use bytes::Bytes;
use foreshore_model::feed::FeedEvent;
use foreshore_net::Frames;
use foreshore_protocol::Reply;
use futures::task::AtomicWaker;

use super::budget::{ALLOWANCE, Budget, Charge, OVERHEAD};
use super::cursor::Outgoing;
use super::spool::{Spool, Spooled};
use crate::dispatch::FrameKey;

pub(super) enum Frame {
    Held(Held),
    /// With how much of it has been read.
    Spooled(Arc<Spooled>, usize),
}

/// A frame or a part of one that is in its feed's window, with a charge unless the allowance covers it.
pub(super) struct Held {
    pub bytes: Bytes,
    pub charge: Option<Arc<Charge>>,
}

/// The weight of all that an edge has acknowledged.
#[derive(Default)]
pub(super) struct Acknowledged {
    weight: AtomicU64,
    /// Set only while the feed waits for room, so that other acknowledgements wake nothing.
    pub waker: AtomicWaker,
}

impl Acknowledged {
    pub fn get(&self) -> u64 {
        self.weight.load(Acquire)
    }

    pub fn add(&self, weight: u64) {
        self.weight.fetch_add(weight, Release);
        self.waker.wake();
    }
}

/// All that it takes to encode a feed's next messages, on any thread.
pub(super) struct Encoding {
    pub key: FrameKey,
    pub compress_chunks: bool,
    /// What the edge has lately acknowledged.
    pub earned: usize,
    /// The weight of all that has entered the window. None behind a spooled frame, since the parts of
    /// that could find the window full of frames that must follow them.
    pub entered: Option<u64>,
    pub acknowledged: Arc<Acknowledged>,
}

impl Encoding {
    pub fn encode(
        mut self,
        messages: Vec<Outgoing>,
        budget: &Arc<Budget>,
        spool: &Arc<Spool>,
    ) -> impl Iterator<Item = Frame> {
        messages.into_iter().map(move |message| {
            let bytes = match message {
                Outgoing::Own(event) => self.frame(event),
                Outgoing::Shared(cut) => cut.frame(self.key, || self.frame(cut.event.clone())),
            };
            match self.hold(bytes, budget) {
                Ok(held) => Frame::Held(held),
                Err(bytes) => Frame::Spooled(spool.keep(bytes), 0),
            }
        })
    }

    fn frame(&self, event: FeedEvent) -> Bytes {
        let ((id, compress), is_chunk) = (self.key, matches!(event, FeedEvent::Chunk { .. }));
        let mut frames = Frames::new(if is_chunk { self.compress_chunks } else { compress });
        frames.push_reply(id, &Reply::Feed(event));
        frames.into_bytes()
    }

    /// Gives the frame back if the window has no room. A feed's last message may take it past its
    /// window by as much again.
    fn hold(&mut self, bytes: Bytes, budget: &Arc<Budget>) -> Result<Held, Bytes> {
        let Some(before) = self.entered.take() else { return Err(bytes) };
        let weight = bytes.len() + OVERHEAD;
        let held = (before - self.acknowledged.get()) as usize + weight;
        let needs_charge = held > ALLOWANCE;
        let may_borrow = needs_charge && held <= 2 * budget.window(self.earned);
        let charge = if may_borrow { budget.charge(weight) } else { None };
        if needs_charge && charge.is_none() {
            return Err(bytes);
        }
        self.entered = Some(before + weight as u64);
        Ok(Held { bytes, charge })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::SpoolDisk;

    /// A letter for each frame: `o` in the feed's own allowance, `b` in the budget, `s` in the spool.
    fn places(budget: &Arc<Budget>, earned: usize, kibibytes: &[usize]) -> String {
        let (key, entered, acknowledged) = ((1, false), Some(0), Arc::default());
        let encoding = Encoding { key, compress_chunks: false, earned, entered, acknowledged };
        let batch = |size: &usize| Outgoing::Own(FeedEvent::Batch(vec![0; *size << 10].into()));
        let (messages, spool) =
            (kibibytes.iter().map(batch), Spool::new(SpoolDisk::with("", 0), 1 << 20));
        let frames = Vec::from_iter(encoding.encode(messages.collect(), budget, &spool));
        let letter = |frame: &Frame| match frame {
            Frame::Held(Held { charge: None, .. }) => 'o',
            Frame::Held(_) => 'b',
            Frame::Spooled(..) => 's',
        };
        frames.iter().map(letter).collect()
    }

    #[test]
    fn a_feed_holds_only_what_its_edge_has_earned_and_goes_on_without_the_budget() {
        let budget = Budget::new(4 << 20);
        assert_eq!(places(&budget, 0, &[20, 20, 3_000, 1]), "obss");
        let _half = budget.charge(2 << 20).unwrap();
        assert_eq!(places(&budget, 0, &[20, 20]), "os");
        assert_eq!(places(&budget, 500 << 10, &[20, 500, 900]), "obs");
        let _rest = budget.charge(2 << 20).unwrap();
        assert_eq!(places(&budget, 500 << 10, &[20, 10, 10]), "oos");
    }
}
