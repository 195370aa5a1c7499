//! Nothing outside a grant reaches its holder, from the moment the grant changes.

use foreshore::ErrorKind::Denied;
use foreshore::admin::NewNamespace;
use foreshore::{Change, DeleteRange, Grant, Put, Query, Scope, Start, Watch, Write};
use foreshore_tests::{Cli, grant};

use super::{assert_fails, cluster, contents, next_commit, scope, value};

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
