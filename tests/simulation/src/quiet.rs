//! Quiet feeds: an edge's reports and prompts, and what they keep true.
//!
//! Some runs take their few edges to be part of a large fleet, so that the feeds go quiet. The
//! cadence, the edge's needs, its schedule of reports and the core's leases are the product's own.
//! No bound on time holds under faults, so those are checked once the cluster has settled.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foreshore_core::machines::{Records, TICK};
use foreshore_edge::machines::{Needs, WriterHandle};
use foreshore_model::catalog::Member;
use foreshore_model::feed::{Prompt, Quiet};
use foreshore_model::{Error, Report, Role};
use foreshore_net::ReportSchedule;
use foreshore_server::{Need, quiet_among};
use foreshore_state::{Catalog, Entry};
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use crate::edges::Edge;
use crate::rng::SeededRng;
use crate::scheduler::Host;
use crate::setting::{EDGES, member};
use crate::world::{START, World};

/// The larger ones have intervals of 3, 5 and 25 s.
const FLEET_SIZES: [usize; 6] = [1, 1, 1, 201, 500, 2_500];
/// What the reads on some edges allow.
const MAX_STALE: Duration = Duration::from_secs(5);
/// What a relay's heartbeats, the network and two writers can add to an interval.
const MOST_DELAY: Duration = Duration::from_secs(3);
/// How long the bounds are checked for.
const CALM_PERIOD: Duration = Duration::from_secs(10);

pub struct Fleet {
    /// How many feeds each node takes itself to have.
    size: usize,
    /// Only differences from it are used, so the real time does not affect a run.
    epoch: Instant,
    /// The leader's, which knows of edges only by their reports, as if a relay fed them all.
    records: RefCell<Records>,
    /// Every edge has a lease of one tick here.
    catalog: Arc<Catalog>,
    is_calm: Cell<bool>,
}

impl Fleet {
    pub fn new(rng: &SeededRng) -> Self {
        let mut catalog = Catalog::default();
        for name in EDGES {
            let edge = Arc::unwrap_or_clone(member(name, Role::Edge));
            let edge = Member { lapses_after: Some(TICK), ..edge };
            catalog.observe(&Entry::Member(name).key(), Some(&Entry::encode(&edge))).unwrap();
        }
        Self {
            size: rng.pick(&FLEET_SIZES),
            epoch: Instant::now(),
            records: RefCell::default(),
            catalog: Arc::new(catalog),
            is_calm: Cell::new(false),
        }
    }

    /// What a heartbeat of feed `number` may say.
    pub fn quiet(&self, number: u32, now: Duration) -> Option<Quiet> {
        quiet_among(self.size, number, now)
    }
}

impl World {
    fn instant(&self) -> Instant {
        self.fleet.epoch + self.elapsed()
    }

    /// `interval` is the report's own.
    fn take_report(&self, edge: &str, interval: Option<Duration>) {
        let report = Report {
            version: String::new(),
            upstream: None,
            upstream_name: None,
            lag: None,
            pending: 0,
            rejected: 0,
            problem: None,
            serving: Vec::new(),
            interval: None,
            feeds: None,
        };
        let (interval, now) = (interval.unwrap_or(Report::INTERVAL), START + self.elapsed());
        let Fleet { records, catalog, .. } = &self.fleet;
        records.borrow_mut().take_report(edge, report, interval, catalog, now);
    }

    pub async fn keep_leases(self: Rc<Self>) {
        let Fleet { records, catalog, is_calm, .. } = &self.fleet;
        loop {
            self.scheduler.sleep(TICK).await;
            let lapsed = records.borrow_mut().tick(catalog, 0, is_calm.get());
            assert!(lapsed.is_empty(), "the lease of a connected edge has ended: {lapsed:?}");
        }
    }
}

/// What an edge knows of its feed's cadence, and needs of it.
pub struct Prompter {
    needs: RefCell<Needs>,
    reports: RefCell<ReportSchedule>,
    changed: Notify,
    /// Whether the edge's reads name [`MAX_STALE`].
    bounds_reads: bool,
}

impl Prompter {
    pub fn new(world: &World) -> Self {
        Self {
            needs: RefCell::default(),
            reports: ReportSchedule::new(world.instant()).into(),
            changed: Notify::new(),
            bounds_reads: world.rng.chance(0.4),
        }
    }

    pub fn is_quiet(&self) -> bool {
        self.needs.borrow().is_quiet()
    }

