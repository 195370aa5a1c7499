//! A node's log in memory with its dispatcher, and what the dispatcher promises to any subscriber.

use std::future::ready;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};

use bytes::Bytes;
use foreshore_model::codec::Encode;
use foreshore_model::commit::{Batch, Commit, Effect};
use foreshore_model::merge::Cell;
use foreshore_model::{
    Error, Format, Mode, Namespace, Position, Priority, Scopes, Timestamp, Version,
};
use foreshore_state::conformance::{MemoryLog, MemorySnapshot};
use foreshore_state::{OutboxPosition, Pending, Replica, Undone, View, keys};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::sync::watch;

use super::mailbox::MAX_PARCELS;
use super::{Dispatcher, Interest, LogRange, Next, Subscription};

pub(crate) struct Rig {
    replica: Replica,
    log: MemoryLog,
    views: watch::Sender<Arc<View<MemorySnapshot>>>,
    pub dispatcher: Arc<Dispatcher<MemorySnapshot>>,
    running: LocalBoxFuture<'static, ()>,
}

impl Rig {
    /// The parcels in mailboxes may keep `max_bytes` alive.
    pub fn new(max_bytes: u64) -> Self {
        let (replica, log) = (Replica::default(), MemoryLog::default());
        let first = View::new(MemorySnapshot::new(), replica.clone(), log.commits());
        let views = watch::Sender::new(Arc::new(first));
        let dispatcher = Dispatcher::new(views.subscribe(), max_bytes);
        let own = dispatcher.clone();
        let running = async move {
            own.run(|view, after| ready(LogRange::read(&view, after, usize::MAX))).await;
        };
        Self { replica, log, views, dispatcher, running: running.boxed_local() }
    }

    pub fn position(&self) -> Position {
        self.replica.position
    }

    /// Commits each effect by itself, all in one batch, and dispatches that.
    pub fn commit(&mut self, effects: impl IntoIterator<Item = Effect>) {
        self.append(effects);
        self.publish(|_| ());
    }

    fn append(&mut self, effects: impl IntoIterator<Item = Effect>) {
        let mut batch = Batch::starting(self.position(), Timestamp::default());
        for effect in effects {
            let position = Position { seq: batch.through.seq + 1, ..batch.through };
            let (time, author, priority) = (batch.time, "till".into(), Priority::Foreground);
            batch.push(Commit { position, time, author, priority, effects: vec![effect] });
        }
        self.replica.apply(&batch, &mut Vec::new()).unwrap();
        self.log.push(&batch);
    }

    fn publish(&mut self, change: impl FnOnce(&mut View<MemorySnapshot>)) {
        let mut view = View::new(MemorySnapshot::new(), self.replica.clone(), self.log.commits());
        change(&mut view);
        self.views.send_replace(Arc::new(view));
        assert!(self.running.as_mut().now_or_never().is_none());
    }

    fn subscribe(&self, scope: &str) -> Subscription<MemorySnapshot> {
        self.dispatcher.subscribe(Interest::new(scopes(scope))).unwrap().0
    }
}

pub(crate) fn scopes(text: &str) -> Scopes {
    text.split_whitespace().map(|scope| scope.parse().unwrap()).collect()
}

pub(crate) fn key(id: &str) -> Bytes {
    keys::item(&Namespace::new("n", Mode::Serial, Format::Bytes, 1), id, b"")
}

