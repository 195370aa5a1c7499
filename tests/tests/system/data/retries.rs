//! A request takes effect at most once, and the client says what it knows of that.

use std::time::Duration;

use foreshore::ErrorKind::{ConditionFailed, OutcomeUnknown, Unavailable};
use foreshore::{Db, Error, Grant, Item, Position, Put, RequestId, Role, Write};
use foreshore_net::{FrameReader, FrameWriter, Listener, Profile};
use foreshore_protocol::{Reply, ReplyFrame, Request, RequestFrame};
use foreshore_tests::{Cluster, Conditions, eventually};

use super::{assert_fails, at, cluster, distant_client, noise, now, value};

const SHORT_TIMEOUT: Duration = Duration::from_millis(700);

fn create(value: &'static str) -> Write {
    Put::new("serial", "a", value).if_absent().into()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_named_request_gets_its_first_outcome_across_a_crash() {
    let mut cluster = cluster().await;
    let db = cluster.admin.clone();
    let first = db.write(create("1").request_id("order-7")).await.unwrap();
    db.write(Put::new("serial", "a", "2")).await.unwrap();
    cluster.core.kill();
    cluster.core.start();

    assert_eq!(db.write(create("1").request_id("order-7")).await.unwrap(), first);
    assert_eq!(value(&db, "serial", "a").await.unwrap(), "2");

    // Another payload or another author makes it another request.
    assert_fails(db.write(create("3").request_id("order-7")).await, ConditionFailed, "exists");
    let other = cluster.client("other", Grant::everything(), None).await;
    assert_fails(other.write(create("1").request_id("order-7")).await, ConditionFailed, "exists");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_older_than_the_kept_outcomes_is_not_run() {
    let cluster = cluster().await;
    let old = RequestId::Generated { created: now() - Duration::from_hours(1), nonce: 1 };
    let write = Write { request: Some(old), ..create("1") };
    assert_fails(
        cluster.admin.with_timeout(SHORT_TIMEOUT).write(write).await,
        OutcomeUnknown,
        "not run",
    );
    assert_eq!(value(&cluster.admin, "serial", "a").await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_whose_reply_died_with_the_core_is_retried_and_not_repeated() {
    let mut cluster = cluster().await;
    let (db, proxy) = distant_client(&cluster).await;
    proxy.lose_replies(true);
    let writing = tokio::spawn(async move { db.write(create("1")).await });
    let admin = cluster.admin.clone();
    let written =
        eventually("it is applied", async || admin.get("serial", "a", "").await.unwrap()).await;
    admin.write(Put::new("serial", "a", "2")).await.unwrap();

    cluster.core.kill();
    proxy.lose_replies(false);
    cluster.core.start();
    assert_eq!(writing.await.unwrap().unwrap().version, Some(written.version));
    assert_eq!(value(&admin, "serial", "a").await.unwrap(), "2");
}

/// Has the first attempt at `request` go unanswered, and gives the outcome of the second.
async fn repeated<T>(
    cluster: &mut Cluster,
    proxy: &foreshore_tests::Proxy,
    request: impl Future<Output = T>,
) -> T {
    let (mut request, lost) = (std::pin::pin!(request), proxy.disturbed());
    proxy.lose_replies(true);
    let is_lost = async || (proxy.disturbed() > lost).then_some(());
    tokio::select! {
        biased;
        _ = &mut request => panic!("it was answered"),
        () = eventually("a reply is lost", is_lost) => {}
    }
    cluster.core.kill();
    proxy.lose_replies(false);
    cluster.core.start();
    request.await
}

#[tokio::test(flavor = "multi_thread")]
async fn once_a_repeat_is_refused_a_stray_earlier_attempt_cannot_succeed() {
    let mut cluster = cluster().await;
    let (admin, (db, proxy)) = (cluster.admin.clone(), distant_client(&cluster).await);
    crate::scene::deploy(&admin, "probe", "probe").await;
    admin.write(Put::new("serial", "a", "0")).await.unwrap();
    let write = create("1").request_id("create");
    let transfer = r#"{"ns": "serial", "from": "a", "to": "b", "amount": 5}"#;
    let call = foreshore::Call::new("probe", "transfer", transfer).request_id("transfer");

    let refusal = repeated(&mut cluster, &proxy, db.write(write.clone())).await.unwrap_err();
    assert_eq!(refusal.kind(), ConditionFailed);
    let failure = repeated(&mut cluster, &proxy, db.call(call.clone())).await.unwrap_err();
    assert!(failure.message().contains("insufficient"), "{failure}");

    admin.write(Put::new("serial", "a", "10")).await.unwrap();
    assert_eq!(db.call(call).await.unwrap_err(), failure);
    admin.write(foreshore::Delete::new("serial", "a")).await.unwrap();
    assert_eq!(db.write(write).await.unwrap_err(), refusal);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_value_whose_reply_is_lost_is_still_called_applied() {
    let mut cluster = cluster().await;
    let (db, proxy) = distant_client(&cluster).await;
    // Slow enough that the reply is still on its way when the value shows.
    let delay = Duration::from_millis(150);
    proxy.set(Conditions { delay, ..Conditions::default() });
    let put = Put::new("stamped", "a", format!("\"{}\"", "x".repeat(2 << 20))).timestamp(at(1));
    let writing = tokio::spawn(async move { db.write(put).await });
    let keys = foreshore::Query::record("stamped", "a").keys_only();
    eventually("it is applied", async || super::items(&cluster.admin, keys.clone()).await.pop())
        .await;

    proxy.lose_replies(true);
    cluster.core.kill();
    // All that the old core sent falls due while the link is cut.
    tokio::time::sleep(2 * delay).await;
    cluster.core.start();
    proxy.set(Conditions::default());
    proxy.lose_replies(false);
    assert_eq!(writing.await.unwrap().unwrap().outcome().name(), "applied");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_reply_is_an_unknown_outcome_and_an_unsent_write_is_not() {
    let cluster = cluster().await;
    let (db, proxy) = distant_client(&cluster).await;
    let (hasty, write) = (db.with_timeout(SHORT_TIMEOUT), create("1").request_id("once"));

    proxy.lose_replies(true);
    assert_fails(hasty.write(write.clone()).await, OutcomeUnknown, "");
    eventually("it is applied", async || value(&cluster.admin, "serial", "a").await).await;
    proxy.lose_replies(false);
    assert_eq!(db.write(write).await.unwrap().outcome().name(), "applied");

    db.close().await;
    proxy.partition(true);
    assert_fails(hasty.write(Put::new("bytes", "b", noise(9, 1))).await, Unavailable, "UDP");
    proxy.partition(false);
    assert_eq!(value(&db, "bytes", "b").await, None);
}

/// A client whose node is played by the test, and that node's end of the connection.
async fn client_of_a_stand_in(cluster: &Cluster) -> (Db, quinn::Connection, Listener) {
    let core = Profile::load(&cluster.core.dir).unwrap();
    let listener = Listener::bind(([127, 0, 0, 1], 0).into(), &core).unwrap();
    let ticket = cluster.ticket("client", Role::Client, Grant::everything()).await;
    Db::login(&ticket, cluster.path("client"), None).await.unwrap();
    let welcome = async {
        loop {
            if let Ok(handshake) = listener.accept().await.unwrap().handshake().await {
                return handshake.welcome(Role::Core, now()).await.unwrap().connection;
            }
        }
    };
    let address = listener.address().to_string();
    let (db, connection) =
        tokio::join!(Db::login(&ticket, cluster.path("client"), Some(&address)), welcome);
    (db.unwrap(), connection, listener)
}

async fn next_stream(connection: &quinn::Connection) -> (FrameReader, FrameWriter) {
    let (send, receive) = connection.accept_bi().await.unwrap();
    (FrameReader::new(receive), FrameWriter::new(send, false))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_core_is_asked_again_under_the_same_id_until_it_decides() {
    let cluster = Cluster::start().await;
    let (db, connection, _listener) = client_of_a_stand_in(&cluster).await;
    let writing = tokio::spawn(async move { db.write(create("1")).await });

    let (mut reader, mut writer) = next_stream(&connection).await;
    let mut attempts = Vec::new();
    for error in
        [Error::unavailable("busy"), Error::unavailable("busy"), Error::condition_failed("no")]
    {
        let RequestFrame { id, request, .. }: RequestFrame = reader.next().await.unwrap().unwrap();
        attempts.push(request);
        writer.send(&ReplyFrame { id, reply: Reply::Error(error) }).await.unwrap();
    }
    assert_fails(writing.await.unwrap(), ConditionFailed, "no");
    assert!(matches!(&attempts[0], Request::Write(Write { request: Some(_), .. })));
    assert!(attempts.iter().all(|attempt| *attempt == attempts[0]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_read_is_tried_again_on_another_stream() {
    let cluster = Cluster::start().await;
    let (db, connection, _listener) = client_of_a_stand_in(&cluster).await;
    let reading = tokio::spawn(async move { value(&db, "serial", "a").await });

    let _never_answered = next_stream(&connection).await;
    let (mut reader, mut writer) = next_stream(&connection).await;
    let RequestFrame { id, .. }: RequestFrame = reader.next().await.unwrap().unwrap();
    let item = Some(Item { value: "hedged".into(), ..Item::default() });
    let reply = Reply::Item(foreshore_protocol::ItemReply { item, position: Position::ORIGIN });
    writer.send(&ReplyFrame { id, reply }).await.unwrap();
    assert_eq!(reading.await.unwrap().unwrap(), "hedged");
}
