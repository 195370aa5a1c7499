//! A frame is a big-endian `u32` and that many bytes of MessagePack with named fields. If the
//! length's top bit is set, the bytes are instead one zstd frame that states its content size.

use std::borrow::Cow;
use std::cell::RefCell;

use bytes::Bytes;
use foreshore_model::{Error, Result, msgpack};
use foreshore_protocol::{Reply, ReplyFrame, RequestFrame};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zstd::zstd_safe::{self, CCtx, DCtx};

/// The most bytes that a frame's body may have, compressed or not.
pub const MAX_FRAME: usize = 32 << 20;

pub(super) const PREFIX: usize = size_of::<u32>();
const COMPRESSED: u32 = 1 << 31;
/// The longest that a zstd frame's header can be.
const ZSTD_HEADER: usize = 18;
const ZSTD_LEVEL: i32 = 1;
const COMPRESS_FROM: usize = 4 << 10;
/// Room for most requests and replies.
pub(crate) const SMALL_FRAME: usize = 512;
/// The most that a stream's buffer keeps between frames.
pub(super) const IDLE_BUFFER: usize = 64 << 10;

// A context for each thread, not each stream, keeps a thousand quiet connections small.
thread_local! {
    static COMPRESSOR: RefCell<CCtx<'static>> = RefCell::new(CCtx::create());
    static DECOMPRESSOR: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// What the first bytes of a frame say about it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    /// The size of the body as it travels.
    sent: usize,
    /// Its size once decompressed, if it is compressed.
    inflated: Option<usize>,
}

impl Header {
    /// None until enough of the frame has arrived.
    #[inline]
    pub fn parse(arrived: &[u8], limit: usize) -> Result<Option<Self>> {
        let Some((prefix, body)) = arrived.split_first_chunk::<PREFIX>() else { return Ok(None) };
        let prefix = u32::from_be_bytes(*prefix);
        let sent = within(u64::from(prefix & !COMPRESSED), limit)?;
        if prefix & COMPRESSED == 0 {
            return Ok(Some(Self { sent, inflated: None }));
        }
        Self::parse_compressed(body, sent, limit)
    }

    fn parse_compressed(body: &[u8], sent: usize, limit: usize) -> Result<Option<Self>> {
        let Some(start) = body.get(..sent.min(ZSTD_HEADER)) else { return Ok(None) };
        match zstd_safe::get_frame_content_size(start) {
            Ok(Some(size)) => Ok(Some(Self { sent, inflated: Some(within(size, limit)?) })),
            Ok(None) => Err(malformed("it is compressed and does not state its size")),
            Err(_) => Err(malformed("it is marked as compressed and is not zstd")),
        }
    }

    /// Where the next frame starts.
    #[inline]
    pub fn end(self) -> usize {
        PREFIX + self.sent
    }

    /// The memory that the body needs. A padded frame cannot pass for a small one.
    #[inline]
    pub fn weight(self) -> usize {
        self.sent.max(self.inflated.unwrap_or(0))
    }

    /// The body's MessagePack.
    #[inline]
    pub fn unpack(self, body: &[u8]) -> Result<Cow<'_, [u8]>> {
        self.inflated.map_or(Ok(body.into()), |size| inflate(body, size).map(Cow::Owned))
    }
}

/// Splits off the body of the first frame, if all of it is there and it is not compressed.
#[inline]
pub(super) fn split_plain<'a>(frames: &mut &'a [u8], limit: usize) -> Option<&'a [u8]> {
    let (prefix, rest) = frames.split_first_chunk::<PREFIX>()?;
    // The mark of compression is over any limit.
    let len = Some(u32::from_be_bytes(*prefix) as usize).filter(|len| *len <= limit)?;
    let (body, rest) = rest.split_at_checked(len)?;
    *frames = rest;
    Some(body)
}

#[inline]
pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    msgpack::from_slice(body).map_err(malformed)
}

pub fn decode_request(body: &[u8]) -> Result<RequestFrame> {
    decode(body)
}

