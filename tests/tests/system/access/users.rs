//! Users at cores, relays and the HTTP port: keys, expiry, renewal, revocation and forwarding.

use std::io::{Read, Write as _};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use foreshore::feed::{FeedEvent, Members};
use foreshore::user::{Jwt, UserCounts};
use foreshore::{
    Call, Db, Delay, EdgeOptions, Error, ErrorKind, Get, Grant, Put, Query, Result, Role, Scope,
    SignIn, Watch, Write,
};
use foreshore_net::{Client, Profile, Subscription};
use foreshore_protocol::{Context, Reply, Request};
use foreshore_tests::{
    AUDIENCE, Algorithm, Cluster, Proxy, TestIssuer, WAIT_LIMIT, eventually, grant,
};
use serde_json::{Value, json};

use super::attempts::follow;
use super::served::mentions;
use super::stage::user_line;
use super::{Answer, encoded};
use crate::scene::*;

/// Long enough to connect with on a busy machine.
const SHORT_LIFE: Duration = Duration::from_secs(4);

/// A core that serves HTTP, and the issuer `idp`. Each user has records of their own, and their team's.
struct Site {
    cluster: Cluster,
    provider: TestIssuer,
    url: String,
    http: SocketAddr,
}

fn template() -> Grant {
    let own = "stock/{sub}/ notes/{sub}/ stock/{team}/";
    Grant { call: ["probe".into()].into(), ..grant(own, own) }
}

fn get(id: &str) -> Request {
    Request::Get(Get { ns: "stock".into(), id: id.into(), key: Default::default() })
}

fn watch(prefix: &str) -> Request {
    Request::Watch(Watch::new(Scope::new("stock", prefix)).into())
}

async fn ask(line: &Client, request: Request) -> Result<Reply, ErrorKind> {
    line.request(request, Context::default(), WAIT_LIMIT).await.map_err(|error| error.kind())
}

/// Returns once the first reply has come.
async fn open(line: &Client, request: Request) -> Subscription {
    let mut replies = line.subscribe(request, Context::default(), WAIT_LIMIT).await.unwrap();
    replies.next().await.unwrap().unwrap();
    replies
}

async fn end_of(mut replies: Subscription) -> Error {
    let ending = async {
        loop {
            match replies.next().await {
                Ok(reply) => assert!(reply.is_some(), "it ended with no error"),
                Err(cause) => return cause,
            }
        }
    };
    tokio::time::timeout(WAIT_LIMIT, ending).await.expect("it is cut")
}

impl Site {
    async fn start() -> Self {
        let http = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let cluster = cluster(&["--http", &http.to_string()]).await;
        let provider = TestIssuer::start().await;
        cluster.admin.add_issuer(provider.new_issuer("idp", template())).await.unwrap();
        Self { url: cluster.admin.cluster_url().await.unwrap(), cluster, provider, http }
    }

    fn line(&self, token: String, role: Role, node: SocketAddr) -> Client {
        user_line(&self.url, token, role, node)
    }

    async fn db(&self, token: String) -> Db {
        Db::sign_in_within(SignIn::with_token(&self.url, token), WAIT_LIMIT).await.unwrap()
    }

    /// The status and the whole response. `line` is a method and a path.
    fn http(&self, line: &str, token: &str, body: &str) -> (u16, String) {
        let (mut stream, mut answer) = (TcpStream::connect(self.http).unwrap(), String::new());
        stream.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
        let (host, len) = (self.http, body.len());
        let headers = format!("Host: {host}\r\nAuthorization: Bearer {token}\r\nConnection: close");
        let request =
            format!("{line} HTTP/1.1\r\n{headers}\r\nContent-Length: {len}\r\n\r\n{body}");
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        (answer.split(' ').nth(1).unwrap().parse().unwrap(), answer)
    }

