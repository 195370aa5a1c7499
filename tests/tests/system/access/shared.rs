//! Named grants that members share.

use foreshore::admin::{Invite, NewToken};
use foreshore::catalog::Member;
use foreshore::codec::Decode;
use foreshore::commit::{Batch, Effect};
use foreshore::feed::{FeedEvent, Members};
use foreshore::{Change, Db, ErrorKind, Event, Grant, Role, Scope, Start, Watch};
use foreshore_protocol::Reply;
use foreshore_tests::{Cli, Process, grant, scopes};
use futures::TryStreamExt;
use serde_json::json;

use super::served::{open_feed, take_copy};
use crate::scene::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_shared_grant_is_set_given_listed_and_removed_once_nobody_has_it() {
    let cluster = cluster(&[]).await;
    let cli = cluster.core.cli();
    cli.run(&["invite", "till", "--role", "client", "--grant", "tills"])
        .fails(3, "no shared grant");
    cli.run(&["grant", "set", "tills", "--read", "stock/{sub}/"]).fails(2, "placeholder");
    cli.ok(&["grant", "set", "tills", "--read", "stock/{name}", "--write", "stock/{name}"]);
    cli.run(&["invite", "boss", "--role", "admin", "--grant", "tills"]).fails(2, "everything");
    cli.run(&["grant", "show", "till"]).fails(3, r#"did you mean "tills""#);

    let flags = ["--grant", "tills", "--read", "notes", "--uses", "3"];
    let ticket = cli.ok(&[&["invite", "till", "--role", "client"], &flags[..]].concat());
    let till = Cli::new(cluster.path("till"));
    till.ok(&["login", &ticket]);
    till.ok(&["put", "stock", "till-1/tea", "1"]);
    till.run(&["put", "stock", "till-10/tea", "1"]).fails(6, "grant");
    till.ok(&["scan", "notes"]);
    cli.ok(&["token", "kiosk", "--grant", "tills"]);
    let each = json!({"read": ["stock/{name}"], "write": ["stock/{name}"], "call": []});
    let listed = [json!({"name": "tills", "grant": each, "members": 2, "tickets": 1})];
    assert_eq!(cli.json(&["grant", "list"]), listed);
    assert_eq!(cli.json(&["grant", "show", "tills"]), listed);
    let members = cluster.admin.members().await.unwrap();
    let member = members.iter().find(|member| member.name == "till-1").unwrap();
    assert_eq!(member.shared_grant.as_deref(), Some("tills"));
    assert_eq!(member.grant, grant("notes stock/till-1", "stock/till-1"));

    cli.run(&["grant", "remove", "tills"]).fails(4, "members: 2, tickets: 1");
    cli.ok(&["member", "revoke", "kiosk"]);
    cli.ok(&["member", "grant", "till-1", "--read", "notes"]);
    till.run(&["get", "stock", "till-1/tea"]).fails(6, "grant");
    cli.run(&["grant", "remove", "tills"]).fails(4, "members: 0, tickets: 1");
    cli.ok(&["member", "revoke", "till"]);
    cli.ok(&["grant", "remove", "tills"]);
    assert_eq!(cluster.admin.shared_grants().await.unwrap(), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_commit_changes_every_sharer_at_the_core_at_a_relay_and_behind_it_and_outlasts_a_restart()
 {
    let mut cluster = cluster(&[]).await;
    let admin = cluster.admin.clone();
    admin.set_shared_grant("group", grant("notes stock/{name}/", "")).await.unwrap();
    put(&admin, "notes", "a", 1).await;
    let (relay, relay_db) = synced_edge(&cluster, "relay", Grant::everything(), &[]).await;
    let address = relay.address.to_string();
    let ticket = async |name: &str, role: Role| {
        admin.invite(Invite::new(name, role, Grant::default()).sharing("group")).await.unwrap()
    };
    let join = ticket("shop", Role::Edge).await;
    let shop = Process::edge(cluster.path("shop"), &["--join", &join, "--upstream", &address]);
    let shop_db = shop.db().await;
    shop_db.sync().await.unwrap();
    assert_eq!(shop_db.status().await.unwrap().scopes, scopes("notes stock/shop/"));
    let mut clients = Vec::new();
    for (name, at) in [("at-core", None), ("at-relay", Some(address.as_str()))] {
        let db =
            Db::login(&ticket(name, Role::Client).await, cluster.path(name), at).await.unwrap();
        assert!(value(&db, "notes", "a").await.is_some());
        clients.push(db);
    }

    let before = admin.sync().await.unwrap();
    let changed = admin.set_shared_grant("group", grant("stock/{name}/", "")).await.unwrap();
    relay_db.sync().await.unwrap();
    for db in &clients {
        assert_eq!(try_value(db, "notes", "a").await.unwrap_err().kind(), ErrorKind::Denied);
    }
    let only_its_own = scopes("stock/shop/");
    status_when(&shop_db, "it drops the notes", |status| status.scopes == only_its_own).await;
    let since = Watch::new(Scope::all()).start(Start::After(before)).finite();
    let events: Vec<_> = admin.watch(since).await.unwrap().try_collect().await.unwrap();
    let changes = events.into_iter().find_map(|event| match event {
        Event::Commit(commit) if commit.position == changed => Some(commit.changes),
        _ => None,
    });
    assert!(
        matches!(&changes.unwrap()[..], [Change::Catalog { entry, .. }] if entry == "grant/group")
    );

    cluster.core.kill();
    cluster.core.start();
    assert_eq!(try_value(&clients[0], "notes", "a").await.unwrap_err().kind(), ErrorKind::Denied);
    assert_eq!(value(&clients[0], "stock", "at-core/a").await, None);
}

/// As an edge of the last release follows.
#[tokio::test(flavor = "multi_thread")]
async fn an_edge_is_sent_each_sharers_new_grant_and_nothing_of_the_shared_one() {
    let cluster = cluster(&[]).await;
    let admin = &cluster.admin;
    admin.set_shared_grant("canary", grant("stock notes/canary/", "")).await.unwrap();
    for name in ["ann", "bob"] {
        let new = NewToken::new(name, Role::Client, Grant::default()).sharing("canary");
        admin.create_token_with(new).await.unwrap();
    }
    cluster.embedded("edge", grant("stock", "")).await.close().await;
    let (_client, mut feed) = open_feed(&cluster, "edge", None, Members::everyone()).await;
    let (_, keys) = take_copy(&mut feed).await;
    assert!(!keys.iter().any(|key| key.contains("canary")), "{keys:?}");

    let narrower = grant("stock/{name}/ notes/canary/", "");
    let changed = admin.set_shared_grant("canary", narrower).await.unwrap();
    let commit = loop {
        if let Reply::Feed(FeedEvent::Batch(batch)) = feed.next().await.unwrap().unwrap() {
            assert_eq!(find(&batch, b"canary"), None);
            if let Some(commit) = Batch::from_bytes(batch).unwrap().commits.pop() {
                break commit;
            }
        }
    };
    let rows = commit.effects.iter().filter_map(Effect::write).filter_map(|(_, row)| row.as_ref());
    let grants = rows.map(|row| serde_json::from_slice::<Member>(row).unwrap().grant);
    assert_eq!(commit.position, changed);
    assert_eq!(Vec::from_iter(grants), [grant("stock/ann/", ""), grant("stock/bob/", "")]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_ticket_numbers_its_members_after_those_of_the_first() {
    let cluster = cluster(&[]).await;
    let invite = Invite { uses: 3, ..Invite::new("till", Role::Client, Grant::default()) };
    for batch in 0..2 {
        let ticket = cluster.admin.invite(invite.clone()).await.unwrap();
        for number in 1..=3 {
            let name = format!("till-{}", 3 * batch + number);
            Db::login(&ticket, cluster.path(&name), None).await.unwrap().close().await;
            assert_eq!(
                foreshore_net::Profile::load(cluster.path(&name)).unwrap().member().name,
                name
            );
        }
    }
}