/// Of a row with this many bytes, in namespace `n`.
pub(crate) fn put(id: &str, bytes: usize) -> Effect {
    Effect::Item { key: key(id), row: Some(vec![7; bytes].into()), previous: None }
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// Which of these futures, each of them waiting, `event` wakes.
pub(crate) fn woken_by<F: Future>(
    waiting: impl IntoIterator<Item = F>,
    event: impl FnOnce(),
) -> Vec<usize> {
    let start = |future: F| {
        let (mut future, woken) = (Box::pin(future), Arc::<Woken>::default());
        let waker = Waker::from(woken.clone());
        assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        (future, woken)
    };
    let waiting = Vec::from_iter(waiting.into_iter().map(start));
    event();
    (0..waiting.len()).filter(|index| waiting[*index].1.0.load(Relaxed)).collect()
}

fn untouched_through(
    subscription: &Subscription<MemorySnapshot>,
    position: Position,
) -> Option<u64> {
    subscription.untouched_after(position).map(|end| end.position.seq)
}

#[test]
fn each_subscriber_gets_its_own_commits_of_a_batch_and_the_others_are_not_woken() {
    let (mut rig, start) = (Rig::new(1 << 20), Position::ORIGIN);
    let all = Vec::from_iter((0..200).map(|n| rig.subscribe(&format!("n/{n}/"))));
    let commit = || rig.commit((0..100).map(|n| put(&format!("{n}/a"), 10)));
    let woken = woken_by(all.iter().map(|it| it.touched(start)), commit);
    assert_eq!(woken, Vec::from_iter(0..100));
    assert_eq!(rig.dispatcher.counts().parcels, 100);

    for (n, subscription) in all.iter().enumerate() {
        match subscription.next(start) {
            Next::Parcel(parcel) => {
                let batch = parcel.decode_after(start).unwrap();
                assert_eq!(Vec::from_iter(batch.effects()), [&put(&format!("{n}/a"), 10)]);
                assert_eq!(batch.through, rig.position());
                assert_eq!(untouched_through(subscription, start), None);
            }
            _ => assert_eq!((n >= 100, untouched_through(subscription, start)), (true, Some(100))),
        }
        assert!(matches!(subscription.next(rig.position()), Next::Level));
    }
}

#[test]
fn a_subscriber_reads_for_itself_what_came_before_its_subscription() {
    let mut rig = Rig::new(1 << 20);
    rig.commit([put("a", 10)]);
    let (subscription, from) = (rig.subscribe("n/a"), rig.position());
    rig.commit([put("b", 10)]);
    assert!(matches!(subscription.next(Position::ORIGIN), Next::Behind));
    assert_eq!(untouched_through(&subscription, Position::ORIGIN), None);
    assert_eq!(untouched_through(&subscription, from), Some(2));
}

#[test]
fn a_subscriber_that_takes_nothing_keeps_little_alive_and_is_dropped() {
    let mut rig = Rig::new(64 << 10);
    let (frozen, untouched) = (rig.subscribe("n/a"), rig.subscribe("n/b"));
    (0..MAX_PARCELS + 10).for_each(|_| rig.commit([put("a", 4_000)]));
    let counts = rig.dispatcher.counts();
    assert_eq!((counts.subscriptions, counts.overflows), (1, 1));
    assert_eq!(untouched_through(&untouched, Position::ORIGIN), Some(rig.position().seq));

    let at = |seq: usize| frozen.next(Position { seq: seq as u64, ..Position::ORIGIN });
    assert!(matches!(at(0), Next::Behind));
    let kept = (0..MAX_PARCELS).filter(|seq| matches!(at(*seq), Next::Parcel(_))).count();
    assert!((8..=16).contains(&kept), "{kept}");
    assert!(matches!(at(MAX_PARCELS), Next::Dropped));
}

#[test]
fn live_queries_that_are_not_read_are_dropped_once_together_they_hold_too_much() {
    let mut rig = Rig::new(1 << 20);
    let live = |n: usize| Interest::new(scopes(&format!("n/{n}/"))).for_live_query();
    let all = Vec::from_iter((0..7).map(|n| rig.dispatcher.subscribe(live(n)).unwrap().0));
    // Each gets about 1.5 MB, which its own mailbox has room for. Only the first is read.
    for n in 0..7 {
        assert_eq!(rig.dispatcher.counts().subscriptions, 7);
        rig.commit((0..700).map(|item| put(&format!("{n}/{item:01000}"), 10)));
        assert!(all[0].take_invalidations().is_some());
    }
    assert_eq!(rig.dispatcher.counts().subscriptions, 1);
    assert!(all[1..].iter().all(|it| it.take_invalidations().is_none()));
}

#[test]
fn all_are_dropped_where_the_log_stops_leading_on() {
    let narrow: fn(&mut View<MemorySnapshot>) = |view| view.held = Some(scopes("n/a").into());
    let install: fn(&mut View<MemorySnapshot>) =
        |view| *view = View::without_log(MemorySnapshot::new(), view.replica.clone());
    for change in [narrow, install] {
        let mut rig = Rig::new(1 << 20);
        let subscription = rig.subscribe("n/a");
        rig.commit([put("b", 10)]);
        rig.append([put("a", 10)]);
        let woken = woken_by([subscription.touched(Position::ORIGIN)], || rig.publish(change));
        assert_eq!(woken, [0]);
        assert!(matches!(subscription.next(Position::ORIGIN), Next::Dropped));
        assert_eq!(untouched_through(&subscription, Position::ORIGIN), Some(1));

        // It has the number of the one that was dropped.
        let renewed = rig.subscribe("n/a");
        drop(subscription);
        assert!(matches!(renewed.next(rig.position()), Next::Level));
        assert_eq!(rig.dispatcher.counts().subscriptions, 1);
    }
}

#[test]
fn pending_and_undone_writes_wake_only_those_who_watch_them() {
    let (mut rig, mut outbox) = (Rig::new(1 << 20), Pending::default());
    let interests = ["n/a", "n/b"].map(|scope| Interest::new(scopes(scope)).with_outbox());
    let [a, b] = interests.map(|interest| rig.dispatcher.subscribe(interest).unwrap().0);
    let all = [&a, &b, &rig.subscribe("n")];
    assert!(a.take_outbox_news().1 && b.take_outbox_news().1);
    let row = Some(Cell::deleted(Timestamp::default(), Version(Position::ORIGIN)).to_bytes());
    let delete = |id: &str| -> Arc<[Effect]> {
        Arc::new([Effect::Item { key: key(id), row: row.clone(), previous: None }])
    };
    let mut woken_for = |outbox: &Pending| {
        let publish = || rig.publish(|view| view.pending = outbox.clone());
        woken_by(all.map(|it| it.touched(Position::ORIGIN)), publish)
    };

    outbox.insert(1, delete("a")).unwrap();
    assert_eq!(woken_for(&outbox), [0]);
    assert_eq!(a.take_outbox_news(), (OutboxPosition::default(), true));
    assert_eq!(b.take_outbox_news(), (OutboxPosition { pending: 1, undone: 0 }, false));

    let (cause, position) = (Error::denied("no"), Position::ORIGIN);
    outbox.add_undone(2, Undone { effects: delete("b"), cause, position });
    assert_eq!(woken_for(&outbox), [1]);
    assert_eq!(a.take_outbox_news(), (OutboxPosition { pending: 1, undone: 2 }, false));
}

#[test]
fn nobody_waits_for_a_dispatcher_that_has_stopped() {
    let mut rig = Rig::new(1 << 20);
    let subscription = rig.subscribe("n");
    rig.publish(|_| ());
    let mut touched = pin!(subscription.touched(Position::ORIGIN));
    assert!(touched.as_mut().now_or_never().is_none());
    drop(rig.running);
    assert!(touched.now_or_never().is_some());
    assert!(rig.dispatcher.subscribe(Interest::default()).is_none());
}
