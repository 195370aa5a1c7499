//! An edge's process: its starts and stops, and the network between its replica and its upstream.
//!
//! The replica, its log, its redb storage and the writer's queue are the product's own.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foreshore_core::machines::not_leading;
use foreshore_edge::EdgeOptions;
use foreshore_edge::machines::{EdgeSnapshot, Uplink, WriterHandle, WriterLoop, wait_for_patches};
use foreshore_edge_replica::{DAMAGE_FOLDER, OutboxBatch, OutboxSender, Served};
use foreshore_model::catalog::Member;
use foreshore_model::feed::{FeedEvent, Follow, MemberClass, Members};
use foreshore_model::{Error, Result, Role, Rows, Scopes};
use foreshore_state::{Direction, Snapshot, Table};
use futures::FutureExt;
use tokio::sync::watch;

use crate::consensus::{SimulatedCore, VOTERS};
use crate::disk::Disk;
use crate::feeds::Feeds;
use crate::live::follow_queries;
use crate::oracle::EdgeObserver;
use crate::quiet::{Prompter, keep_prompting};
use crate::scheduler::Host;
use crate::setting::{RELAY, identity, member, some_rows};
use crate::world::World;
use crate::{feeds, workload};

pub const THE_RELAY: Host = Host::Edge(0);

/// Whom an edge follows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Cores,
    Relay,
    Either,
}

pub struct Edge {
    pub index: usize,
    pub member: Arc<Member>,
    pub disk: Disk,
    pub wanted: RefCell<Rows>,
    /// Whom its options have it serve, and whom it has taken on besides.
    pub serves: Cell<MemberClass>,
    pub served: RefCell<Served>,
    pub observer: RefCell<EdgeObserver>,
    pub options: EdgeOptions,
    pub prompter: Prompter,
    /// None while it is down.
    pub feeds: RefCell<Option<Rc<Feeds<EdgeSnapshot>>>>,
    route: Route,
    writer: RefCell<Option<Rc<WriterHandle>>>,
    /// Whether its power goes too, when its disk next fails.
    pub will_lose_power: Cell<bool>,
}

impl Edge {
    pub fn add(world: &Rc<World>, name: &str, route: Route) -> Rc<Self> {
        let disk = Disk::new(world.rng.clone(), world.scheduler.time.clone());
        let (rng, mut options) = (&world.rng, EdgeOptions::new("edge"));
        options.log_bytes = rng.pick(&[1 << 10, 8 << 10, 1 << 20]);
        options.memory_budget = rng.pick(&[32 << 10, 16 << 20]);
        options.outbox_bytes = rng.pick(&[4 << 10, 1 << 20, 1 << 20]);
        Self::on_machine(
            world,
            member(name, Role::Edge),
            route,
            (disk, options, EdgeObserver::default()),
        )
    }

    /// A second edge with this one's folder as it is now, and so its name and its outbox.
    pub fn duplicate(&self, world: &Rc<World>) -> Rc<Self> {
        let machine = (self.disk.duplicate(), self.options.clone(), self.observer.borrow().clone());
        Self::on_machine(world, self.member.clone(), self.route, machine)
    }

    fn on_machine(
        world: &Rc<World>,
        member: Arc<Member>,
        route: Route,
        (disk, options, observer): (Disk, EdgeOptions, EdgeObserver),
    ) -> Rc<Self> {
        let wanted =
            if member.name == RELAY { Scopes::all().into() } else { some_rows(&world.rng) };
        let index = world.edges.borrow().len();
        let edge = Rc::new(Self {
            index,
            member,
            disk,
            wanted: wanted.into(),
            serves: Cell::new(MemberClass::Nobody),
            served: RefCell::default(),
            observer: observer.into(),
            options,
            prompter: Prompter::new(world),
            route,
            writer: RefCell::default(),
            feeds: RefCell::default(),
            will_lose_power: Cell::new(false),
        });
        world.edges.borrow_mut().push(edge.clone());
        world.scheduler.spawn(Host::Outside, workload::use_edge(world.clone(), edge.clone()));
        edge
    }

