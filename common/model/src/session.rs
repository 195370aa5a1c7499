//! Sessions, which let the core forget the outcomes that a client has heard.
//!
//! A session is a run of generated request ids that share their time and the high bits of their
//! nonce. The low bits count the requests. With each request the client also sends `heard`: it has
//! had the answer to every number below that, and will not send any of them again.
//!
//! The id itself is an ordinary generated id. So an attempt that passes through a node which knows
//! nothing of sessions loses only `heard`, and is still recognised as the same request.

use std::collections::VecDeque;
use std::time::Duration;

use crate::{RequestId, Timestamp};

/// How many of the nonce's low bits count the requests.
const NUMBER_BITS: u32 = 24;
const NUMBER_MASK: u64 = (1 << NUMBER_BITS) - 1;

/// A session's row holds the outcomes of this many numbers, from `heard` on.
pub const WINDOW: usize = 1024;
/// An id is as old as its session, so this much comes off the time for which it can be repeated.
const LIFETIME: Duration = Duration::from_secs(10);
/// The core keeps every outcome after an unanswered request, and some are large. So a client does
/// not go on for long with a session in which it waits.
const STALL: Duration = Duration::from_secs(1);

/// What the ids of one session share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionId {
    /// When the session began.
    pub created: Timestamp,
    /// The nonce of its first request.
    pub nonce: u64,
}

impl SessionId {
    /// The session of a generated id, and the id's number in it.
    pub fn of(request: &RequestId) -> Option<(Self, u32)> {
        let RequestId::Generated { created, nonce } = *request else { return None };
        Some((Self { created, nonce: nonce & !NUMBER_MASK }, (nonce & NUMBER_MASK) as u32))
    }

    /// The id of the request with this number.
    pub fn request(self, number: u32) -> RequestId {
        RequestId::Generated { created: self.created, nonce: self.nonce | u64::from(number) }
    }
}

/// A client's side: it gives out ids, and begins a new session whenever the last is of no more use.
#[derive(Debug, Default)]
pub struct ClientSession {
    id: Option<SessionId>,
    heard: u32,
    /// For each number from `heard` on, whether it has been answered.
    answered: VecDeque<bool>,
    /// The `heard` that was last sent, and since when requests have waited behind it.
    waiting: (u32, Timestamp),
}

impl ClientSession {
    /// The id for a new request, and the `heard` to send with it. `now` is the core's time.
    pub fn next(&mut self, now: Timestamp, random: impl FnOnce() -> u64) -> (RequestId, u32) {
        if self.answered.is_empty() || self.waiting.0 != self.heard {
            self.waiting = (self.heard, now);
        }
        let has_room = self.answered.len() < WINDOW
            && u64::from(self.heard) + (WINDOW as u64) < NUMBER_MASK
            && now < self.waiting.1 + STALL;
        let is_current = |id: &SessionId| (id.created..id.created + LIFETIME).contains(&now);
        let id = self.id.filter(|id| has_room && is_current(id)).unwrap_or_else(|| {
            let id = SessionId { created: now, nonce: random() & !NUMBER_MASK };
            *self = Self { id: Some(id), waiting: (0, now), ..Self::default() };
            id
        });
        let number = self.heard + self.answered.len() as u32;
        self.answered.push_back(false);
        (id.request(number), self.heard)
    }

    /// Lets the core forget a request. Call it only if every attempt was answered, and none as
    /// "outcome unknown". An attempt in doubt may be in an edge's outbox, and only the stored outcome
    /// keeps that from taking effect a second time.
    pub fn hear(&mut self, request: &RequestId) {
        let Some((_, number)) = SessionId::of(request).filter(|(id, _)| self.id == Some(*id))
        else {
            return;
        };
        if let Some(answered) = self.answered.get_mut(number.wrapping_sub(self.heard) as usize) {
            *answered = true;
        }
        while self.answered.pop_front_if(|answered| *answered).is_some() {
            self.heard += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Timestamp = Timestamp::from_micros(1_000_000);

    #[test]
    fn heard_never_passes_an_unanswered_request() {
        let mut session = ClientSession::default();
        let [first, second, third] = [(); 3].map(|()| session.next(START, || u64::MAX).0);
        session.hear(&third);
        session.hear(&first);
        assert_eq!(session.next(START, || 0).1, 1);
        session.hear(&second);
        let (fifth, heard) = session.next(START, || 0);
        assert_eq!((SessionId::of(&fifth).unwrap().1, heard), (4, 3));
    }

    #[test]
    fn a_session_ends_when_it_is_full_stalled_or_out_of_date() {
        let hour = Duration::from_hours(1);
        for (unanswered, now, goes_on) in [
            (WINDOW - 1, START, true),
            (WINDOW, START, false),
            (0, START + STALL, true),
            (1, START + STALL, false),
            (0, START + LIFETIME, false),
            (0, START - hour, false),
        ] {
            let mut session = ClientSession::default();
            let (first, _) = session.next(START, || u64::MAX);
            session.hear(&first);
            (0..unanswered).for_each(|_| drop(session.next(START, || u64::MAX)));
            let (next, heard) = session.next(now, || 0);
            let is_same = SessionId::of(&next).unwrap().0 == SessionId::of(&first).unwrap().0;
            assert_eq!((is_same, heard), (goes_on, u32::from(goes_on)), "{unanswered} at {now}");
        }
    }
}
