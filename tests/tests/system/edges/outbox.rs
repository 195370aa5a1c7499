//! Writes made offline: shown at once, decided in order, and never lost in silence.

use foreshore::{
    Change, Decided, Delete, DeleteRange, ErrorKind, Event, Outcome, Timestamp, Watch,
};
use foreshore_tests::grant;
use futures::StreamExt;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn offline_writes_are_read_back_survive_a_kill_and_reach_the_core_in_order() {
    let mut cluster = cluster(&[]).await;
    for id in ["deleted", "emptied", "untouched"] {
        put(&cluster.admin, "notes", id, 0).await;
    }
    let (mut edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    go_offline(&mut cluster, &db).await;
    assert_eq!(edge.cli().json(&["put", "notes", "counted", "1"])[0]["outcome"], "queued");
    db.write(Delete::new("notes", "deleted")).await.unwrap();
    db.write(DeleteRange::record("notes", "emptied")).await.unwrap();
    for count in [9, 2] {
        put(&db, "notes", "counted", count).await;
    }
    edge.cli().run(&["put", "stock", "tea", "1"]).fails(5, "needs the core");

    edge.kill();
    edge.start();
    let shown = edge.cli().json(&["scan", "notes"]);
    let shown: Vec<_> =
        shown.iter().map(|it| format!("{} {} {}", it["id"], it["value"], it["pending"])).collect();
    assert_eq!(shown, [r#""counted" 2 true"#, r#""untouched" 0 null"#]);
    let waiting = edge.cli().json(&["outbox", "list"]);
    let waiting: Vec<_> = waiting.iter().map(|entry| &entry["ops"][0]["op"]).collect();
    assert_eq!(waiting, ["put", "delete", "delete_range", "put", "put"]);
    edge.cli().run(&["sync", "--timeout", "1s"]).fails(5, "5 in its outbox");

    cluster.core.start();
    edge.cli().ok(&["sync"]);
    let log = cluster.core.cli().json(&["log", "--by", "edge", "--scope", "notes/counted"]);
    assert_eq!(Vec::from_iter(log.iter().map(|line| &line["value"])), [1, 9, 2]);
    assert_eq!(items(&edge.db().await, "notes").await, items(&cluster.admin, "notes").await);
    assert_eq!(edge.cli().ok(&["outbox", "list"]), "");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_write_is_undone_and_set_aside_while_the_rest_flow() {
    let cluster = cluster(&[]).await;
    let (edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    let mut events = db.watch(Watch::new("notes/theirs/".parse().unwrap())).await.unwrap();
    proxy.partition(true);
    cluster
        .admin
        .set_grant(
            "edge",
            Grant { write: foreshore_tests::scopes("notes/ours/"), ..Grant::everything() },
        )
        .await
        .unwrap();
    let mut entries = Vec::new();
    for id in ["ours/1", "theirs/1", "theirs/2", "ours/2"] {
        entries.push(db.write(Put::new("notes", id, "1")).await.unwrap().entry.unwrap());
    }
    let mut next = async || loop {
        match events.next().await.unwrap().unwrap() {
            Event::Progress(_) => {}
            event => break event,
        }
    };
    for expected in &entries[1..3] {
        assert!(matches!(next().await, Event::Pending { entry, .. } if entry == *expected));
    }

    proxy.partition(false);
    let Event::Undone { entry, changes, cause } = next().await else { panic!("not undone") };
    assert_eq!((entry, cause.kind()), (entries[1], ErrorKind::Denied));
    assert!(matches!(&changes[..], [Change::Put { item, .. }] if item.id == "theirs/1"));
    assert_eq!(db.decision(entries[1]).await.unwrap_err(), cause);
    let Decided::Write(last) = db.decision(entries[3]).await.unwrap() else {
        panic!("not a write")
    };
    assert!(matches!(last.outcome(), Outcome::Applied(_)));
    assert_eq!(ids(&db, "notes").await, ["ours/1", "ours/2"]);
    assert!(
        edge.cli()
            .ok(&["outbox", "rejected"])
            .contains("put notes theirs/1  the grant does not allow")
    );
    eventually("the core is told", async || {
        let members = cluster.core.cli().json(&["member", "list"]);
        members.iter().any(|member| member["rejected"] == 2).then_some(())
    })
    .await;

    cluster.admin.set_grant("edge", Grant::everything()).await.unwrap();
    assert_eq!(edge.cli().ok(&["outbox", "discard", &entries[2].to_string()]), "discarded 1 entry");
    edge.cli().run(&["outbox", "retry", &entries[2].to_string()]).fails(3, "not on the list");
    assert_eq!(edge.cli().json(&["outbox", "retry"])[0]["retried"], 1);
    db.sync().await.unwrap();
    assert_eq!(ids(&cluster.admin, "notes").await, ["ours/1", "ours/2", "theirs/1"]);
    assert_eq!(db.status().await.unwrap().rejected, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_retried_while_its_namespace_is_unknown_keeps_its_own_timestamp() {
    let cluster = cluster(&[]).await;
    let (_edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    proxy.partition(true);
    let then = foreshore::Timestamp::from(std::time::SystemTime::now());
    db.write(Put::new("notes", "a", "1").timestamp(then)).await.unwrap();
    cluster.admin.set_grant("edge", foreshore_tests::grant("stock", "stock")).await.unwrap();
    cluster.admin.write(foreshore::Delete::new("notes", "a")).await.unwrap();
    proxy.partition(false);
    db.sync().await.unwrap();

    proxy.partition(true);
    cluster.admin.set_grant("edge", Grant::everything()).await.unwrap();
    assert_eq!(db.retry_rejected(None).await.unwrap(), 1);
    proxy.partition(false);
    db.sync().await.unwrap();
    assert_eq!(db.status().await.unwrap().rejected, 0);
    assert_eq!(value(&cluster.admin, "notes", "a").await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queued_write_that_loses_to_a_later_one_ends_superseded() {
    let mut cluster = cluster(&[]).await;
    let db = cluster.embedded("edge", grant("stock", "notes")).await;
    let at = Timestamp::from_micros;
    cluster.admin.write(Put::new("notes", "a", "20").timestamp(at(20))).await.unwrap();
    go_offline(&mut cluster, &db).await;
    let queued = db.write(Put::new("notes", "a", "10").timestamp(at(10))).await.unwrap();
    assert_eq!(queued.outcomes, [Outcome::Queued(at(10))]);
    cluster.core.start();
    let Decided::Write(decided) = db.decision(queued.entry.unwrap()).await.unwrap() else {
        panic!("not a write")
    };
    assert_eq!(decided.outcomes, [Outcome::Superseded(at(20))]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_outbox_refuses_new_writes_and_keeps_all_that_it_took() {
    let mut cluster = cluster(&[]).await;
    let (edge, db) =
        synced_edge(&cluster, "edge", Grant::everything(), &["--outbox-limit", "16KiB"]).await;
    go_offline(&mut cluster, &db).await;
    let kilobyte = format!("{:?}", "x".repeat(1_000));
    let mut taken = 0;
    while db.write(Put::new("notes", format!("{taken:02}"), kilobyte.clone())).await.is_ok() {
        taken += 1;
        assert!(taken < 16, "the bound does not hold");
    }
    edge.cli().run(&["put", "notes", "more", &kilobyte]).fails(5, "the outbox is full");

    // Online, a full outbox only slows the writer down.
    cluster.core.start();
    db.sync().await.unwrap();
    let writes =
        (0..40).map(|number| put(&db, "notes", if number < 20 { "x" } else { "y" }, &kilobyte));
    futures::future::join_all(writes).await;
    db.sync().await.unwrap();
    assert!(taken > 8);
    assert_eq!(ids(&cluster.admin, "notes").await.len(), taken + 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_entry_whose_reply_was_lost_takes_effect_once() {
    let cluster = cluster(&[]).await;
    let (mut edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    proxy.lose_replies(true);
    put(&db, "notes", "a", 1).await;
    eventually("the core has it", async || value(&cluster.admin, "notes", "a").await).await;
    cluster.admin.write(Delete::new("notes", "a")).await.unwrap();
    edge.kill();

    proxy.lose_replies(false);
    edge.start();
    edge.cli().ok(&["sync"]);
    assert_eq!(value(&cluster.admin, "notes", "a").await, None);
    edge.cli().run(&["get", "notes", "a"]).fails(3, "no item");
    assert_eq!(edge.cli().json(&["status"])[0]["rejected"], 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_queued_for_a_namespace_that_was_dropped_does_not_land_in_its_successor() {
    let cluster = cluster(&[]).await;
    let (edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    proxy.partition(true);
    put(&db, "notes", "a", 1).await;
    cluster.admin.drop_namespace("notes").await.unwrap();
    cluster.namespace("notes", Mode::Timestamp).await;
    proxy.partition(false);
    db.sync().await.unwrap();
    assert!(edge.cli().ok(&["outbox", "rejected"]).contains("dropped and made again"));
    assert_eq!(items(&cluster.admin, "notes").await, []);

    db.retry_rejected(None).await.unwrap();
    db.sync().await.unwrap();
    assert_eq!(ids(&cluster.admin, "notes").await, ["a"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repeated_discard_gives_its_first_count_and_spares_later_rejections() {
    use foreshore_net::Client;
    use foreshore_protocol::{Context, Reply, Request};

    let cluster = cluster(&[]).await;
    let (edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    let request = Some(foreshore::RequestId::Named("once".into()));
    let discard = Request::Dismiss { entry: None, retry: false, request };
    assert!(discard.writes());
    for left in [0, 1] {
        cluster.admin.set_grant("edge", Grant::everything()).await.unwrap();
        db.sync().await.unwrap();
        proxy.partition(true);
        put(&db, "notes", "refused", 1).await;
        cluster.admin.set_grant("edge", grant("*", "")).await.unwrap();
        proxy.partition(false);
        db.sync().await.unwrap();

        let client = Client::for_folder(&edge.dir).unwrap();
        let reply =
            client.request(discard.clone(), Context::default(), foreshore_tests::WAIT_LIMIT);
        assert_eq!(reply.await, Ok(Reply::Count(1)));
        assert_eq!(db.status().await.unwrap().rejected, left);
    }
}
