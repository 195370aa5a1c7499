//! Users' clients and edges: renewal, expiry, changed claims, and signing out.

use std::path::Path;
use std::sync::Arc;

use foreshore::{
    EdgeOptions, ErrorKind, Query, Role, Scope, SignIn, SignOut, TokenResult, blocking,
};
use foreshore_net::{Client, User};
use foreshore_tests::{TestIssuer, WAIT_LIMIT, grant};
use futures::TryStreamExt;
use serde_json::json;
use tokio::sync::watch;

use super::*;

/// Long enough to connect with on a busy machine.
const SHORT_LIFE: Duration = Duration::from_secs(4);
const FORCE: SignOut = SignOut { wipe: true, force: true };

/// Each user may write their own notes, and read those and their teams'.
struct Site {
    cluster: Cluster,
    issuer: Arc<TestIssuer>,
    url: String,
}

impl Site {
    async fn start() -> Self {
        let (cluster, issuer) = (cluster(&[]).await, Arc::new(TestIssuer::start().await));
        let template = grant("notes/{sub}/ notes/{teams}/", "notes/{sub}/");
        cluster.admin.add_issuer(issuer.new_issuer("idp", template)).await.unwrap();
        Self { url: cluster.admin.cluster_url().await.unwrap(), cluster, issuer }
    }

    fn as_user(&self, subject: &str) -> SignIn {
        SignIn::with_token(&self.url, self.issuer.token(subject))
    }

    /// A callback that returns whichever token it was sent last.
    fn switch(&self, first: String) -> (watch::Sender<String>, SignIn) {
        let (switch, token) = watch::channel(first);
        (switch, SignIn::blocking(&self.url, move || Ok(token.borrow().clone())))
    }

    fn expired(&self, subject: &str) -> String {
        self.issuer.token_with(json!({"sub": subject, "exp": 1}))
    }

    fn options(&self, sign_in: SignIn) -> EdgeOptions {
        EdgeOptions::new(self.cluster.path("device")).sign_in(sign_in)
    }

    async fn open(&self, sign_in: SignIn) -> Result<Db> {
        Ok(Db::open(self.options(sign_in)).await?.with_timeout(WAIT_LIMIT))
    }

