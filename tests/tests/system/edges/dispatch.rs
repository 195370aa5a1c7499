//! What many feeds and watches cost their node, counted in parcels and bytes.

use std::io::{Read, Write as _};
use std::net::{SocketAddr, TcpListener, TcpStream};

use foreshore::feed::{FeedEvent, Follow, Members};
use foreshore::{Bytes, Role, Watch};
use foreshore_model::Position;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Batch;
use foreshore_model::feed::ReplicationFilter;
use foreshore_net::{Client, Profile, Subscription};
use foreshore_protocol::{Context, Reply, Request};
use foreshore_tests::{WAIT_LIMIT, grant, scopes};
use futures::StreamExt;
use futures::future::{join_all, select_all};

use super::*;

/// This leaves the feeds their smallest budget, of 4 MiB.
const SMALL_BUDGET: [&str; 2] = ["--memory-budget", "64MiB"];

/// A core whose metrics can be read.
struct Metered {
    cluster: Cluster,
    http: SocketAddr,
}

impl Metered {
    async fn start(args: &[&str]) -> Self {
        let http = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let cluster = cluster(&[args, &["--http", &http.to_string()]].concat()).await;
        Self { cluster, http }
    }

    fn metric(&self, name: &str) -> u64 {
        let (mut stream, mut text) = (TcpStream::connect(self.http).unwrap(), String::new());
        let request = "GET /metrics HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n";
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut text).unwrap();
        let start = format!("foreshore_{name} ");
        let value = text.lines().find_map(|line| line.strip_prefix(&start));
        value.unwrap_or_else(|| panic!("no {name} in {text}")).parse::<f64>().unwrap() as u64
    }

    /// What the spool has, in memory and on disk.
    fn spooled(&self) -> u64 {
        self.metric("feed_spool_bytes") + self.metric("feed_spool_disk_bytes")
    }

    async fn wait_until_all_is_given_back(&self) {
        let held = || self.metric("feed_bytes") + self.spooled();
        eventually("all is given back", async || (held() == 0).then_some(())).await;
    }

    /// A new edge's connection. The edge keeps no data.
    async fn enrol(&self, name: &str, read: &str) -> Client {
        let profile = self.profile(name, read).await;
        Client::new(&profile, profile.addresses().to_vec())
    }

    /// The same, through a proxy.
    async fn enrol_distant(&self, name: &str, read: &str) -> (Client, Proxy) {
        let line = Proxy::start(self.cluster.core.address, Conditions::default());
        let profile = self.profile(name, read).await;
        (Client::new(&profile, vec![line.address().to_string()]), line)
    }

    async fn profile(&self, name: &str, read: &str) -> Profile {
        let ticket = self.cluster.ticket(name, Role::Edge, grant(read, "")).await.parse().unwrap();
        Profile::enrol(self.cluster.path(name), &ticket, &[], None, WAIT_LIMIT).await.unwrap()
    }
}

/// A link that takes about a minute to carry a commit which fills the smallest budget.
const SLOW_LINE: Conditions = Conditions {
    delay: Duration::from_millis(100),
    loss: 0.0,
    reorder: 0.0,
    bits_per_second: Some(500_000),
};

type Held = (Position, ReplicationFilter);

/// A new feed that has made its copy, and what its edge then holds.
async fn follow_until_level(edge: &Client) -> (Subscription, Held) {
    let (mut feed, mut held) = (follow(edge).await, None);
    loop {
        match next(&mut feed).await {
            FeedEvent::Copy { position, plan, .. } => held = Some((position, plan.target)),
            FeedEvent::CaughtUp { .. } => return (feed, held.unwrap()),
            _ => {}
        }
    }
}

pub async fn follow(edge: &Client) -> Subscription {
    follow_from(edge, None).await
}

async fn follow_from(edge: &Client, held: Option<Held>) -> Subscription {
    let (wanted, members) = (scopes("*"), Members::none());
    let follow = Follow { wanted, held, members, ..Follow::default() };
    edge.subscribe(Request::Follow(follow.into()), Context::default(), WAIT_LIMIT).await.unwrap()
}

