//! Patches that are sent straight to the core.

use std::time::Duration;

use foreshore::{Delay, Delete, Outcome, Patch, Put, RequestId, Write, limits};
use foreshore_net::Client;
use foreshore_protocol::{Context, Delivery, Reply, Request, Work};
use foreshore_tests::{eventually, grant};

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_patch_keeps_the_vector_the_expiry_and_the_other_fields_in_either_mode() {
    let cluster = cluster().await;
    let db = &cluster.admin;
    for ns in ["serial", "stamped"] {
        let put = Put::new(ns, "tea", r#"{"z": 1.10, "n": 1, "old": 0}"#).vector(&[1.0, 2.0]);
        db.write(put.ttl(Duration::from_hours(1))).await.unwrap();
        let before = db.get(ns, "tea", "").await.unwrap().unwrap();
        db.write(Patch::new(ns, "tea").merge(r#"{"old":null}"#)).await.unwrap();
        let adding = (0..50).map(|_| db.write(Patch::new(ns, "tea").add("n", "0.10")));
        futures::future::try_join_all(adding).await.unwrap();

        let after = db.get(ns, "tea", "").await.unwrap().unwrap();
        assert_eq!(text(&after.value), r#"{"z": 1.10, "n": 6.00}"#);
        assert_eq!((after.vector, after.expires_at), (before.vector, before.expires_at));
        assert!(after.timestamp > before.timestamp);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn patches_take_their_turn_in_batches_in_repeats_and_in_delayed_writes() {
    let cluster = cluster().await;
    let (db, add) = (&cluster.admin, |by: i64| Patch::new("serial", "a").add("n", by));
    let batch = Write::from(add(1)).and(Delete::new("serial", "a")).and(add(2)).and(add(3));
    for _ in 0..2 {
        db.write(batch.clone().request_id("once")).await.unwrap();
    }
    let failing = Write::from(add(10)).and(Patch::new("serial", "a").add("n.m", 1));
    assert_fails(db.write(failing.clone()).await, ErrorKind::Invalid, "operation 2");
    assert_eq!(value(db, "serial", "a").await.unwrap(), r#"{"n":5}"#);
    let outcomes = db.write(failing.independent()).await.unwrap().outcomes;
    assert!(matches!(outcomes[..], [Outcome::Applied(_), Outcome::Rejected(_)]), "{outcomes:?}");

    db.delay(add(100), Delay::after(Duration::from_millis(1))).await.unwrap();
    let has_run = async || value(db, "serial", "a").await.filter(|it| it == r#"{"n":115}"#);
    eventually("the delayed patch has run", has_run).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_patch_that_cannot_be_applied_is_refused_with_its_cause() {
    let cluster = cluster().await;
    let (db, add) = (&cluster.admin, |ns: &str, id: &str| Patch::new(ns, id).add("n", 1));
    let large = format!(r#"{{"pad":"{}"}}"#, "x".repeat(limits::CHUNK.max));
    db.write(Put::new("serial", "large", large)).await.unwrap();
    let stale = db.write(add("serial", "a")).await.unwrap().version.unwrap();
    db.write(add("serial", "a").if_version(stale)).await.unwrap();
    for (patch, kind, words) in [
        (add("serial", "a").if_version(stale), ErrorKind::ConditionFailed, "no longer at"),
        (add("stamped", "gone").if_exists(), ErrorKind::ConditionFailed, "does not exist"),
        (add("serial", "large"), ErrorKind::Invalid, "patched value is over the limit"),
        (add("bytes", "a"), ErrorKind::Invalid, "only JSON can be patched"),
    ] {
        assert_fails(db.write(patch).await, kind, words);
    }

    // The answer is the same whatever is there, so it tells nothing.
    let writer = cluster.client("writer", grant("", "serial"), None).await;
    for id in ["a", "large", "gone"] {
        assert_fails(writer.write(add("serial", id)).await, ErrorKind::Denied, "a patch reads");
    }
    assert_eq!(value(db, "serial", "a").await.unwrap(), r#"{"n":2}"#);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_patch_queued_weeks_ago_counts_once_and_one_that_may_be_forgotten_is_rejected() {
    let cluster = cluster().await;
    let mut edge = cluster.edge("edge", Grant::everything(), &[]).await;
    edge.cli().ok(&["sync"]);
    edge.stop();
    let profile = foreshore_net::Profile::load(&edge.dir).unwrap();
    let client = Client::new(&profile, vec![cluster.core.address.to_string()]);
    let deliver = async |created: Timestamp| {
        let patches = ["serial", "stamped"].map(|ns| Patch::new(ns, "a").add("n", 1).queued());
        let write = Write { stamps: vec![created; 2], ..Write::from_iter(patches) };
        let work = Work::Patch { id: RequestId::Queued { created, nonce: 1 }, write };
        let delivery = Delivery { via: Vec::new(), incarnations: Default::default(), work };
        let request = Request::Deliver(vec![delivery]);
        match client.request(request, Context::default(), WAIT_LIMIT).await.unwrap() {
            Reply::Delivered(mut decisions) => decisions.remove(0),
            other => panic!("{other:?}"),
        }
    };
    let [recent, forgotten] = [29, 31].map(|days| now() - Duration::from_hours(days * 24));
    let first = deliver(recent).await.unwrap();
    cluster.admin.set_grant("edge", grant("*", "bytes")).await.unwrap();
    assert_eq!(deliver(recent).await, Ok(first));
    assert_fails(deliver(forgotten).await, ErrorKind::OutcomeUnknown, "`outbox retry`");
    for ns in ["serial", "stamped"] {
        assert_eq!(value(&cluster.admin, ns, "a").await.unwrap(), r#"{"n":1}"#);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_patches_alone_and_in_a_batch() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    cli.ok(&[
        "patch",
        "serial",
        "a",
        "--key",
        "k",
        r#"{"s":"x"}"#,
        "--add",
        "n=2",
        "--add",
        "n=-0.5",
    ]);
    let line =
        br#"{"op":"patch","ns":"serial","id":"a","key":"k","merge":{"s":null},"add":{"n":1}}"#;
    cli.run_with_input(&["batch", "-"], line).ok();
    assert_eq!(cli.ok(&["get", "serial", "a", "--key", "k"]), r#"{"n":2.5}"#);
    cli.run(&["patch", "serial", "a"]).fails(2, "needs JSON to merge");
    cli.run(&["patch", "serial", "a", "--add", "n"]).fails(2, "FIELD=NUMBER");
    cli.run(&["patch", "serial", "a", "{}", "--if-exists"]).fails(4, "does not exist");
}
