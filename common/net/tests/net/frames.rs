use std::collections::BTreeMap;

use bytes::Bytes;
use foreshore_model::ErrorKind::{Invalid, Unavailable};
use foreshore_model::{Result, Role};
use foreshore_net::{FrameReader, FrameWriter, MAX_FRAME};
use foreshore_protocol::{Greeting, Hello, PROTOCOL};
use futures::FutureExt;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use quinn::{Connection, SendStream};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::cluster::{Cluster, assert_fails, noise, welcome};

const COMPRESSED: u32 = 1 << 31;

/// Both ends of a greeted connection.
struct Link {
    near: Connection,
    far: Connection,
}

impl Link {
    async fn new() -> Self {
        let cluster = Cluster::new();
        let listener = cluster.listen(Role::Core);
        let near = async {
            let connection = cluster.bare_connection(listener.address()).await;
            let (send, receive) = connection.open_bi().await.unwrap();
            let hello =
                Hello { protocol: PROTOCOL, capabilities: Vec::new(), enrol: None, user: None };
            FrameWriter::new(send, false).send(&hello).await.unwrap();
            FrameReader::new(receive).next::<Greeting>().await.unwrap();
            connection
        };
        let (near, far) = tokio::join!(near, welcome(&listener));
        Self { near, far }
    }

    async fn stream(&self) -> SendStream {
        self.near.open_bi().await.unwrap().0
    }

    /// Waits for the next stream's first bytes.
    async fn reader(&self) -> FrameReader {
        FrameReader::new(self.far.accept_bi().await.unwrap().1)
    }

    /// Reads a frame from a stream of just these bytes.
    async fn read<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<Option<T>> {
        self.stream().await.write_all(bytes).await.unwrap();
        self.reader().await.next().await
    }
}

fn framed(flags: u32, body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 | flags).to_be_bytes(), body].concat()
}

#[test]
fn frames_of_any_size_arrive_whole_and_in_order() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let link = runtime.block_on(Link::new());
    let noise = noise(300_000);
    let size = prop_oneof![4 => 0..100usize, 2 => 0..9_000usize, 1 => 0..noise.len()];
    let frames = prop::collection::vec((size, any::<bool>(), any::<bool>()), 1..30);
    let config = Config {
        cases: 32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let body = |size, dull| if dull { vec![b'a'; size].into() } else { noise.slice(..size) };
    let outcome = TestRunner::new(config).run(&(frames, any::<bool>()), |(frames, compress)| {
        let writing = async {
            let mut writer = FrameWriter::new(link.stream().await, compress);
            for &(size, dull, flush) in &frames {
                writer.push(&body(size, dull)).unwrap();
                if flush {
                    writer.flush().await.unwrap();
                }
            }
            writer.finish();
        };
        let reading = async {
            let mut reader = link.reader().await;
            for &(size, dull, _) in &frames {
                let sent = body(size, dull);
                let len = rmp_serde::to_vec(&sent).unwrap().len();
                assert_eq!(reader.next_len().await, Ok(Some(len)));
                assert!(reader.next().await == Ok(Some(sent)));
            }
            assert_eq!(reader.next_len().await, Ok(None));
            assert_eq!(reader.next::<Bytes>().await, Ok(None));
        };
        runtime.block_on(async { tokio::join!(writing, reading) });
        Ok(())
    });
    outcome.unwrap();
}

#[tokio::test]
async fn a_frame_is_a_length_and_named_fields() {
    let link = Link::new().await;
    let hello = Hello { protocol: 1, capabilities: Vec::new(), enrol: None, user: None };
    FrameWriter::new(link.stream().await, true).send(&hello).await.unwrap();
    let bytes = link.far.accept_bi().await.unwrap().1.read_to_end(100).await.unwrap();
    assert_eq!(bytes, b"\0\0\0\x20\x83\xa8protocol\x01\xaccapabilities\x90\xa5enrol\xc0");
}

#[tokio::test]
async fn frames_are_compressed_only_when_agreed_and_worthwhile() {
    let link = Link::new().await;
    let dull = Bytes::from(vec![0; 50_000]);
    for (body, agreed, shrinks) in [
        (dull.clone(), true, true),
        (dull.clone(), false, false),
        (dull.slice(..1_000), true, false),
        (noise(50_000), true, false),
    ] {
        let mut writer = FrameWriter::new(link.stream().await, agreed);
        writer.push(&body).unwrap();
        assert_eq!(writer.buffered() < body.len(), shrinks);
    }
}

