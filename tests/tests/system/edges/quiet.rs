//! Edges in a fleet that is large enough for their feeds to be quiet.

use std::net::SocketAddr;

use foreshore::feed::{FeedEvent, Prompt, Quiet};
use foreshore_model::codec::Decode;
use foreshore_model::commit::Batch;
use foreshore_model::{EdgeState, Get, MemberStatus, Position, ReadLevel, Role, Start, Watch};
use foreshore_net::{Client, Profile, Roaming, Subscription};
use foreshore_protocol::{Context, Reply, Request};
use foreshore_tests::{WAIT_LIMIT, grant};
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::dispatch::{follow, next};
use super::*;

/// With a few more, this many feeds have [`INTERVAL`].
const CROWD: usize = 990;
const INTERVAL: Duration = Duration::from_secs(10);
/// Of two waits in a row for the interval, the second would take twice this.
const PROMPTLY: Duration = Duration::from_secs(5);

/// A cluster in which one node has many feeds, all on one connection.
struct Crowded {
    cluster: Cluster,
    profile: Profile,
    _feeds: Vec<Subscription>,
}

impl Crowded {
    async fn start() -> Self {
        let cluster = cluster(&[]).await;
        let core = cluster.core.address;
        Self::at(cluster, core).await
    }

    async fn at(cluster: Cluster, node: SocketAddr) -> Self {
        let ticket = cluster.ticket("crowd", Role::Edge, grant("stock/crowd/", "")).await;
        let ticket = ticket.parse().unwrap();
        let profile = Profile::enrol(cluster.path("crowd"), &ticket, &[], None, WAIT_LIMIT);
        let profile = profile.await.unwrap();
        let client = Client::for_edge(&profile, vec![node.to_string()], Roaming::Never);
        let feeds = join_all((0..CROWD).map(|_| level_feed(&client))).await;
        Self { cluster, profile, _feeds: feeds.into_iter().map(|(feed, _)| feed).collect() }
    }

    /// An edge daemon that may write anywhere, and holds only what is near.
    async fn edge(&self, name: &str, upstream: SocketAddr) -> (Process, Db) {
        let grant = grant("stock/near/ notes/near/", "stock notes");
        synced_edge(&self.cluster, name, grant, &["--upstream", &upstream.to_string()]).await
    }

    async fn commit_far_away(&self) -> Position {
        self.cluster.admin.write(Put::new("stock", "far/tea", "1")).await.unwrap().position
    }

    async fn member(&self, name: &str) -> MemberStatus {
        let members = self.cluster.admin.members().await.unwrap();
        members.into_iter().find(|member| member.name == name).unwrap()
    }
}

/// Reads up to a heartbeat. Gives what it says, and the commit at which each batch before it ends.
async fn next_heartbeat(feed: &mut Subscription) -> (Option<Quiet>, Vec<u64>) {
    let mut ends = Vec::new();
    loop {
        match next(feed).await {
            FeedEvent::CaughtUp { quiet, .. } => return (quiet, ends),
            FeedEvent::Batch(batch) => ends.push(Batch::from_bytes(batch).unwrap().through.seq),
            _ => {}
        }
    }
}

/// A new feed that has had its copy, and what its first heartbeat said.
async fn level_feed(client: &Client) -> (Subscription, Option<Quiet>) {
    let mut feed = follow(client).await;
    let (quiet, _) = next_heartbeat(&mut feed).await;
    (feed, quiet)
}

