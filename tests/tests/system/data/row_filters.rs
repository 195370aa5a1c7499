//! To the holder of a row filter, an item exists only while it matches.

use std::time::Duration;

use foreshore::ErrorKind::{Denied, HistoryLost, Invalid};
use foreshore::catalog::PluginSettings;
use foreshore::{
    Aggregate, Call, Change, Db, Delete, DeleteRange, Grant, Outcome, Patch, Put, Query, Search,
    Start, TextIndex, Watch, Write, limits,
};
use foreshore_tests::{Cluster, WAIT_LIMIT, plugin, scopes};
use futures::TryStreamExt;
use serde_json::{Value, json};

use super::{assert_fails, at, cluster, contents, next_commit, next_event, now, scope, value};
use crate::scene::{deploy, ids, put, status_when, synced_edge};

const ANNS: &str = r#"{"owner":"ann"}"#;
const BOBS: &str = r#"{"owner":"bob"}"#;

/// A client that reads and writes its own items of every namespace.
async fn ann(cluster: &Cluster, address: Option<&str>) -> Db {
    let own = "owner = 'ann'";
    let grant = Grant::default().read_where(scope("*"), own).write_where(scope("*"), own);
    cluster.client("ann", grant, address).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_moves_no_item_into_out_of_or_over_the_filter() {
    let cluster = cluster().await;
    let (admin, db) = (&cluster.admin, ann(&cluster, None).await);
    for ns in ["serial", "stamped"] {
        put(admin, ns, "his", BOBS).await;
        put(&db, ns, "hers", ANNS).await;
        let refused: [(Write, &str); 6] = [
            (Put::new(ns, "new", BOBS).into(), "must match owner = 'ann'"),
            (Put::new(ns, "hers", BOBS).into(), "must match"),
            (Patch::new(ns, "hers").merge(BOBS).into(), "must match"),
            (Put::new(ns, "his", ANNS).into(), "leave out"),
            (Patch::new(ns, "his").add("owner", 1).into(), "leave out"),
            (Delete::new(ns, "his").into(), "leave out"),
        ];
        for (write, cause) in refused {
            assert_fails(db.write(write).await, Denied, cause);
        }
        assert_eq!(contents(admin, ns).await, format!("hers:={ANNS} his:={BOBS}"));

        // A deleted item is nobody's.
        admin.write(Delete::new(ns, "his")).await.unwrap();
        put(&db, ns, "his", ANNS).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_tells_nothing_of_a_hidden_items_version_or_timestamp() {
    let cluster = cluster().await;
    let (admin, db) = (&cluster.admin, ann(&cluster, None).await);
    let stale = admin.write(Put::new("serial", "his", BOBS)).await.unwrap().version.unwrap();
    let current = admin.write(Put::new("serial", "his", BOBS)).await.unwrap().version.unwrap();
    admin.write(Put::new("stamped", "his", BOBS).timestamp(at(500))).await.unwrap();

    let (serial, stamped) = (Put::new("serial", "his", ANNS), Put::new("stamped", "his", ANNS));
    for [one, other] in [
        [serial.clone().if_version(stale), serial.clone().if_version(current)],
        [serial.clone().if_absent(), serial],
        [stamped.clone().timestamp(at(499)), stamped.timestamp(at(501))],
    ] {
        let refusal = db.write(one).await.unwrap_err();
        assert_eq!(refusal.kind(), Denied);
        assert_eq!(db.write(other).await.unwrap_err(), refusal);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_item_of_a_record_is_judged_alone_and_a_range_delete_spares_the_hidden_ones() {
    let cluster = cluster().await;
    let (admin, db) = (&cluster.admin, ann(&cluster, None).await);
    for ns in ["serial", "stamped"] {
        let items = [("a", ANNS), ("b", BOBS), ("c", ANNS)];
        let puts = items.map(|(key, value)| Put::new(ns, "thread", value).key(key));
        admin.write(Write::from_iter(puts)).await.unwrap();
        assert_eq!(contents(&db, ns).await, format!("thread:a={ANNS} thread:c={ANNS}"));
        db.write(DeleteRange::record(ns, "thread")).await.unwrap();
        assert_eq!(contents(admin, ns).await, format!("thread:b={BOBS}"));
    }
    // No tombstone was left over the keys of others.
    admin.write(Put::new("stamped", "thread", BOBS).key("d").timestamp(at(1))).await.unwrap();
    assert!(admin.get("stamped", "thread", "d").await.unwrap().is_some());

    let reads_all = Grant { read: vec![scope("serial")].into(), ..Grant::default() };
    let grant = reads_all.write_where(scope("serial"), "owner = 'ann'");
    admin.set_grant("ann", grant).await.unwrap();
    assert_fails(db.write(DeleteRange::record("serial", "thread")).await, Denied, "leave out");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_value_and_bytes_that_are_not_json_match_no_filter() {
    let cluster = cluster().await;
    let (admin, db) = (&cluster.admin, ann(&cluster, None).await);
    let large = json!({"owner": "ann", "text": "x".repeat(limits::CHUNK.max)}).to_string();
    put(admin, "serial", "large", &large).await;
    assert_eq!(value(&db, "serial", "large").await, None);
    assert_eq!(contents(&db, "serial").await, "");
    assert_fails(db.write(Put::new("serial", "new", large)).await, Denied, "matches no row filter");

    put(admin, "bytes", "broken", format!("{ANNS} and more")).await;
    put(&db, "bytes", "json", ANNS).await;
    assert_eq!(ids(&db, "bytes").await, ["json"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn totals_plans_and_scores_depend_on_no_hidden_item() {
    let cluster = cluster().await;
    let (admin, db) = (&cluster.admin, ann(&cluster, None).await);
    admin.create_field_index("serial", "by-owner", "owner".parse().unwrap()).await.unwrap();
    let words = TextIndex::new("words", ["text".parse().unwrap()]);
    admin.create_text_index("serial", words).await.unwrap();
    cluster.core.cli().ok(&["index", "wait", "serial"]);
    for (id, text, n) in [("a", "green tea", 2), ("m", "black tea and cake", 1)] {
        put(&db, "serial", id, json!({"owner": "ann", "text": text, "n": n})).await;
    }
    let answers = async || {
        let all = || Query::scope(scope("serial"));
        let sum = Aggregate::parse(all(), "sum", Some("n".parse().unwrap())).unwrap();
        let (first, found) = (
            db.page(all().limit(1)).await.unwrap(),
            db.search(Search::keywords(scope("serial"), "green tea")).await.unwrap(),
        );
        let least = db.page(all().order_by("n".parse().unwrap()).limit(1)).await.unwrap();
        let scores = Vec::from_iter(found.hits[0].iter().map(|it| (it.item.id.clone(), it.score)));
        let total = db.aggregate(sum).await.unwrap().value;
        (total, first.index, first.next, least.items[0].id.clone(), scores)
    };
    let alone = answers().await;
    assert!(alone.0 == "3" && alone.3 == "m" && alone.4.len() == 2, "{alone:?}");
    assert_eq!(alone.1.as_deref(), Some("by-owner"));

    // A sum would refuse these values, and quote one.
    let his = json!({"owner": "bob", "text": "green", "n": "secret"}).to_string();
    let hidden = (0..50).map(|n| Put::new("serial", format!("b{n}"), his.clone()));
    admin.write(Write::from_iter(hidden)).await.unwrap();
    assert_eq!(answers().await, alone);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watch_and_a_live_query_see_an_item_move_in_and_out() {
    let cluster = cluster().await;
    let (admin, db) = (&cluster.admin, ann(&cluster, None).await);
    let mut events = db.watch(Watch::new(scope("serial")).with_previous()).await.unwrap();
    let mut results = db.live(Query::scope(scope("serial"))).await.unwrap();
    let mut next_count = async || {
        let result = tokio::time::timeout(WAIT_LIMIT, results.try_next()).await;
        result.unwrap().unwrap().unwrap().items.len()
    };
    assert_eq!(next_count().await, 0);

    put(admin, "serial", "note", BOBS).await;
    put(admin, "serial", "note", ANNS).await;
    let moved_in = next_commit(&mut events).await.unwrap().changes;
    assert!(
        matches!(&moved_in[..], [Change::Put { item, previous: None, .. }] if item.value == ANNS),
        "{moved_in:?}"
    );
    assert_eq!(next_count().await, 1);

    put(admin, "serial", "note", BOBS).await;
    let moved_out = next_commit(&mut events).await.unwrap().changes;
    assert!(
        matches!(&moved_out[..], [Change::Delete { previous: Some(old), .. }] if old.value == ANNS),
        "{moved_out:?}"
    );
    assert_eq!(next_count().await, 0);

    let bobs = Grant::default().read_where(scope("serial"), "owner = 'bob'");
    admin.set_grant("ann", bobs).await.unwrap();
    assert_fails(next_commit(&mut events).await, HistoryLost, "row filters have changed");
    assert_eq!(next_count().await, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_offline_edge_checks_a_write_first_and_the_core_decides() {
    let mut cluster = cluster().await;
    put(&cluster.admin, "stamped", "held/his", BOBS).await;
    put(&cluster.admin, "stamped", "elsewhere/his", BOBS).await;
    let flags = ["--follow", "stamped/held/", "--serve", "ann"];
    let (edge, own) = synced_edge(&cluster, "edge", Grant::everything(), &flags).await;
    let db = ann(&cluster, Some(&edge.address.to_string())).await;
    let watch = Watch::new(scope("stamped/held/")).start(Start::State);
    let mut events = db.watch(watch).await.unwrap();
    assert!(next_event(&mut events).await.unwrap().position().is_some(), "it has no state");
    cluster.core.stop();

    assert_fails(db.write(Put::new("stamped", "held/his", ANNS)).await, Denied, "leave out");
    put(&db, "stamped", "elsewhere/his", ANNS).await;
    // Of these pending writes, only the last two are of an item of hers.
    own.write(Delete::new("stamped", "held/his")).await.unwrap();
    put(&db, "stamped", "held/hers", ANNS).await;
    put(&own, "stamped", "held/hers", BOBS).await;
    let mut seen = Vec::new();
    while seen.len() < 2 {
        if let foreshore::Event::Pending { changes, .. } = next_event(&mut events).await.unwrap() {
            seen.extend(changes);
        }
    }
    let is_as_expected = matches!(&seen[..], [Change::Put { item, .. }, Change::Delete { id, .. }]
        if item.id == "held/hers" && id == "held/hers");
    assert!(is_as_expected, "{seen:?}");

    cluster.core.start();
    status_when(&own, "the core has decided", |it| it.pending == 0 && it.rejected == 1).await;
    assert_eq!(value(&cluster.admin, "stamped", "elsewhere/his").await.as_deref(), Some(BOBS));
}

#[tokio::test(flavor = "multi_thread")]
async fn one_sharer_of_a_grant_hands_a_note_to_another() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    let reads = ["--read-where", "stamped", "owner = {name}"];
    let writes = ["--write-where", "stamped", "owner = {name} or sender = {name}"];
    cli.ok(&[&["grant", "set", "own"][..], &reads, &writes].concat());
    let plain = [&["token", "t"][..], &reads].concat();
    cli.run(&plain).fails(2, "only in a shared grant");
    let mut users = Vec::new();
    for name in ["ann", "bob"] {
        users.push(cluster.client(name, Grant::default(), None).await);
        cli.ok(&["member", "grant", name, "--grant", "own"]);
    }
    let (ann, bob) = (&users[0], &users[1]);

    put(ann, "stamped", "note", ANNS).await;
    assert_eq!(contents(bob, "stamped").await, "");
    let forged = Put::new("stamped", "other", r#"{"owner":"bob","sender":"eve"}"#);
    assert_fails(ann.write(forged).await, Denied, "must match");
    let patch = |merge: &'static str| Patch::new("stamped", "note").merge(merge);
    let sent = Patch::new("stamped", "new").merge(r#"{"owner":"bob","sender":"ann"}"#);
    assert_fails(ann.write(sent).await, Denied, "use a put");
    ann.write(patch(r#"{"owner":"bob","sender":"ann"}"#)).await.unwrap();
    assert_eq!(contents(ann, "stamped").await, "");
    assert_eq!(ids(bob, "stamped").await, ["note"]);

    // She cannot take it back with what he has added, nor at all once he has dropped her name.
    assert_fails(ann.write(patch(ANNS)).await, Denied, "leave out");
    bob.write(patch(r#"{"sender":null}"#)).await.unwrap();
    assert_fails(ann.write(Put::new("stamped", "note", ANNS)).await, Denied, "leave out");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_default_stamp_tells_nothing_of_a_hidden_item_and_still_beats_the_authors_own() {
    let cluster = cluster().await;
    let (admin, db) = (&cluster.admin, ann(&cluster, None).await);
    let item = |key: &'static str, value: &'static str| Put::new("stamped", "r", value).key(key);
    let (soon, later) = (now() + Duration::from_secs(30), now() + Duration::from_secs(55));
    admin.write(item("his", BOBS).timestamp(later)).await.unwrap();

    let batch = Write::from_iter([item("his", ANNS), item("hers", ANNS)]).independent();
    let outcomes = db.write(batch).await.unwrap().outcomes;
    let is_plain =
        matches!(outcomes[..], [Outcome::Rejected(_), Outcome::Applied(it)] if it < later);
    assert!(is_plain, "{outcomes:?}");

    db.write(item("hers", ANNS).timestamp(soon)).await.unwrap();
    let outcomes = db.write(DeleteRange::record("stamped", "r")).await.unwrap().outcomes;
    assert!(matches!(outcomes[..], [Outcome::Applied(it)] if it < later), "{outcomes:?}");
    assert_eq!(contents(admin, "stamped").await, format!("r:his={BOBS}"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_that_is_too_long_for_an_edge_to_check_is_not_queued() {
    let mut cluster = cluster().await;
    put(&cluster.admin, "stamped", "his", BOBS).await;
    let (edge, _own) =
        synced_edge(&cluster, "edge", Grant::everything(), &["--serve", "ann"]).await;
    let db = ann(&cluster, Some(&edge.address.to_string())).await;
    assert_eq!(contents(&db, "stamped").await, "");
    cluster.core.stop();
    let claim = Patch::new("stamped", "his").merge(ANNS).queued();

    // The batch uses up what the edge will read before it comes to the patch.
    put(&db, "stamped", "long", json!({"owner": "ann", "text": "x".repeat(1_000_000)})).await;
    let batch = Write::from_iter(vec![Delete::new("stamped", "long"); 30]).and(claim);
    assert_fails(db.write(batch).await, Invalid, "the values that a batch replaces");
    assert_eq!(value(&db, "stamped", "his").await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_function_has_its_callers_filters_unless_it_runs_as_its_owner() {
    let cluster = cluster().await;
    let admin = &cluster.admin;
    deploy(admin, "probe", "probe").await;
    let (read, write) = (scopes("serial"), scopes("serial"));
    let settings = PluginSettings { read, write, as_owner: true, config: None };
    admin.deploy("owner", std::fs::read(plugin("probe")).unwrap().into(), settings).await.unwrap();
    let words = TextIndex::new("words", ["text".parse().unwrap()]);
    admin.create_text_index("serial", words).await.unwrap();
    let own = "owner = 'ann'";
    let grant = Grant { call: ["*".into()].into(), ..Grant::default() };
    let grant = grant.read_where(scope("serial"), own).write_where(scope("serial"), own);
    let db = cluster.client("ann", grant, None).await;
    let call = async |plugin: &str, function: &str, argument: Value| {
        let result = db.call(Call::new(plugin, function, argument.to_string())).await;
        result.map(|result| serde_json::from_slice::<Value>(&result.value).unwrap())
    };
    let queries = [
        ("scan", json!({"ns": "serial"})),
        ("scan", json!({"ns": "serial", "keys_only": true, "limit": 1})),
        ("scan", json!({"ns": "serial", "order_by": "n", "limit": 1})),
        ("aggregate", json!({"ns": "serial", "statistics": "sum(n)"})),
        ("search", json!({"ns": "serial", "text": "tea"})),
    ];
    let answers = async |plugin: &str| {
        let mut answers = Vec::new();
        for (function, argument) in queries.clone() {
            answers.push(call(plugin, function, argument).await.unwrap());
        }
        answers
    };
    put(&db, "serial", "hers", json!({"owner": "ann", "text": "green tea", "n": 2})).await;
    let alone = answers("owner").await;
    put(admin, "serial", "bobs", json!({"owner": "bob", "text": "tea", "n": 1})).await;
    assert_eq!(answers("probe").await, alone);
    for (unfiltered, alone) in answers("owner").await.iter().zip(&alone) {
        assert_ne!(unfiltered, alone);
    }

    let give = json!({"ns": "serial", "id": "hers", "value": {"owner": "bob"}});
    assert_fails(call("probe", "put", give.clone()).await, Denied, "must match");
    call("owner", "put", give).await.unwrap();
    assert_eq!(contents(&db, "serial").await, "");
}