    pub fn note(&self, world: &World, need: Need) {
        if self.needs.borrow_mut().note(need, world.instant()) {
            self.changed.notify_one();
        }
    }

    /// Forgets what was agreed for the last feed.
    pub fn begin_feed(&self, world: &World) {
        self.needs.borrow_mut().end_feed();
        self.reports.replace(ReportSchedule::new(world.instant()));
    }

    /// Takes what a heartbeat has said.
    pub fn set_quiet(&self, world: &World, quiet: Option<Quiet>) {
        if let Some(quiet) = quiet.filter(|_| !self.is_quiet()) {
            world.note("feed went quiet", format_args!("{quiet:?}"));
        }
        self.needs.borrow_mut().set_quiet(quiet);
        self.reports.borrow_mut().heartbeat(quiet, world.instant());
        self.changed.notify_one();
    }
}

/// Counts as one of the relay's feeds for as long as it lasts.
pub struct RelayFeed<'a>(&'a World);

impl<'a> RelayFeed<'a> {
    pub fn open(world: &'a World) -> Self {
        world.edge(0).prompter.note(world, Need::FeedOpened);
        Self(world)
    }
}

impl Drop for RelayFeed<'_> {
    fn drop(&mut self) {
        self.0.edge(0).prompter.note(self.0, Need::FeedClosed);
    }
}

/// Sends the reports and prompts of an edge's feed, until one of them breaks it.
pub async fn keep_prompting(
    world: &World,
    (edge, writer): (&Edge, &WriterHandle),
    (upstream, prompts): (Host, mpsc::UnboundedSender<Prompt>),
) -> Error {
    let prompter = &edge.prompter;
    let Prompter { needs, reports, changed, bounds_reads } = prompter;
    loop {
        if *bounds_reads {
            prompter.note(world, Need::MaxStale(MAX_STALE));
        }
        if !world.is_winding_down.get() && world.rng.chance(0.1) {
            let head = world.oracle.lock().history.head();
            prompter.note(world, Need::Position(head));
        }
        let (reached, now) = (writer.views.borrow().position().seq, world.instant());
        let mut prompt = needs.borrow_mut().poll(reached, now);
        let is_due = now >= reports.borrow().due();
        let report = is_due.then(|| reports.borrow_mut().start(now));
        if is_due {
            prompt.get_or_insert_default().heartbeat = true;
        }
        if let Some(prompt) = prompt {
            if !world.carry_on_stream(edge.host(), upstream).await {
                return Error::unavailable("the feed broke");
            }
            if prompt.through.is_some() {
                world.note("marks asked for", edge.index);
            }
            prompts.send(prompt).ok();
            if let Some(interval) = report {
                world.take_report(&edge.member.name, interval);
            }
        }

        let now = world.instant();
        let deadline = needs.borrow().next_deadline(now).min(reports.borrow().due());
        // Rounded up, or a wait of under a millisecond would not let time pass.
        let millis = deadline.saturating_duration_since(now).as_millis() as u64 + 1;
        world.within(millis, changed.notified()).await;
    }
}

/// In a settled cluster, no quiet edge is staler than its reads allow or than its interval explains,
/// and none loses its lease.
pub async fn check_bounds(world: &World) {
    let Some(Quiet { interval, .. }) = world.fleet.quiet(0, Duration::ZERO) else { return };
    let (start, edges) = (world.elapsed(), world.edges.borrow().clone());
    world.fleet.is_calm.set(true);
    while world.elapsed() < start + CALM_PERIOD {
        world.pause(50..200).await;
        for edge in &edges {
            let fresh_as_of = edge.writer().expect("it is up").status.borrow().fresh_as_of;
            let age = fresh_as_of.map_or(Duration::MAX, |as_of| world.core_clock(0).since(as_of));
            // An earlier heartbeat may be from before the cores' clocks agreed.
            let age = age.min(world.elapsed() - start);
            let bound = if edge.prompter.bounds_reads { MAX_STALE } else { interval + MOST_DELAY };
            assert!(age <= bound, "edge {} is {age:?} stale, and may be {bound:?}", edge.index);
        }
    }
    let is_any_quiet = edges.iter().any(|edge| edge.prompter.is_quiet());
    assert!(is_any_quiet, "no feed of a large fleet is quiet");
    world.note("quiet edges kept their bounds", format_args!("{interval:?}"));
}
