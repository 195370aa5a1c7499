//! Reading. It accepts every form of a number or a length, and trusts no length beyond the input.

use serde::de::value::BorrowedBytesDeserializer;
use serde::de::{self, Deserialize, DeserializeSeed, Error as _, Expected, Unexpected, Visitor};

use super::error::Error;
use super::marker::*;

type Result<T> = std::result::Result<T, Error>;

/// How deeply lists, maps, structures and enums may nest. It bounds the stack that reading takes.
pub const MAX_DEPTH: usize = 128;

/// Reads the value at the start of `bytes`.
pub fn from_slice<'de, T: Deserialize<'de>>(bytes: &'de [u8]) -> Result<T> {
    T::deserialize(&mut Decoder::new(bytes))
}

/// A whole value, or the header of a container with the number of its entries.
enum Token<'de> {
    Nil,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    Float32(f32),
    Float64(f64),
    Text(&'de [u8]),
    Binary(&'de [u8]),
    Extension,
    Array(usize),
    Map(usize),
}

impl Token<'_> {
    #[cold]
    fn instead_of(self, expected: &dyn Expected) -> Error {
        let found = match self {
            Self::Nil => Unexpected::Other("nil"),
            Self::Bool(flag) => Unexpected::Bool(flag),
            Self::Unsigned(number) => Unexpected::Unsigned(number),
            Self::Signed(number) => Unexpected::Signed(number),
            Self::Float32(number) => Unexpected::Float(number.into()),
            Self::Float64(number) => Unexpected::Float(number),
            Self::Text(_) => Unexpected::Other("string"),
            Self::Binary(bytes) => Unexpected::Bytes(bytes),
            Self::Extension => Unexpected::Other("extension"),
            Self::Array(_) => Unexpected::Seq,
            Self::Map(_) => Unexpected::Map,
        };
        Error::invalid_type(found, expected)
    }
}

#[cold]
fn truncated() -> Error {
    Error::new(&"it ends inside a value")
}

#[cold]
fn too_deep() -> Error {
    Error::new(&format_args!("its nesting depth is over the limit of {MAX_DEPTH}"))
}

/// A place in some MessagePack. Its methods are for picking one expected form out of a message. Each
/// gives None for any other, and [`from_slice`] can then say what was there, or what was wrong.
#[derive(Debug)]
pub struct Decoder<'de> {
    rest: &'de [u8],
    depth: usize,
}

impl<'de> Decoder<'de> {
    /// At the start of `bytes`.
    #[inline]
    pub fn new(bytes: &'de [u8]) -> Self {
        Self { rest: bytes, depth: 0 }
    }

    /// Goes into a small map, and gives the number of its entries.
    #[inline]
    pub fn map(&mut self) -> Option<usize> {
        self.short(FIXMAP, FIXMAP_LAST)
    }

