use foreshore_model::ErrorKind::{Denied, Invalid, OutcomeUnknown, Unavailable};
use foreshore_model::{Error, Role, Scope, Watch, Write};
use foreshore_net::{Client, MAX_FRAME, Subscription, close_with};
use foreshore_protocol::{Context, Reply, ReplyFrame, Request};
use futures::FutureExt;
use quinn::Connection;

use crate::cluster::{
    Cluster, LONG, SHORT, Stream, any_port, ask, assert_fails, connect, connected, noise, read,
    round_trip, write,
};

fn watch() -> Request {
    Request::Watch(Box::new(Watch::new(Scope::new("stock", ""))))
}

/// A subscription, the node's end of it, and the id of its request.
async fn subscribe(client: &Client, connection: &Connection) -> (Subscription, Stream, u64) {
    let subscription = client.subscribe(watch(), Context::default(), LONG).boxed().await.unwrap();
    let mut stream = Stream::accept(connection).await;
    let frame = stream.request().await;
    assert_eq!(frame.request, watch());
    (subscription, stream, frame.id)
}

#[tokio::test]
async fn concurrent_requests_share_a_stream_and_packets_and_get_their_own_replies() {
    let (client, connection) = connected().await;
    let asked: Vec<_> = (0..2_000).map(|n| ask(&client, read(n), LONG)).collect();
    let mut stream = Stream::accept(&connection).await;
    let mut frames = Vec::new();
    for _ in &asked {
        frames.push(stream.request().await);
    }
    assert!(connection.stats().frame_rx.stream < 500);
    for frame in frames.into_iter().rev() {
        assert!(u128::from(frame.timeout_ms) < LONG.as_millis());
        let Request::Namespace(name) = frame.request else { panic!("{frame:?}") };
        stream.reply(frame.id, Reply::Ticket(name)).await;
    }
    for (n, reply) in asked.into_iter().enumerate() {
        assert_eq!(reply.await.unwrap(), Ok(Reply::Ticket(n.to_string())));
    }
}

#[tokio::test]
async fn the_nodes_error_is_the_callers_error() {
    let (client, connection) = connected().await;
    let asked = ask(&client, write("x"), LONG);
    let mut stream = Stream::accept(&connection).await;
    let (id, error) = (stream.request().await.id, Error::unavailable("there is no leader"));
    stream.reply(id, Reply::Error(error.clone())).await;
    assert_eq!(asked.await.unwrap(), Err(error));
}

#[tokio::test]
async fn bulk_and_big_requests_keep_out_of_the_way_of_small_ones() {
    let (client, connection) = connected().await;
    let _background = ask(&client, Request::Write(Write::new().background()), LONG);
    let mut bulk = Stream::accept(&connection).await;
    bulk.request().await;
    let large = write(noise(12 << 20));
    let asked = ask(&client, large.clone(), LONG);
    assert!(bulk.reader.next_len().await.unwrap().unwrap() > 12 << 20);

    round_trip(&client, &connection).await;

    let frame = bulk.request().await;
    assert!(frame.request == large);
    bulk.reply(frame.id, Reply::Done).await;
    assert_eq!(asked.await.unwrap(), Ok(Reply::Done));
}

#[tokio::test]
async fn a_lone_request_that_the_stream_cannot_take_at_once_is_sent_whole() {
    let (client, connection) = connected().await;
    let opening = ask(&client, write(noise(100_000)), LONG);
    let mut bulk = Stream::accept(&connection).await;
    let id = bulk.request().await.id;
    bulk.reply(id, Reply::Done).await;
    assert_eq!(opening.await.unwrap(), Ok(Reply::Done));

    let large = write(noise(12 << 20));
    let _asked = ask(&client, large.clone(), LONG);
    assert!(tokio::time::timeout(LONG, bulk.request()).await.unwrap().request == large);
}

