use std::pin::pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use foreshore_model::{Error, Result};
use foreshore_protocol::{Reply, ReplyFrame};
use futures::FutureExt;
use quinn::{Connection, SendStream, VarInt, WriteError};
use serde::Serialize;

use super::format::{self, Frames, IDLE_BUFFER, MAX_FRAME, SMALL_FRAME};
use crate::{closing, transport};

/// More than a stream's window, so that it cannot all be waiting in buffers.
const KEEPS_UP_BYTES: usize = 2 * transport::STREAM_WINDOW as usize;

/// Writes frames to a stream. Frames that are pushed together leave in one write, and a flush frees
/// the buffer.
#[derive(Debug)]
pub struct FrameWriter {
    stream: SendStream,
    compress: bool,
    buffer: Vec<u8>,
    /// About how much the last flush wrote. The next is given that much room in one step.
    usual_bytes: usize,
    /// How much of the buffer the stream has taken.
    written: usize,
    /// Whether a flush stopped part of the way, perhaps inside a frame.
    interrupted: bool,
    /// How much the stream has taken since it last held some back.
    unhindered_bytes: usize,
    link: Option<Connection>,
}

impl FrameWriter {
    /// `compress` says whether the peer can read zstd.
    pub fn new(stream: SendStream, compress: bool) -> Self {
        Self {
            stream,
            compress,
            buffer: Vec::new(),
            usual_bytes: SMALL_FRAME,
            written: 0,
            interrupted: false,
            unhindered_bytes: 0,
            link: None,
        }
    }

    /// Buffers a frame. If it is over [`MAX_FRAME`], nothing is buffered and the stream is intact.
    pub fn push(&mut self, message: &impl Serialize) -> Result<()> {
        self.encode(message, self.compress)
    }

    /// As [`Self::push`], for one of many that are made as fast as they can be.
    pub fn push_bulk(&mut self, message: &impl Serialize) -> Result<()> {
        self.encode(message, self.compresses_bulk())
    }

    /// Whether the peer can read zstd.
    pub fn compresses(&self) -> bool {
        self.compress
    }

    /// Whether to compress frames that are made as fast as they can be. While the link keeps up with
    /// them, that would only slow them down.
    pub fn compresses_bulk(&self) -> bool {
        let keeps_up = self.unhindered_bytes >= KEEPS_UP_BYTES
            || self.link.as_ref().is_some_and(transport::is_fast);
        self.compress && !keeps_up
    }

    /// For a sender that has had to wait for acknowledgements, though the stream took all that it wrote.
    pub fn note_held_back(&mut self) {
        self.unhindered_bytes = 0;
    }

    /// [`Self::push`] for a reply.
    pub fn push_reply(&mut self, id: u64, reply: &Reply) -> Result<()> {
        self.push(&ReplyFrame { id, reply })
    }

    /// Lets [`Self::compresses_bulk`] tell a slow link from a slow reader, which also holds the stream back.
    pub fn set_link(&mut self, connection: Connection) {
        self.link = Some(connection);
    }

    fn encode(&mut self, message: &impl Serialize, compress: bool) -> Result<()> {
        if self.written > self.buffered() {
            self.buffer.drain(..self.written);
            self.written = 0;
        }
        self.reserve_usual();
        format::encode(&mut self.buffer, message, compress, MAX_FRAME)
            .inspect_err(|_| self.buffer.shrink_to(IDLE_BUFFER))
    }

    pub fn append(&mut self, frames: Frames) {
        self.push_encoded(frames.bytes);
    }

    pub(crate) fn push_encoded(&mut self, frame: Vec<u8>) {
        if self.buffer.is_empty() && frame.len() > self.buffer.capacity() {
            self.buffer = frame;
        } else {
            self.reserve_usual();
            self.buffer.extend_from_slice(&frame);
        }
    }

    fn reserve_usual(&mut self) {
        self.buffer.reserve(self.usual_bytes.saturating_sub(self.buffer.len()));
    }

    /// How many bytes wait for a flush.
    pub fn buffered(&self) -> usize {
        self.buffer.len() - self.written
    }

    /// Hands the buffer to QUIC, waiting while the peer's window is full. Cancel-safe.
    pub async fn flush(&mut self) -> Result<()> {
        while self.buffered() > 0 {
            // It stays at zero if the write waits or is cut short.
            let (unhindered, offered) =
                (std::mem::take(&mut self.unhindered_bytes), self.buffered());
            let mut writing = pin!(self.stream.write(&self.buffer[self.written..]));
            let taken = match writing.as_mut().now_or_never() {
                Some(Ok(taken)) if taken == offered => {
                    self.unhindered_bytes = unhindered + taken;
                    Ok(taken)
                }
                Some(taken) => taken,
                None => writing.await,
            };
            self.written += taken.map_err(explain)?;
            self.interrupted = true;
        }
        let flushed = std::mem::take(&mut self.buffer).len();
        if flushed > 0 {
            self.usual_bytes = flushed.clamp(SMALL_FRAME, IDLE_BUFFER);
        }
        (self.written, self.interrupted) = (0, false);
        Ok(())
    }

    /// Lends QUIC the bytes of whole frames, which it drops once the peer has acknowledged them. Returns
    /// how many of `chunks` it took, and shortens the next if it took part. Nothing may be buffered.
    pub fn poll_lend(&mut self, cx: &mut Context<'_>, chunks: &mut [Bytes]) -> Poll<Result<usize>> {
        let (offered, unhindered) = (chunks.len(), std::mem::take(&mut self.unhindered_bytes));
        let taken = ready!(pin!(self.stream.write_chunks(chunks)).poll(cx)).map_err(explain)?;
        self.interrupted = taken.chunks < offered;
        if !self.interrupted {
            self.unhindered_bytes = unhindered + taken.bytes;
        }
        Poll::Ready(Ok(taken.chunks))
    }

    /// Breaks the stream off, and frees all that QUIC holds for it.
    pub fn reset(&mut self) {
        // It fails only on a stream that has ended.
        let _ = self.stream.reset(VarInt::from_u32(0));
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.push(message)?;
        self.flush().await
    }

    /// Ends the stream. What is still buffered goes first, if the peer takes it soon.
    pub fn finish(mut self) {
        // QUIC finishes a stream when it is dropped.
        if self.buffered() > 0 {
            self.interrupted = true;
            crate::spawn(async move {
                foreshore_runtime::time::timeout(transport::IDLE, self.flush()).await.ok();
            });
        }
    }

    /// Resolves when the peer stops reading or the connection ends.
    pub fn stopped(&self) -> impl Future<Output = ()> + Send + Sync + use<> {
        let stopped = self.stream.stopped();
        async move {
            let _ = stopped.await;
        }
    }

    /// Streams of a higher priority are sent first. The default is 0.
    pub fn set_priority(&self, priority: i32) {
        // It fails only on a stream that has ended, which the next flush reports.
        let _ = self.stream.set_priority(priority);
    }
}

impl Drop for FrameWriter {
    fn drop(&mut self) {
        // The peer should see a broken stream, not a clean end or a malformed frame.
        if self.interrupted {
            self.reset();
        }
    }
}

fn explain(error: WriteError) -> Error {
    match error {
        WriteError::ConnectionLost(cause) => closing::explain(&cause),
        _ => Error::unavailable("the peer stopped reading the stream"),
    }
}
