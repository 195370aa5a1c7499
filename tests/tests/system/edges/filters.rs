//! Edges that hold items by their values: under a grant's row filter, or under one of their own.

use foreshore::{
    Change, Delete, DeleteRange, ErrorKind, Event, FilteredScope, Patch, Query, Scope, Search,
    Watch,
};
use foreshore_tests::{WAIT_LIMIT, grant};
use futures::TryStreamExt;
use serde_json::json;
use tokio::time::timeout;

use super::scopes::has_stored;
use super::verify::stored;
use super::*;

const ANNS: &str = "owner = 'ann'";

fn note(owner: &str, text: &str) -> String {
    json!({"owner": owner, "text": text}).to_string()
}

fn notes() -> Scope {
    Scope::new("notes", "")
}

/// It may read the notes that match, and write any.
fn reading(filters: &[&str]) -> Grant {
    filters.iter().fold(grant("", "notes"), |grant, filter| grant.read_where(notes(), *filter))
}

async fn matching(db: &Db, filter: &str) -> Result<Vec<String>> {
    let items = db.scan(Query::scope(notes()).filter(filter.parse().unwrap()));
    items.map_ok(|item| item.id).try_collect().await
}

fn kind<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

#[tokio::test(flavor = "multi_thread")]
async fn items_move_in_and_out_with_their_commit_and_the_edge_learns_nothing_of_the_others() {
    let mut cluster = cluster(&[]).await;
    let admin = cluster.admin.clone();
    for (id, owner, text) in [
        ("given", "ann", "mine"),
        ("got", "bob", "secret before"),
        ("gone", "ann", "mine"),
        ("kept", "ann", "harmless"),
        ("secret-id", "bob", "secret"),
    ] {
        put(&admin, "notes", id, note(owner, text)).await;
    }
    let (mut edge, db) = synced_edge(&cluster, "edge", reading(&[ANNS]), &[]).await;
    let mut events = db.watch(Watch::new(notes()).with_previous()).await.unwrap();
    let mut next_changes = async || loop {
        let event = timeout(WAIT_LIMIT, events.try_next()).await.unwrap().unwrap();
        if let Some(Event::Commit(commit)) = event {
            break Vec::from_iter(commit.changes.into_iter().map(|change| match change {
                Change::Put { item, previous, .. } => ("put", item.id, previous.is_some()),
                Change::Delete { id, previous, .. } => ("delete", id, previous.is_some()),
                other => panic!("{other:?}"),
            }));
        }
    };

    let swap = [("given", note("bob", "secret after")), ("got", note("ann", "now mine"))];
    admin.write(Write::from_iter(swap.map(|(id, it)| Put::new("notes", id, it)))).await.unwrap();
    assert_eq!(
        next_changes().await,
        [("delete", "given".into(), true), ("put", "got".into(), false)]
    );
    for id in ["secret-id", "gone"] {
        admin.write(DeleteRange::record("notes", id)).await.unwrap();
    }
    assert_eq!(next_changes().await, [("delete", "gone".into(), true)]);
    assert_eq!(db.verify(false).await.map(|it| (it.rows, it.matches())), Ok((2, true)));

    go_offline(&mut cluster, &db).await;
    assert_eq!(ids(&db, "notes").await, ["got", "kept"]);
    assert_eq!(value(&db, "notes", "given").await, None);
    edge.stop();
    assert!(has_stored(&edge, "harmless") && !has_stored(&edge, "secret"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_put_replaces_an_item_that_the_edge_has_seen_go_with_a_timestamp_ahead() {
    let cluster = cluster(&[]).await;
    let (admin, all) = (&cluster.admin, ["cleared", "deleted", "given"]);
    for id in all {
        put(admin, "notes", id, note("ann", "first")).await;
    }
    let (_edge, db) = synced_edge(&cluster, "edge", reading(&[ANNS]), &[]).await;
    let ahead = std::time::SystemTime::now() + std::time::Duration::from_secs(50);
    let timestamp = Some(foreshore::Timestamp::from(ahead));
    let removals =
        Write::from(DeleteRange { timestamp, ..DeleteRange::record("notes", "cleared") })
            .and(Delete { timestamp, ..Delete::new("notes", "deleted") })
            .and(Put { timestamp, ..Put::new("notes", "given", note("bob", "his")) });
    admin.write(removals).await.unwrap();
    db.sync().await.unwrap();
    assert!(ids(&db, "notes").await.is_empty());

    for id in all {
        put(&db, "notes", id, note("ann", "again")).await;
    }
    db.sync().await.unwrap();
    assert_eq!(matching(admin, "text = 'again'").await.unwrap(), all);
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_watcher_under_a_filter_hears_of_a_range_delete_item_by_item() {
    let cluster = cluster(&[]).await;
    let admin = &cluster.admin;
    // The relay is sent values of this size without their content, and fills that in.
    let text = "x".repeat(1 << 10);
    for (key, owner) in [("hers", "ann"), ("his", "bob")] {
        admin.write(Put::new("notes", "thread", note(owner, &text)).key(key)).await.unwrap();
    }
    let ann = cluster.client("ann", reading(&[ANNS]), None).await;
    let (relay, whole) = synced_edge(&cluster, "relay", Grant::everything(), &[]).await;
    let args = ["--upstream", &relay.address.to_string()];
    let (_edge, filtered) = synced_edge(&cluster, "edge", reading(&[ANNS]), &args).await;
    let mut watches = Vec::new();
    for (db, is_filtered) in [(admin, false), (&whole, false), (&ann, true), (&filtered, true)] {
        watches.push((db.watch(Watch::new(notes())).await.unwrap(), is_filtered));
    }

    admin.write(DeleteRange::record("notes", "thread")).await.unwrap();
    for (mut events, is_filtered) in watches {
        let changes = loop {
            let event = timeout(WAIT_LIMIT, events.try_next()).await.unwrap().unwrap();
            if let Event::Commit(commit) = event.unwrap() {
                break commit.changes;
            }
        };
        match &changes[..] {
            [Change::Delete { key, .. }] if is_filtered => assert_eq!(key, "hers"),
            [Change::DeleteRange { .. }] if !is_filtered => {}
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn under_its_own_filter_an_edge_answers_only_what_it_holds_all_of() {
    let mut cluster = cluster(&[]).await;
    let admin = cluster.admin.clone();
    for (id, owner) in [("a", "ann"), ("b", "bob"), ("gone", "ann")] {
        put(&admin, "notes", id, note(owner, owner)).await;
    }
    let args = ["--follow-where", "notes", ANNS];
    let (edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &args).await;
    put(&admin, "notes", "large", note("ann", &"x".repeat(2 << 20))).await;
    admin.write(DeleteRange::record("notes", "gone")).await.unwrap();
    db.sync().await.unwrap();
    assert_eq!(ids(&db, "notes").await, ["a", "b", "large"]);
    assert!(db.verify(false).await.unwrap().matches());
    assert!(edge.cli().ok(&["status"]).contains("notes where owner = 'ann'"));

    go_offline(&mut cluster, &db).await;
    assert_eq!(matching(&db, ANNS).await.unwrap(), ["a", "large"]);
    assert_eq!(matching(&db, "text = 'ann' and owner in ('ann')").await.unwrap(), ["a"]);
    assert!(value(&db, "notes", "a").await.is_some());
    edge.cli().run(&["get", "notes", "b"]).fails(5, "does not hold");
    edge.cli().run(&["get", "notes", "nobodys"]).fails(5, "does not hold");
    edge.cli().run(&["scan", "notes"]).fails(5, "does not hold");
    edge.cli().run(&["scan", "notes", "--where", "text = 'ann'"]).fails(5, "does not hold");
    edge.cli().run(&["get", "stock", "tea"]).fails(5, "does not hold");
}

#[tokio::test(flavor = "multi_thread")]
async fn pending_writes_move_items_in_and_out_and_a_patch_of_an_unheld_item_is_not_guessed_at() {
    let mut cluster = cluster(&[]).await;
    for (id, owner) in [("a", "ann"), ("b", "bob"), ("c", "ann")] {
        put(&cluster.admin, "notes", id, note(owner, id)).await;
    }
    let options = cluster.edge_options("edge", Grant::everything()).await;
    let db = Db::open(options.follow_where(notes(), ANNS)).await.unwrap().with_timeout(WAIT_LIMIT);
    db.sync().await.unwrap();
    go_offline(&mut cluster, &db).await;
    let give =
        |id: &str, owner: &str| Patch::new("notes", id).merge(json!({"owner": owner}).to_string());

    put(&db, "notes", "new", note("ann", "new")).await;
    put(&db, "notes", "a", note("bob", "a")).await;
    db.write(give("c", "bob").queued()).await.unwrap();
    assert_eq!(matching(&db, ANNS).await.unwrap(), ["new"]);
    assert!(value(&db, "notes", "c").await.unwrap().contains("bob"));
    db.write(give("b", "ann").queued()).await.unwrap();
    assert_eq!(
        kind(matching(&db.with_timeout(SHORT_TIMEOUT), ANNS).await),
        Some(ErrorKind::Unavailable)
    );

    cluster.core.start();
    db.sync().await.unwrap();
    let local = db.local().unwrap();
    let page = local.page(&Query::scope(notes()).filter(ANNS.parse().unwrap())).unwrap();
    assert_eq!(Vec::from_iter(page.items.iter().map(|item| &item.id)), ["b", "new"]);
    assert_eq!(kind(local.get("notes", "a", "")), Some(ErrorKind::Unavailable));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_changed_grant_or_filter_narrows_and_widens_what_the_edge_holds() {
    let cluster = cluster(&[]).await;
    for owner in ["ann", "bob", "cat"] {
        put(&cluster.admin, "notes", owner, note(owner, &format!("text of {owner}"))).await;
    }
    let (mut edge, db) = synced_edge(&cluster, "edge", reading(&[ANNS]), &[]).await;
    let held = async || {
        db.sync().await.unwrap();
        let found = db.verify(false).await.unwrap();
        assert!(found.matches(), "{found:?}");
        found.rows
    };
    assert_eq!(held().await, 1);
    cluster.admin.set_grant("edge", reading(&[ANNS, "owner = 'bob'"])).await.unwrap();
    assert_eq!(held().await, 2);
    cluster.admin.set_grant("edge", grant("notes", "")).await.unwrap();
    assert_eq!(held().await, 3);
    let filtered = [FilteredScope::new(notes(), "owner > 'b'")].into_iter().collect();
    db.follow_where(Default::default(), filtered).await.unwrap();
    assert_eq!(held().await, 2);
    cluster.admin.set_grant("edge", reading(&["owner < 'c'"])).await.unwrap();
    assert_eq!(held().await, 1);

    edge.stop();
    assert!(has_stored(&edge, "text of bob"));
    assert!(!has_stored(&edge, "text of ann") && !has_stored(&edge, "text of cat"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_does_not_say_what_it_removed_brings_a_new_copy_and_names_no_other_item() {
    let cluster = cluster(&[]).await;
    let admin = &cluster.admin;
    let text = "x".repeat(900 << 10);
    for key in ["0", "1", "2", "3", "4", "5"] {
        admin.write(Put::new("notes", "secret-id", note("bob", &text)).key(key)).await.unwrap();
        admin.write(Put::new("notes", "mine", note("ann", &text)).key(key)).await.unwrap();
    }
    put(admin, "notes", "kept", note("ann", "harmless")).await;
    let (mut edge, db) = synced_edge(&cluster, "edge", reading(&[ANNS]), &[]).await;
    for id in ["secret-id", "mine"] {
        admin.write(DeleteRange::record("notes", id)).await.unwrap();
    }
    db.sync().await.unwrap();
    assert_eq!(ids(&db, "notes").await, ["kept"]);
    edge.stop();
    assert!(has_stored(&edge, "harmless") && !has_stored(&edge, "secret"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edges_indexes_have_just_its_items_whenever_they_are_made() {
    let cluster = cluster(&[]).await;
    let write = async |id: &str, owner: &str, x: f32| {
        let put = Put::new("notes", id, note(owner, id)).vector(&[x, 0.0]);
        cluster.admin.write(put).await.unwrap();
    };
    write("a", "ann", 1.0).await;
    write("b", "ann", 2.0).await;
    write("c", "bob", 3.0).await;
    let db = cluster.embedded("edge", reading(&[ANNS])).await;
    let plane = foreshore::VectorIndex::new("plane", 2, foreshore::Metric::L2);
    cluster.admin.create_vector_index("notes", plane).await.unwrap();
    cluster.admin.create_field_index("notes", "text", "text".parse().unwrap()).await.unwrap();
    cluster.admin.wait_for_indexes("notes", None, |_| ()).await.unwrap();
    write("a", "bob", 1.0).await;
    write("c", "ann", 3.0).await;
    db.sync().await.unwrap();
    db.wait_for_indexes("notes", None, |_| ()).await.unwrap();

    let local = db.local().unwrap();
    let query = Query::scope(notes()).filter("text in ('a', 'b', 'c')".parse().unwrap());
    let page = local.page(&query).unwrap();
    assert_eq!(Vec::from_iter(page.items.iter().map(|item| &item.id)), ["b", "c"]);
    assert_eq!(page.index.as_deref(), Some("text"));
    let hits = local.search(&Search::new(notes(), &[0.0, 0.0])).unwrap().hits.remove(0);
    assert_eq!(Vec::from_iter(hits.iter().map(|hit| &hit.item.id)), ["b", "c"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repair_brings_back_a_missing_item_and_no_other() {
    let cluster = cluster(&[]).await;
    for (id, owner, text) in
        [("a-note", "ann", "mine"), ("b", "bob", "secret"), ("c", "ann", "mine")]
    {
        put(&cluster.admin, "notes", id, note(owner, text)).await;
    }
    let (mut edge, _) = synced_edge(&cluster, "edge", reading(&[ANNS]), &[]).await;
    edge.stop();
    with_rows(&edge, |rows| {
        let (key, _) = stored(rows, "a-note");
        rows.remove(&key[..]).unwrap();
    });
    edge.start();
    let db = edge.db().await;
    let found = db.verify(true).await.unwrap();
    assert!(found.repaired && found.differences.len() == 1, "{found:?}");
    assert_eq!(ids(&db, "notes").await, ["a-note", "c"]);
    edge.stop();
    assert!(!has_stored(&edge, "secret"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_relay_feeds_a_filtered_edge_only_from_what_it_holds_whole() {
    let cluster = cluster(&[]).await;
    put(&cluster.admin, "notes", "a", note("ann", "a")).await;
    put(&cluster.admin, "notes", "b", note("bob", "b")).await;
    let (relay, upstream) = synced_edge(&cluster, "relay", Grant::everything(), &[]).await;
    let args = ["--upstream", &relay.address.to_string(), "--follow-where", "notes", ANNS];
    let (_edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &args).await;
    put(&cluster.admin, "notes", "a", note("bob", "a")).await;
    put(&cluster.admin, "notes", "b", note("ann", "b")).await;
    db.sync().await.unwrap();
    assert_eq!(matching(&db, ANNS).await.unwrap(), ["b"]);
    assert_eq!(db.verify(false).await.map(|it| (it.rows, it.matches())), Ok((1, true)));

    relay.cli().ok(&["follow", "--follow-where", "notes", ANNS]);
    upstream.sync().await.unwrap();
    let is_refused = |status: &Status| {
        status.problem.as_ref().is_some_and(|it| it.contains("does not follow all of notes"))
    };
    status_when(&db, "the relay refuses", is_refused).await;
}