#[tokio::test]
async fn requests_arrive_in_order_when_they_overflow_a_write() {
    let (client, connection) = connected().await;
    let _opening = ask(&client, Request::Status, LONG);
    let mut stream = Stream::accept(&connection).await;
    stream.request().await;

    let request = |n: usize| read(format!("{n:0width$}", width = n % 7 * 300));
    let (context, deadline) = (Context::default(), tokio::time::Instant::now() + LONG);
    let mut sent = Vec::new();
    for n in 0..1_000 {
        sent.push(client.send(&request(n), &context, deadline).await.unwrap());
        if n % 300 == 299 {
            tokio::task::yield_now().await;
        }
    }
    for n in 0..1_000 {
        assert_eq!(stream.request().await.request, request(n));
    }
}

#[tokio::test]
async fn a_write_that_never_left_is_unavailable_and_is_never_sent() {
    let silent = std::net::UdpSocket::bind(any_port()).unwrap();
    let offline = Cluster::new().client(silent.local_addr().unwrap());
    assert_fails(ask(&offline, write("x"), SHORT).await.unwrap(), Unavailable, "UDP");

    let (client, connection) = connected().await;
    let _blocking = ask(&client, write(noise(12 << 20)), LONG);
    let mut bulk = Stream::accept(&connection).await;
    let late = ask(&client, write(noise(100_000)), SHORT);
    assert_fails(late.await.unwrap(), Unavailable, "before the request could be sent");
    let abandoned = client.request(write(noise(200_000)), Context::default(), LONG);
    assert!(abandoned.now_or_never().is_none());

    let last = write(noise(5 << 20));
    let _last = ask(&client, last.clone(), LONG);
    bulk.request().await;
    assert!(bulk.request().await.request == last);
}

#[tokio::test]
async fn an_unanswered_write_has_an_unknown_outcome_and_a_late_reply_is_ignored() {
    let (client, connection) = connected().await;
    let first = ask(&client, read("first"), LONG);
    let mut stream = Stream::accept(&connection).await;
    let first_id = stream.request().await.id;

    assert_fails(ask(&client, write("x"), SHORT * 10).await.unwrap(), OutcomeUnknown, "timed out");
    assert_fails(ask(&client, read("x"), SHORT).await.unwrap(), Unavailable, "timed out");
    let late = stream.request().await.id;
    stream.reply(late, Reply::Ticket("0".into())).await;
    stream.reply(first_id, Reply::Done).await;
    assert_eq!(first.await.unwrap(), Ok(Reply::Done));
}

#[tokio::test]
async fn a_stopping_node_leaves_writes_unknown_and_reads_unavailable() {
    let (client, connection) = connected().await;
    let (writing, reading) = (ask(&client, write("x"), LONG), ask(&client, read("x"), LONG));
    let mut stream = Stream::accept(&connection).await;
    stream.request().await;
    stream.request().await;
    close_with(&connection, &Error::unavailable("the node is stopping"));
    assert_fails(writing.await.unwrap(), OutcomeUnknown, "stopping");
    assert_fails(reading.await.unwrap(), Unavailable, "stopping");
}

#[tokio::test]
async fn a_revocation_reaches_everyone_who_waits() {
    let (client, connection) = connected().await;
    let session = client.session().unwrap();
    let (mut subscription, _feed, _) = subscribe(&client, &connection).await;
    let (writing, reading) = (ask(&client, write("x"), LONG), ask(&client, read("x"), LONG));
    let mut stream = Stream::accept(&connection).await;
    stream.request().await;
    stream.request().await;

    let revoked = Error::denied("member \"till\" is revoked");
    close_with(&connection, &revoked);
    assert_fails(writing.await.unwrap(), OutcomeUnknown, revoked.message());
    assert_eq!(reading.await.unwrap(), Err(revoked.clone()));
    assert_eq!(subscription.next().await, Err(revoked.clone()));
    session.close();
    assert_eq!(session.closed().await, revoked);
}

#[tokio::test]
async fn a_revocation_overtakes_a_backlog() {
    let (client, connection) = connected().await;
    let (subscription, mut stream, id) = subscribe(&client, &connection).await;
    stream.reply(id, Reply::Chunk(Some(noise(5 << 20)))).await;
    tokio::task::yield_now().await;
    let revoked = Error::denied("member \"till\" is revoked");
    close_with(&connection, &revoked);
    assert_eq!(subscription.session().closed().await, revoked);
}