/// It looks by a local read, which prompts nothing.
async fn assert_reaches(edge: &Client, position: Position, after: &str) {
    let reached = eventually(after, async || {
        let get = Get { ns: "stock".into(), id: "near/tea".into(), key: Default::default() };
        match edge.request(Request::Get(get), Context::default(), WAIT_LIMIT).await.unwrap() {
            Reply::Item(reply) => (reply.position.seq >= position.seq).then_some(()),
            other => panic!("{other:?}"),
        }
    });
    assert!(timeout(PROMPTLY, reached).await.is_ok(), "the edge is still behind after {after}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quiet_feed_is_sent_only_what_it_asks_for_and_an_edge_without_the_capability_all() {
    let core = Crowded::start().await;
    let (profile, addresses) = (&core.profile, core.profile.addresses().to_vec());
    let new = Client::for_edge(profile, addresses.clone(), Roaming::Never);
    let ((mut quiet_feed, quiet), (mut old_feed, _)) =
        (level_feed(&new).await, level_feed(&Client::new(profile, addresses)).await);
    assert_eq!(quiet.map(|quiet| quiet.interval), Some(INTERVAL));

    let mut last = 0;
    for _ in 0..3 {
        last = core.commit_far_away().await.seq;
        loop {
            let (quiet, marks) = next_heartbeat(&mut old_feed).await;
            assert_eq!(quiet, None);
            if marks.last() >= Some(&last) {
                break;
            }
        }
    }
    let prompt = Request::Prompt(Prompt { heartbeat: true, ..Prompt::default() });
    new.request(prompt, Context::default(), WAIT_LIMIT).await.unwrap();
    let (quiet, marks) = timeout(PROMPTLY, next_heartbeat(&mut quiet_feed)).await.unwrap();
    assert!(quiet.is_some() && matches!(marks[..], [mark] if mark >= last), "{marks:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quiet_edge_costs_no_packet_for_seconds_stays_level_and_reports_news_at_once() {
    let core = Crowded::start().await;
    let line = Proxy::start(core.cluster.core.address, Conditions::default());
    let (_edge, db) = core.edge("edge", line.address()).await;
    let traffic = || line.bytes_up() + line.bytes_down();
    let mut last = (traffic(), Instant::now());
    eventually("half an interval of commits passes without a packet", async || {
        core.commit_far_away().await;
        if traffic() != last.0 {
            last = (traffic(), Instant::now());
        }
        (last.1.elapsed() > INTERVAL / 2).then_some(())
    })
    .await;
    let member = core.member("edge").await;
    assert!(member.connected && member.report.unwrap().lag.unwrap() < INTERVAL / 2);
    let is_level = |status: &Status| status.connected && status.lag.unwrap() < INTERVAL / 2;
    timeout(SHORT_TIMEOUT, status_when(&db, "it has asked for its lag", is_level)).await.unwrap();

    line.partition(true);
    put(&db, "notes", "near/a", 1).await;
    core.cluster.admin.set_grant("edge", grant("stock/near/ notes/near/", "")).await.unwrap();
    line.partition(false);
    status_when(&db, "the write is rejected", |status| status.rejected == 1).await;
    let reported = eventually("the core hears of it", async || {
        (core.member("edge").await.report?.rejected == 1).then_some(())
    });
    timeout(PROMPTLY, reported).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_core_shows_the_lag_of_a_quiet_edge_that_is_cut_off_from_its_relay() {
    let cluster = cluster(&[]).await;
    let (relay, _) = synced_edge(&cluster, "relay", grant("stock notes", "stock notes"), &[]).await;
    let fleet = Crowded::at(cluster, relay.address).await;
    let line = Proxy::start(relay.address, Conditions::default());
    let (_edge, _db) = fleet.edge("edge", line.address()).await;
    let mut last = (line.bytes_up(), Instant::now());
    eventually("the edge is level, and has stopped its usual reports", async || {
        let is_level = fleet.member("edge").await.state == Some(EdgeState::Level);
        if line.bytes_up() != last.0 {
            last = (line.bytes_up(), Instant::now());
        }
        (is_level && last.1.elapsed() > INTERVAL / 4).then_some(())
    })
    .await;

    line.partition(true);
    put(&fleet.cluster.admin, "stock", "near/tea", 1).await;
    let shown = eventually("the core shows that the edge lacks that commit", async || {
        (fleet.member("edge").await.report?.lag? > Duration::from_secs(1)).then_some(())
    });
    // Its own report can stand for over 9 s more.
    timeout(INTERVAL * 7 / 10, shown).await.unwrap();
}

/// Has `edge` wait in each way for commits that do not concern it.
async fn assert_waits_are_prompt(core: &Crowded, edge: &Process, db: &Db) {
    let (db, local) = (db.with_timeout(PROMPTLY), Client::for_folder(&edge.dir).unwrap());
    for _ in 0..2 {
        let position = core.commit_far_away().await;
        assert!(db.sync().await.unwrap().seq >= position.seq);

        let position = core.commit_far_away().await;
        let verification = db.verify(false).await.unwrap();
        assert!(verification.matches() && verification.position.seq >= position.seq);

        let levels: [fn(Position) -> ReadLevel; 2] = [|_| ReadLevel::Latest, ReadLevel::AtLeast];
        for level in levels {
            let position = core.commit_far_away().await;
            value(&db.with_read_level(level(position)), "stock", "near/tea").await;
            assert_reaches(&local, position, "a read").await;
        }

        let mut watch = Watch::new("stock/near/".parse().unwrap());
        let position = core.commit_far_away().await;
        watch.start = Start::After(position);
        let _events = db.watch(watch).await.unwrap();
        assert_reaches(&local, position, "a watch").await;

        let forwarded = db.write(Put::new("stock", "far/jam", "1")).await.unwrap();
        assert_reaches(&local, forwarded.position, "a forwarded write").await;
        db.write(Write::from(Put::new("notes", "far/jam", "1")).wait()).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_waits_for_the_interval_at_a_quiet_edge_or_behind_it() {
    let core = Crowded::start().await;
    let (relay, relay_db) = core.edge("relay", core.cluster.core.address).await;
    assert_waits_are_prompt(&core, &relay, &relay_db).await;
    let (edge, db) = core.edge("edge", relay.address).await;
    assert_waits_are_prompt(&core, &edge, &db).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quiet_edge_stays_as_fresh_as_its_reads_need_and_both_sides_notice_a_broken_link() {
    let core = Crowded::start().await;
    let line = Proxy::start(core.cluster.core.address, Conditions::default());
    let (_edge, db) = core.edge("edge", line.address()).await;
    let age = Duration::from_secs(4);
    let reader = db.with_read_level(ReadLevel::MaxStale(age)).with_timeout(SHORT_TIMEOUT);
    value(&reader, "stock", "near/tea").await;
    // Whatever made it fresh enough for that read is too old for the next.
    sleep(age).await;
    line.partition(true);
    assert_eq!(value(&reader, "stock", "near/tea").await, None);

    put(&core.cluster.admin, "stock", "near/tea", 1).await;
    let (cut_at, mut last_seen) = (Instant::now(), None);
    let shown = eventually("the core shows that the edge lacks that commit", async || {
        (core.member("edge").await.report?.lag? > Duration::from_secs(1)).then_some(())
    });
    timeout(PROMPTLY, shown).await.unwrap();
    let noticed = async {
        let status = status_when(&db, "the edge is offline", |status| !status.connected).await;
        assert!(status.lag.unwrap() > age, "{status:?}");
        // A member that has a connection is seen at every moment.
        eventually("the core has closed the connection", async || {
            let seen = core.member("edge").await.last_seen;
            (std::mem::replace(&mut last_seen, seen) == seen).then_some(())
        })
        .await;
    };
    // QUIC's own timeout would take longer.
    timeout(3 * INTERVAL, noticed).await.unwrap();
    let (since_cut, member) = (cut_at.elapsed(), core.member("edge").await);
    assert_eq!(member.state, Some(EdgeState::Silent));
    assert!(member.report.unwrap().lag.unwrap() >= since_cut);
}
