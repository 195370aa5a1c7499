//! A node's dispatcher, and the feeds from a core or the relay, down streams that keep their order and
//! may break.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;

use foreshore_model::commit::Batch;
use foreshore_model::feed::{FeedEvent, Follow, Members, Prompt};
use foreshore_model::{Error, ErrorKind, Position, Result, Role, Timestamp};
use foreshore_server::{
    Cadence, Dispatcher, Feed, Follower, LogRange, Outgoing, Point, Room, Standing, Turn, Wait,
    has_forked, take_turns,
};
use foreshore_state::{Snapshot, View};
use tokio::sync::{Notify, mpsc, oneshot, watch};

use crate::consensus::SimulatedCore;
use crate::edges::Edge;
use crate::quiet::RelayFeed;
use crate::scheduler::Host;
use crate::setting::{RELAY, identity, member};
use crate::users::Connection;
use crate::world::World;

/// From less than one batch to more than the whole log.
const SIZES: [usize; 3] = [200, 1 << 10, 1 << 20];

/// A feed after its turn, with the position of the view that the turn used.
type Served<S> = Result<(Box<Feed<S>>, Position)>;
type Waiting<S> = Vec<Turn<S, oneshot::Sender<Served<S>>>>;

/// What one process has for its feeds, watches and sinks.
pub struct Feeds<S> {
    pub dispatcher: Arc<Dispatcher<S>>,
    views: watch::Receiver<Arc<View<S>>>,
    waiting: RefCell<Waiting<S>>,
    has_waiting: Notify,
}

impl<S: Snapshot> Feeds<S> {
    /// Parcels may keep `max_bytes` alive.
    pub fn new(views: watch::Receiver<Arc<View<S>>>, max_bytes: u64) -> Rc<Self> {
        let dispatcher = Dispatcher::new(views.clone(), max_bytes);
        Rc::new(Self { dispatcher, views, waiting: RefCell::default(), has_waiting: Notify::new() })
    }

    /// Runs the dispatcher, which is sometimes slow, and gives feeds their turns.
    pub async fn run(self: Rc<Self>, world: Rc<World>) {
        let world = &*world;
        let read = |view: Arc<View<S>>, after: Point| {
            let range = LogRange::read(&view, after, world.rng.pick(&SIZES));
            async move {
                if world.rng.chance(0.3) {
                    world.pause(0..30).await;
                }
                range
            }
        };
        tokio::join!(biased; self.dispatcher.run(read), self.give_turns(world));
    }

    async fn give_turns(&self, world: &World) {
        loop {
            self.has_waiting.notified().await;
            world.pause(0..40).await;
            let mut round = self.waiting.take();
            while !round.is_empty() {
                let (view, mut served) = (self.dispatcher.view(), 0);
                take_turns(&view, &mut round, world.rng.pick(&SIZES), |turn, outcome| {
                    turn.ticket.send(outcome.map(|()| (turn.feed, view.position()))).ok();
                    served += 1;
                });
                if served > 1 {
                    world.note("turns taken together", served);
                }
                drop(view);
                world.pause(0..5).await;
            }
        }
    }

    async fn take_turn(&self, feed: Box<Feed<S>>, bytes: usize, takes_chunk: bool) -> Served<S> {
        let (ticket, served) = oneshot::channel();
        let frame_key = (0, false);
        self.waiting.borrow_mut().push(Turn { feed, bytes, takes_chunk, frame_key, ticket });
        self.has_waiting.notify_one();
        served.await.expect("its turns die with it")
    }
}

struct Stream {
    world: Rc<World>,
    from: Host,
    to: Host,
    /// Of the edge.
    name: String,
    user: Option<Rc<Connection>>,
    /// The members that the edge has asked for, now or for a copy that it resumes.
    asked: Vec<Members>,
    events: mpsc::Sender<Result<FeedEvent>>,
    /// Where the events so far have taken the edge. None until one has named a position.
    sent: Cell<Option<Position>>,
    /// Where the node was when it read the time for the next heartbeat.
    promised: Cell<Position>,
}

