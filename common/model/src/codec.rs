//! The compact binary encoding of rows and log entries, described in `docs/internals/formats.md`.
//!
//! Fields are written in a fixed order, with no names. Counts and lengths are LEB128, and times are
//! eight little-endian bytes. Damaged input gives an error and never a panic.
//!
//! Messages use serde. This is written by hand because stored bytes must not change when a type is
//! rearranged, and because decoding shares the input's buffer instead of copying from it.

use bytes::{Buf, Bytes, BytesMut};
use smol_str::SmolStr;

use crate::merge::{Cell, Content};
use crate::{
    Epoch, Error, LargeValue, Position, Result, Timestamp, UploadId, Value, Vector, Version, limits,
};

/// More than the longest header of a list or a batch.
const HEADROOM: usize = 64;
/// The most memory that a list is given on the word of its count alone.
const TRUSTED_LIST_BYTES: usize = 1 << 10;

pub trait Encode {
    fn encode(&self, out: &mut Encoder);

    /// The size of buffer that [`Self::to_bytes`] starts with.
    fn size_hint(&self) -> usize {
        64
    }

    fn to_bytes(&self) -> Bytes {
        let mut out = Encoder(Vec::with_capacity(self.size_hint()));
        self.encode(&mut out);
        out.0.into()
    }
}

pub trait Decode: Sized {
    fn decode(input: &mut Decoder) -> Result<Self>;

    fn from_bytes(bytes: Bytes) -> Result<Self> {
        let mut input = Decoder(bytes);
        let value = Self::decode(&mut input)?;
        input.finish().map(|()| value)
    }
}

#[derive(Debug, Default)]
pub struct Encoder(Vec<u8>);

impl Encoder {
    /// For a body whose header is known only afterwards. End it with [`Self::finish_after`].
    pub fn with_headroom(capacity: usize) -> Self {
        let mut buffer = Vec::with_capacity(HEADROOM + capacity);
        buffer.resize(HEADROOM, 0);
        Self(buffer)
    }

    /// Puts a header into the headroom, just before the body.
    pub fn finish_after(mut self, header: impl FnOnce(&mut Self)) -> Bytes {
        let mut front = Self(Vec::with_capacity(HEADROOM));
        header(&mut front);
        let start = HEADROOM - front.0.len();
        self.0[start..HEADROOM].copy_from_slice(&front.0);
        Bytes::from(self.0).slice(start..)
    }

    #[inline]
    pub fn put<T: Encode + ?Sized>(&mut self, value: &T) -> &mut Self {
        value.encode(self);
        self
    }

    /// Where the next value will start.
    pub fn offset(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn truncate(&mut self, offset: usize) {
        self.0.truncate(offset);
    }

    /// Leaves room for a number that is known only later, and returns its offset.
    pub(crate) fn defer_number(&mut self) -> usize {
        self.put(&0u64).offset() - 1
    }

    /// Sets a deferred number. If it needs more than a byte, what follows it moves.
    pub(crate) fn set_number(&mut self, offset: usize, number: u64) {
        match u8::try_from(number) {
            Ok(byte @ ..0x80) => self.0[offset] = byte,
            _ => drop(self.0.splice(offset..=offset, number.to_bytes())),
        }
    }

    #[inline]
    pub(crate) fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    #[inline]
    fn sized(&mut self, bytes: &[u8]) {
        self.put(&(bytes.len() as u64)).raw(bytes);
    }
}

/// Makes small buffers as slices of a shared chunk, which saves allocating each and then allocating
/// again when it is first cloned. Any slice keeps its whole chunk alive, so this is for buffers that
/// are dropped at about the same time.
#[derive(Debug, Default)]
pub struct Arena {
    /// What is left of the newest chunk.
    spare: BytesMut,
    chunk_bytes: usize,
    encoder: Encoder,
}

impl Arena {
    /// Chunks double up to this size, so an arena that is little used stays small.
    const CHUNK_BYTES: usize = 16 << 10;
    /// A larger buffer is allocated by itself.
    const SLICE_BYTES: usize = 1 << 10;

    #[inline]
    pub fn copy(&mut self, bytes: &[u8]) -> Bytes {
        if bytes.len() > Self::SLICE_BYTES {
            return Bytes::copy_from_slice(bytes);
        }
        if self.spare.capacity() < bytes.len() {
            self.chunk_bytes = (2 * self.chunk_bytes).clamp(Self::SLICE_BYTES, Self::CHUNK_BYTES);
            self.spare = BytesMut::with_capacity(self.chunk_bytes);
        }
        self.spare.extend_from_slice(bytes);
        self.spare.split().freeze()
    }

