use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use foreshore_model::{Error, Result};
use foreshore_protocol::RequestFrame;
use quinn::{ReadError, RecvStream};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::format::{self, Header, IDLE_BUFFER, MAX_FRAME, PREFIX};
use crate::closing;

const FIRST_BUFFER: usize = 2 << 10;

/// Reads frames from a stream. Its buffer grows only as bytes arrive, whatever a header promises, and
/// is freed while it waits between frames.
#[derive(Debug)]
pub struct FrameReader<S = RecvStream> {
    stream: S,
    buffer: Vec<u8>,
    /// Where the next frame starts in the buffer.
    start: usize,
    limit: usize,
    /// What the buffer last shrank from. A stream that has had one large frame often has more.
    former_capacity: usize,
    /// The size that the buffer is to have again, once it has been freed.
    freed_capacity: usize,
}

impl FrameReader {
    /// [`Self::next_now`] for a request.
    pub fn next_request(&mut self) -> Option<Result<RequestFrame>> {
        self.next_now()
    }
}

impl<S: AsyncRead + Unpin> FrameReader<S> {
    pub fn new(stream: S) -> Self {
        Self::with_limit(stream, MAX_FRAME)
    }

    pub(crate) fn with_limit(stream: S, limit: usize) -> Self {
        let buffer = Vec::new();
        Self { stream, buffer, start: 0, limit, former_capacity: 0, freed_capacity: FIRST_BUFFER }
    }

    /// Waits for the next frame to begin, and gives the size of its body once decompressed. The
    /// frame stays where it is. None at the end of the stream. Cancel-safe.
    pub async fn next_len(&mut self) -> Result<Option<usize>> {
        Ok(self.header().await?.map(Header::weight))
    }

    /// The next message, or None at the end of the stream. Cancel-safe.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.wait_for_frame().await?;
        self.next_now().transpose()
    }

    /// Waits until a whole frame is buffered. False at the end of the stream. Cancel-safe.
    pub async fn wait_for_frame(&mut self) -> Result<bool> {
        let Some(header) = self.header().await? else { return Ok(false) };
        while self.arrived().len() < header.end() {
            if !self.fill(header.end()).await? {
                return Err(self.truncated());
            }
        }
        Ok(true)
    }

    /// The next message, if all of it is buffered.
    pub fn next_now<T: DeserializeOwned>(&mut self) -> Option<Result<T>> {
        let header = self.whole_frame()?;
        let body = header.unpack(&self.arrived()[PREFIX..header.end()]);
        let message = Some(body.and_then(|body| format::decode(&body)));
        self.advance(header.end());
        message
    }

    /// The bodies of the frames that are buffered, up to one that is compressed. They stay where
    /// they are until [`Self::skip`].
    pub fn bodies(&self) -> impl Iterator<Item = &[u8]> {
        let mut frames = self.arrived();
        std::iter::from_fn(move || format::split_plain(&mut frames, self.limit))
    }

    /// Passes this many of [`Self::bodies`].
    pub fn skip(&mut self, frames: usize) {
        self.advance(self.bytes_of(frames));
    }

    /// Takes the MessagePack of up to `most` buffered frames. They share one allocation.
    pub(crate) fn take_bodies(&mut self, most: usize) -> Result<Vec<Bytes>> {
        let Some(first) = self.whole_frame() else { return Ok(Vec::new()) };
        let len = self.bytes_of(most).max(first.end());
        let frames = &self.arrived()[..len];
        let bodies = if len == first.end() {
            vec![first.unpack(&frames[PREFIX..])?.into_owned().into()]
        } else {
            let shared = Bytes::copy_from_slice(frames);
            let mut rest = &shared[..];
            let bodies = std::iter::from_fn(|| format::split_plain(&mut rest, self.limit));
            bodies.map(|body| shared.slice_ref(body)).collect()
        };
        self.advance(len);
        Ok(bodies)
    }

    fn bytes_of(&self, frames: usize) -> usize {
        self.bodies().take(frames).map(|body| PREFIX + body.len()).sum()
    }

    fn advance(&mut self, bytes: usize) {
        self.start += bytes;
        if self.buffer.capacity() > IDLE_BUFFER {
            self.former_capacity = self.buffer.capacity();
            self.discard_read();
            self.buffer.shrink_to(IDLE_BUFFER);
        }
    }

    /// Whether a whole frame is buffered, so that [`Self::next`] will not wait.
    pub fn has_frame(&self) -> bool {
        self.whole_frame().is_some()
    }

    fn whole_frame(&self) -> Option<Header> {
        let arrived = self.arrived();
        Header::parse(arrived, self.limit).ok()?.filter(|next| next.end() <= arrived.len())
    }

    fn arrived(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    async fn header(&mut self) -> Result<Option<Header>> {
        loop {
            if let Some(header) = Header::parse(self.arrived(), self.limit)? {
                return Ok(Some(header));
            }
            if !self.fill(0).await? {
                return if self.arrived().is_empty() { Ok(None) } else { Err(self.truncated()) };
            }
        }
    }

    /// Reads what has arrived, towards a frame of `wanted` bytes. False at the end of the stream.
    async fn fill(&mut self, wanted: usize) -> Result<bool> {
        let capacity = self.buffer.capacity();
        let was_full = capacity > 0 && self.buffer.len() == capacity;
        self.discard_read();
        if was_full {
            let doubled = 2 * capacity.max(self.former_capacity);
            let doubled = doubled.clamp(FIRST_BUFFER, wanted.max(IDLE_BUFFER));
            self.buffer.reserve_exact(doubled - self.buffer.len());
        }
        match poll_fn(|cx| self.poll_read(cx)).await {
            Ok(read) => Ok(read > 0),
            Err(error) => Err(match error.downcast::<ReadError>() {
                Ok(ReadError::ConnectionLost(cause)) => closing::explain(&cause),
                _ => Error::unavailable("the peer abandoned the stream"),
            }),
        }
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        if self.buffer.capacity() == 0 {
            self.buffer = Vec::with_capacity(self.freed_capacity);
        }
        let read = pin!(self.stream.read_buf(&mut self.buffer)).poll(cx);
        if read.is_pending() && self.buffer.is_empty() {
            self.freed_capacity = std::mem::take(&mut self.buffer).capacity();
        }
        read
    }

    fn discard_read(&mut self) {
        self.buffer.drain(..self.start);
        self.start = 0;
    }

    fn truncated(&self) -> Error {
        let arrived = self.arrived().len();
        Error::invalid(format!("truncated frame: the stream ended {arrived} bytes into it"))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::{AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn a_reader_keeps_a_buffer_only_while_it_has_part_of_a_frame() {
        let (mut near, far) = duplex(1 << 20);
        let (mut reader, mut frame) = (FrameReader::new(far), Vec::new());
        let text = "x".repeat(10_000);
        format::encode(&mut frame, &text, false, MAX_FRAME).unwrap();
        for _ in 0..2 {
            near.write_all(&frame[..3]).await.unwrap();
            assert!(reader.next::<String>().now_or_never().is_none());
            assert_eq!(reader.arrived(), &frame[..3]);

            near.write_all(&frame[3..]).await.unwrap();
            assert_eq!(reader.next().await, Ok(Some(text.clone())));
            assert!(reader.next::<String>().now_or_never().is_none());
            assert_eq!(reader.buffer.capacity(), 0);
            assert!(reader.freed_capacity >= frame.len());
        }
    }
}
