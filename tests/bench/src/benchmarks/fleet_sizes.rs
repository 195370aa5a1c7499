//! One fleet on one core, measured as it grows. The targets are for the largest size.

use std::cell::Cell;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use foreshore::{MemberOrder, MemberQuery};
use foreshore_tests::{Cluster, Process, WAIT_LIMIT, eventually};
use tokio::time::{sleep, timeout};

use crate::fleet::{Fleet, measure, start_core};
use crate::items::VALUE_BYTES;
use crate::load::{Schedule, paced, timed};
use crate::peers::fan_out::FanOut;
use crate::peers::free_port;
use crate::report::Target::{AtMost, RatioAtMost};
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;
use crate::usage;

/// Enough for the connections of the largest fleet.
pub(super) const BUDGET: &str = "--memory-budget=4GiB";
const REAL_EDGES: usize = 3;
const RESTART_WRITE_INTERVAL: Duration = Duration::from_millis(10);
const MEMBERS_A_PAGE: usize = 50;

pub async fn run(bench: &Bench) {
    bench.note(
        "The edges are light followers on one thread of this process, and three real edges more. \
         They share the processors with the core, so lag and waits are partly theirs. Processor \
         time and memory are the core's own, and processor time includes all that it does for \
         quiet edges meanwhile. Items are of 100 bytes, one to a commit.",
    );
    let http = SocketAddr::from((Ipv4Addr::LOCALHOST, free_port()));
    let mut cluster = start_core(&[BUDGET, "--http", &http.to_string()]).await;
    let mut fleet = Fleet::new(&cluster, "shop", cluster.core.address).await;
    for _ in 0..REAL_EDGES {
        fleet.add_real_edge(&cluster).await;
    }
    let control = start_core(&[BUDGET]).await;
    let mut single = Fleet::new(&control, "shop", control.core.address).await;
    single.grow(1).await;
    let mut bare = FanOut::start().await;

    let sizes = bench.scale(vec![100, 1_000, 10_000], vec![10, 30]);
    let mut enrolment = Enrolment { compared: bench.scale(1_000, 10), first: [0.0; 2] };
    for &size in &sizes {
        let table = Table { bench, size, is_judged: sizes.last() == Some(&size) };
        let pid = cluster.core.pid();
        // The core has just started, and only the new members are written until the memory has been
        // measured. So no cache or write buffer fills or empties meanwhile.
        sleep(measure::release_time(bench)).await;
        let (heap, added) = (usage::heap(pid), size - fleet.followers());
        enrolment.grow(&table, &mut fleet, pid).await;

        let [share] = measure::quiet_shares(bench, &fleet, [pid]).await;
        let memory = (usage::heap(pid) - heap) / added as f64;
        let figure = Figure::new("quiet: share of a processor", share, Unit::Percent);
        table.judge(figure, AtMost(10.0), AtMost(2.0));
        let figure = Figure::new("quiet: memory for each edge", memory, Unit::Bytes);
        table.judge(figure, AtMost(100e3), AtMost(30e3));

        bare.grow_to(fleet.edges()).await;
        commit_for_all(&table, (&fleet, pid), &mut bare).await;
        commit_for_one(&table, (&fleet, pid), (&single, control.core.pid())).await;
        spread_commits(&table, &fleet, pid).await;
        fleet.note_losses(bench);
        cluster = restart(&table, &fleet, cluster, KILL).await;
        cluster = restart(&table, &fleet, cluster, CLEAN_STOP).await;
    }
    administer(bench, &fleet, &cluster, http).await;
    single.verify(bench).await;
    fleet.verify(bench).await;
}

/// Shows the figures of one size.
pub(super) struct Table<'a> {
    pub bench: &'a Bench,
    pub size: usize,
    pub is_judged: bool,
}

impl Table<'_> {
    fn show(&self, figure: Figure) {
        self.bench.show(figure.with(self.size as u64, "edges"));
    }

    pub fn judge(&self, figure: Figure, target: Target, aim: Target) {
        self.show(if self.is_judged { figure.target(target).aim(aim) } else { figure });
    }
}

