//! The ids of a handle's writes and calls, which it numbers in sessions.

use foreshore_model::session::ClientSession;
use foreshore_model::{RequestId, Timestamp};
use foreshore_runtime::process_id;
use parking_lot::Mutex;

/// The current session, and the process that began it.
#[derive(Default)]
pub(crate) struct Sessions(Mutex<(u32, ClientSession)>);

impl Sessions {
    /// See [`ClientSession::next`].
    pub fn next(&self, now: Timestamp) -> (RequestId, u32) {
        self.next_in(process_id(), now, rand::random)
    }

    /// A fork inherits both the session and the state of the random numbers. If it gave out its
    /// parent's ids, its writes would be taken for repeats.
    fn next_in(&self, process: u32, now: Timestamp, random: fn() -> u64) -> (RequestId, u32) {
        let (owner, session) = &mut *self.0.lock();
        if *owner != process {
            (*owner, *session) = (process, ClientSession::default());
        }
        session.next(now, || random() ^ (u64::from(process) << u32::BITS))
    }

    /// See [`ClientSession::hear`].
    pub fn hear(&self, request: &RequestId) {
        self.0.lock().1.hear(request);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forks_share_no_id_though_they_draw_the_same_numbers_at_the_same_time() {
        let next = |sessions: &Sessions, process| sessions.next_in(process, Timestamp::MIN, || 7).0;
        let [parent, child, sibling] = [1, 2, 3].map(|process| {
            let inherited = Sessions::default();
            next(&inherited, 1);
            next(&inherited, process)
        });
        assert!(parent != child && parent != sibling && child != sibling);
    }
}
