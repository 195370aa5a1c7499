//! Runs a feed's [`Cadence`] by the size of the fleet and by its edge's prompts.
//!
//! It also pauses the connection's watchdog while the feed is quiet and level, and all that it has sent
//! is acknowledged in time. So a quiet edge costs no timer but the feed's own, and one that has died is
//! found as soon as it is sent anything. At any other time, a quiet feed *owes* its edge something, and
//! the node is told so that it can show the lag.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::Duration;

use foreshore_model::feed::Prompt;
use foreshore_model::user;
use foreshore_net::{Watchdog, WatchdogPause};
use foreshore_protocol::Request;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::cadence::{Cadence, Wait, quiet_among};
use super::link::Link;
use super::machine::Feed;
use crate::Node;

/// After this long without an acknowledgement, the watchdog takes over.
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(1);

/// Counts a node's feeds.
pub(crate) struct OpenFeeds {
    /// All cadences count their time from here.
    epoch: Instant,
    count: AtomicUsize,
    next_number: AtomicU32,
}

impl Default for OpenFeeds {
    fn default() -> Self {
        Self { epoch: Instant::now(), count: AtomicUsize::new(0), next_number: AtomicU32::new(0) }
    }
}

/// What a connection's requests have asked of its feed. An edge has only one at a time.
#[derive(Default)]
pub(crate) struct Prompts {
    pending: Mutex<Prompt>,
    arrived: Notify,
}

impl Prompts {
    /// It does not wait for the request to be answered, since a relay may be unable to pass a report on.
    pub fn note(&self, request: &Request) {
        let new = match request {
            Request::Prompt(prompt) => *prompt,
            Request::Report(_) => Prompt { heartbeat: true, ..Prompt::default() },
            _ => return,
        };
        let mut pending = self.pending.lock();
        pending.heartbeat |= new.heartbeat;
        pending.through = pending.through.max(new.through);
        pending.steady = new.steady.or(pending.steady);
        self.arrived.notify_one();
    }
}

/// The feed counts as open for as long as this lasts.
pub(crate) struct Pacer<'a, N: Node> {
    node: &'a N,
    feeds: &'a OpenFeeds,
    prompts: &'a Prompts,
    watchdog: &'a Watchdog,
    pause: Option<WatchdogPause<'a>>,
    edge: &'a str,
    /// What the node was last told.
    owes: bool,
    /// None if the edge cannot keep quiet.
    number: Option<u32>,
    cadence: Cadence,
}

impl<'a, N: Node> Pacer<'a, N> {
    pub fn new(
        (node, feeds): (&'a N, &'a OpenFeeds),
        (prompts, watchdog): (&'a Prompts, &'a Watchdog),
        (edge, keeps_quiet): (&'a str, bool),
    ) -> Self {
        feeds.count.fetch_add(1, Relaxed);
        node.note_feed(edge, true);
        let number = keeps_quiet.then(|| feeds.next_number.fetch_add(1, Relaxed));
        let cadence = Cadence::default();
        Self { node, feeds, prompts, watchdog, pause: None, edge, owes: false, number, cadence }
    }

    /// Sends a level feed's messages, with whatever is due. Returns when to call again, and whether to do
    /// so as soon as the log has moved.
    pub(super) fn send(
        &mut self,
        feed: &mut Feed<N::Snapshot>,
        link: &mut Link<'_>,
        now: Instant,
    ) -> (Instant, bool) {
        let (node, feeds, number, watchdog) = (self.node, self.feeds, self.number, self.watchdog);
        let (prompt, elapsed) = (mem::take(&mut *self.prompts.pending.lock()), now - feeds.epoch);
        self.cadence.prompt(prompt, elapsed);
        let quiet = || quiet_among(feeds.count.load(Relaxed), number?, elapsed);
        let Wait { until, or_moved } =
            self.cadence.poll(feed, elapsed, || node.fresh_as_of(), quiet);
        link.send(feed.take_outgoing());

        let (until, is_quiet) = (feeds.epoch + until, self.cadence.is_quiet());
        let since = link.unacknowledged_since(now);
        let due = since.map(|since| since + ACKNOWLEDGEMENT_TIMEOUT);
        let is_overdue = due.is_some_and(|due| due <= now);
        self.set_owed(since.filter(|_| is_overdue).map(|since| now - since));
        if is_quiet && !is_overdue {
            self.pause.get_or_insert_with(|| watchdog.pause());
        } else {
            self.pause = None;
        }
        let next_look = if is_overdue { Some(now + ACKNOWLEDGEMENT_TIMEOUT) } else { due };
        (next_look.filter(|_| is_quiet).map_or(until, |look| look.min(until)), or_moved)
    }

    pub(super) async fn prompted(&self) {
        self.prompts.arrived.notified().await;
    }

    /// For a feed that waits for room or for a turn. One that is behind tells its edge when it is level.
    pub(super) fn interrupt(&mut self, is_behind: bool) {
        self.pause = None;
        self.set_owed(Some(Duration::ZERO));
        if is_behind {
            self.cadence.restart();
        }
    }

    fn set_owed(&mut self, age: Option<Duration>) {
        // A user's edge has no report of its own to amend.
        let age = age.filter(|_| self.cadence.is_quiet() && !user::is_name(self.edge));
        let has_changed = mem::replace(&mut self.owes, age.is_some()) != age.is_some();
        // What is overdue is noted at each look, since the end of the edge's last feed clears the note.
        if has_changed || age > Some(Duration::ZERO) {
            self.node.note_owed(self.edge, age);
        }
    }
}

impl<N: Node> Drop for Pacer<'_, N> {
    fn drop(&mut self) {
        self.set_owed(None);
        self.feeds.count.fetch_sub(1, Relaxed);
        self.node.note_feed(self.edge, false);
    }
}