    pub fn host(&self) -> Host {
        Host::Edge(self.index)
    }

    pub fn wanted_members(&self) -> Members {
        self.served.borrow().wanted(&Members { all: self.serves.get(), ..Members::none() })
    }

    /// None while it is down.
    pub fn writer(&self) -> Option<Rc<WriterHandle>> {
        self.writer.borrow().clone()
    }

    pub fn start(self: &Rc<Self>, world: &Rc<World>) {
        let (writer, mut writer_loop) =
            match WriterHandle::open(&self.options, Arc::new(self.disk.boot())) {
                _ if self.disk.has_failed() => return self.stop(world),
                Ok((writer, writer_loop)) => (Rc::new(writer), writer_loop),
                Err(error) => panic!("G1: edge {} does not start: {error}", self.index),
            };
        world.note("edge started", self.index);
        if self.meets_damage(&writer) {
            world.note("damage met after a start", self.index);
            writer.discard_damaged_state().now_or_never().expect("the queue is empty").unwrap();
            let outcome = writer_loop.step();
            if self.disk.has_failed() {
                return self.stop(world);
            }
            outcome.unwrap_or_else(|error| panic!("G6: edge {} has stopped: {error}", self.index));
        }
        *self.writer.borrow_mut() = Some(writer.clone());
        for report in self.disk.read_files(&self.options.dir.join(DAMAGE_FOLDER)) {
            let report = String::from_utf8_lossy(&report);
            world.note("edge reported damage", format_args!("{} {report:?}", self.index));
            self.observer.borrow_mut().hear_of_damage(self.index, &report);
        }
        self.check(world, &writer);
        let (spawn, host) = (&world.scheduler, self.host());
        let feeds = Feeds::new(writer.views.clone(), self.options.log_bytes);
        *self.feeds.borrow_mut() = Some(feeds.clone());
        spawn.spawn(
            host,
            workload::watch(world.clone(), writer.views.clone(), feeds.dispatcher.clone()),
        );
        spawn.spawn(host, follow_queries(world.clone(), feeds.dispatcher.clone()));
        spawn.spawn(host, feeds.run(world.clone()));
        spawn.spawn(host, self.clone().run_writer(world.clone(), writer.clone(), writer_loop));
        spawn.spawn(host, self.clone().run_sessions(world.clone(), writer));
    }

    /// A start checks only part of the state file. This reads the rest, by scans and by gets, since
    /// the checks of each view expect their reads to succeed.
    fn meets_damage(&self, writer: &WriterHandle) -> bool {
        let view = writer.views.borrow().clone();
        let tables = [Table::Catalog, Table::Field].into_iter().chain(Table::SCOPED);
        let mut rows = tables.flat_map(|it| view.snapshot.scan(it.range(), Direction::Forward));
        let read = rows.try_for_each(|row| {
            let (key, row) = row?;
            assert_eq!(view.snapshot.get(&key)?, Some(row), "G6: a get and a scan differ");
            Ok(())
        });
        read.is_err_and(|error: Error| {
            let is_named = error.message().contains("is corrupt");
            assert!(is_named && self.observer.borrow().has_rotted, "G6: {error}");
            true
        })
    }

    /// Kills the process, and has it started again in a while.
    pub fn stop(self: &Rc<Self>, world: &Rc<World>) {
        if let Some(writer) = self.writer.take() {
            let view = writer.views.borrow().clone();
            self.observer.borrow_mut().check_progress(&world.oracle.lock(), self.index, &view);
        }
        let how = match (self.disk.has_failed(), self.will_lose_power.get()) {
            (true, true) => "edge lost power in a write",
            (true, false) => "edge's disk filled",
            (false, true) => "edge lost power",
            (false, false) => "edge crashed",
        };
        world.note(how, self.index);
        self.disk.halt();
        self.feeds.take();
        world.scheduler.kill(|host| host == self.host());
        if self.will_lose_power.take() {
            self.disk.lose_power();
        }
        let edge = self.clone();
        world.spawn(Host::Outside, async move |world| {
            world.pause(10..1500).await;
            edge.start(&world);
        });
    }

