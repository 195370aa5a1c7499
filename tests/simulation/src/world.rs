//! All that one run is made of.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::Timestamp;
use foreshore_model::session::ClientSession;
use parking_lot::Mutex;

use crate::consensus::Cluster;
use crate::edges::Edge;
use crate::network::Network;
use crate::oracle::Oracle;
use crate::quiet::Fleet;
use crate::rng::SeededRng;
use crate::scheduler::{Host, Scheduler};
use crate::{Components, Report};

/// What a true clock shows when a run begins.
pub const START: Timestamp = Timestamp::from_micros(1_800_000_000_000_000);

pub struct World {
    pub rng: SeededRng,
    pub scheduler: Scheduler,
    pub network: RefCell<Network>,
    pub cluster: RefCell<Cluster>,
    /// The first is the relay.
    pub edges: RefCell<Vec<Rc<Edge>>>,
    pub fleet: Fleet,
    pub oracle: Arc<Mutex<Oracle>>,
    pub session: RefCell<ClientSession>,
    pub components: Components,
    /// Set once no more work is to be started.
    pub is_winding_down: Cell<bool>,
    digest: RefCell<DefaultHasher>,
    tally: RefCell<BTreeMap<&'static str, u64>>,
    trace: bool,
}

impl World {
    pub fn new(seed: u64, components: Components, trace: bool) -> Rc<Self> {
        let rng = SeededRng::new(seed);
        Rc::new(Self {
            scheduler: Scheduler::new(rng.clone()),
            network: RefCell::default(),
            cluster: RefCell::new(Cluster::new(&rng)),
            edges: RefCell::default(),
            fleet: Fleet::new(&rng),
            oracle: Arc::default(),
            session: RefCell::default(),
            components,
            is_winding_down: Cell::new(false),
            digest: RefCell::default(),
            tally: RefCell::default(),
            trace,
            rng,
        })
    }

    pub fn elapsed(&self) -> Duration {
        self.scheduler.time.elapsed()
    }

    /// Records an event.
    pub fn note(&self, kind: &'static str, detail: impl Display) {
        let line = format!("{:>10.6} {kind}: {detail}", self.elapsed().as_secs_f64());
        line.hash(&mut *self.digest.borrow_mut());
        *self.tally.borrow_mut().entry(kind).or_default() += 1;
        if self.trace {
            println!("{line}");
        }
    }

    pub fn spawn(self: &Rc<Self>, host: Host, task: impl AsyncFnOnce(Rc<Self>) + 'static) {
        self.scheduler.spawn(host, task(self.clone()));
    }

    pub async fn pause(&self, millis: Range<u64>) {
        self.scheduler.sleep(self.rng.millis(millis)).await;
    }

    pub async fn within<T>(&self, millis: u64, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            () = self.scheduler.sleep(Duration::from_millis(millis)) => None,
        }
    }

    pub fn edge(&self, index: usize) -> Rc<Edge> {
        self.edges.borrow()[index].clone()
    }

    pub fn is_up(&self, host: Host) -> bool {
        match host {
            Host::Core(index) => self.cluster.borrow().voters[index].is_up(),
            Host::Edge(index) => self.edge(index).writer().is_some(),
            Host::Outside => true,
        }
    }

    pub fn report(&self) -> Report {
        Report { digest: self.digest.borrow().finish(), tally: self.tally.borrow().clone() }
    }

    /// Frees the tasks, which hold the world in turn.
    pub fn dissolve(&self) {
        self.edges.borrow().iter().for_each(|edge| edge.disk.halt());
        self.scheduler.kill(|_| true);
    }
}