    /// The short name of a field or a variant.
    #[inline]
    pub fn key(&mut self) -> Option<&'de [u8]> {
        let (marker, rest) = self.rest.split_first()?;
        let len = marker.checked_sub(FIXSTR).filter(|len| *len <= FIXSTR_LAST - FIXSTR)?;
        let (name, rest) = rest.split_at_checked(len.into())?;
        self.rest = rest;
        Some(name)
    }

    /// Goes into the content of an enum, if it is this variant.
    #[inline]
    pub fn variant(&mut self, name: &str) -> Option<()> {
        (self.map()? == 1 && self.key()? == name.as_bytes()).then_some(())
    }

    /// The next value.
    #[inline]
    pub fn value<T: Deserialize<'de>>(&mut self) -> Option<T> {
        T::deserialize(self).ok()
    }

    #[inline(always)]
    fn bytes(&mut self, len: usize) -> Result<&'de [u8]> {
        self.rest.split_off(..len).ok_or_else(truncated)
    }

    #[inline(always)]
    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or_else(truncated)?;
        self.rest = rest;
        Ok(*bytes)
    }

    /// A big-endian length of `N` bytes.
    #[inline(always)]
    fn length<const N: usize>(&mut self) -> Result<usize> {
        Ok(self.fixed::<N>()?.into_iter().fold(0, |len, byte| len << 8 | usize::from(byte)))
    }

    /// Such a length, and that many bytes.
    #[inline(always)]
    fn counted<const N: usize>(&mut self) -> Result<&'de [u8]> {
        let len = self.length::<N>()?;
        self.bytes(len)
    }

    fn token(&mut self) -> Result<Token<'de>> {
        let [marker] = self.fixed()?;
        Ok(match marker {
            0..=FIXINT_LAST => Token::Unsigned(marker.into()),
            FIXMAP..=FIXMAP_LAST => Token::Map((marker - FIXMAP).into()),
            FIXARRAY..=FIXARRAY_LAST => Token::Array((marker - FIXARRAY).into()),
            FIXSTR..=FIXSTR_LAST => Token::Text(self.bytes((marker - FIXSTR).into())?),
            NIL => Token::Nil,
            NEVER_USED => return Err(Error::new(&"it is not MessagePack")),
            FALSE | TRUE => Token::Bool(marker == TRUE),
            BIN8 => Token::Binary(self.counted::<1>()?),
            BIN16 => Token::Binary(self.counted::<2>()?),
            BIN32 => Token::Binary(self.counted::<4>()?),
            FLOAT32 => Token::Float32(f32::from_be_bytes(self.fixed()?)),
            FLOAT64 => Token::Float64(f64::from_be_bytes(self.fixed()?)),
            UINT8 => Token::Unsigned(u8::from_be_bytes(self.fixed()?).into()),
            UINT16 => Token::Unsigned(u16::from_be_bytes(self.fixed()?).into()),
            UINT32 => Token::Unsigned(u32::from_be_bytes(self.fixed()?).into()),
            UINT64 => Token::Unsigned(u64::from_be_bytes(self.fixed()?)),
            INT8 => Token::Signed(i8::from_be_bytes(self.fixed()?).into()),
            INT16 => Token::Signed(i16::from_be_bytes(self.fixed()?).into()),
            INT32 => Token::Signed(i32::from_be_bytes(self.fixed()?).into()),
            INT64 => Token::Signed(i64::from_be_bytes(self.fixed()?)),
            STR8 => Token::Text(self.counted::<1>()?),
            STR16 => Token::Text(self.counted::<2>()?),
            STR32 => Token::Text(self.counted::<4>()?),
            ARRAY16 => Token::Array(self.length::<2>()?),
            ARRAY32 => Token::Array(self.length::<4>()?),
            MAP16 => Token::Map(self.length::<2>()?),
            MAP32 => Token::Map(self.length::<4>()?),
            EXT8..=EXT32 | FIXEXT1..=FIXEXT16 => self.extension(marker)?,
            NEGATIVE_FIXINT.. => Token::Signed(marker.cast_signed().into()),
        })
    }

    /// No type is written as an extension, so it is only ever skipped.
    #[cold]
    fn extension(&mut self, marker: u8) -> Result<Token<'de>> {
        let len = match marker {
            EXT8 => self.length::<1>()?,
            EXT16 => self.length::<2>()?,
            EXT32 => self.length::<4>()?,
            _ => 1 << (marker - FIXEXT1),
        };
        let [_type] = self.fixed()?;
        self.bytes(len).map(|_| Token::Extension)
    }

    /// The low bits of the next marker, if it is one of these. It is then consumed.
    #[inline(always)]
    fn short(&mut self, first: u8, last: u8) -> Option<usize> {
        let (marker, rest) = self.rest.split_first()?;
        (first..=last).contains(marker).then(|| {
            self.rest = rest;
            (marker - first).into()
        })
    }

    /// The next value, if it is a whole number in one of the forms that are never negative.
    fn unsigned(&mut self) -> Option<u64> {
        let (number, rest) = match *self.rest {
            [number @ 0..=FIXINT_LAST, ref rest @ ..] | [UINT8, number, ref rest @ ..] => {
                (number.into(), rest)
            }
            [UINT16, a, b, ref rest @ ..] => (u16::from_be_bytes([a, b]).into(), rest),
            [UINT32, a, b, c, d, ref rest @ ..] => (u32::from_be_bytes([a, b, c, d]).into(), rest),
            [UINT64, ref rest @ ..] => {
                rest.split_first_chunk().map(|(bytes, rest)| (u64::from_be_bytes(*bytes), rest))?
            }
            _ => return None,
        };
        self.rest = rest;
        Some(number)
    }

    /// The next value, if it is up to 31 bytes of text.
    fn short_text(&mut self) -> Option<&'de str> {
        let mut ahead = Self::new(self.rest);
        let text = str::from_utf8(ahead.key()?).ok()?;
        self.rest = ahead.rest;
        Some(text)
    }

    /// The next value, if it is up to 255 bytes of binary.
    #[inline]
    fn short_binary(&mut self) -> Option<&'de [u8]> {
        let [BIN8, len, ref rest @ ..] = *self.rest else { return None };
        let (bytes, rest) = rest.split_at_checked(len.into())?;
        self.rest = rest;
        Some(bytes)
    }

    /// The name of a field or a variant. It is only compared, so it need not be checked as UTF-8.
    fn name(&mut self) -> Result<&'de [u8]> {
        self.key().map_or_else(|| self.long_name(), Ok)
    }

    #[cold]
    fn long_name(&mut self) -> Result<&'de [u8]> {
        match self.token()? {
            Token::Text(name) | Token::Binary(name) => Ok(name),
            other => Err(other.instead_of(&"the name of a field or a choice")),
        }
    }

    #[inline]
    fn descend(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(too_deep()) } else { Ok(()) }
    }

    /// Goes into a map, and gives the number of its entries.
    fn enter_map(&mut self, expected: &dyn Expected) -> Result<usize> {
        self.descend()?;
        self.map().map_or_else(|| self.long_map(expected), Ok)
    }

    #[cold]
    fn long_map(&mut self, expected: &dyn Expected) -> Result<usize> {
        match self.token()? {
            Token::Map(len) => Ok(len),
            other => Err(other.instead_of(expected)),
        }
    }

    fn enter_array(&mut self, expected: &dyn Expected) -> Result<usize> {
        self.descend()?;
        if let Some(len) = self.short(FIXARRAY, FIXARRAY_LAST) {
            return Ok(len);
        }
        match self.token()? {
            Token::Array(len) => Ok(len),
            other => Err(other.instead_of(expected)),
        }
    }

    /// Goes into an enum, up to its variant's name, and says whether content follows the name.
    fn enter_enum(&mut self, expected: &dyn Expected) -> Result<bool> {
        if !matches!(self.rest.first(), Some(&(FIXMAP..=FIXMAP_LAST | MAP16 | MAP32))) {
            return Ok(false);
        }
        match self.enter_map(expected)? {
            1 => Ok(true),
            len => Err(Error::invalid_length(len, &"a choice, which is a map of one entry")),
        }
    }

    fn skip(&mut self) -> Result<()> {
        let values = match self.token()? {
            Token::Array(len) => len,
            Token::Map(len) => len.saturating_mul(2),
            _ => return Ok(()),
        };
        self.descend()?;
        (0..values).try_for_each(|_| self.skip())?;
        self.depth -= 1;
        Ok(())
    }

    /// Visits an array that has been entered. Only a tuple can leave elements over.
    fn visit_array<V: Visitor<'de>>(&mut self, len: usize, visitor: V) -> Result<V::Value> {
        let mut elements = Entries { decoder: self, left: len };
        let value = visitor.visit_seq(&mut elements)?;
        if elements.left > 0 {
            return Err(Error::invalid_length(len, &"fewer elements"));
        }
        Ok(value)
    }
}