/// Compares the last edges to enrol with the first.
struct Enrolment {
    /// How many of each.
    compared: usize,
    /// The time and the core's processor time that the first have taken.
    first: [f64; 2],
}

impl Enrolment {
    /// An edge has enrolled once it has connected, made its first copy, and caught up.
    async fn grow(&mut self, table: &Table<'_>, fleet: &mut Fleet, pid: u32) {
        let added = table.size - fleet.followers();
        let last = added.min(self.compared);
        fleet.grow(added - last).await;
        let started = Instant::now();
        let cost = usage::processor_time_during(pid, fleet.grow(last)).await;
        let time = started.elapsed().as_secs_f64();

        let are_first = table.size <= self.compared;
        if are_first {
            self.first = [self.first[0] + time, self.first[1] + cost];
        }
        let each = |label: &str, total: f64, first: f64| {
            let figure = Figure::new(label, total / last as f64, Unit::Seconds);
            let first = first / self.compared as f64;
            if are_first { figure } else { figure.against("the first thousand", first) }
        };
        let figure = each("enrolling: time for each", time, self.first[0]);
        table.judge(figure, RatioAtMost(1.5), RatioAtMost(1.0));
        table.show(each("enrolling: processor time for each", cost, self.first[1]));
    }
}

async fn commit_for_all(table: &Table<'_>, (fleet, pid): (&Fleet, u32), bare: &mut FanOut) {
    let edges = fleet.edges();
    let [mut ours, mut theirs] = Series::several();
    for _ in table.bench.rounds() {
        let commit = async || {
            fleet.put_for_all(VALUE_BYTES).await;
            fleet.wait_until_level().await;
        };
        ours.push(measure::cost_for_each(pid, edges, commit).await);
        let (server, bytes) = (bare.pid(), fleet.frame_bytes());
        let send = async || bare.send_to_all(bytes).await;
        theirs.push(measure::cost_for_each(server, edges, send).await);
    }
    let figure = Figure::new("a commit for all: processor time for each", ours, Unit::Seconds);
    table.judge(figure.against("a bare quinn send", theirs), RatioAtMost(2.0), RatioAtMost(1.2));
}

/// All the commits of a turn are for the same edge, so that both cores batch them alike.
async fn commit_for_one(table: &Table<'_>, among: (&Fleet, u32), alone: (&Fleet, u32)) {
    let duration = table.bench.seconds(1);
    let turn = async |(fleet, pid): (&Fleet, u32), round: u32| {
        let edge = (fleet.followers() - 1) / (round as usize + 1);
        let commits = async {
            measure::offer(duration, async |_, _| fleet.put_for(edge, None).await).await;
            fleet.wait_until_level().await;
        };
        usage::processor_time_during(pid, commits).await / f64::from(measure::commits_in(duration))
    };
    let [mut ours, mut theirs] = Series::several();
    for round in table.bench.rounds() {
        ours.push(turn(among, round).await);
        theirs.push(turn(alone, round).await);
    }
    let figure = Figure::new("a commit for one: processor time", ours, Unit::Seconds);
    table.judge(figure.against("with one edge", theirs), RatioAtMost(1.5), RatioAtMost(1.1));
}

async fn spread_commits(table: &Table<'_>, fleet: &Fleet, pid: u32) {
    let (lags, cost) = measure::lags_and_cost(fleet, pid, table.bench.seconds(4)).await;
    let p99 = Figure::new("5,000 a second, spread: lag, p99", lags.p99(), Unit::Seconds);
    table.judge(p99, AtMost(0.1), AtMost(0.02));
    table.show(Figure::new("spread: lag, median", lags.median(), Unit::Seconds));
    table.show(Figure::new("spread: processor time for a commit", cost, Unit::Seconds));
}

pub(super) struct Ending {
    name: &'static str,
    signal: fn(&Process),
    exit_code: Option<i32>,
}