#[tokio::test]
async fn a_nodes_goodbye_overtakes_a_backlog() {
    let cluster = Cluster::new();
    let listener = cluster.listen(Role::Core);
    let client = cluster.client(listener.address());
    let connection = connect(&client, &listener).await;
    let (subscription, mut stream, id) = subscribe(&client, &connection).await;
    stream.reply(id, Reply::Chunk(Some(noise(5 << 20)))).await;
    tokio::task::yield_now().await;
    listener.close().await;
    assert_fails::<()>(Err(subscription.session().closed().await), Unavailable, "is stopping");
}

#[tokio::test]
async fn a_reason_too_long_for_a_packet_keeps_its_kind() {
    let (client, connection) = connected().await;
    let session = client.session().unwrap();
    close_with(&connection, &Error::denied("€".repeat(2_000)));
    assert_fails::<()>(Err(session.closed().await), Denied, "€€€");
}

#[tokio::test]
async fn a_broken_stream_fails_its_requests_and_is_replaced() {
    let (client, connection) = connected().await;
    let asked = ask(&client, write("x"), LONG);
    let mut stream = Stream::accept(&connection).await;
    stream.reply(ReplyFrame::STREAM, Reply::Error(Error::invalid("malformed frame"))).await;
    assert_fails(asked.await.unwrap(), OutcomeUnknown, "malformed frame");

    let asked = ask(&client, read("x"), LONG);
    drop(Stream::accept(&connection).await);
    assert_fails(asked.await.unwrap(), Unavailable, "ended without a reply");
    round_trip(&client, &connection).await;
}

#[tokio::test]
async fn requests_that_would_harm_the_shared_stream_are_refused() {
    let (client, connection) = connected().await;
    let oversized = ask(&client, write(vec![0; MAX_FRAME]), LONG);
    assert_fails(oversized.await.unwrap(), Invalid, "over the limit");
    assert_fails(ask(&client, watch(), LONG).await.unwrap(), Invalid, "subscription");
    round_trip(&client, &connection).await;
}

#[tokio::test]
async fn requests_aside_each_take_a_stream_and_give_it_back() {
    let (client, connection) = connected().await;
    // More than may be open at once.
    for _ in 0..1_200 {
        let answering = async {
            let mut stream = Stream::accept(&connection).await;
            let id = stream.request().await.id;
            stream.reply(id, Reply::Done).await;
        };
        let asking = client.request_aside(read("x"), Context::default(), LONG).boxed();
        assert_eq!(tokio::join!(asking, answering).0, Ok(Reply::Done));
    }
    let asking = client.request_aside(write("x"), Context::default(), LONG);
    let ignoring = async { drop(Stream::accept(&connection).await) };
    assert_fails(tokio::join!(asking, ignoring).0, OutcomeUnknown, "without a reply");
}

#[tokio::test]
async fn a_subscription_gives_its_replies_in_order_until_done() {
    let (client, connection) = connected().await;
    let (mut subscription, mut stream, id) = subscribe(&client, &connection).await;
    drop(client);
    assert!(subscription.next().now_or_never().is_none());
    assert!(!subscription.has_reply());

    stream.writer.push(&ReplyFrame { id, reply: Reply::Ticket("1".into()) }).unwrap();
    stream.reply(id, Reply::Ticket("2".into())).await;
    assert_eq!(subscription.next().await, Ok(Some(Reply::Ticket("1".into()))));
    assert!(subscription.has_reply());
    assert_eq!(subscription.next().await, Ok(Some(Reply::Ticket("2".into()))));
    stream.reply(id, Reply::Done).await;
    assert_eq!(subscription.next().await, Ok(None));
    assert_eq!(subscription.next().await, Ok(None));
}

#[tokio::test]
async fn a_subscription_passes_on_an_error_and_stops_the_node_when_dropped() {
    let (client, connection) = connected().await;
    let (mut subscription, mut stream, id) = subscribe(&client, &connection).await;
    let error = Error::history_lost("too far behind");
    stream.reply(id, Reply::Error(error.clone())).await;
    assert_eq!(subscription.next().await, Err(error));

    assert!(stream.writer.stopped().now_or_never().is_none());
    drop(subscription);
    tokio::time::timeout(LONG, stream.writer.stopped()).await.unwrap();
    round_trip(&client, &connection).await;
}