/// Frames that are encoded apart from their stream, for a writer to append.
#[derive(Debug)]
pub struct Frames {
    pub(super) bytes: Vec<u8>,
    compress: bool,
}

impl Frames {
    /// `compress` says whether the peer can read zstd.
    pub fn new(compress: bool) -> Self {
        Self::with_capacity(0, compress)
    }

    /// With room for `bytes`, and a small frame more.
    pub fn with_capacity(bytes: usize, compress: bool) -> Self {
        Self { bytes: Vec::with_capacity(bytes + SMALL_FRAME), compress }
    }

    /// Adds nothing if the frame is over [`MAX_FRAME`].
    pub fn push(&mut self, message: &impl Serialize) -> Result<()> {
        let before = self.bytes.capacity();
        let pushed = encode(&mut self.bytes, message, self.compress, MAX_FRAME);
        if self.bytes.capacity() > before.max(IDLE_BUFFER) {
            self.bytes.shrink_to_fit();
        }
        pushed
    }

    /// A reply that is too large for a frame becomes the error that says so.
    pub fn push_reply(&mut self, id: u64, reply: &Reply) {
        if let Err(error) = self.push(&ReplyFrame { id, reply }) {
            self.push(&ReplyFrame { id, reply: &Reply::Error(error) })
                .expect("that error is short");
        }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// In a buffer of just their size, since they may be kept for long.
    pub fn into_bytes(self) -> Bytes {
        self.bytes.into_boxed_slice().into()
    }
}

/// Appends a frame to `out`, or nothing if it fails.
pub(crate) fn encode(
    out: &mut Vec<u8>,
    message: &impl Serialize,
    compress: bool,
    limit: usize,
) -> Result<()> {
    let start = out.len();
    out.extend_from_slice(&[0; PREFIX]);
    msgpack::append(out, message)
        .map_err(|error| Error::internal(format!("cannot encode a frame: {error}")))
        .and_then(|()| finish(out, start, compress, limit))
        .inspect_err(|_| out.truncate(start))
}

/// Fills in the length of the frame at `start`, having compressed it if that pays.
#[inline]
fn finish(out: &mut Vec<u8>, start: usize, compress: bool, limit: usize) -> Result<()> {
    let body = start + PREFIX;
    let size = within((out.len() - body) as u64, limit)?;
    let mut prefix = size as u32;
    // A browser sends little, and zstd's compressor would be a large part of its download.
    if cfg!(not(target_arch = "wasm32"))
        && compress
        && size >= COMPRESS_FROM
        && let Some(smaller) = deflate(&out[body..])
    {
        out.truncate(body);
        out.extend_from_slice(&smaller);
        prefix = smaller.len() as u32 | COMPRESSED;
    }
    out[start..body].copy_from_slice(&prefix.to_be_bytes());
    Ok(())
}

/// None unless it saves an eighth: zstd gives up when it runs out of room.
fn deflate(body: &[u8]) -> Option<Vec<u8>> {
    let mut smaller = Vec::with_capacity(body.len() - body.len() / 8);
    COMPRESSOR.with_borrow_mut(|zstd| zstd.compress(&mut smaller, body, ZSTD_LEVEL)).ok()?;
    Some(smaller)
}

fn inflate(body: &[u8], size: usize) -> Result<Vec<u8>> {
    let mut plain = Vec::with_capacity(size);
    DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress(&mut plain, body)).map_err(|code| {
        malformed(format_args!("it does not decompress ({})", zstd_safe::get_error_name(code)))
    })?;
    Ok(plain)
}

#[inline]
fn within(size: u64, limit: usize) -> Result<usize> {
    usize::try_from(size).ok().filter(|size| *size <= limit).ok_or_else(|| {
        Error::invalid(format!("a frame of {size} bytes is over the limit of {limit} bytes"))
    })
}

#[cold]
pub(crate) fn malformed(how: impl std::fmt::Display) -> Error {
    Error::invalid(format!("malformed frame: {how}"))
}