pub(super) const KILL: Ending = Ending { name: "a kill", signal: Process::doom, exit_code: None };
const CLEAN_STOP: Ending =
    Ending { name: "a clean stop", signal: Process::ask_to_stop, exit_code: Some(0) };

/// The time runs from the signal. A client writes throughout, and none of its puts may fail. Their
/// waits count from when the core is ready again.
pub(super) async fn restart(
    table: &Table<'_>,
    fleet: &Fleet,
    mut cluster: Cluster,
    Ending { name: how, signal, exit_code }: Ending,
) -> Cluster {
    let (up, longest_wait) = (Cell::new(None::<Instant>), Cell::new(Duration::ZERO));
    let (schedule, mut outcome) = (Schedule::every(RESTART_WRITE_INTERVAL), None);
    let restarting = async {
        let signalled = Instant::now();
        signal(&cluster.core);
        assert_eq!(cluster.core.ended().await, exit_code, "the core's exit code after {how}");
        let down = Instant::now();
        // On another thread, so that the client goes on trying meanwhile.
        let starting = tokio::task::spawn_blocking(move || {
            cluster.core.start();
            cluster
        });
        let started = timeout(WAIT_LIMIT, starting).await.expect("the core starts in time");
        let cluster = started.expect("the core starts");
        up.set(Some(Instant::now()));
        fleet.wait_until_back(down).await;
        outcome = Some((cluster, signalled.elapsed()));
    };
    paced(schedule, restarting, async |n| {
        fleet.put_for(n as usize, None).await;
        let wait = up.get().map(|up| up.max(schedule.due(n)).elapsed()).unwrap_or_default();
        longest_wait.update(|longest| longest.max(wait));
    })
    .await;
    let (cluster, time) = outcome.expect("the restart has ended");
    fleet.wait_until_level().await;

    table.judge(Figure::time(format!("after {how}: all level"), time), AtMost(60.0), AtMost(15.0));
    table.show(Figure::time(format!("after {how}: a put's longest wait"), longest_wait.get()));
    cluster
}

async fn administer(bench: &Bench, fleet: &Fleet, cluster: &Cluster, http: SocketAddr) {
    let (admin, edges) = (&cluster.admin, fleet.edges());
    let connected = async || {
        let status = admin.status().await.expect("the core answers");
        status.fleet.expect("an administrator is told of the fleet").connected()
    };
    let all_report = async || (connected().await == edges as u64).then_some(());
    eventually("the core has a report from every edge", all_report).await;

    let page = async {
        let (order, limit) = (MemberOrder::Lag, Some(MEMBERS_A_PAGE.min(edges) as u64));
        let page = admin.list_members(MemberQuery { order, limit, ..MemberQuery::default() }).await;
        assert_eq!(page.expect("the core answers").members.len(), MEMBERS_A_PAGE.min(edges));
    };
    show_uncached(bench, "a page of `member list`, worst first", page).await;
    show_uncached(bench, "`status`", connected()).await;
    show_uncached(bench, "a scrape of the metrics", async { scrape(http) }).await;

    let started = Instant::now();
    fleet.allow_writes(cluster).await;
    bench.show(Figure::time("changing the shared grant", started.elapsed()));
    fleet.wait_until_writes_are_allowed().await;
    bench.show(Figure::time("  until every edge holds it", started.elapsed()));
}

/// A core with 10,000 members reuses its ranking and its summary of them for two seconds.
async fn show_uncached(bench: &Bench, label: &str, request: impl Future) {
    sleep(bench.seconds(2) * 11 / 10).await;
    bench.show(Figure::time(label, timed(request).await));
}

fn scrape(address: SocketAddr) {
    let (mut stream, mut reply) = (TcpStream::connect(address).expect("it listens"), String::new());
    stream.set_read_timeout(Some(WAIT_LIMIT)).expect("it is a socket");
    let request = format!("GET /metrics HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).expect("the core reads");
    stream.read_to_string(&mut reply).expect("the core answers");
    assert!(reply.starts_with("HTTP/1.1 200") && reply.contains("fleet_edges"), "{reply}");
}
