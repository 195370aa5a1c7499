//! How replies reach their callers, who share one stream, one reader and one alarm.

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::ErrorKind::{OutcomeUnknown, Unavailable};
use foreshore_protocol::{Context, Reply, ReplyFrame, Request};
use futures::future::join_all;
use tokio::runtime::Builder;
use tokio::time::timeout;

use crate::cluster::{LONG, SHORT, Stream, ask, assert_fails, connected, read, write};

#[tokio::test]
async fn callers_that_are_woken_together_all_get_their_next_requests_out() {
    const CALLERS: usize = 200;
    const TURNS: usize = 5;
    let (client, connection) = connected().await;
    let asking = join_all((0..CALLERS).map(async |caller| {
        for turn in 0..TURNS {
            let name = format!("{caller}/{turn}");
            let reply = client.request(read(&name), Context::default(), LONG).await;
            assert_eq!(reply, Ok(Reply::Ticket(name)));
        }
    }));
    let answering = async {
        let mut stream = Stream::accept(&connection).await;
        for _ in 0..TURNS {
            // No reply leaves until every caller has asked, so one request left behind stops them all.
            for _ in 0..CALLERS {
                let frame = stream.request().await;
                let Request::Namespace(name) = frame.request else { panic!("{frame:?}") };
                let reply = Reply::Ticket(name);
                stream.writer.push(&ReplyFrame { id: frame.id, reply }).unwrap();
            }
            stream.writer.flush().await.unwrap();
        }
    };
    tokio::join!(asking, answering);
}

#[tokio::test]
async fn compressed_and_unreadable_replies_disturb_no_others() {
    let (client, connection) = connected().await;
    let asked = [0, 1, 2, 3, 4].map(|n| ask(&client, write(n.to_string()), LONG));
    let mut stream = Stream::accept(&connection).await;
    let zeros = Reply::Chunk(Some(Bytes::from(vec![0; 100_000])));
    for n in 0..asked.len() {
        let id = stream.request().await.id;
        let pushed = match n {
            2 => stream.writer.push(&ReplyFrame { id, reply: &zeros }),
            3 => stream.writer.push(&ReplyFrame { id, reply: "of_a_later_release" }),
            _ => stream.writer.push(&ReplyFrame { id, reply: Reply::Count(n as u64) }),
        };
        pushed.unwrap();
    }
    stream.writer.flush().await.unwrap();

    let mut replies = Vec::from_iter(join_all(asked).await.into_iter().map(Result::unwrap));
    assert_fails(replies.remove(3), OutcomeUnknown, "malformed frame");
    assert!(replies == [Reply::Count(0), Reply::Count(1), zeros, Reply::Count(4)].map(Ok));
}

#[tokio::test]
async fn a_request_times_out_by_its_own_deadline_among_others() {
    let (client, connection) = connected().await;
    let patient = ask(&client, read("patient"), LONG);
    let mut stream = Stream::accept(&connection).await;
    let id = stream.request().await.id;
    for wait in [Duration::from_millis(1), SHORT, SHORT * 2] {
        let started = std::time::Instant::now();
        let reply = timeout(LONG / 2, ask(&client, read("x"), wait)).await.unwrap().unwrap();
        assert_fails(reply, Unavailable, "timed out");
        assert!(started.elapsed() >= wait);
    }
    stream.reply(id, Reply::Done).await;
    assert_eq!(patient.await.unwrap(), Ok(Reply::Done));
}

#[tokio::test]
async fn a_request_times_out_though_the_runtime_that_set_the_alarm_is_not_running() {
    let (client, connection) = connected().await;
    let _opening = ask(&client, Request::Status, LONG);
    let mut stream = Stream::accept(&connection).await;
    stream.request().await;
    // By the end of this, the first alarm has rung.
    assert_fails(ask(&client, read("x"), SHORT).await.unwrap(), Unavailable, "timed out");

    let idle = Builder::new_current_thread().enable_all().build().unwrap();
    let send = || client.send_now(&read("x"), &Context::default(), SHORT).unwrap();
    let _setting_the_alarm = {
        let _inside = idle.enter();
        send()
    };
    let reply = timeout(LONG, send().reply()).await;
    idle.shutdown_background();
    assert_fails(reply.unwrap(), Unavailable, "timed out");
}