    /// As [`Encode::to_bytes`].
    pub fn encode(&mut self, value: &impl Encode) -> Bytes {
        if value.size_hint() > Self::SLICE_BYTES {
            return value.to_bytes();
        }
        let mut encoder = std::mem::take(&mut self.encoder);
        encoder.truncate(0);
        let bytes = self.copy(&encoder.put(value).0);
        self.encoder = encoder;
        bytes
    }
}

pub struct Decoder(Bytes);

impl Decoder {
    pub fn new(bytes: Bytes) -> Self {
        Self(bytes)
    }

    #[inline]
    pub fn take<T: Decode>(&mut self) -> Result<T> {
        T::decode(self)
    }

    /// Fails unless all of the input has been read.
    #[inline]
    pub(crate) fn finish(&self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(damaged("bytes follow its end")) }
    }

    pub(crate) fn remaining(&self) -> usize {
        self.0.len()
    }

    /// Passes a string of bytes, and returns its length.
    #[inline]
    pub(crate) fn skip_bytes(&mut self) -> Result<usize> {
        self.count().inspect(|len| self.0.advance(*len))
    }

    /// The error for a tag that this release does not know.
    #[cold]
    pub fn unknown(what: &str, tag: u8) -> Error {
        Error::internal(format!(
            "unknown {what} {tag}: the data is damaged or from a later release"
        ))
    }

    #[inline]
    fn fixed(&mut self) -> Result<u64> {
        self.0.try_get_u64_le().map_err(|_| truncated())
    }

    /// Reads a length. Each element takes at least a byte, so it cannot exceed the remaining input.
    #[inline]
    pub(crate) fn count(&mut self) -> Result<usize> {
        let count = usize::try_from(self.take::<u64>()?).ok();
        count.filter(|count| *count <= self.0.len()).ok_or_else(truncated)
    }

    fn text<T: for<'a> From<&'a str>>(&mut self) -> Result<T> {
        let len = self.count()?;
        let text = str::from_utf8(&self.0[..len]).map(T::from);
        self.0.advance(len);
        text.map_err(|_| damaged("text is not UTF-8"))
    }
}

#[cold]
fn damaged(how: &str) -> Error {
    Error::internal(format!("encoded data is damaged: {how}"))
}

#[cold]
fn truncated() -> Error {
    damaged("it ends early")
}

macro_rules! codec {
    ($type:ty, |$value:ident, $out:ident| $encode:expr, |$input:ident| $decode:expr) => {
        impl Encode for $type {
            #[inline]
            fn encode(&self, $out: &mut Encoder) {
                let $value = self;
                $encode;
            }
        }

        impl Decode for $type {
            #[inline]
            fn decode($input: &mut Decoder) -> Result<Self> {
                $decode
            }
        }
    };
}

codec!(u8, |byte, out| out.0.push(*byte), |input| input.0.try_get_u8().map_err(|_| truncated()));
codec!(bool, |flag, out| out.0.push(u8::from(*flag)), |input| Ok(input.take::<u8>()? != 0));
codec!(Bytes, |bytes, out| out.sized(bytes), |input| input
    .count()
    .map(|len| input.0.split_to(len)));
codec!(String, |text, out| out.sized(text.as_bytes()), |input| input.text());
codec!(SmolStr, |text, out| out.sized(text.as_bytes()), |input| input.text());
codec!(Timestamp, |time, out| out.raw(&time.as_micros().to_le_bytes()), |input| {
    Ok(Timestamp::from_micros(input.fixed()?.cast_signed()))
});
codec!(Position, |at, out| out.raw(&at.epoch.0.to_le_bytes()).put(&at.seq), |input| {
    Ok(Position { epoch: Epoch(input.fixed()?), seq: input.take()? })
});
codec!(
    LargeValue,
    |large, out| out.raw(&large.upload.0.to_le_bytes()).put(&large.len).put(&large.digest),
    |input| {
        let (upload, len) = (UploadId(input.fixed()?), input.take()?);
        // Readers size their buffers, pages and fetches by it.
        if len > limits::VALUE.max as u64 {
            return Err(damaged("a value is longer than any that can be written"));
        }
        Ok(LargeValue { upload, len, digest: input.take()? })
    }
);