pub async fn next(feed: &mut Subscription) -> FeedEvent {
    match tokio::time::timeout(WAIT_LIMIT, feed.next()).await.unwrap().unwrap() {
        Some(Reply::Feed(event)) => event,
        other => panic!("{other:?}"),
    }
}

/// Reads to the end of a copy, and on until the feed is level. Returns how many rows it had.
async fn copy(feed: &mut Subscription) -> usize {
    while !matches!(next(feed).await, FeedEvent::Copy { .. }) {}
    let mut count = 0;
    loop {
        match next(feed).await {
            FeedEvent::Chunk { rows, .. } => {
                count += Vec::<(Bytes, Bytes)>::from_bytes(rows).unwrap().len();
            }
            FeedEvent::CaughtUp { .. } => return count,
            _ => {}
        }
    }
}

/// The feed's next effect must be on record `id`, with no copy before it.
async fn assert_gets(feed: &mut Subscription, id: &str) {
    loop {
        match next(feed).await {
            FeedEvent::Batch(batch) => {
                if let Some(effect) = Batch::from_bytes(batch).unwrap().effects().next() {
                    return assert!(find(effect.key(), id.as_bytes()).is_some(), "{effect:?}");
                }
            }
            FeedEvent::CaughtUp { .. } => {}
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_is_handed_only_to_the_live_queries_whose_values_its_item_has_or_had() {
    let core = Metered::start(&[]).await;
    let (admin, mut queries) = (&core.cluster.admin, Vec::new());
    for shop in 0..50 {
        let filter = format!("open = true and shop = {shop}").parse().unwrap();
        let query = foreshore::Query::scope("stock".parse().unwrap()).filter(filter);
        queries.push(admin.live(query).await.unwrap().skip(1));
    }
    let before = core.metric("dispatch_parcels_total");
    let steps: [(usize, &[usize], u64); 5] =
        [(3, &[3], 1), (99, &[3], 2), (98, &[], 2), (4, &[4], 3), (5, &[4, 5], 5)];
    for (shop, touched, total) in steps {
        put(admin, "stock", "tea", format!(r#"{{"open":true,"shop":{shop}}}"#)).await;
        for &query in touched {
            let result = tokio::time::timeout(WAIT_LIMIT, queries[query].next()).await;
            assert_eq!(result.unwrap().unwrap().unwrap().items.len(), usize::from(query == shop));
        }
        assert_eq!(core.metric("dispatch_parcels_total") - before, total);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_is_handed_only_to_the_feeds_whose_filters_its_item_matches_or_matched() {
    let core = Metered::start(&[]).await;
    let (admin, mut edges, mut feeds) = (&core.cluster.admin, Vec::new(), Vec::new());
    for owner in 0..10 {
        let name = format!("user{owner}");
        edges.push(core.enrol(&name, "").await);
        let own = Grant::default().read_where("stock".parse().unwrap(), format!("owner = {owner}"));
        admin.set_grant(&name, own).await.unwrap();
    }
    for edge in &edges {
        feeds.push(follow_until_level(edge).await.0);
    }
    let before = core.metric("dispatch_parcels_total");
    let tea = |owner: u32| Write::from(Put::new("stock", "tea", format!(r#"{{"owner":{owner}}}"#)));
    let patch = foreshore::Patch::new("stock", "tea").merge(r#"{"owner":5}"#);
    let steps: [(Write, &[usize], u64); 6] = [
        (tea(3), &[3], 1),
        (tea(99), &[3], 2),
        (tea(98), &[], 2),
        (tea(4), &[4], 3),
        (patch.into(), &[4, 5], 5),
        (foreshore::DeleteRange::record("stock", "tea").into(), &[5], 6),
    ];
    for (write, touched, total) in steps {
        admin.write(write).await.unwrap();
        for &feed in touched {
            assert_gets(&mut feeds[feed], "tea").await;
        }
        assert_eq!(core.metric("dispatch_parcels_total") - before, total);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_is_handed_only_to_the_feeds_and_watches_that_it_touches() {
    let core = Metered::start(&["--log-retention", "2MiB"]).await;
    let (admin, mut edges, mut feeds) = (&core.cluster.admin, Vec::new(), Vec::new());
    for number in 0..5 {
        let edge =
            core.enrol(&format!("shop{number}"), &format!("stock/all/ stock/{number}/")).await;
        feeds.push(follow(&edge).await);
        edges.push(edge);
    }
    join_all(feeds.iter_mut().map(copy)).await;
    let watch = |number: u32| Watch::new(format!("stock/watched/{number}/").parse().unwrap());
    let watches = join_all((0..100).map(|number| admin.watch(watch(number)))).await;
    assert!(watches.iter().all(|it| it.is_ok()));
    assert_eq!(core.metric("subscriptions"), 105);
    let (before, read) =
        (core.metric("dispatch_parcels_total"), core.metric("feed_read_bytes_total"));
    let parcels = || core.metric("dispatch_parcels_total") - before;

    // None of this touches any of them, and the log leaves where they were far behind.
    core.enrol("late", "stock").await;
    fill(admin, "notes", "", 4_000, 1_000).await;
    put(admin, "stock", "3/tea", 1).await;
    assert_gets(&mut feeds[3], "3/tea").await;
    assert_eq!(parcels(), 1);

    put(admin, "stock", "all/price", 1).await;
    for feed in &mut feeds {
        assert_gets(feed, "all/price").await;
    }
    assert_eq!((parcels(), core.metric("feed_read_bytes_total")), (6, read));

    admin.set_grant("shop0", grant("stock/all/", "")).await.unwrap();
    copy(&mut feeds[0]).await;
    assert_eq!(parcels(), 7);
    drop((feeds, watches));
    eventually("they are gone", async || (core.metric("subscriptions") == 0).then_some(())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn first_copies_that_together_are_many_times_the_budget_all_finish_within_it() {
    let core = Metered::start(&SMALL_BUDGET).await;
    fill(&core.cluster.admin, "stock", "", 100, 10_000).await;
    let edge = core.enrol("shop", "stock").await;
    let alone = copy(&mut follow(&edge).await).await;
    assert!(alone > 100);

    let copies = (0..40).map(|_| {
        let edge = edge.clone();
        tokio::spawn(async move { copy(&mut follow(&edge).await).await })
    });
    let (copies, limit) = (Vec::from_iter(copies), core.metric("feed_limit_bytes"));
    eventually("all have finished", async || {
        assert!(core.metric("feed_bytes") <= limit);
        // The spool may pass its limit by the turns that have begun.
        assert!(core.metric("feed_spool_bytes") <= 2 * limit);
        copies.iter().all(|copy| copy.is_finished()).then_some(())
    })
    .await;
    for copied in join_all(copies).await {
        assert_eq!(copied.unwrap(), alone);
    }
    core.wait_until_all_is_given_back().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_that_stops_reading_delays_no_other_edge() {
    let core = Metered::start(&SMALL_BUDGET).await;
    let (stalled, level) =
        (core.enrol("stalled", "stock").await, core.enrol("level", "notes").await);
    let (mut stalled_feed, mut level_feed) = (follow(&stalled).await, follow(&level).await);
    tokio::join!(copy(&mut stalled_feed), copy(&mut level_feed));
    let away = core.enrol("away", "notes").await;
    let held = follow_until_level(&away).await.1;

    // Two commits of about 3.5 MB on the wire. The stream's window has room for only one.
    fill(&core.cluster.admin, "stock", "", 400, 30_000).await;
    let most = core.metric("feed_limit_bytes") / 4 * 3;
    // It waits in the feed's window if the edge has earned that much, and otherwise in the spool.
    let waiting = || core.metric("feed_bytes") + core.spooled();
    eventually("a commit waits for it", async || (waiting() > most).then_some(())).await;
    put(&core.cluster.admin, "notes", "tea", 1).await;
    assert_gets(&mut level_feed, "tea").await;
    // Nor does one that comes back for a small commit wait for the budget.
    assert_gets(&mut follow_from(&away, Some(held)).await, "tea").await;
    let new = core.enrol("new", "stock").await;
    assert!(copy(&mut follow(&new).await).await > 400);
}

#[tokio::test(flavor = "multi_thread")]
async fn feeds_that_stall_give_back_the_windows_that_they_had_earned() {
    let core = Metered::start(&SMALL_BUDGET).await;
    let (edge, mut feeds) = (core.enrol("stalled", "stock").await, Vec::new());
    for _ in 0..5 {
        feeds.push(follow_until_level(&edge).await.0);
    }
    // Each commit is about 0.7 MB on the wire. A stream's window has room for eight or nine.
    for commit in 0..11 {
        fill(&core.cluster.admin, "stock", &format!("{commit}/"), 40, 30_000).await;
    }
    let quarter = core.metric("feed_limit_bytes") / 4;
    eventually("the budget is plentiful again", async || {
        (core.metric("feed_resets_total") > 0 && core.metric("feed_bytes") < quarter).then_some(())
    })
    .await;
    let ends = feeds.iter_mut().map(|feed| {
        Box::pin(async move {
            while let Ok(reply) = feed.next().await {
                assert!(reply.is_some(), "the feed ended as if it were whole");
            }
        })
    });
    select_all(ends).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn large_commits_on_their_way_to_slow_edges_keep_no_edge_waiting() {
    let core = Metered::start(&SMALL_BUDGET).await;
    let (first, first_line) = core.enrol_distant("first", "stock/a/").await;
    let (second, second_line) = core.enrol_distant("second", "stock/b/").await;
    let (mut first_feed, _) = follow_until_level(&first).await;
    let (mut second_feed, _) = follow_until_level(&second).await;
    let fast = core.enrol("fast", "stock/a/").await;
    first_line.set(SLOW_LINE);
    second_line.set(SLOW_LINE);

    // Each commit is about 3.5 MB on the wire, so the spool's memory has no room for both.
    let most = core.metric("feed_limit_bytes") / 4 * 3;
    for (prefix, commits) in [("a/", 1), ("b/", 2)] {
        fill(&core.cluster.admin, "stock", prefix, 200, 30_000).await;
        let are_crossing = || core.spooled() > commits * most;
        eventually("it is on its way", async || are_crossing().then_some(())).await;
        assert!(copy(&mut follow(&fast).await).await > 200);
        assert!(are_crossing());
    }
    assert!(core.metric("feed_spool_disk_bytes") > most);

    // Nor does the second slow edge wait for the first.
    second_line.set(Conditions::default());
    assert_gets(&mut second_feed, "b/0").await;
    assert!(core.spooled() > most, "the first commit is still crossing");
    first_line.set(Conditions::default());
    assert_gets(&mut first_feed, "a/0").await;
    assert_eq!(core.metric("feed_resets_total"), 0);
    core.wait_until_all_is_given_back().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn level_edges_share_one_frame_of_a_commit_that_is_larger_than_the_budget() {
    let core = Metered::start(&SMALL_BUDGET).await;
    let (slow, line) = core.enrol_distant("slow", "stock").await;
    let (mut slow_feed, _) = follow_until_level(&slow).await;
    let (mut edges, mut feeds) = (Vec::new(), Vec::new());
    for number in 0..5 {
        let edge = core.enrol(&format!("shop{number}"), "stock").await;
        feeds.push(follow_until_level(&edge).await.0);
        edges.push(edge);
    }
    line.set(SLOW_LINE);
    let (read, limit) = (core.metric("feed_read_bytes_total"), core.metric("feed_limit_bytes"));

    // One commit of about 4.5 MB on the wire.
    fill(&core.cluster.admin, "stock", "a/", 200, 38_000).await;
    join_all(feeds.iter_mut().map(|feed| assert_gets(feed, "a/0"))).await;
    let held = core.spooled();
    assert!((limit..2 * limit).contains(&held), "{held} bytes are held for the slow edge");
    assert_eq!(core.metric("feed_read_bytes_total"), read);
    line.set(Conditions::default());
    assert_gets(&mut slow_feed, "a/0").await;
}