    fn check(&self, world: &World, writer: &WriterHandle) {
        let view = writer.views.borrow().clone();
        let mut observer = self.observer.borrow_mut();
        observer.check(&mut world.oracle.lock(), self.index, &view, self.options.outbox_bytes);
        world.oracle.lock().check_members(&self.member.name, &view);
    }

    async fn run_writer(
        self: Rc<Self>,
        world: Rc<World>,
        writer: Rc<WriterHandle>,
        mut writer_loop: WriterLoop,
    ) {
        let mut views = writer.views.clone();
        loop {
            world.pause(if world.rng.chance(0.02) { 50..400 } else { 1..30 }).await;
            let outcome = writer_loop.step();
            if self.disk.has_failed() {
                return self.stop(&world);
            }
            outcome.unwrap_or_else(|error| panic!("edge {} has stopped: {error}", self.index));
            if self.disk.has_compacted() {
                world.note("state file compacted", self.index);
            }
            if views.has_changed().unwrap() {
                let view = views.borrow_and_update().clone();
                let (position, pending) = (view.position(), view.pending.span());
                let held = view.held.as_ref().map(|_| view.held_rows().to_string());
                let shown = format_args!("{} {position} {pending:?} {held:?}", self.index);
                world.note("edge view checked", shown);
                self.check(&world, &writer);
            }
        }
    }

    async fn run_sessions(self: Rc<Self>, world: Rc<World>, writer: Rc<WriterHandle>) {
        loop {
            let upstream = match self.route {
                Route::Relay => THE_RELAY,
                Route::Either if world.rng.chance(0.5) => THE_RELAY,
                _ => Host::Core(world.rng.below(VOTERS)),
            };
            let uplink = watch::Sender::<Uplink>::default();
            let Err(cause) = tokio::select! {
                biased;
                ended = self.follow(&world, &writer, upstream, &uplink) => ended,
                ended = self.deliver(&world, &writer, upstream, &uplink) => ended,
            };
            world.note("session ended", format_args!("{} with {upstream:?}: {cause}", self.index));
            writer.end_feed(Rows::default()).await.unwrap();
            world.pause(20..200).await;
        }
    }

    async fn follow(
        &self,
        world: &Rc<World>,
        writer: &WriterHandle,
        upstream: Host,
        uplink: &watch::Sender<Uplink>,
    ) -> Result<Infallible> {
        let wanted = self.wanted.borrow().clone();
        if writer.status.borrow().is_position_lost {
            let head = self
                .ask_core(world, upstream, async |core: SimulatedCore, _| core.head(None).await);
            writer.restore_position(head.await?).await?;
            world.note("edge's position restored", self.index);
        }
        let has_alternatives = self.route != Route::Relay;
        let follow = Follow { has_alternatives, ..writer.end_feed(wanted.clone()).await? };
        self.served.borrow_mut().forget_missing(writer.views.borrow().catalog());
        let members = self.wanted_members();
        let (mut feed, prompts) =
            feeds::open(world, (self, upstream), follow.serving(members.clone())).await?;
        self.prompter.begin_feed(world);
        let mut prompting = pin!(keep_prompting(world, (self, writer), (upstream, prompts)));
        let needs_others = || writer.status.borrow().is_live && self.wanted_members() != members;
        while *self.wanted.borrow() == wanted && !needs_others() {
            let event = tokio::select! {
                biased;
                broken = &mut prompting => return Err(broken),
                event = world.within(2_000, feed.recv()) => event,
            };
            if event.is_none() && self.prompter.is_quiet() {
                continue;
            }
            let event = event.flatten().ok_or_else(|| Error::unavailable("the feed broke"))??;
            if let FeedEvent::CaughtUp { quiet, .. } = &event {
                self.prompter.set_quiet(world, *quiet);
            }
            if let FeedEvent::Copy { position, plan, forked, .. } = &event {
                let kind = match (forked, &plan.kept) {
                    (true, _) => "copy after a fork",
                    (false, Some(_)) => "copy in place",
                    (false, None) => "copy apart",
                };
                let target = plan.target.rows();
                if !plan.kept_where.is_empty() && !plan.keeps_filtered {
                    world.note("filter changed in place", self.index);
                }
                world.note(
                    kind,
                    format_args!("{} from {upstream:?} at {position}: {target}", self.index),
                );
            }
            if let FeedEvent::Chunk { until: None, .. } = &event {
                let held_up = |cause: Error| {
                    world.note("copy held up by a patch", self.index);
                    if has_alternatives { Err(cause) } else { Ok(()) }
                };
                wait_for_patches(writer, uplink.subscribe(), held_up).await?;
            }
            writer.feed(event).await?;
        }
        Err(Error::unavailable("the scopes or the members changed"))
    }

