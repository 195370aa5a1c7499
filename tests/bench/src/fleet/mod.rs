//! Thousands of edges in one process.
//!
//! Real edges would take more of the machine than the core that is being measured. So most are
//! *light followers*. Each enrols, has an identity and a QUIC connection of its own, and follows,
//! reports and reconnects through the client that an edge uses. It checks what it is sent, and
//! stores nothing. They share one thread, and a few sockets.
//!
//! The members of a fleet share a grant: each reads a prefix of its own, and one of the group's. A
//! fleet of users has an issuer in place of that, and each reads its own items by a prefix or a filter.
//!
//! | File | Job |
//! | --- | --- |
//! | `writer` | The items, and the tallies of what was written |
//! | `checker` | What a follower makes of each event |
//! | `follower` | Its connection |
//! | `measure` | The measurements that several benchmarks take |

mod checker;
mod follower;
pub mod measure;
mod writer;

use std::mem::take;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foreshore::admin::{Invite, NewNamespace};
use foreshore::feed::FeedEvent;
use foreshore::{Format, Grant, Query, Role, Scope, SignIn, msgpack};
use foreshore_net::{Sockets, Ticket};
use foreshore_protocol::{Reply, ReplyFrame};
use foreshore_tests::{Algorithm, Cluster, Process, TestIssuer, eventually, grant};
use futures::stream::{self, StreamExt, TryStreamExt};

use self::follower::{Credential, Follower, Observed, State};
pub use self::writer::NS;
use self::writer::{Tally, Writer};
use crate::items::VALUE_BYTES;
use crate::load::Times;
use crate::report::Bench;
use crate::runtime_thread::RuntimeThread;

/// A socket's buffer has room for tens of packets for each of this many connections.
pub const PER_SOCKET: usize = 250;
pub const JOINING_AT_ONCE: usize = 32;
/// Beyond any target, so that a miss still gives a figure.
const LONGEST_WAIT: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(5);
/// Longer than any benchmark.
const TOKEN_LIFE: Duration = Duration::from_hours(1);

/// A core that has the fleets' namespace.
pub async fn start_core(args: &[&str]) -> Cluster {
    let cluster = Cluster::start_with(args).await;
    let new = NewNamespace::new(NS).format(Format::Bytes);
    cluster.admin.create_namespace(new).await.expect("the namespace is created");
    cluster
}

fn shared_grant(group: &str, write: &str) -> Grant {
    grant(&format!("{NS}/{{name}}/ {NS}/{group}/"), write)
}

/// What makes an item one user's own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ownership {
    Prefix,
    Filter,
}

/// What a fleet's followers get in with.
enum Admission {
    Ticket(Ticket),
    Tokens { issuer: TestIssuer, url: String },
}

impl Admission {
    fn credential(&self, group: &str, number: usize) -> Credential {
        match self {
            Self::Ticket(ticket) => Credential::Ticket(ticket.clone()),
            Self::Tokens { issuer, url } => {
                let subject = format!("{group}-{number}");
                let sign_in = SignIn::with_token(url, issuer.token_for(&subject, TOKEN_LIFE));
                Credential::User { subject, sign_in }
            }
        }
    }
}

pub struct Fleet {
    /// The name of its shared grant and its shared prefix, and the start of its members' names.
    group: &'static str,
    upstream: SocketAddr,
    admission: Admission,
    writer: Writer,
    followers: Vec<Follower>,
    real_edges: Vec<(String, Process)>,
    is_following: bool,
    observed: Arc<Observed>,
    sockets: Vec<Sockets>,
    thread: RuntimeThread,
}

impl Fleet {
    /// It has no edges yet. They will follow `upstream`, which is the core or a relay.
    pub async fn new(cluster: &Cluster, group: &'static str, upstream: SocketAddr) -> Self {
        let admin = &cluster.admin;
        admin.set_shared_grant(group, shared_grant(group, "")).await.expect("the grant is set");
        let invite = Invite::new(group, Role::Edge, Grant::default()).sharing(group);
        let ticket = admin.invite(Invite { uses: u32::MAX, ..invite }).await.expect("a ticket");
        let admission = Admission::Ticket(ticket.parse().expect("a ticket"));
        Self::admitting(cluster, (group, upstream), admission, Format::Bytes).await
    }

