//! A stream of frames. The input's first byte is how many bytes of the rest arrive at a time.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use foreshore_model::ErrorKind::Invalid;
use foreshore_net::{FrameReader, MAX_FRAME};
use foreshore_protocol::RequestFrame;
use futures::FutureExt;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, ReadBuf};

use crate::{Budget, Parser, accepted, messages};

pub const FRAMES: Parser = Parser { seeds, check };

/// Until a frame is admitted, it costs only a buffer for what has arrived.
const WAITING: Budget = Budget { fixed: 4 << 10, per_byte: 2 };
/// By the size that a frame is admitted at. serde reserves up to 1 MiB for each list that it is
/// inside, on the word of its length, and a filter is the costliest thing for its size.
const READING: Budget = Budget { fixed: 4 << 20, per_byte: 320 };

fn seeds() -> Vec<Vec<u8>> {
    let pair = |(at, pair): (usize, &[Vec<u8>])| {
        [vec![at as u8], framed(&pair[0], false), framed(&pair[1], true)].concat()
    };
    messages::requests().windows(2).enumerate().map(pair).collect()
}

pub fn framed(body: &[u8], compress: bool) -> Vec<u8> {
    let body = if compress { zstd::bulk::compress(body, 1).unwrap() } else { body.into() };
    [&(body.len() as u32 | u32::from(compress) << 31).to_be_bytes(), &body[..]].concat()
}

fn check(input: &[u8]) -> bool {
    let Some((piece, stream)) = input.split_first() else { return false };
    let requests = read::<RequestFrame>(stream, usize::MAX);
    let trickled = read(stream, usize::from(*piece).max(1));
    assert_eq!(requests, trickled, "how the bytes arrive changes what they mean");
    !requests.is_empty()
}

/// The messages up to the stream's end, or its first bad frame.
pub fn read<T: DeserializeOwned>(stream: &[u8], piece: usize) -> Vec<T> {
    let (mut reader, mut messages) = (FrameReader::new(Arriving { stream, piece }), Vec::new());
    loop {
        let len = WAITING.hold(stream.len(), || reader.next_len().now_or_never().unwrap());
        let Some(len) = accepted(len, Invalid).flatten() else { return messages };
        assert!(len <= MAX_FRAME);
        let message = READING.hold(len, || reader.next().now_or_never().unwrap());
        let Some(message) = accepted(message, Invalid) else { return messages };
        messages.push(message.expect("a frame that has begun is no clean end"));
    }
}

struct Arriving<'a> {
    stream: &'a [u8],
    piece: usize,
}

impl AsyncRead for Arriving<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let len = self.piece.min(self.stream.len()).min(buffer.remaining());
        let (arrived, later) = self.stream.split_at(len);
        buffer.put_slice(arrived);
        self.stream = later;
        Poll::Ready(Ok(()))
    }
}
