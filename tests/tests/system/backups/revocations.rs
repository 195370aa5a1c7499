//! A restore takes the data back, and gives nobody their access back.

use std::time::Duration;

use foreshore::admin::{Invite, NewToken, ReplaceToken};
use foreshore::user::NewIssuer;
use foreshore::{NewSink, Role, Scope};
use foreshore_net::{Client, Profile};
use foreshore_protocol::{Context, Request};
use foreshore_tests::{Cores, TestIssuer, WAIT_LIMIT, grant};

use super::*;

/// Backs up, and then takes access away in each way that there is. Returns the position in between.
async fn revoke_after_backup(site: &Site) -> String {
    let db = site.db();
    for name in ["kept", "narrowed", "replaced", "revoked"] {
        db.create_token(name, Role::Client, grant("stock notes", "stock")).await.unwrap();
    }
    let quiet = NewSink::new("dropped", Scope::new("stock", "quiet/"), "http://127.0.0.1:9/");
    db.create_sink(quiet).await.unwrap();
    let position = site.put("a", 1).await;
    site.back_up();

    site.put("a", 2).await;
    db.revoke("revoked").await.unwrap();
    db.revoke("replaced").await.unwrap();
    db.create_token("replaced", Role::Client, grant("stock notes", "stock")).await.unwrap();
    db.set_grant("narrowed", grant("notes", "stock notes")).await.unwrap();
    db.drop_sink("dropped").await.unwrap();
    position
}

async fn assert_stay_revoked(site: &Site, until: &str) -> Value {
    let (_core, db, report) = site.restore("restored", &["--until", until]).await;
    assert_eq!(value(&db, "stock", "a").await.unwrap(), "1");
    let members = db.members().await.unwrap().into_iter();
    let grants = members.filter(|it| it.role == Role::Client).map(|it| (it.name, it.grant));
    assert_eq!(
        Vec::from_iter(grants),
        [
            ("kept".into(), grant("stock notes", "stock")),
            ("narrowed".into(), grant("notes", "stock"))
        ]
    );
    assert_eq!(db.sinks().await.unwrap(), []);
    assert_eq!(
        json!([report["revoked"], report["narrowed"], report["dropped_sinks"]]),
        json!([["replaced", "revoked"], ["narrowed"], ["dropped"]])
    );
    report
}