    /// A fleet of users, who will follow the core. It creates their namespace.
    pub async fn of_users(cluster: &Cluster, group: &'static str, ownership: Ownership) -> Self {
        let (admin, issuer) = (&cluster.admin, TestIssuer::start().await);
        admin.create_namespace(NewNamespace::new(NS)).await.expect("the namespace is created");
        let template = match ownership {
            Ownership::Prefix => grant(&format!("{NS}/{{sub}}/ {NS}/{group}/"), ""),
            Ownership::Filter => {
                let field = "owner".parse().expect("a field");
                admin.create_field_index(NS, "owner", field).await.expect("the index is created");
                admin.wait_for_indexes(NS, None, |_| ()).await.expect("the index is built");
                grant(&format!("{NS}/{group}/"), "").read_where(Scope::new(NS, ""), "owner = {sub}")
            }
        };
        issuer.rotate(Algorithm::Es256);
        admin.add_issuer(issuer.new_issuer("idp", template)).await.expect("the issuer is added");
        let url = admin.cluster_url().await.expect("the core answers");
        let admission = Admission::Tokens { issuer, url };
        Self::admitting(cluster, (group, cluster.core.address), admission, Format::Json).await
    }

    async fn admitting(
        cluster: &Cluster,
        (group, upstream): (&'static str, SocketAddr),
        admission: Admission,
        format: Format,
    ) -> Self {
        let db = cluster.client(&format!("{group}-writer"), grant("", NS), None).await;
        Self {
            group,
            upstream,
            admission,
            writer: Writer::new(db, format),
            followers: Vec::new(),
            real_edges: Vec::new(),
            is_following: true,
            observed: Arc::default(),
            sockets: Vec::new(),
            thread: RuntimeThread::start(),
        }
    }

    pub fn followers(&self) -> usize {
        self.followers.len()
    }

    /// Light and real.
    pub fn edges(&self) -> usize {
        self.followers.len() + self.real_edges.len()
    }

    /// Starts an edge daemon, and waits until it is level.
    pub async fn add_real_edge(&mut self, cluster: &Cluster) {
        let name = format!("{}-real-{}", self.group, self.real_edges.len());
        let invite = Invite::new(&name, Role::Edge, Grant::default()).sharing(self.group);
        let ticket = cluster.admin.invite(invite).await.expect("a ticket");
        let args = ["--join", &ticket, "--upstream", &self.upstream.to_string()];
        let edge = Process::edge(cluster.path(&name), &args);
        edge.db().await.sync().await.expect("the edge syncs");
        self.real_edges.push((name, edge));
    }

    /// Enrols and connects more light followers. If the fleet is following, waits until it is level.
    pub async fn grow(&mut self, count: usize) {
        let numbers = self.followers.len()..self.followers.len() + count;
        self.sockets.resize_with(numbers.end.div_ceil(PER_SOCKET), Sockets::default);
        let (admission, sockets, thread) = (&self.admission, &self.sockets, &self.thread);
        let (group, upstream) = (self.group, self.upstream);
        let joining = numbers.map(|n| {
            thread.run(Follower::join(
                admission.credential(group, n),
                sockets[n / PER_SOCKET].clone(),
                group,
                upstream,
            ))
        });
        let mut joined = stream::iter(joining).buffer_unordered(JOINING_AT_ONCE);
        while let Some(outcome) = joined.next().await {
            let number = self.followers.len() + 1;
            let mut follower =
                outcome.unwrap_or_else(|cause| panic!("follower {number} cannot join: {cause}"));
            if self.is_following {
                follower.start(thread, &self.observed);
            }
            self.followers.push(follower);
        }
        if self.is_following {
            self.wait_until_level().await;
        }
    }

    /// The light followers close their feeds, and keep their connections.
    pub fn stop_following(&mut self) {
        self.is_following = false;
        self.followers.iter_mut().for_each(Follower::stop);
    }

    /// They all ask for their feeds at once.
    pub fn follow(&mut self) {
        self.is_following = true;
        for follower in &mut self.followers {
            follower.start(&self.thread, &self.observed);
        }
    }

    /// The light followers do nothing at all until `work` ends.
    pub async fn frozen_during<T>(&self, work: impl Future<Output = T>) -> T {
        let _frozen = self.thread.freeze();
        work.await
    }

    /// Commits an item for one edge, whose number wraps around. With `due`, its lag is recorded.
    pub async fn put_for(&self, edge: usize, due: Option<Instant>) {
        let edge = edge % self.edges();
        let name = match self.followers.get(edge) {
            Some(follower) => follower.name(),
            None => self.real_edges[edge - self.followers.len()].0.as_str(),
        };
        self.writer.put(name, VALUE_BYTES, due).await;
    }

    pub async fn put_for_all(&self, bytes: usize) {
        self.writer.put(self.group, bytes, None).await;
    }

    /// Lets every edge write to its own prefix, by a change of the shared grant.
    pub async fn allow_writes(&self, cluster: &Cluster) {
        let wider = shared_grant(self.group, &format!("{NS}/{{name}}/"));
        cluster.admin.set_shared_grant(self.group, wider).await.expect("the grant is changed");
    }

    pub async fn wait_until_writes_are_allowed(&self) {
        self.wait_until("hold the new grant", |state| {
            state.checker.held.as_ref().is_some_and(|held| !held.grant.write.is_empty())
        })
        .await;
    }

    /// Until each light follower has exactly what has been written for it.
    pub async fn wait_until_level(&self) {
        let shared = self.writer.written(self.group);
        self.wait_until("are level", |State { checker, live_since, .. }| {
            let name = &checker.name;
            let has_all = |(got, written): (Tally, Tally)| {
                let is_right = got == written || got.items < written.items;
                assert!(is_right, "{name} got {got:?}, but {written:?} was written");
                got == written
            };
            let tallies = [(checker.own, self.writer.written(name)), (checker.shared, shared)];
            live_since.is_some() && tallies.into_iter().all(has_all)
        })
        .await;
    }

    /// Until every edge has caught up again, after it lost its upstream at `lost`.
    pub async fn wait_until_back(&self, lost: Instant) {
        self.wait_until("are back", |state| state.live_since > Some(lost)).await;
        *self.observed.losses.lock() = (0, None);
        for (name, edge) in &self.real_edges {
            let db = edge.db().await;
            eventually(&format!("{name} is back"), async || db.sync().await.ok()).await;
        }
    }

    /// Also fails if a follower has found fault with its feed.
    async fn wait_until(&self, what: &str, is_done: impl Fn(&State) -> bool) {
        let started = Instant::now();
        for follower in &self.followers {
            while !follower.passes(&is_done) {
                assert!(
                    started.elapsed() < LONGEST_WAIT,
                    "after {LONGEST_WAIT:?}, only {} of {} followers {what}; the first other is {:#?}",
                    self.followers.iter().filter(|it| it.passes(&is_done)).count(),
                    self.followers.len(),
                    follower.state.lock()
                );
                tokio::time::sleep(POLL).await;
            }
        }
    }

    /// The longest that any light follower has been told to wait for a heartbeat.
    pub fn quiet_interval(&self) -> Duration {
        self.followers.iter().map(|it| it.state.lock().quiet_interval).max().unwrap_or_default()
    }

    /// Of the timed items that light followers have received since the last call.
    pub fn take_lags(&self) -> Times {
        take(&mut *self.observed.lags.lock())
    }

    /// The size of the frame that brought the first follower its latest commit.
    pub fn frame_bytes(&self) -> usize {
        let batch = vec![0; self.followers[0].state.lock().checker.batch_bytes];
        let frame = ReplyFrame { id: 0, reply: Reply::Feed(FeedEvent::Batch(batch.into())) };
        size_of::<u32>() + msgpack::to_vec(&frame).expect("it encodes").len()
    }

    /// Says so if feeds have been lost since the last call, since that changes what was measured.
    pub fn note_losses(&self, bench: &Bench) {
        if let (count, Some(cause)) = take(&mut *self.observed.losses.lock()) {
            bench.note(format!("{count} feeds were lost for no planned reason. The last: {cause}"));
        }
    }

    /// Checks every edge against what was written, and has the real ones `verify` themselves.
    pub async fn verify(&self, bench: &Bench) {
        self.wait_until_level().await;
        self.note_losses(bench);
        for (name, edge) in &self.real_edges {
            let db = edge.db().await;
            db.sync().await.expect("the edge syncs");
            let verification = db.verify(false).await.expect("the edge verifies");
            assert!(verification.matches(), "{name} differs from the core: {verification:?}");
            for owner in [name.as_str(), self.group] {
                let mut items = db.scan(Query::scope(Scope::new(NS, format!("{owner}/"))));
                let mut held = Tally::default();
                while let Some(item) = items.try_next().await.expect("the scan ends") {
                    held.add(&item.id, &item.value);
                }
                assert_eq!(held, self.writer.written(owner), "{name} has other items of {owner}");
            }
        }
    }
}
