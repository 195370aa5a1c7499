//! Requests that arrive together on a stream share work, and each still has an answer of its own.

use std::collections::BTreeMap;

use foreshore::{Bytes, ErrorKind, Get, Put, Write};
use foreshore_net::{FrameReader, FrameWriter};
use foreshore_protocol::{Context, ItemReply, Reply, ReplyFrame, Request, RequestFrame};

use super::refusals::raw_connection;
use super::{assert_fails, cluster, noise, value};

fn get(ns: &str, id: &str) -> Request {
    Request::Get(Get { ns: ns.into(), id: id.into(), key: Bytes::new() })
}

fn put(put: Put) -> Request {
    Request::Write(Write::from(put))
}

#[tokio::test(flavor = "multi_thread")]
async fn each_request_of_a_burst_is_answered_once_up_to_a_frame_that_cannot_be_read() {
    let cluster = cluster().await;
    let values = [noise(10, 1), noise(5_000, 2)];
    for (id, value) in ["small", "large"].into_iter().zip(&values) {
        cluster.admin.write(Put::new("bytes", id, value.clone())).await.unwrap();
    }
    // Stretches of each kind, longer than is handled together, and each with an odd one inside.
    let request = |n: u64| match (n / 100 % 2, n % 100) {
        (0, 40) => get("missing", "small"),
        (0, 41) => get("bytes", "absent"),
        (0, 70..90) => get("bytes", "large"),
        (0, _) => get("bytes", "small"),
        (_, 40) => put(Put::new("bytes", "small", "").if_absent()),
        (_, 50) => get("bytes", "small"),
        _ => put(Put::new("serial", n.to_string(), n.to_string())),
    };
    let connection = raw_connection(&cluster, "core").await;
    let (send, receive) = connection.open_bi().await.unwrap();
    let (mut writer, mut reader) = (FrameWriter::new(send, false), FrameReader::new(receive));
    for id in 0..400 {
        let timeout_ms = if id % 100 == 60 { 600_000 } else { 60_000 };
        let (context, request) = (Context::default(), request(id));
        writer.push(&RequestFrame { id, timeout_ms, context, request }).unwrap();
    }
    writer.send(&"no request").await.unwrap();

    let mut replies = BTreeMap::new();
    while let Some(ReplyFrame { id, reply }) = reader.next::<ReplyFrame>().await.unwrap() {
        assert!(replies.insert(id, reply).is_none(), "{id} was answered twice");
    }
    let failure = |reply: Reply| Err::<(), _>(reply.unexpected());
    let end = replies.remove(&ReplyFrame::STREAM).unwrap();
    assert_fails(failure(end), ErrorKind::Invalid, "malformed frame");
    assert!(replies.keys().copied().eq(0..400));
    for (n, reply) in replies {
        match (request(n), reply) {
            (Request::Get(get), Reply::Item(ItemReply { item, .. })) if get.ns == "bytes" => {
                let expected = ["small", "large"].iter().position(|id| *id == get.id);
                assert!(item.map(|it| it.value) == expected.map(|at| values[at].clone()), "{n}");
            }
            (Request::Get(_), reply) => {
                assert_fails(failure(reply), ErrorKind::NotFound, "missing")
            }
            (_, reply) if n % 100 == 40 => {
                assert_fails(failure(reply), ErrorKind::ConditionFailed, "small");
            }
            (_, reply) => {
                assert!(matches!(reply, Reply::Receipt(_)), "{reply:?}");
                let id = n.to_string();
                assert_eq!(value(&cluster.admin, "serial", &id).await, Some(id));
            }
        }
    }
}
