//! Aggregates with groups, through the SDK and the command.

use std::time::Duration;

use foreshore::{
    Aggregate, Append, Db, DeleteRange, ErrorKind, Grant, Interval, Put, Query, Statistic, Write,
};
use foreshore_tests::{WAIT_LIMIT, grant, scopes};
use serde_json::json;

use super::{assert_fails, at, cluster, scope};

const HOUR: i64 = 3_600_000_000;

/// Each group and its value, as in `["a"]=2 ["b"]=1`.
async fn groups(db: &Db, query: Query, statistics: &str, terms: &str) -> String {
    let asked = Aggregate::parse(query, statistics, None).unwrap().group_by(terms.parse().unwrap());
    let groups = db.aggregate(asked).await.unwrap().groups;
    Vec::from_iter(groups.iter().map(|it| format!("{}={}", it.group, it.value))).join(" ")
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_prints_a_line_for_each_group_and_names_a_misspelt_field() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    for (id, value) in [
        ("a", r#"{"shop": "north", "total": 0.10, "at": "2026-03-01T22:30:00Z"}"#),
        ("b", r#"{"shop": "north", "total": 0.20, "at": "2026-03-01T23:30:00Z"}"#),
        ("c", r#"{"shop": "7", "total": 9007199254740993, "at": "2026-03-02"}"#),
    ] {
        cluster.admin.write(Put::new("serial", id, value)).await.unwrap();
    }
    let run = |rest: &[&str]| cli.run(&[&["aggregate", "serial"], rest].concat());
    assert_eq!(
        run(&["sum", "total", "--group-by", "shop", "--json"]).ok(),
        "{\"group\":[\"7\"],\"value\":9007199254740993}\n{\"group\":[\"north\"],\"value\":0.3}"
    );
    assert_eq!(
        run(&["count,avg", "total", "--group-by", "shop"]).ok(),
        "shop   count(total)  avg(total)\n\
         \"7\"    1             9007199254740993\n\
         north  2             0.15"
    );
    let days = |zone| {
        cli.json(&["aggregate", "serial", "count", "--group-by=day(at)", "--time-zone", zone])
    };
    let counts = |first: u64, second: u64| {
        [("2026-03-01", first), ("2026-03-02", second)]
            .map(|(day, count)| json!({"group": [day], "value": count}))
    };
    assert_eq!(days("-05:00"), counts(2, 1));
    assert_eq!(days("Europe/Paris"), counts(1, 2));
    assert_eq!(run(&["avg", "total", "--where", "shop = 'north'"]).ok(), "0.15");
    run(&["count", "--group-by", "shpo"]).fails(2, "the nearest is `shop`");
    run(&["count", "--group-by", "day(shop)"]).fails(2, r#"id "a" has the text "north""#);
    run(&["count", "--group-by=day(at)", "--time-zone=Paris"]).fails(2, "no time zone \"Paris\"");
}

#[tokio::test(flavor = "multi_thread")]
async fn events_are_bucketed_offline_with_pending_writes_and_without_what_is_deleted() {
    let mut cluster = cluster().await;
    let event = |series: &str, hour: i64| {
        Append::new("stamped", series, (at(hour * HOUR), "e"), r#"{"n": 2}"#).unwrap()
    };
    let events = ["a", "b", "gone"].into_iter().flat_map(|it| (0..48).map(move |hour| (it, hour)));
    cluster.admin.write(Write::from_iter(events.map(|(it, hour)| event(it, hour)))).await.unwrap();
    cluster.admin.write(DeleteRange::record("stamped", "gone")).await.unwrap();
    let large = json!({"n": 5, "pad": "x".repeat(2 << 20)}).to_string();
    cluster.admin.write(Put::new("stamped", "large", large)).await.unwrap();
    let edge = cluster.embedded("edge", Grant::everything()).await;
    cluster.core.kill();

    let all = || Query::scope(scope("stamped"));
    assert_eq!(groups(&edge, all(), "sum(n)", "@id").await, r#"["a"]=96 ["b"]=96 ["large"]=5"#);
    edge.write(event("c", 30)).await.unwrap();
    edge.write(DeleteRange::record("stamped", "b")).await.unwrap();
    assert_eq!(
        groups(&edge, all(), "count, sum(n)", "day(@time)").await,
        r#"[null]=[1,5] ["1970-01-01"]=[24,48] ["1970-01-02"]=[25,50]"#
    );
    let interval = Interval { since: Some(at(23 * HOUR)), until: Some(at(31 * HOUR)) };
    assert_eq!(
        groups(&edge, all().during(interval), "count", "6h(@timestamp)").await,
        r#"["1970-01-01T18:00:00Z"]=1 ["1970-01-02T00:00:00Z"]=6 ["1970-01-02T06:00:00Z"]=2"#
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn groups_keep_to_the_grant_and_an_edge_does_not_answer_for_what_it_lacks() {
    let mut cluster = cluster().await;
    for id in ["shop1", "shop1/a", "shop1-b", "shop2/a"] {
        cluster.admin.write(Put::new("bytes", id, "x")).await.unwrap();
    }
    let options = cluster.edge_options("edge", Grant::everything()).await;
    let edge = Db::open(options.follow(scopes("bytes/shop1/"))).await.unwrap();
    let edge = edge.with_timeout(WAIT_LIMIT);
    edge.sync().await.unwrap();
    let client = cluster.client("clerk", grant("bytes/shop1", ""), None).await;
    for db in [&edge, &client] {
        let ours = groups(db, Query::scope(scope("bytes/shop1/")), "count", "@id").await;
        assert_eq!(ours, r#"["shop1/a"]=1"#);
    }
    let by_id = |within| {
        let count = Aggregate::new(Query::scope(scope(within)), Statistic::Count, None);
        count.group_by("@id".parse().unwrap())
    };
    let all = groups(&client, Query::scope(scope("bytes/shop1")), "count", "@id").await;
    assert_eq!(all, r#"["shop1"]=1 ["shop1/a"]=1"#);
    assert_fails(client.aggregate(by_id("bytes/shop2")).await, ErrorKind::Denied, "shop2");
    assert_eq!(edge.aggregate(by_id("bytes")).await.unwrap().groups.len(), 4);
    cluster.core.kill();
    let hasty = edge.with_timeout(Duration::from_millis(200));
    assert_eq!(hasty.aggregate(by_id("bytes")).await.unwrap_err().kind(), ErrorKind::Unavailable);
}

#[tokio::test(flavor = "multi_thread")]
async fn too_many_groups_is_an_error_and_many_are_not() {
    let cluster = cluster().await;
    let item = |n: usize| {
        let names = Vec::from_iter((0..1_000).map(|m| format!("{n}-{m}")));
        Put::new("serial", format!("{n:02}"), json!({"names": names}).to_string())
    };
    cluster.admin.write(Write::from_iter((0..30).map(item))).await.unwrap();
    let by_name = |statistics: &str| {
        let counts = Aggregate::parse(Query::scope(scope("serial")), statistics, None).unwrap();
        counts.group_by("names".parse().unwrap())
    };
    let done = cluster.admin.aggregate(by_name("count")).await.unwrap();
    assert_eq!((done.matched, done.groups.len()), (30, 30_000));
    let refused = cluster.admin.aggregate(by_name(&["count"; 10].join(","))).await;
    assert_fails(refused, ErrorKind::Invalid, "too many groups");
}