/// The edge that a feed is for.
pub struct Follows {
    pub to: Host,
    pub name: String,
    /// If it is a user's.
    pub user: Option<Rc<Connection>>,
}

/// Returns the feed's events, and where to send its prompts.
pub async fn open(
    world: &Rc<World>,
    (edge, from): (&Edge, Host),
    follow: Follow,
) -> Result<(mpsc::Receiver<Result<FeedEvent>>, mpsc::UnboundedSender<Prompt>)> {
    let follows = Follows { to: edge.host(), name: edge.member.name.clone(), user: None };
    open_for(world, (follows, from), follow).await
}

/// As [`open`], for any edge.
pub async fn open_for(
    world: &Rc<World>,
    (Follows { to, name, user }, from): (Follows, Host),
    follow: Follow,
) -> Result<(mpsc::Receiver<Result<FeedEvent>>, mpsc::UnboundedSender<Prompt>)> {
    if !world.carry(to, from).await {
        return Err(Error::unavailable("no answer"));
    }
    let ((events, received), (prompts, prompted)) = (mpsc::channel(4), mpsc::unbounded_channel());
    let resumed = follow.copying.iter().map(|(_, plan)| plan.target.members.clone());
    let asked = Vec::from_iter(resumed.chain([follow.members.with(&name)]));
    let (sent, promised) = Default::default();
    let stream =
        Stream { world: world.clone(), from, to, name, user, asked, events, sent, promised };
    world.spawn(from, async move |world| {
        let Err(end) = match from {
            Host::Core(voter) => {
                let feeds = SimulatedCore { world, voter }.process(|process| process.feeds.clone());
                stream.run(&feeds, follow, prompted).await
            }
            _ => {
                let (relay, _counted) = (world.edge(0), RelayFeed::open(&world));
                let feeds = relay.feeds.borrow().clone().expect("it is up");
                let (name, members) = (&stream.name, &follow.members);
                if stream.user.is_none() {
                    let view = feeds.views.borrow();
                    relay.served.borrow_mut().add_follower(name, members, view.catalog());
                }
                stream.run(&feeds, follow, prompted).await
            }
        };
        assert_ne!(end.kind(), ErrorKind::Internal, "{end}");
        stream.events.send(Err(end)).await.ok();
    });
    Ok((received, prompts))
}

impl Stream {
    async fn start<S: Snapshot>(&self, feeds: &Feeds<S>, follow: Follow) -> Result<Box<Feed<S>>> {
        let (world, views) = (&self.world, &feeds.views);
        let own = match self.from {
            Host::Core(_) => member("core", Role::Core),
            _ => member(RELAY, Role::Edge),
        };
        let edge = match &self.user {
            Some(user) => user.identity(),
            None => identity(&self.name, Role::Edge),
        };
        let follower = Follower::new(own, edge, &follow)?;
        follower.filter(&views.borrow())?;
        let head = |within| world.ask_core(self.from, async move |seat| seat.head(within).await);
        let reaches = |position| {
            let mut views = views.clone();
            async move {
                let reached = views.wait_for(|view| view.replica.has_reached(position));
                world.within(1_000, reached).await.is_some()
            }
        };
        let unknown = follow.held.as_ref().map(|(position, _)| *position);
        let unknown = unknown.filter(|position| !views.borrow().replica.has_reached(*position));
        let forked = match unknown {
            Some(position) => has_forked(position, head, reaches).await?,
            None => false,
        };
        // An edge of an earlier release is sent every previous row.
        let (dispatcher, max_previous) =
            (feeds.dispatcher.clone(), world.rng.pick(&[0, 0, 40, usize::MAX]));
        Feed::new(dispatcher, follower, (follow, forked), max_previous, Box::new(|_| 0))
            .map(Box::new)
    }