    /// Leaves Ann's edge closed, with the note `ann/sent` in it and `ann/unsent` in its outbox.
    async fn leave_a_write_pending(&self) {
        let db = self.open(self.as_user("ann")).await.unwrap();
        db.ready().await.unwrap();
        put(&db, "notes", "ann/sent", r#""CANARY""#).await;
        db.sync().await.unwrap();
        db.close().await;
        let db = self.open(SignIn::with_token(&self.url, self.expired("ann"))).await.unwrap();
        put(&db, "notes", "ann/unsent", r#""CANARY""#).await;
        db.close().await;
    }
}

fn kind<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

fn has(dir: &Path, text: &str) -> bool {
    let mut contents = files_in(dir).into_iter().filter_map(|file| std::fs::read(file).ok());
    contents.any(|bytes| find(&bytes, text.as_bytes()).is_some())
}

async fn problem_says(db: &Db, words: &str) -> Status {
    let says = |status: &Status| status.problem.as_ref().is_some_and(|it| it.contains(words));
    status_when(db, words, |status| says(status) && !status.connected).await
}

#[tokio::test(flavor = "multi_thread")]
async fn the_guides_program_runs() -> Result<()> {
    let (cluster, issuer) = (cluster(&[]).await, TestIssuer::start().await);
    cluster.admin.add_issuer(issuer.new_issuer("idp", grant("notes", "notes"))).await?;
    let (url, folder) = (cluster.admin.cluster_url().await?, &cluster.path("device"));
    let token = issuer.token("alice");
    let get_token = move || std::future::ready::<TokenResult>(Ok(token.clone()));

    let sign_in = SignIn::new(url, get_token);
    let db = Db::open(EdgeOptions::new(folder).sign_in(sign_in)).await?;
    db.ready().await?;
    db.write(Put::new("notes", "idea", r#"{"owner":"alice","text":"bring cake"}"#)).await?;
    db.sync().await?;
    db.sign_out(SignOut::default()).await?;

    assert_eq!(ids(&cluster.admin, "notes").await, ["idea"]);
    assert!(!has(folder, "bring cake") && db.get("notes", "idea", "").await.is_err());
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_is_renewed_on_the_open_connection() {
    let site = Site::start().await;
    let issuer = site.issuer.clone();
    let sign_in = SignIn::blocking(&site.url, move || Ok(issuer.token_for("ann", SHORT_LIFE)));
    let user = User::new(&sign_in, Role::Client).unwrap();
    let client = Client::new(&user, user.url().addresses.clone());
    let session = client.connect(WAIT_LIMIT).await.unwrap();
    let first = session.welcome().user.as_ref().unwrap().expires_at;
    let outlived = async || (session.now() > first + SHORT_LIFE / 4).then_some(());
    eventually("the first token has expired", outlived).await;
    assert!(session.is_open());
    assert!(user.signed_in().borrow().as_ref().unwrap().expires_at > first);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_fails_while_its_token_has_expired_and_goes_on_with_the_next() {
    let site = Site::start().await;
    let (switch, sign_in) = site.switch(site.issuer.token_for("ann", SHORT_LIFE));
    let db = Db::sign_in(sign_in).await.unwrap();
    let failure = eventually("it expires", async || kind(try_value(&db, "notes", "ann/1").await));
    assert_eq!(failure.await, ErrorKind::Expired);
    switch.send_replace(site.issuer.token("ann"));
    put(&db, "notes", "ann/1", 1).await;
    db.sign_out(SignOut::default()).await.unwrap();
    assert_eq!(kind(try_value(&db, "notes", "ann/1").await), Some(ErrorKind::Denied));
}

#[tokio::test(flavor = "multi_thread")]
async fn behind_a_relay_an_outbox_waits_for_a_fresh_token() {
    let site = Site::start().await;
    let flags = ["--listen", "127.0.0.1:0"];
    let (relay, _db) = synced_edge(&site.cluster, "relay", Grant::everything(), &flags).await;
    put(&site.cluster.admin, "notes", "ann/old", 1).await;
    let through_relay = async |sign_in| {
        let mut options = site.options(sign_in);
        options.upstreams = vec![relay.address.to_string()];
        Db::open(options).await.unwrap().with_timeout(WAIT_LIMIT)
    };
    let db = through_relay(site.as_user("ann")).await;
    db.sync().await.unwrap();
    db.close().await;

    let tokens = [site.issuer.token_for("ann", SHORT_LIFE), site.issuer.token("ann")];
    let (switch, sign_in) = site.switch(tokens[0].clone());
    let db = through_relay(sign_in).await;
    problem_says(&db, "expired").await;
    put(&site.cluster.admin, "notes", "ann/missed", 2).await;
    put(&db, "notes", "ann/queued", 3).await;
    assert_eq!(kind(db.with_timeout(SHORT_TIMEOUT).sync().await), Some(ErrorKind::Unavailable));
    assert_eq!(ids(&db, "notes/ann/").await, ["ann/old", "ann/queued"]);
    assert_eq!(value(&site.cluster.admin, "notes", "ann/queued").await, None);

    switch.send_replace(tokens[1].clone());
    db.sync().await.unwrap();
    for db in [&db, &site.cluster.admin] {
        assert_eq!(ids(db, "notes/ann/").await, ["ann/missed", "ann/old", "ann/queued"]);
    }
    let status = db.status().await.unwrap();
    assert_eq!((status.name.as_str(), status.rejected, status.problem), ("idp:ann", 0, None));
    for token in tokens {
        assert!(!has(&site.cluster.path(""), token.rsplit('.').next().unwrap()));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn changed_claims_change_what_an_edge_holds() {
    let site = Site::start().await;
    for id in ["red/1", "blue/1"] {
        put(&site.cluster.admin, "notes", id, 1).await;
    }
    let of_team = |team: &str| site.issuer.token_with(json!({"sub": "ann", "teams": [team]}));
    let (switch, sign_in) = site.switch(of_team("red"));
    let db = site.open(sign_in).await.unwrap();
    let held = || {
        let view = db.local().unwrap();
        ["red/1", "blue/1"].map(|id| view.get("notes", id, "").is_ok_and(|item| item.is_some()))
    };
    db.sync().await.unwrap();
    assert_eq!(held(), [true, false]);
    switch.send_replace(of_team("blue"));
    db.renew_token().await.unwrap();
    db.sync().await.unwrap();
    assert_eq!(held(), [false, true]);
}

#[tokio::test(flavor = "multi_thread")]
async fn changed_claims_change_which_items_an_edge_holds_under_a_row_filter() {
    let (cluster, issuer) = (cluster(&[]).await, Arc::new(TestIssuer::start().await));
    let template = Grant::default().read_where(Scope::new("notes", ""), "team in {teams}");
    cluster.admin.add_issuer(issuer.new_issuer("idp", template)).await.unwrap();
    let site = Site { url: cluster.admin.cluster_url().await.unwrap(), cluster, issuer };
    for team in ["blue", "green", "red"] {
        put(&site.cluster.admin, "notes", team, json!({"team": team}).to_string()).await;
    }
    let of_teams = |teams: &[&str]| site.issuer.token_with(json!({"sub": "ann", "teams": teams}));
    let (switch, sign_in) = site.switch(of_teams(&["red"]));
    let db = site.open(sign_in).await.unwrap();
    for teams in [&["red"][..], &["blue", "red"], &["blue"]] {
        switch.send_replace(of_teams(teams));
        db.renew_token().await.unwrap();
        db.sync().await.unwrap();
        let page = db.local().unwrap().page(&Query::scope(Scope::new("notes", "")));
        assert_eq!(Vec::from_iter(page.unwrap().items.into_iter().map(|item| item.id)), teams);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_users_folder_never_opens_or_sends_its_outbox_as_another() {
    let site = Site::start().await;
    site.leave_a_write_pending().await;
    assert_eq!(kind(site.open(site.as_user("bob")).await), Some(ErrorKind::Denied));
    let with_ticket = site.cluster.edge_options("device", Grant::everything()).await;
    assert_eq!(kind(Db::open(with_ticket).await), Some(ErrorKind::Denied));

    let db = site.open(site.as_user("bob").user(site.issuer.url(), "ann")).await.unwrap();
    let status = problem_says(&db, "sign out first").await;
    assert_eq!((status.pending, status.rejected), (1, 0));
    db.close().await;
    assert_eq!(ids(&site.cluster.admin, "notes").await, ["ann/sent"]);

    site.open(site.as_user("ann")).await.unwrap().sync().await.unwrap();
    assert_eq!(ids(&site.cluster.admin, "notes").await, ["ann/sent", "ann/unsent"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn signing_out_loses_a_pending_write_only_if_forced() {
    let site = Site::start().await;
    let (dir, refused) = (site.cluster.path("device"), Some(ErrorKind::ConditionFailed));
    site.leave_a_write_pending().await;
    assert_eq!(kind(Db::wipe(&dir, false).await), refused);

    let offline = SignIn::with_token(&site.url, site.expired("ann"));
    let db = site.open(offline.clone()).await.unwrap();
    assert_eq!(kind(db.sign_out(SignOut::default()).await), refused);
    assert_eq!(kind(db.sign_out(SignOut { wipe: false, force: false }).await), refused);
    assert_eq!(db.outbox().try_collect::<Vec<_>>().await.unwrap().len(), 1);
    db.sign_out(SignOut { wipe: false, force: true }).await.unwrap();
    assert!(has(&dir, "CANARY"));

    site.open(offline.clone()).await.unwrap().sign_out(FORCE).await.unwrap();
    assert!(!has(&dir, "CANARY") && !has(&dir, "idp:ann"));
    assert_eq!(kind(site.open(offline).await), Some(ErrorKind::Expired));

    site.cluster.embedded("member", Grant::everything()).await.close().await;
    assert_eq!(kind(Db::wipe(site.cluster.path("member"), true).await), Some(ErrorKind::Invalid));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wipe_that_was_cut_short_is_finished_before_the_next_user_signs_in() {
    let site = Site::start().await;
    let dir = site.cluster.path("device");
    site.leave_a_write_pending().await;
    // As a kill leaves it, after the rename and the first removal.
    std::fs::rename(dir.join("signed-in"), dir.join("signed-out")).unwrap();
    std::fs::remove_file(dir.join("signed-out/user.json")).unwrap();
    assert!(has(&dir, "CANARY"));

    let db = site.open(site.as_user("bob")).await.unwrap();
    db.sync().await.unwrap();
    assert!(!has(&dir, "CANARY"));
    assert_eq!(ids(&site.cluster.admin, "notes").await, ["ann/sent"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_process_that_shares_the_edge_takes_it_over_but_does_not_undo_a_wipe() {
    let site = Site::start().await;
    let share = async || Db::share(site.options(site.as_user("ann"))).await.unwrap();
    let (first, second) = (share().await, share().await);
    first.ready().await.unwrap();
    put(&second, "notes", "ann/1", 1).await;
    first.close().await;
    eventually("it takes over", async || second.local()).await;
    second.with_timeout(WAIT_LIMIT).sync().await.unwrap();

    second.sign_out(SignOut::default()).await.unwrap();
    let mut waiting = site.options(site.as_user("ann"));
    waiting.is_takeover = true;
    assert_eq!(kind(Db::open(waiting).await), Some(ErrorKind::Denied));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_blocking_api_signs_in_and_out() {
    let site = Site::start().await;
    let (sign_in, dir) = (site.as_user("ann"), site.cluster.path("device"));
    let program = move || {
        let client = blocking::Db::sign_in(sign_in.clone())?;
        client.write(Put::new("notes", "ann/1", "1"))?;
        let edge = blocking::Db::open(EdgeOptions::new(&dir).sign_in(sign_in))?;
        edge.sync()?;
        edge.renew_token()?;
        let item = edge.get("notes", "ann/1", "")?;
        edge.sign_out(SignOut { wipe: false, force: false })?;
        blocking::Db::wipe(&dir, false).map(|()| item)
    };
    let (done, outcome) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || done.send(program()).ok());
    assert!(outcome.await.unwrap().unwrap().is_some());
}