impl Encode for [u8] {
    #[inline]
    fn encode(&self, out: &mut Encoder) {
        out.sized(self);
    }
}

/// LEB128.
impl Encode for u64 {
    #[inline]
    fn encode(&self, out: &mut Encoder) {
        let mut rest = *self;
        while rest >= 0x80 {
            out.0.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.0.push(rest as u8);
    }
}

impl Decode for u64 {
    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self> {
        let mut number = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte: u8 = input.take()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(damaged("a number is too long"))
    }
}

impl<T: Encode> Encode for Option<T> {
    fn encode(&self, out: &mut Encoder) {
        out.put(&self.is_some());
        if let Some(value) = self {
            out.put(value);
        }
    }
}

impl<T: Decode> Decode for Option<T> {
    fn decode(input: &mut Decoder) -> Result<Self> {
        input.take::<bool>()?.then(|| input.take()).transpose()
    }
}

impl<T: Encode> Encode for Vec<T> {
    fn encode(&self, out: &mut Encoder) {
        out.put(&(self.len() as u64));
        self.iter().for_each(|value| value.encode(out));
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(input: &mut Decoder) -> Result<Self> {
        let count = input.count()?;
        let mut list = Vec::with_capacity(count.min(TRUSTED_LIST_BYTES / size_of::<T>()));
        for _ in 0..count {
            list.push(input.take()?);
        }
        Ok(list)
    }
}

/// Decodes a list of pairs of byte strings, without counting a reference to `bytes` for each.
pub fn borrow_pairs(bytes: &Bytes) -> Result<Vec<(&[u8], &[u8])>> {
    let mut input = Decoder::new(bytes.clone());
    let count = input.count()?;
    let mut next = || {
        let len = input.skip_bytes()?;
        Ok::<_, Error>(&bytes[bytes.len() - input.remaining() - len..][..len])
    };
    let pairs = (0..count).map(|_| Ok((next()?, next()?))).collect::<Result<_>>()?;
    input.finish().map(|()| pairs)
}

impl<A: Encode, B: Encode> Encode for (A, B) {
    fn encode(&self, out: &mut Encoder) {
        out.put(&self.0).put(&self.1);
    }
}

impl<A: Decode, B: Decode> Decode for (A, B) {
    fn decode(input: &mut Decoder) -> Result<Self> {
        Ok((input.take()?, input.take()?))
    }
}

impl<T: Encode> Encode for std::ops::Range<T> {
    fn encode(&self, out: &mut Encoder) {
        out.put(&self.start).put(&self.end);
    }
}

impl<T: Decode> Decode for std::ops::Range<T> {
    fn decode(input: &mut Decoder) -> Result<Self> {
        Ok(input.take()?..input.take()?)
    }
}

// A cell opens with these flags. The unused bits are for later formats, and are refused.
const EXPIRES: u8 = 1;
const INLINE: u8 = 2;
const LARGE: u8 = 4;
const VECTOR: u8 = 8;
const REVISED: u8 = 16;

/// The flags, times, version, revision and lengths of a cell seldom take more.
const CELL_FRAMING: usize = 40;

impl Encode for Cell {
    fn size_hint(&self) -> usize {
        let Some(Content { value, vector }) = &self.content else { return CELL_FRAMING };
        let value = match value {
            Value::Inline(bytes) => bytes.len(),
            Value::Large(large) => size_of::<LargeValue>() + large.digest.len(),
        };
        CELL_FRAMING + value + vector.as_ref().map_or(0, |vector| vector.packed().len())
    }