#[tokio::test(flavor = "multi_thread")]
async fn revocations_in_the_later_log_are_kept() {
    let site = Site::start(&[]).await;
    let until = revoke_after_backup(&site).await;
    let newest = site.back_up();
    let manifest = format!("{}/backups/{}.json", site.url, newest["name"].as_str().unwrap());
    std::fs::remove_file(manifest).unwrap();
    assert_eq!(assert_stay_revoked(&site, &until).await["unread"], json!([]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_that_was_replaced_later_does_not_come_back() {
    let site = Site::start(&[]).await;
    let db = site.db();
    for name in ["kept", "leaked", "rotated"] {
        let new = NewToken::new(name, Role::Client, grant("stock", "")).expires(None);
        db.create_token_with(new).await.unwrap();
    }
    let until = site.put("a", 1).await;
    site.back_up();
    db.replace_token(ReplaceToken::new("leaked").overlap(Duration::ZERO)).await.unwrap();
    db.replace_token(ReplaceToken::new("rotated")).await.unwrap();
    site.back_up();

    let (_core, db, _) = site.restore("restored", &["--until", until.as_str()]).await;
    let members = db.members().await.unwrap().into_iter().filter(|it| it.is_bearer);
    assert_eq!(Vec::from_iter(members.map(|it| it.expires_at.is_some())), [false, true, true]);
    let problem = db.status().await.unwrap().problem.unwrap();
    assert!(problem.contains(r#""leaked" expired at"#), "{problem}");
    assert!(problem.contains(r#""rotated" expires at"#), "{problem}");
}

#[tokio::test(flavor = "multi_thread")]
async fn revocations_that_only_a_later_backup_shows_are_kept() {
    let site = Site::start(&["--log-retention", "64KiB"]).await;
    let until = revoke_after_backup(&site).await;
    eventually("the log is trimmed", async || {
        fill(site.db(), "notes", "item", 400, 1000).await;
        site.cli.json(&["log", "--scope", "stock"]).is_empty().then_some(())
    })
    .await;
    let log = || files_in(Path::new(&site.url).join("log"));
    let before = log();
    site.back_up();
    assert_eq!(log(), before);
    assert_stay_revoked(&site, &until).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn damage_to_the_later_log_is_named_and_neither_stops_a_restore_nor_hides_a_revocation() {
    let site = Site::start(&[]).await;
    let until = revoke_after_backup(&site).await;
    site.back_up();
    std::fs::write(files_in(Path::new(&site.url).join("log")).pop().unwrap(), "rot").unwrap();
    let report = assert_stay_revoked(&site, &until).await;
    assert!(report["unread"][0].as_str().unwrap().contains("checksum"), "{report}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_skip_keeps_every_revocation_but_one_that_it_names() {
    let site = Site::start(&[]).await;
    let db = site.db();
    for name in ["by-mistake", "rightly"] {
        db.create_token(name, Role::Client, grant("stock", "")).await.unwrap();
    }
    let mistake = db.revoke("by-mistake").await.unwrap().to_string();
    db.revoke("rightly").await.unwrap();
    let mut invite = Invite::new("visitor", Role::Client, grant("stock", ""));
    invite.lapses_after = Some(Duration::from_secs(5));
    let ticket = db.invite(invite).await.unwrap();
    Db::login(&ticket, site.cluster.path("visitor"), None).await.unwrap().close().await;
    eventually("the visitor lapses", async || {
        db.members().await.unwrap().iter().all(|it| it.name != "visitor").then_some(())
    })
    .await;
    site.back_up();
    let (.., report) = site.restore("restored", &["--skip", &mistake]).await;
    let names = report["members"].as_array().unwrap().iter().map(|member| &member["name"]);
    assert_eq!(Vec::from_iter(names), ["by-mistake"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_ticket_that_was_spent_in_lost_history_cannot_be_spent_again() {
    let site = Site::start(&[]).await;
    let ticket = site.cluster.ticket("till", Role::Client, grant("stock", "")).await;
    site.back_up();
    Db::login(&ticket, site.cluster.path("till"), None).await.unwrap();

    let (core, _, report) = site.restore("restored", &[]).await;
    assert_eq!(report["voided_tickets"], 1);
    let address = core.address.to_string();
    let again = Db::login(&ticket, site.cluster.path("again"), Some(&address));
    assert_eq!(again.await.err().unwrap().kind(), foreshore::ErrorKind::Denied);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_core_that_joined_and_left_later_stays_shut_out() {
    let Site { cluster, cli, url } = Site::start(&[]).await;
    let until = cli.json(&["backup", "create", &url]).remove(0);
    let mut cores = Cores::around(cluster).await;
    let standby = cores.add(&["--standby"]).await;
    let removed = Profile::load(&cores[standby].dir).unwrap();
    cores[standby].kill();
    cores.admin.remove_core(&Cores::name(standby)).await.unwrap();
    cli.ok(&["backup", "create", &url]);

    let site = Site { cluster: Cluster::start().await, cli, url };
    let (restored, ..) =
        site.restore("restored", &["--until", until["position"].as_str().unwrap()]).await;
    let client = Client::new(&removed, vec![restored.address.to_string()]);
    let answer = client.request(Request::Members, Context::default(), WAIT_LIMIT).await;
    assert!(answer.unwrap_err().message().contains("no longer in the cluster"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shared_grant_stays_narrowed_for_those_who_had_it_then() {
    let site = Site::start(&[]).await;
    let db = site.db();
    db.set_shared_grant("shops", grant("notes stock/{name}/", "")).await.unwrap();
    for name in ["left", "stayed"] {
        let new = NewToken::new(name, Role::Client, Grant::default()).sharing("shops");
        db.create_token_with(new).await.unwrap();
    }
    let until = site.put("a", 1).await;
    site.back_up();
    db.set_grant("left", grant("notes stock/left/", "")).await.unwrap();
    db.set_shared_grant("shops", grant("stock/{name}/", "")).await.unwrap();
    db.set_shared_grant("shops", grant("notes stock", "")).await.unwrap();
    site.back_up();

    let (_core, db, report) = site.restore("restored", &["--until", &until]).await;
    assert_eq!(report["narrowed"], json!(["stayed"]));
    assert_eq!(db.shared_grant("shops").await.unwrap().grant, grant("stock/{name}/", ""));
    let clients = db.members().await.unwrap().into_iter().filter(|it| it.role == Role::Client);
    assert_eq!(
        Vec::from_iter(clients.map(|it| (it.grant, it.shared_grant))),
        [
            (grant("notes stock/left/", ""), None),
            (grant("stock/stayed/", ""), Some("shops".into()))
        ]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_issuer_stays_removed_or_keeps_its_later_settings_and_revoked_users() {
    let (site, provider) = (Site::start(&[]).await, TestIssuer::start().await);
    let db = site.db();
    let issuer = |name: &str, read: &str| {
        NewIssuer::new(name, provider.url(), name, grant(read, "")).jwks(provider.jwks())
    };
    for name in ["changed", "kept", "removed"] {
        db.add_issuer(issuer(name, "stock")).await.unwrap();
    }
    let until = site.put("a", 1).await;
    site.back_up();
    db.remove_issuer("removed").await.unwrap();
    db.add_issuer(issuer("changed", "stock/{sub}/")).await.unwrap();
    db.revoke_user("changed", "ann").await.unwrap();
    site.back_up();

    let (_core, restored, report) = site.restore("restored", &["--until", &until]).await;
    assert_eq!(restored.issuers().await.unwrap(), db.issuers().await.unwrap());
    assert_eq!(
        json!([report["removed_issuers"], report["changed_issuers"]]),
        json!([["removed"], ["changed"]])
    );
}