    async fn run<S: Snapshot>(
        &self,
        feeds: &Feeds<S>,
        follow: Follow,
        mut prompts: mpsc::UnboundedReceiver<Prompt>,
    ) -> Result<Infallible> {
        let (world, rng) = (&self.world, &self.world.rng);
        let mut feed = self.start(feeds, follow).await?;
        let (bytes, mut cadence) = (rng.pick(&SIZES), Cadence::default());
        let number = rng.number() as u32;
        let fresh_as_of = || {
            self.promised.set(feeds.views.borrow().position());
            self.fresh_as_of()
        };
        // The simulated user's edge sends no prompts.
        let quiet = || world.fleet.quiet(number, world.elapsed()).filter(|_| self.user.is_none());
        // The positions of the views that the feed may have taken its filter from.
        let mut views = Vec::new();
        loop {
            views.push(feed.head());
            let most = if rng.chance(0.05) { 0 } else { usize::MAX };
            let standing = feed.poll(Room { bytes, most })?;
            let wait = (standing == Standing::Level)
                .then(|| cadence.poll(&mut feed, world.elapsed(), fresh_as_of, quiet));
            self.send(feed.take_outgoing(), &views).await?;
            views.retain(|view| view.seq > feed.position().seq);
            views.dedup();
            if let Some(Wait { until, or_moved }) = wait {
                tokio::select! {
                    biased;
                    prompt = prompts.recv() => {
                        let prompt = prompt.ok_or_else(|| Error::unavailable("the edge has left"))?;
                        cadence.prompt(prompt, world.elapsed());
                    }
                    () = feed.touched() => {}
                    () = feed.regranted() => {}
                    () = world.scheduler.sleep(until.saturating_sub(world.elapsed())) => {}
                    () = feed.moved(), if or_moved => {}
                }
            } else if standing == Standing::Behind {
                let view;
                (feed, view) = feeds.take_turn(feed, bytes, rng.chance(0.9)).await?;
                views.push(view);
                cadence.restart();
            }
        }
    }

    fn fresh_as_of(&self) -> Option<Timestamp> {
        match self.from {
            Host::Core(voter) => Some(self.world.core_clock(voter)),
            _ => self.world.edge(0).writer()?.status.borrow().fresh_as_of,
        }
    }

    /// A heartbeat's time is true only if the edge has been sent all that the node had by then.
    fn check_heartbeat(&self, event: &FeedEvent) {
        let position = match event {
            FeedEvent::Batch(batch) => Batch::peek(batch).unwrap().through,
            FeedEvent::Elided(elided) => Batch::peek(&elided.batch).unwrap().through,
            FeedEvent::Copy { position, .. } | FeedEvent::Chunk { position, .. } => *position,
            FeedEvent::CaughtUp { .. } => {
                let (name, promised) = (&self.name, self.promised.get());
                let is_true = self.sent.get().is_none_or(|sent| sent.seq >= promised.seq);
                assert!(is_true, "G6: {name} is told that it has caught up, and lacks {promised}");
                return;
            }
        };
        self.sent.set(Some(position));
    }

    async fn send(&self, messages: Vec<Outgoing>, views: &[Position]) -> Result<()> {
        let events = Vec::from_iter(messages.iter().map(|message| message.event().clone()));
        match &self.user {
            Some(user) => user.check_may_send(&self.world, &events),
            None => {
                self.world.oracle.lock().check_may_read((&self.name, &self.asked), views, &events)
            }
        }
        if messages.iter().any(|message| matches!(message, Outgoing::Shared(_))) {
            self.world.note("message shared", &self.name);
        }
        for event in events {
            if let FeedEvent::Elided(elided) = &event {
                self.world.note("previous rows elided", elided.effects.len());
            }
            self.check_heartbeat(&event);
            let arrives = self.world.carry_on_stream(self.from, self.to).await;
            if !arrives || self.events.send(Ok(event)).await.is_err() {
                return Err(Error::unavailable("the feed broke"));
            }
        }
        Ok(())
    }
}