    fn encode(&self, out: &mut Encoder) {
        let value = self.content.as_ref().map(|content| &content.value);
        let vector = self.content.as_ref().and_then(|content| content.vector.as_ref());
        let value_flag = match value {
            Some(Value::Inline(_)) => INLINE,
            Some(Value::Large(_)) => LARGE,
            None => 0,
        };
        let revision = Some(self.revision).filter(|revision| *revision > 0);
        let flags = value_flag
            | vector.map_or(0, |_| VECTOR)
            | self.expiry().map_or(0, |_| EXPIRES)
            | revision.map_or(0, |_| REVISED);
        out.put(&flags).put(&self.timestamp).put(&self.version.0);
        if let Some(expires_at) = self.expiry() {
            out.put(&expires_at);
        }
        if let Some(revision) = revision {
            out.put(&revision);
        }
        if let Some(vector) = vector {
            out.put(vector.packed());
        }
        match value {
            Some(Value::Inline(bytes)) => out.put(bytes),
            Some(Value::Large(large)) => out.put(large),
            None => out,
        };
    }
}

impl Decode for Cell {
    fn decode(input: &mut Decoder) -> Result<Self> {
        let flags: u8 = input.take()?;
        let has = |flag| flags & flag != 0;
        let (timestamp, version) = (input.take()?, Version(input.take()?));
        let expires_at = if has(EXPIRES) { input.take()? } else { Timestamp::MAX };
        let revision = if has(REVISED) { input.take()? } else { 0 };
        let vector = has(VECTOR).then(|| input.take().map(Vector::from_packed)).transpose()?;
        let value = match flags & !(EXPIRES | REVISED | VECTOR) {
            0 => None,
            INLINE => Some(Value::Inline(input.take()?)),
            LARGE => Some(Value::Large(input.take()?)),
            _ => return Err(Decoder::unknown("item flags", flags)),
        };
        let content = value.map(|value| Content { value, vector });
        Ok(Self { timestamp, expires_at, revision, version, content })
    }
}

/// What a scan needs of a stored [`Cell`] with an inline value, read without copying.
#[derive(Debug, PartialEq, Eq)]
pub struct InlineCell<'a> {
    pub timestamp: Timestamp,
    pub expires_at: Timestamp,
    pub value: &'a [u8],
}

impl<'a> InlineCell<'a> {
    /// None for any other cell, and for a damaged one. Decoding a [`Cell`] tells which.
    #[inline]
    pub fn read(row: &'a [u8]) -> Option<Self> {
        fn time(input: &mut &[u8]) -> Option<Timestamp> {
            input.try_get_i64_le().ok().map(Timestamp::from_micros)
        }
        fn number(input: &mut &[u8]) -> Option<u64> {
            let mut number = 0;
            for shift in (0..u64::BITS).step_by(7) {
                let byte = *input.split_off_first()?;
                number |= u64::from(byte & 0x7f) << shift;
                if byte < 0x80 {
                    return Some(number);
                }
            }
            None
        }
        let (&flags, mut input) = row.split_first()?;
        if flags & !(EXPIRES | REVISED | VECTOR) != INLINE {
            return None;
        }
        let timestamp = time(&mut input)?;
        input = input.get(size_of::<Epoch>()..)?;
        let _seq = number(&mut input)?;
        let expires_at = if flags & EXPIRES != 0 { time(&mut input)? } else { Timestamp::MAX };
        if flags & REVISED != 0 {
            number(&mut input)?;
        }
        if flags & VECTOR != 0 {
            let len = usize::try_from(number(&mut input)?).ok()?;
            input = input.get(len..)?;
        }
        let len = number(&mut input)?;
        (len == input.len() as u64).then_some(Self { timestamp, expires_at, value: input })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_is_read_in_place_whatever_parts_it_has_unless_it_is_cut_short_or_a_delete() {
        let (timestamp, value) = (Timestamp::from_micros(-5), Bytes::from(vec![7; 200]));
        let version = Version(Position { epoch: Epoch(9), seq: 300 });
        for parts in 0..8u64 {
            let expires_at = if parts & 1 == 0 { Timestamp::MAX } else { timestamp.next() };
            let vector = (parts & 2 != 0).then(|| Vector::from(&[1.0; 40][..]));
            let content = Some(Content { value: Value::Inline(value.clone()), vector });
            let row = Cell { timestamp, expires_at, revision: (parts & 4) * 99, version, content };
            let (row, expected) =
                (row.to_bytes(), InlineCell { timestamp, expires_at, value: &value });
            assert_eq!(InlineCell::read(&row), Some(expected));
            assert!((0..row.len()).all(|len| InlineCell::read(&row[..len]).is_none()));
        }
        assert_eq!(InlineCell::read(&Cell::deleted(timestamp, version).to_bytes()), None);
    }

    #[test]
    fn an_arena_gives_the_same_bytes_whatever_their_size_and_leaves_earlier_ones_alone() {
        let values = Vec::from_iter((0..1_200).map(|len| Bytes::from(vec![len as u8; len])));
        let mut arena = Arena::default();
        let made = Vec::from_iter(values.iter().map(|it| (arena.copy(it), arena.encode(it))));
        for (value, (copied, encoded)) in values.iter().zip(made) {
            assert_eq!((&copied, encoded), (value, value.to_bytes()));
        }
    }
}
