//! Timestamp namespaces: who wins, and which timestamps are refused.

use std::time::Duration;

use foreshore::ErrorKind::Invalid;
use foreshore::Outcome::{Applied, Superseded};
use foreshore::{Delete, DeleteRange, Grant, Put, Rule, Timestamp, Write};
use foreshore_tests::eventually;

use super::{assert_fails, at, cluster, contents, now, value};

const DAY: Duration = Duration::from_hours(24);

fn put(value: &'static str, time: Timestamp) -> Put {
    Put::new("stamped", "a", value).timestamp(time)
}

#[tokio::test(flavor = "multi_thread")]
async fn each_step_of_the_merge_rule_decides_when_those_before_it_tie() {
    let cluster = cluster().await;
    let time = now();
    let ascending: [Write; 8] = [
        put("9", time.previous()).into(),
        put("1", time).into(),
        put("2", time).into(),
        put("2", time).vector(&[1.0]).into(),
        put("1", time).ttl(2 * DAY).into(),
        put("0", time).ttl(DAY).into(),
        Delete::new("stamped", "a").timestamp(time).into(),
        put("0", time.next()).into(),
    ];
    let outcome = async |write: &Write| cluster.admin.write(write.clone()).await.unwrap().outcomes;
    for (place, winner) in ascending.iter().enumerate() {
        let time = winner.ops[0].timestamp().unwrap();
        assert_eq!(outcome(winner).await, [Applied(time)], "{winner:?}");
        assert_eq!(outcome(winner).await, [Applied(time)], "{winner:?} again");
        for loser in &ascending[..place] {
            assert_eq!(outcome(loser).await, [Superseded(time)], "{loser:?} after {winner:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_late_replacement_of_a_record_loses_whole() {
    let cluster = cluster().await;
    let replace = |time, key| Write::replace("stamped", "r", Some(at(time)), [(key, "1")]);
    cluster.admin.write(replace(20, "new")).await.unwrap();
    let late = cluster.admin.write(replace(10, "old")).await.unwrap();

    assert_eq!(late.outcome().name(), "superseded");
    assert_eq!(contents(&cluster.admin, "stamped").await, "r:new=1");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_with_no_timestamp_beats_one_stamped_ahead_of_the_clock() {
    let cluster = cluster().await;
    let (db, ahead) = (&cluster.admin, now() + Duration::from_secs(50));
    db.write(put("9", ahead)).await.unwrap();
    db.write(Put::new("stamped", "a", "1")).await.unwrap();
    assert_eq!(value(db, "stamped", "a").await.unwrap(), "1");
    db.write(DeleteRange::record("stamped", "a")).await.unwrap();
    assert_eq!(value(db, "stamped", "a").await, None);
    db.write(Put::new("stamped", "a", "2")).await.unwrap();
    assert_eq!(value(db, "stamped", "a").await.unwrap(), "2");
}

#[tokio::test(flavor = "multi_thread")]
async fn nanoseconds_and_a_clock_years_ahead_are_refused_with_the_likely_cause() {
    let cluster = cluster().await;
    let edge = cluster.embedded("edge", Grant::everything()).await;
    let (nanoseconds, years_ahead) = (at(now().as_micros() * 1_000), now() + 1_000 * DAY);
    for db in [&cluster.admin, &edge] {
        assert_fails(db.write(put("1", nanoseconds)).await, Invalid, "looks like nanoseconds");
        assert_fails(db.write(put("1", years_ahead)).await, Invalid, "writer's clock");
        let delete = DeleteRange::record("stamped", "a").timestamp(years_ahead);
        assert_fails(db.write(delete).await, Invalid, "max_future");
    }
    cluster.admin.alter_namespace("stamped", vec![Rule::MaxFuture(2 * DAY)]).await.unwrap();
    cluster.admin.write(put("1", now() + DAY)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_asks_for_the_unit_of_a_doubtful_number() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    for (number, unit) in
        [("1700000000", "s"), ("1700000000000", "ms"), ("1700000000000000000", "ns")]
    {
        let put = ["put", "stamped", unit, "1", "--timestamp", number];
        cli.run(&put).fails(2, &format!("--timestamp-unit {unit}"));
        let written = cli.json(&[&put[..], &["--timestamp-unit", unit]].concat());
        assert_eq!(written[0]["timestamp"], 1_700_000_000_000_000i64);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_accept_window_can_be_widened_for_a_backfill() {
    let cluster = cluster().await;
    let (cli, db, last_week) = (cluster.core.cli(), &cluster.admin, now() - 7 * DAY);
    cli.ok(&["ns", "alter", "stamped", "--accept-window", "1d"]);
    assert_fails(db.write(put("1", last_week)).await, Invalid, "older than accept_window (1d)");
    cli.ok(&["ns", "alter", "stamped", "--accept-window", "30d"]);
    db.write(put("1", last_week)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_purged_delete_still_keeps_older_writes_out() {
    let cluster = cluster().await;
    let (cli, db, deleted) = (cluster.core.cli(), &cluster.admin, now() - 3 * DAY);
    db.write(Delete::new("stamped", "a").timestamp(deleted)).await.unwrap();
    assert_eq!(cli.json(&["compact", "stamped"])[0]["freed"], 0);

    cli.ok(&["ns", "alter", "stamped", "--purge-after", "1d"]);
    cli.ok(&["compact", "stamped"]);
    let horizon = async || db.namespace("stamped").await.unwrap().horizon;
    let moved = eventually("the horizon is logged", horizon).await;
    assert!(moved > deleted);

    cli.ok(&["ns", "alter", "stamped", "--purge-after", "none"]);
    assert!(horizon().await >= Some(moved));
    assert_fails(db.write(put("1", deleted - DAY)).await, Invalid, "older than the horizon");
    db.write(put("2", now())).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_namespace_can_insist_on_timestamps() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    cli.ok(&["ns", "create", "feed", "--mode", "timestamp", "--require-timestamp"]);
    cli.run(&["put", "feed", "a", "1"]).fails(2, "its own timestamp");
    cli.run(&["delete", "feed", "a", "--all"]).fails(2, "its own timestamp");
    cli.ok(&["put", "feed", "a", "1", "--timestamp", "2020-01-01T00:00:00Z"]);
}