    fn status_for(&self, token: &str) -> u16 {
        self.http("GET /v1/status", token, "").0
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_of_each_algorithm_is_an_identity_that_costs_no_commit() {
    let site = Site::start().await;
    let (admin, cli) = (&site.cluster.admin, site.cluster.core.cli());
    let other = TestIssuer::start().await;
    let mut tokens = vec![other.token("ann")];
    for algorithm in [Algorithm::Rs256, Algorithm::EdDsa] {
        other.rotate(algorithm);
        tokens.push(other.token("ann"));
    }
    let file = site.cluster.path("keys.json");
    std::fs::write(&file, other.jwks()).unwrap();
    let (url, file) = (other.url(), file.to_str().unwrap());
    let from_file = ["--issuer", &url, "--audience", AUDIENCE, "--jwks", file];
    cli.ok(&[&["auth", "add", "staff", "--write", "stock/{sub}/"][..], &from_file].concat());

    let before = (admin.sync().await.unwrap(), admin.members().await.unwrap().len());
    for token in &tokens {
        assert_eq!(site.status_for(token), 200);
        assert_eq!(site.http("GET /metrics", token, "").0, 403);
        site.db(token.clone()).await.sync().await.unwrap();
    }
    assert_eq!((admin.sync().await.unwrap(), admin.members().await.unwrap().len()), before);
    assert_eq!(other.fetches(), 0);

    // One subject at two issuers is two users, so the second request is no repeat of the first.
    for token in [site.provider.token("ann"), other.token("ann"), other.token("ann")] {
        let (status, answer) = site.http("PUT /v1/items/stock/ann/1?request_id=once", &token, "1");
        assert_eq!(status, 200, "{answer}");
        assert_eq!(site.http("PUT /v1/items/stock/bob/1", &token, "1").0, 403);
    }
    let log = cli.json(&["log", "--scope", "stock"]);
    let authors = Vec::from_iter(log.iter().filter_map(|line| line["author"].as_str()));
    assert_eq!(authors, ["idp:ann", "staff:ann"]);

    cli.ok(&["auth", "remove", "staff"]);
    assert_eq!(site.status_for(&tokens[0]), 401);
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_rotate_and_unknown_ones_cause_few_fetches() {
    let site = Site::start().await;
    let (relay, _) = synced_edge(&site.cluster, "relay", Grant::everything(), &[]).await;
    let (old, started) = (site.provider.token("ann"), Instant::now());
    let before_rotation = site.line(old.clone(), Role::Client, site.cluster.core.address);
    let watching = open(&before_rotation, watch("ann/")).await;

    site.provider.rotate(Algorithm::EdDsa);
    site.provider.withdraw_old_keys();
    let new = site.provider.token("ann");
    ask(&site.line(new.clone(), Role::Client, relay.address), get("ann/1")).await.unwrap();
    assert_eq!(end_of(watching).await.kind(), ErrorKind::Expired);
    assert_eq!([&old, &new].map(|token| site.status_for(token)), [401, 200]);

    let (stranger, before) = (TestIssuer::start().await, site.provider.fetches());
    for _ in 0..20 {
        stranger.rotate(Algorithm::EdDsa);
        let token = stranger.token_with(json!({"iss": site.provider.url(), "sub": "ann"}));
        assert_eq!(site.status_for(&token), 401);
        let line = site.line(token, Role::Client, relay.address);
        assert_eq!(ask(&line, get("ann/1")).await, Err(ErrorKind::Denied));
    }
    let allowed = 3 + started.elapsed().as_secs() as usize / 5;
    assert!(site.provider.fetches() - before <= allowed, "{}", site.provider.fetches());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_is_replaced_under_the_same_id_is_fetched_at_once() {
    let site = Site::start().await;
    let old = site.provider.token("ann");
    for algorithm in [Algorithm::Es256, Algorithm::EdDsa] {
        site.provider.replace_key(algorithm);
        assert_eq!(site.status_for(&site.provider.token("ann")), 200);
    }
    site.provider.set_down(true);
    assert_eq!(site.status_for(&old), 401);
}

#[tokio::test(flavor = "multi_thread")]
async fn edges_that_take_clients_on_demand_take_on_users_when_the_first_comes() {
    let mut site = Site::start().await;
    put(&site.cluster.admin, "stock", "ann/1", 1).await;
    let on_demand = ["--clients-on-demand"];
    let (relay, relay_db) =
        synced_edge(&site.cluster, "relay", grant("stock", ""), &on_demand).await;
    let flags = ["--upstream", &relay.address.to_string(), on_demand[0]];
    let (shop, shop_db) = synced_edge(&site.cluster, "shop", grant("stock", ""), &flags).await;
    assert!(!mentions(&relay, "issuer/idp"));
    let visit = async |site: &Site, subject: &str| {
        let line = site.line(site.provider.token(subject), Role::Client, shop.address);
        ask(&line, get(&format!("{subject}/1"))).await.map(drop)
    };
    eventually("she is let in", async || visit(&site, "ann").await.ok()).await;

    site.cluster.admin.create_token("stranger", Role::Client, grant("stock", "")).await.unwrap();
    site.cluster.admin.revoke_user("idp", "bob").await.unwrap();
    shop_db.sync().await.unwrap();
    site.cluster.core.stop();
    status_when(&relay_db, "the relay is offline", |status| !status.connected).await;
    assert_eq!(visit(&site, "cat").await, Ok(()));
    assert_eq!(visit(&site, "bob").await, Err(ErrorKind::Denied));
    assert!(!mentions(&relay, "stranger") && !mentions(&shop, "stranger"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_provider_that_is_down_stops_nobody_whose_key_is_known() {
    let mut site = Site::start().await;
    site.provider.set_down(true);
    site.cluster.core.stop();
    site.cluster.core.start();
    let names_it = |problem: &String| problem.contains("auth list");
    status_when(&site.cluster.admin, "the fetch has failed", |it| it.problem.iter().any(names_it))
        .await;
    assert_eq!(site.status_for(&site.provider.token("ann")), 200);

    site.provider.rotate(Algorithm::Es256);
    assert_eq!(site.status_for(&site.provider.token("ann")), 503);
    site.provider.set_down(false);
    assert_eq!(site.status_for(&site.provider.token("ann")), 200);
    assert_eq!(site.cluster.admin.issuers().await.unwrap()[0].problem, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn expiry_cuts_feeds_watches_and_live_queries_that_nothing_else_wakes() {
    let site = Site::start().await;
    let follows_notes = ["--follow", "notes"];
    let (relay, _) = synced_edge(&site.cluster, "relay", Grant::everything(), &follows_notes).await;
    let (token, mut streams) = (site.provider.token_for("ann", SHORT_LIFE), Vec::new());
    let lines = [site.cluster.core.address, relay.address]
        .map(|node| site.line(token.clone(), Role::Edge, node));
    for line in &lines {
        let live = Request::Live(Query::scope(Scope::new("stock", "ann/")).into());
        for request in [follow(None, None).request, watch("ann/"), live] {
            streams.push(open(line, request).await);
        }
    }
    let (status, events) = site.http("GET /v1/watch/stock?prefix=ann/", &token, "");
    assert!(status == 200 && events.contains(r#""expired""#), "{events}");
    for stream in streams {
        assert_eq!(end_of(stream).await.kind(), ErrorKind::Expired);
    }
    let (status, answer) = site.http("GET /v1/status", &token, "");
    assert!(status == 401 && answer.contains(r#""expired""#), "{answer}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_renewal_with_other_claims_narrows_what_is_open() {
    let site = Site::start().await;
    let of_team = |team: &str| site.provider.token_with(json!({"sub": "ann", "team": team}));
    let line = site.line(of_team("red"), Role::Edge, site.cluster.core.address);
    let mut feed = open(&line, follow(None, None).request).await;
    let watching = open(&line, watch("red/")).await;

    ask(&line, Request::RenewToken(Jwt::new(of_team("blue")))).await.unwrap();
    put(&site.cluster.admin, "stock", "red/1", r#""for-red""#).await;
    put(&site.cluster.admin, "stock", "blue/1", r#""for-blue""#).await;
    assert_eq!(end_of(watching).await.kind(), ErrorKind::Unavailable);
    assert_eq!(ask(&line, get("red/1")).await, Err(ErrorKind::Denied));
    let mut sent = Vec::new();
    while find(&sent, b"for-blue").is_none() {
        sent.extend(encoded(&feed.next().await.unwrap().unwrap()));
    }
    assert_eq!(find(&sent, b"for-red"), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_relay_checks_tokens_while_cut_off_and_shuts_out_a_revoked_user() {
    let site = Site::start().await;
    let (cli, proxy) =
        (site.cluster.core.cli(), Proxy::start(site.cluster.core.address, Default::default()));
    put(&site.cluster.admin, "stock", "ann/1", 1).await;
    let upstream = ["--upstream", &proxy.address().to_string()];
    let (relay, _) = synced_edge(&site.cluster, "relay", grant("stock", ""), &upstream).await;
    let line = |subject: &str| site.line(site.provider.token(subject), Role::Client, relay.address);

    proxy.partition(true);
    let (ann, bob) = (line("ann"), line("bob"));
    ask(&ann, get("ann/1")).await.unwrap();
    assert_eq!(ask(&bob, get("ann/1")).await, Err(ErrorKind::Denied));
    proxy.partition(false);

    let watching = open(&ann, watch("ann/")).await;
    cli.ok(&["auth", "revoke", "idp", "ann"]);
    assert_eq!(end_of(watching).await.kind(), ErrorKind::Denied);
    assert_eq!(ask(&line("ann"), get("ann/1")).await, Err(ErrorKind::Denied));
    assert_eq!(site.status_for(&site.provider.token("ann")), 401);
    ask(&bob, get("bob/1")).await.unwrap();

    assert_eq!(cli.json(&["auth", "list"])[0]["revoked"], json!(["ann"]));
    cli.ok(&["auth", "revoke", "idp", "ann", "--undo"]);
    eventually("she is let in again", async || ask(&line("ann"), get("ann/1")).await.ok()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_acts_for_a_user_only_with_that_users_token() {
    let site = Site::start().await;
    let core = site.cluster.core.address;
    site.cluster.embedded("relay", Grant::everything()).await.close().await;
    let profile = Profile::load(site.cluster.path("relay")).unwrap();
    let relay = Client::new(&profile, vec![core.to_string()]);
    let bobs_edge = site.line(site.provider.token("bob"), Role::Edge, core);
    let (ann, bob) = (site.provider.token("ann"), site.provider.token("bob"));
    let expired = site.provider.token_with(json!({"sub": "ann", "exp": 1}));
    for (sender, token, expected) in [
        (&relay, Some(&ann), None),
        (&relay, None, Some(ErrorKind::Denied)),
        (&relay, Some(&bob), Some(ErrorKind::Denied)),
        (&relay, Some(&expired), Some(ErrorKind::Expired)),
        (&bobs_edge, Some(&ann), Some(ErrorKind::Denied)),
    ] {
        let write = Request::Write(Put::new("stock", "ann/1", "1").into());
        for request in [get("ann/1"), write] {
            let (via, token) = (vec!["idp:ann".into()], token.map(Jwt::new));
            let answer = Answer::to(sender, &request, Context { via, token, ..Context::default() });
            assert_eq!(answer.await.refusal.map(|refusal| refusal.kind()), expected, "{request:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_users_edge_is_sent_no_issuer_and_no_member_whatever_copy_it_resumes() {
    let site = Site::start().await;
    site.cluster.client("canary-member", Grant::everything(), None).await;
    let line = site.line(site.provider.token("ann"), Role::Edge, site.cluster.core.address);
    let request = follow(None, None).request;
    let mut feed = line.subscribe(request, Context::default(), WAIT_LIMIT).await.unwrap();
    let first = feed.next().await.unwrap();
    let Some(Reply::Feed(FeedEvent::Copy { position, mut plan, .. })) = first else {
        panic!("a new edge gets a copy")
    };
    drop(feed);

    // Its true scopes and grant, at the start of the catalog.
    (plan.target.members, plan.cursor) = (Members::everyone(), vec![1].into());
    let resume = follow(None, Some((position, *plan))).request;
    let answer = Answer::to(&line, &resume, Context::default()).await;
    assert!(answer.holds("member/idp:ann"), "{:?}", answer.refusal);
    assert!(!answer.holds("canary-member") && !answer.holds("issuer/"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_function_sees_the_claims_and_a_delayed_task_ends_with_its_users_access() {
    let site = Site::start().await;
    let admin = &site.cluster.admin;
    deploy(admin, "probe", "probe").await;
    let ann = site.db(site.provider.token_with(json!({"sub": "ann", "plan": "gold"}))).await;
    let call = async |db: &Db, function: &str| -> Value {
        let result = db.call(Call::new("probe", function, "null")).await.unwrap();
        serde_json::from_slice(&result.value).unwrap()
    };
    assert_eq!(call(&ann, "context").await["caller"], "idp:ann");
    assert_eq!(call(&ann, "claims").await["plan"], "gold");
    assert_eq!(call(admin, "claims").await, Value::Null);

    let later = |id: &str| Write::from(Put::new("stock", id, "1"));
    ann.delay(later("ann/soon"), Delay::default()).await.unwrap();
    eventually("her task has run", async || value(admin, "stock", "ann/soon").await).await;
    ann.delay(later("ann/late"), Delay::after(SHORT_LIFE)).await.unwrap();
    admin.revoke_user("idp", "ann").await.unwrap();
    let has_failed = |problem: &String| problem.contains("failed delayed tasks");
    status_when(admin, "her task has failed", |it| it.problem.iter().any(has_failed)).await;
    assert_eq!(value(admin, "stock", "ann/late").await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_users_edge_is_counted_by_its_issuer_and_is_not_a_member() {
    let site = Site::start().await;
    let admin = &site.cluster.admin;
    let sign_in = SignIn::with_token(&site.url, site.provider.token("ann"));
    let edge = Db::open(EdgeOptions::new(site.cluster.path("ann")).sign_in(sign_in)).await.unwrap();
    let level = UserCounts { level: 1, ..UserCounts::default() };
    eventually("she is counted", async || {
        (admin.issuers().await.unwrap()[0].users == level).then_some(())
    })
    .await;
    let members = admin.members().await.unwrap();
    assert!(members.iter().all(|member| member.role != Role::Edge), "{members:?}");
    edge.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_validator_is_told_the_user_and_the_claims() {
    let site = Site::start().await;
    deploy(&site.cluster.admin, "rules", "probe").await;
    site.cluster.core.cli().ok(&["ns", "alter", "stock", "--validator", "rules:guard"]);
    let ann = site.db(site.provider.token("ann")).await;
    put(&ann, "stock", "ann/1", json!({"locked": true})).await;
    let refusal = ann.write(Put::new("stock", "ann/1", "2")).await.unwrap_err();
    assert!(refusal.message().contains("idp:ann may not change"), "{refusal}");
    let trusted = site.db(site.provider.token_with(json!({"sub": "ann", "unlocks": true}))).await;
    put(&trusted, "stock", "ann/1", 2).await;
}
