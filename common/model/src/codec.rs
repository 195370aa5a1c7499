//! The compact binary encoding of rows and log entries, described in `docs/internals/formats.md`.
//!
//! Fields are written in a fixed order, with no names. Counts and lengths are LEB128, and times are
//! eight little-endian bytes. Damaged input gives an error and never a panic.
//!
//! Messages use serde. This is written by hand because stored bytes must not change when a type is
//! rearranged, and because decoding shares the input's buffer instead of copying from it.

use bytes::{Buf, Bytes};

use crate::merge::{Cell, Content};
use crate::{
    Epoch, Error, LargeValue, Position, Result, Timestamp, UploadId, Value, Vector, Version, limits,
};

pub trait Encode {
    fn encode(&self, out: &mut Encoder);

    fn to_bytes(&self) -> Bytes {
        let mut out = Encoder(Vec::new());
        self.encode(&mut out);
        out.0.into()
    }
}

pub trait Decode: Sized {
    fn decode(input: &mut Decoder) -> Result<Self>;

    fn from_bytes(bytes: Bytes) -> Result<Self> {
        let mut input = Decoder(bytes);
        let value = Self::decode(&mut input)?;
        if input.0.is_empty() { Ok(value) } else { Err(damaged("bytes follow its end")) }
    }
}

pub struct Encoder(Vec<u8>);

impl Encoder {
    pub fn put<T: Encode + ?Sized>(&mut self, value: &T) -> &mut Self {
        value.encode(self);
        self
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.0.reserve(bytes);
    }

    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn sized(&mut self, bytes: &[u8]) {
        self.put(&(bytes.len() as u64)).raw(bytes);
    }
}

pub struct Decoder(Bytes);

impl Decoder {
    pub fn new(bytes: Bytes) -> Self {
        Self(bytes)
    }

    pub fn take<T: Decode>(&mut self) -> Result<T> {
        T::decode(self)
    }

    /// The error for a tag that this release does not know.
    pub fn unknown(what: &str, tag: u8) -> Error {
        Error::internal(format!(
            "unknown {what} {tag}: the data is damaged or from a later release"
        ))
    }

    fn fixed(&mut self) -> Result<u64> {
        self.0.try_get_u64_le().map_err(|_| truncated())
    }

    /// Reads a length. Each element takes at least a byte, so it cannot exceed the remaining input.
    fn count(&mut self) -> Result<usize> {
        let count = usize::try_from(self.take::<u64>()?).ok();
        count.filter(|count| *count <= self.0.len()).ok_or_else(truncated)
    }
}

fn damaged(how: &str) -> Error {
    Error::internal(format!("encoded data is damaged: {how}"))
}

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
codec!(String, |text, out| out.sized(text.as_bytes()), |input| {
    String::from_utf8(input.take::<Bytes>()?.to_vec()).map_err(|_| damaged("text is not UTF-8"))
});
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
        (0..input.count()?).map(|_| input.take()).collect()
    }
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

impl Encode for Cell {
    fn encode(&self, out: &mut Encoder) {
        let value = self.content.as_ref().map(|content| &content.value);
        let vector = self.content.as_ref().and_then(|content| content.vector.as_ref());
        let (value_flag, inline_len) = match value {
            Some(Value::Inline(bytes)) => (INLINE, bytes.len()),
            Some(Value::Large(_)) => (LARGE, 0),
            None => (0, 0),
        };
        let revision = Some(self.revision).filter(|revision| *revision > 0);
        let flags = value_flag
            | vector.map_or(0, |_| VECTOR)
            | self.expiry().map_or(0, |_| EXPIRES)
            | revision.map_or(0, |_| REVISED);
        out.reserve(inline_len + 40);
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