/// Methods that try the form which their type nearly always has, before all the others.
macro_rules! usually {
    ($read:ident, $visit:ident: $($method:ident),+) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            match self.$read() {
                Some(value) => visitor.$visit(value),
                None => self.deserialize_any(visitor),
            }
        }
    )+};
}

impl<'de> de::Deserializer<'de> for &mut Decoder<'de> {
    type Error = Error;

    serde::forward_to_deserialize_any! { bool u8 u16 i8 i16 i32 f32 f64 char unit }
    usually!(unsigned, visit_u64: deserialize_u32, deserialize_u64, deserialize_i64);
    usually!(short_text, visit_borrowed_str: deserialize_str, deserialize_string);
    usually!(short_binary, visit_borrowed_bytes: deserialize_bytes, deserialize_byte_buf);

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }

    #[inline(never)]
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.token()? {
            Token::Nil => visitor.visit_unit(),
            Token::Bool(flag) => visitor.visit_bool(flag),
            Token::Unsigned(number) => visitor.visit_u64(number),
            Token::Signed(number) => visitor.visit_i64(number),
            Token::Float32(number) => visitor.visit_f32(number),
            Token::Float64(number) => visitor.visit_f64(number),
            Token::Text(bytes) => match str::from_utf8(bytes) {
                Ok(text) => visitor.visit_borrowed_str(text),
                Err(_) => visitor.visit_borrowed_bytes(bytes),
            },
            Token::Binary(bytes) => visitor.visit_borrowed_bytes(bytes),
            Token::Extension => Err(Token::Extension.instead_of(&visitor)),
            Token::Array(len) => self.descend().and_then(|()| self.visit_array(len, visitor)),
            Token::Map(left) => {
                self.descend()?;
                visitor.visit_map(Entries { decoder: self, left })
            }
        }
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.short(NIL, NIL) {
            Some(_) => visitor.visit_none(),
            None => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        match self.token()? {
            Token::Nil | Token::Array(0) => visitor.visit_unit(),
            other => Err(other.instead_of(&visitor)),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let len = self.enter_array(&visitor)?;
        self.visit_array(len, visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_seq(visitor)
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let left = self.enter_map(&visitor)?;
        visitor.visit_map(Entries { decoder: self, left })
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_map(visitor)
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let has_content = self.enter_enum(&visitor)?;
        visitor.visit_enum(Variant { decoder: self, has_content })
    }

    #[inline]
    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_borrowed_bytes(self.name()?)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.skip()?;
        visitor.visit_unit()
    }
}

