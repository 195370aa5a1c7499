//! Nothing outside a grant reaches its holder, from the moment the grant changes.

use foreshore::ErrorKind::Denied;
use foreshore::admin::NewNamespace;
use foreshore::{
    Change, Db, DeleteRange, EdgeOptions, Event, Grant, Put, Query, Scope, Search, Start, Watch,
    Write,
};
use foreshore_tests::{Cli, grant};

use super::{assert_fails, cluster, contents, next_commit, next_event, scope, value};
use crate::scene::find;

#[tokio::test(flavor = "multi_thread")]
async fn a_client_reads_and_writes_only_within_its_scopes() {
    let cluster = cluster().await;
    cluster.admin.write(Put::new("serial", "shop10/a", "10")).await.unwrap();
    let db = cluster.client("shop1", grant("serial/shop1/", "serial/shop1/ stamped"), None).await;

    db.write(Put::new("serial", "shop1/a", "1")).await.unwrap();
    assert_eq!(contents(&db, "serial/shop1/").await, "shop1/a:=1");
    assert_fails(db.get("serial", "shop10/a", "").await, Denied, "it may read serial/shop1/");
    assert_fails(db.page(Query::scope(scope("serial/shop1"))).await, Denied, "read");
    assert_fails(db.watch(Watch::new(scope("serial"))).await.map(drop), Denied, "read");
    assert_fails(db.write(DeleteRange::record("serial", "shop10/a")).await, Denied, "write");

    db.write(Put::new("stamped", "a", "1")).await.unwrap();
    assert_fails(db.get("stamped", "a", "").await, Denied, "read");

    let straddling = ["shop1/b", "shop2/b"].map(|id| Put::new("serial", id, "2"));
    assert_fails(db.write(Write::from_iter(straddling)).await, Denied, "operation 2");
    assert_eq!(contents(&cluster.admin, "serial").await, "shop1/a:=1 shop10/a:=10");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_neither_administers_nor_learns_of_other_namespaces() {
    let cluster = cluster().await;
    let db = cluster.client("reader", grant("serial", ""), None).await;

    assert_fails(db.create_namespace(NewNamespace::new("mine")).await, Denied, "administrator");
    assert_fails(db.set_grant("reader", Grant::everything()).await, Denied, "administrator");
    assert_fails(db.members().await, Denied, "administrator");
    assert_eq!(
        Vec::from_iter(db.namespaces().await.unwrap().iter().map(|ns| &ns.name)),
        ["serial"]
    );
    for present_or_not in ["stamped", "absent"] {
        assert_fails(db.namespace(present_or_not).await, Denied, "read");
        assert_fails(db.write(Put::new(present_or_not, "a", "1")).await, Denied, "write");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_is_cut_to_the_watchers_grant() {
    let cluster = cluster().await;
    let db = cluster.client("shop1", grant("serial/shop1/", ""), None).await;
    let both = ["shop2/a", "shop1/a"].map(|id| Put::new("serial", id, "1"));
    cluster.admin.write(Write::from_iter(both)).await.unwrap();

    let mut events = db.watch(Watch::new(Scope::all()).start(Start::Oldest)).await.unwrap();
    let changes = next_commit(&mut events).await.unwrap().changes;
    assert!(
        matches!(&changes[..], [Change::Put { item, .. }] if item.id == "shop1/a"),
        "{changes:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_grant_holds_on_an_open_connection_and_its_watches() {
    let cluster = cluster().await;
    let db = cluster.client("till", grant("serial", "serial"), None).await;
    let mut events = db.watch(Watch::new(scope("serial"))).await.unwrap();

    cluster.core.cli().ok(&["member", "grant", "till", "--read", "stamped"]);
    cluster.admin.write(Put::new("serial", "secret", "1")).await.unwrap();

    assert_fails(next_commit(&mut events).await, Denied, "read");
    assert_fails(db.get("serial", "secret", "").await, Denied, "read");
    assert_fails(db.write(Put::new("serial", "a", "1")).await, Denied, "write");
    assert_eq!(value(&db, "stamped", "a").await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_whose_reply_a_revocation_cuts_off_is_not_called_denied() {
    let cluster = cluster().await;
    let proxy = foreshore_tests::Proxy::start(cluster.core.address, Default::default());
    let db =
        cluster.client("leaver", Grant::everything(), Some(&proxy.address().to_string())).await;
    db.sync().await.unwrap();
    proxy.lose_replies(true);
    let revoking = async {
        let is_there = async || cluster.admin.get("serial", "a", "").await.unwrap();
        foreshore_tests::eventually("the write has committed", is_there).await;
        cluster.admin.revoke("leaver").await.unwrap();
        proxy.lose_replies(false);
    };
    let (written, ()) = tokio::join!(db.write(Put::new("serial", "a", "1")), revoking);
    let kind = written.err().map(|error| error.kind());
    assert!(matches!(kind, None | Some(foreshore::ErrorKind::OutcomeUnknown)), "{kind:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn revocation_closes_open_connections_and_outlasts_the_name() {
    let cluster = cluster().await;
    let db = cluster.client("till", Grant::everything(), None).await;
    let mut events = db.watch(Watch::new(scope("serial"))).await.unwrap();

    cluster.core.cli().ok(&["member", "revoke", "till"]);
    cluster.admin.write(Put::new("serial", "secret", "1")).await.unwrap();
    assert_fails(next_commit(&mut events).await, Denied, "revoked");
    assert_fails(db.get("serial", "secret", "").await, Denied, "revoked");

    let ticket = cluster.core.cli().ok(&["invite", "till", "--role", "client", "--read", "serial"]);
    let successor = Cli::new(cluster.path("successor"));
    successor.ok(&["login", &ticket]);
    assert_eq!(successor.ok(&["get", "serial", "secret"]), "1");
    Cli::new(cluster.path("till")).run(&["get", "serial", "secret"]).fails(6, "revoked");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_grant_of_a_name_reaches_that_record_and_those_under_it_and_no_neighbour() {
    let cluster = cluster().await;
    let all = ["shop", "shop1", "shop1-b", "shop1/a", "shop1/b", "shop10", "shop10/a"];
    let puts = all.map(|id| Put::new("serial", id, "1").vector(&[1.0]));
    cluster.admin.write(Write::from_iter(puts)).await.unwrap();
    cluster.core.cli().ok(&["index", "create", "serial", "near", "--dim", "1", "--metric", "l2"]);
    let own = ["shop1", "shop1/a", "shop1/b"];
    for (name, written, reached) in [
        ("name", "serial/shop1", &own[..]),
        ("slash", "serial/shop1/", &own[1..]),
        ("star", "serial/shop1*", &all[1..]),
    ] {
        let invite = ["invite", name, "--role", "edge", "--read", written, "--write", written];
        let ticket = cluster.core.cli().ok(&invite);
        let edge = Db::open(EdgeOptions::new(cluster.path(name)).ticket(ticket)).await.unwrap();
        edge.ready().await.unwrap();
        let client = cluster.client(&format!("{name}-client"), grant(written, written), None).await;
        let members = cluster.core.cli().json(&["member", "list"]);
        let member = members.iter().find(|it| it["name"] == name).unwrap();
        assert_eq!(member["grant"]["read"], serde_json::json!([written]));

        let text = written.trim_end_matches('*');
        for db in [&edge, &client] {
            for id in all {
                let (read, put) = (db.get("serial", id, "").await, Put::new("serial", id, "1"));
                let kinds = [read.err(), db.write(put.vector(&[1.0])).await.err()];
                let expected = (!reached.contains(&id)).then_some(Denied);
                assert_eq!(kinds.map(|it| it.map(|it| it.kind())), [expected; 2], "{name} {id}");
            }
            for reverse in [false, true] {
                let query = Query { reverse, ..Query::scope(scope(text)).limit(1) };
                assert_eq!(one_at_a_time(db, query).await, reached);
            }
            let found = db.search(Search::new(scope("serial"), &[1.0]).k(10)).await.unwrap();
            assert_eq!(Vec::from_iter(found.hits[0].iter().map(|hit| &hit.item.id)), reached);
            let mut events = db.watch(Watch::new(scope(text)).start(Start::State)).await.unwrap();
            let Event::State(items) = next_event(&mut events).await.unwrap() else { panic!() };
            assert_eq!(Vec::from_iter(items.iter().map(|item| &item.id)), reached);
        }
        assert_eq!(edge.verify(false).await.unwrap().differences, []);
        let held = edge.local().unwrap();
        let ids = all.into_iter().filter(|id| held.get("serial", id, "").is_ok());
        assert_eq!(Vec::from_iter(ids), reached);
        edge.close().await;
    }
}

/// The ids of all pages, sorted. No token may name a neighbour either.
async fn one_at_a_time(db: &Db, query: Query) -> Vec<String> {
    let (mut ids, mut rest) = (Vec::new(), Some(query));
    while let Some(query) = rest {
        let page = db.page(query.clone()).await.unwrap();
        let last = page.items.last().map(|item| item.id.as_bytes());
        assert!(page.next.as_ref().is_none_or(|token| find(&token.0, last.unwrap()).is_some()));
        ids.extend(page.items.into_iter().map(|item| item.id));
        rest = page.next.map(|token| query.resume(token));
    }
    ids.sort();
    ids
}