    async fn deliver(
        &self,
        world: &Rc<World>,
        writer: &WriterHandle,
        upstream: Host,
        uplink: &watch::Sender<Uplink>,
    ) -> Result<Infallible> {
        self.check_clock(world, writer, upstream).await;
        writer.correct_stamps().await?;
        let mut sender = OutboxSender::default();
        let sleep =
            |time: Duration| world.within(time.as_millis() as u64, std::future::pending::<()>());
        loop {
            let max_bytes = world.rng.pick(&[0, 2 << 10]);
            let OutboxBatch { entries, deliveries, .. } =
                writer.next_batch(&mut sender, max_bytes, sleep).await?;
            let tickets = entries.iter().map(|entry| (self.index, *entry));
            let deliveries: Vec<_> = tickets.zip(deliveries).collect();
            let deliver =
                async move |core: SimulatedCore, hops| core.deliver(hops, deliveries).await;
            match self.ask_core(world, upstream, deliver).await {
                Ok(decisions) => {
                    world.note(
                        "outbox delivered",
                        format_args!("{} {entries:?} {decisions:?}", self.index),
                    );
                    let decisions = sender.delivered(entries, decisions)?;
                    let decided = decisions.last().map_or(0, |(entry, _)| *entry);
                    writer.record_decisions(decisions).await?;
                    uplink.send_replace(Uplink { decided, failure: None });
                }
                Err(cause) => {
                    // A real core would take the request to the leader, and the edge would only wait.
                    if cause != not_leading() {
                        uplink.send_modify(|uplink| uplink.failure = Some(cause));
                    }
                    world.pause(20..200).await;
                }
            }
        }
    }

    async fn check_clock(&self, world: &Rc<World>, writer: &WriterHandle, upstream: Host) {
        let time = async |core: SimulatedCore, _| {
            core.confirm_leader().await.map(|()| core.world.core_clock(core.voter))
        };
        loop {
            let sent: Duration = world.elapsed();
            match self.ask_core(world, upstream, time).await {
                Ok(reading) => return writer.clock.calibrate(reading, world.elapsed() - sent),
                Err(_) => world.pause(20..200).await,
            }
        }
    }

    /// `answer` is told the edges that the request came through.
    async fn ask_core<T: 'static>(
        &self,
        world: &Rc<World>,
        upstream: Host,
        answer: impl AsyncFnOnce(SimulatedCore, Vec<String>) -> Result<T> + Clone + 'static,
    ) -> Result<T> {
        let name = self.member.name.clone();
        if upstream != THE_RELAY {
            return world.ask_core(self.host(), async |core| answer(core, vec![name]).await).await;
        }
        let forward = async move |world: Rc<World>| {
            let relay = world.edge(0);
            // A real relay takes an edge on as it connects, which may be before it asks for a feed.
            relay.served.borrow_mut().add(&name);
            let view = relay.writer().expect("it is up").views.borrow().clone();
            let caller = identity(&name, Role::Edge).caller(&relay.member, view.catalog(), &[])?;
            let hops = [caller.chain, vec![RELAY.into()]].concat();
            world.ask_core(THE_RELAY, async |core| answer(core, hops).await).await
        };
        world.ask((self.host(), THE_RELAY), forward).await
    }
}