/// The inside of an array or a map. Dropping it leaves the container, so that a visitor can build
/// its value where the caller wants it, with nothing left to do afterwards.
struct Entries<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    left: usize,
}

impl<'de> Entries<'_, 'de> {
    #[inline]
    fn next<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.decoder).map(Some)
    }

    /// Each entry takes at least a byte, whatever the header says.
    #[inline]
    fn at_most(&self) -> Option<usize> {
        Some(self.left.min(self.decoder.rest.len()))
    }
}

impl Drop for Entries<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        self.decoder.depth -= 1;
    }
}

impl<'de> de::SeqAccess<'de> for Entries<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.next(seed)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.at_most()
    }
}

impl<'de> de::MapAccess<'de> for Entries<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.next(seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(&mut *self.decoder)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.at_most()
    }
}

/// The inside of an enum. Dropping it leaves the map that holds the content, if there is one.
struct Variant<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    has_content: bool,
}

impl<'de> Variant<'_, 'de> {
    #[inline]
    fn content(&mut self) -> Result<&mut Decoder<'de>> {
        if self.has_content { Ok(self.decoder) } else { Err(no_content()) }
    }
}

#[cold]
fn no_content() -> Error {
    Error::new(&"a choice is only named, and needs content")
}

impl Drop for Variant<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        self.decoder.depth -= usize::from(self.has_content);
    }
}

impl<'de> de::EnumAccess<'de> for Variant<'_, 'de> {
    type Error = Error;
    type Variant = Self;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        let name = BorrowedBytesDeserializer::<Error>::new(self.decoder.name()?);
        Ok((seed.deserialize(name)?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_, 'de> {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        if self.has_content { <()>::deserialize(&mut *self.decoder) } else { Ok(()) }
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(self.content()?)
    }

    fn tuple_variant<V: Visitor<'de>>(mut self, _: usize, visitor: V) -> Result<V::Value> {
        de::Deserializer::deserialize_seq(self.content()?, visitor)
    }

    #[inline]
    fn struct_variant<V: Visitor<'de>>(
        mut self,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        de::Deserializer::deserialize_map(self.content()?, visitor)
    }
}