#[tokio::test]
async fn the_size_is_known_before_the_body_and_a_cancelled_read_loses_nothing() {
    let link = Link::new().await;
    let body = rmp_serde::to_vec(&"x".repeat(100_000)).unwrap();
    let frame = framed(COMPRESSED, &zstd::bulk::compress(&body, 1).unwrap());
    let (most, last) = frame.split_at(frame.len() - 1);
    let mut stream = link.stream().await;
    stream.write_all(most).await.unwrap();

    let mut reader = link.reader().await;
    assert_eq!(reader.next_len().await, Ok(Some(body.len())));
    assert!(reader.next::<String>().now_or_never().is_none());
    assert_eq!(reader.next_len().await, Ok(Some(body.len())));
    assert!(!reader.has_frame());

    stream.write_all(&[last, &framed(0, b"\x07")].concat()).await.unwrap();
    assert_eq!(reader.next::<String>().await.unwrap().unwrap().len(), 100_000);
    assert!(reader.has_frame());
    assert_eq!(reader.next().await, Ok(Some(7)));
    assert!(!reader.has_frame());
}

#[tokio::test]
async fn a_cancelled_flush_goes_on_where_it_stopped() {
    let link = Link::new().await;
    let large = noise(10 << 20);
    let mut writer = FrameWriter::new(link.stream().await, false);
    assert!(writer.send(&large).now_or_never().is_none());
    assert!((1..large.len()).contains(&writer.buffered()));
    let reading = async {
        let mut reader = link.reader().await;
        assert!(reader.next().await == Ok(Some(large)));
        assert_eq!(reader.next().await, Ok(Some(7)));
    };
    tokio::join!(writer.send(&7), reading).0.unwrap();
}

#[tokio::test]
async fn a_writer_dropped_inside_a_frame_breaks_the_stream() {
    let link = Link::new().await;
    let mut writer = FrameWriter::new(link.stream().await, false);
    assert!(writer.send(&noise(10 << 20)).now_or_never().is_none());
    drop(writer);
    assert_fails(link.reader().await.next::<Bytes>().await, Unavailable, "abandoned");
}

#[tokio::test]
async fn an_oversized_message_is_refused_and_the_stream_goes_on() {
    let link = Link::new().await;
    let mut writer = FrameWriter::new(link.stream().await, true);
    assert_fails(writer.push(&Bytes::from(vec![0; MAX_FRAME])), Invalid, "over the limit");
    writer.send(&7).await.unwrap();
    assert_eq!(link.reader().await.next().await, Ok(Some(7)));
}

#[tokio::test]
async fn bad_frames_are_refused_with_their_cause() {
    let link = Link::new().await;
    let bomb = zstd::bulk::compress(&vec![0; MAX_FRAME + 1], 1).unwrap();
    let sound = zstd::bulk::compress(&[0; 5_000], 1).unwrap();
    for (bytes, cause) in [
        (vec![0, 0], "truncated"),
        (vec![0, 0, 0, 9, 1], "truncated"),
        ((MAX_FRAME as u32 + 1).to_be_bytes().into(), "over the limit"),
        (framed(0, b""), "malformed"),
        (framed(0, b"\xc1"), "malformed"),
        (framed(0, b"\xdd\xff\xff\xff\xff"), "malformed"),
        (framed(0, &[0x91; 300]), "nesting depth"),
        (framed(COMPRESSED, b"this is plain text, not compressed"), "not zstd"),
        (framed(COMPRESSED, &bomb), "over the limit"),
        (framed(COMPRESSED, &sound[..sound.len() - 1]), "does not decompress"),
        (framed(COMPRESSED, &zstd::encode_all(&[0u8; 9][..], 1).unwrap()), "state its size"),
    ] {
        assert_fails(link.read::<IgnoredAny>(&bytes).await, Invalid, cause);
    }
    let wrong = rmp_serde::to_vec(&BTreeMap::from([("protocol", "x".repeat(9_000))])).unwrap();
    let error = assert_fails(link.read::<Hello>(&framed(0, &wrong)).await, Invalid, "malformed");
    assert!(error.message().len() < 500);
}

#[tokio::test]
async fn nested_enums_cannot_overflow_the_stack() {
    #[derive(Debug, PartialEq, Deserialize)]
    enum Chain {
        Link(Box<Chain>),
        End,
    }
    let chain = |links| framed(0, &[b"\x81\xa4Link".repeat(links), b"\xa3End".into()].concat());
    let link = Link::new().await;
    assert_eq!(link.read(&chain(1)).await, Ok(Some(Chain::Link(Chain::End.into()))));
    assert_fails(link.read::<Chain>(&chain(200_000)).await, Invalid, "nesting depth");
}

#[tokio::test]
async fn a_lost_connection_is_unavailable_at_both_ends() {
    let link = Link::new().await;
    let mut writer = FrameWriter::new(link.stream().await, false);
    writer.send(&7).await.unwrap();
    let mut reader = link.reader().await;
    assert_eq!(reader.next().await, Ok(Some(7)));
    let stopped = writer.stopped();
    link.near.close(0u32.into(), b"");
    stopped.await;
    assert_fails(reader.next::<u8>().await, Unavailable, "closed");
    assert_fails(writer.send(&7).await, Unavailable, "closed");
}
