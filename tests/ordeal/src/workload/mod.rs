//! The clients: who does what, by which route.

mod bank;
mod client;
mod offline;
mod registers;
mod watchers;

use foreshore::Position;
use foreshore_tests::WAIT_LIMIT;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use bank::TOTAL;
use client::Client;
pub use offline::trace_of;

use crate::record::{Journal, Space};
use crate::round::Round;
use crate::site::Node::{Core, Depot, Relay, Shop};
use crate::site::Route::{Beside, Relayed, Roaming};
use crate::site::{Route, Site};

/// The kinds of request that must each be acknowledged often enough.
pub const KINDS: [&str; 10] = [
    "put",
    "put_if",
    "get",
    "transfer",
    "audit",
    "local read",
    "status",
    "timestamp write",
    "queued call",
    "restock",
];

#[derive(Clone, Copy, Debug)]
enum Job {
    Registers,
    Transfers,
    LocalReads,
    Notes,
    Sales,
    Restocking,
}

const JOBS: [(Job, &[Route]); 6] = [
    (
        Job::Registers,
        &[Roaming, Relayed, Beside(Core(0)), Beside(Core(1)), Beside(Core(2)), Beside(Shop)],
    ),
    (Job::Transfers, &[Roaming, Roaming, Relayed, Beside(Core(1)), Beside(Depot)]),
    (Job::LocalReads, &[Roaming, Beside(Relay), Beside(Shop), Beside(Depot)]),
    (Job::Notes, &[Roaming, Relayed, Beside(Shop), Beside(Depot)]),
    (Job::Sales, &[Relayed, Beside(Shop), Beside(Depot)]),
    (Job::Restocking, &[Roaming]),
];

const WATCHES: [(Space, Route); 4] = [
    (Space::Registers, Roaming),
    (Space::Bank, Relayed),
    (Space::Notes, Beside(Shop)),
    (Space::Stock, Beside(Depot)),
];

pub struct Workload {
    workers: JoinSet<()>,
    is_over: watch::Sender<bool>,
    watchers: Watchers,
}

/// They go on after the workers, until the outboxes have drained.
pub struct Watchers {
    tasks: JoinSet<()>,
    end: watch::Sender<Option<Position>>,
}

impl Workload {
    pub async fn start(site: &Site, round: Round, journal: &Journal) -> Self {
        let (is_over, end) = (watch::Sender::new(false), watch::Sender::new(None));
        let mut numbers = 0..;
        let mut client = async |work: &str, route: Route| {
            let number = numbers.next().expect("there are always more");
            let name = format!("{work}-{}-{number}", route.name()).to_lowercase();
            let db = site.connect(route).await;
            // From here on even its local reads have the round's namespaces, and the bank.
            db.sync().await.expect("the client syncs");
            Client::new(name, number, db, round, journal, is_over.subscribe())
        };
        bank::open(&mut client("opening", Roaming).await).await;
        let (mut workers, mut tasks) = (JoinSet::new(), JoinSet::new());
        for (space, route) in WATCHES {
            tasks.spawn(watchers::follow(client("watch", route).await, space, end.subscribe()));
        }
        for (job, routes) in JOBS {
            for route in routes {
                let client = client(&format!("{job:?}"), *route).await;
                match job {
                    Job::Registers => workers.spawn(registers::work(client)),
                    Job::Transfers => workers.spawn(bank::work(client)),
                    Job::LocalReads => workers.spawn(bank::read_locally(client, *route != Roaming)),
                    Job::Notes => workers.spawn(offline::write_notes(client)),
                    Job::Sales => workers.spawn(offline::sell(client)),
                    Job::Restocking => workers.spawn(offline::restock(client)),
                };
            }
        }
        Self { workers, is_over, watchers: Watchers { tasks, end } }
    }

    /// The clients of registers and of the bank end with reads that succeed, by every route.
    pub async fn finish(self) -> Result<Watchers, String> {
        self.is_over.send_replace(true);
        join(self.workers, "a client").await.map(|()| self.watchers)
    }
}

impl Watchers {
    pub async fn finish(self, end: Position) -> Result<(), String> {
        self.end.send_replace(Some(end));
        join(self.tasks, "a watcher").await
    }
}

async fn join(tasks: JoinSet<()>, who: &str) -> Result<(), String> {
    let joined = tokio::time::timeout(WAIT_LIMIT, tasks.join_all()).await;
    joined
        .map(drop)
        .map_err(|_| format!("{who} is still stuck {WAIT_LIMIT:?} after the last fault"))
}
