//! Writing. Each number and length takes its shortest form.

use serde::ser::{self, Serialize};

use super::error::Error;
use super::marker::*;

type Result<T = ()> = std::result::Result<T, Error>;

/// Appends `value` to `out`. If it fails, part of the value may have been appended.
pub fn append<T: Serialize + ?Sized>(out: &mut Vec<u8>, value: &T) -> Result {
    value.serialize(Encoder(out))
}

/// The bytes of `value`.
pub fn to_vec<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    let mut out = Vec::with_capacity(128);
    append(&mut out, value).map(|()| out)
}

#[inline(always)]
fn marked<const N: usize>(out: &mut Vec<u8>, marker: u8, bytes: [u8; N]) {
    out.push(marker);
    out.extend_from_slice(&bytes);
}

fn unsigned(out: &mut Vec<u8>, number: u64) {
    match number {
        0..0x80 => out.push(number as u8),
        0x80..0x100 => marked(out, UINT8, [number as u8]),
        0x100..0x1_0000 => marked(out, UINT16, (number as u16).to_be_bytes()),
        0x1_0000..0x1_0000_0000 => marked(out, UINT32, (number as u32).to_be_bytes()),
        _ => marked(out, UINT64, number.to_be_bytes()),
    }
}

fn signed(out: &mut Vec<u8>, number: i64) {
    match number {
        0.. => unsigned(out, number as u64),
        -0x20..0 => out.push(number as u8),
        -0x80..-0x20 => marked(out, INT8, [number as u8]),
        -0x8000..-0x80 => marked(out, INT16, (number as i16).to_be_bytes()),
        -0x8000_0000..-0x8000 => marked(out, INT32, (number as i32).to_be_bytes()),
        _ => marked(out, INT64, number.to_be_bytes()),
    }
}

fn long_length(out: &mut Vec<u8>, len: usize, marker16: u8, marker32: u8) -> Result {
    match (u16::try_from(len), u32::try_from(len)) {
        (Ok(len), _) => marked(out, marker16, len.to_be_bytes()),
        (_, Ok(len)) => marked(out, marker32, len.to_be_bytes()),
        _ => return Err(Error::new(&"a length does not fit in 32 bits")),
    }
    Ok(())
}

fn text(out: &mut Vec<u8>, text: &str) -> Result {
    match text.len() {
        len @ 0..32 => out.push(FIXSTR | len as u8),
        len @ 32..256 => marked(out, STR8, [len as u8]),
        len => long_length(out, len, STR16, STR32)?,
    }
    out.extend_from_slice(text.as_bytes());
    Ok(())
}

fn binary(out: &mut Vec<u8>, bytes: &[u8]) -> Result {
    match bytes.len() {
        len @ 0..256 => marked(out, BIN8, [len as u8]),
        len => long_length(out, len, BIN16, BIN32)?,
    }
    out.extend_from_slice(bytes);
    Ok(())
}

/// The name of a field or a variant. It is a constant, so inlined this is a few stores.
#[inline(always)]
fn name(out: &mut Vec<u8>, name: &'static str) -> Result {
    if name.len() >= 32 {
        return text(out, name);
    }
    out.push(FIXSTR | name.len() as u8);
    out.extend_from_slice(name.as_bytes());
    Ok(())
}

#[derive(Clone, Copy)]
enum Container {
    Array,
    Map,
}

impl Container {
    #[inline]
    fn header(self, out: &mut Vec<u8>, len: usize) -> Result {
        match self {
            Self::Array if len < 16 => out.push(FIXARRAY | len as u8),
            Self::Map if len < 16 => out.push(FIXMAP | len as u8),
            Self::Array => long_length(out, len, ARRAY16, ARRAY32)?,
            Self::Map => long_length(out, len, MAP16, MAP32)?,
        }
        Ok(())
    }
}

struct Encoder<'a>(&'a mut Vec<u8>);

impl Encoder<'_> {
    #[inline]
    fn open(self, container: Container, len: usize) -> Result<Self> {
        container.header(self.0, len).map(|()| self)
    }

    /// What precedes the content of a variant.
    #[inline(always)]
    fn variant(self, variant: &'static str) -> Result<Self> {
        self.0.push(FIXMAP | 1);
        name(self.0, variant).map(|()| self)
    }
}

macro_rules! integers {
    ($write:ident: $($method:ident($type:ty)),+) => {$(
        #[inline]
        fn $method(self, number: $type) -> Result {
            $write(self.0, number.into());
            Ok(())
        }
    )+};
}

impl<'a> ser::Serializer for Encoder<'a> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Collection<'a>;
    type SerializeMap = Collection<'a>;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    integers!(unsigned: serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64));
    integers!(signed: serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64));

    #[inline]
    fn is_human_readable(&self) -> bool {
        false
    }

    fn serialize_bool(self, flag: bool) -> Result {
        self.0.push(if flag { TRUE } else { FALSE });
        Ok(())
    }

    fn serialize_f32(self, number: f32) -> Result {
        marked(self.0, FLOAT32, number.to_be_bytes());
        Ok(())
    }

    fn serialize_f64(self, number: f64) -> Result {
        marked(self.0, FLOAT64, number.to_be_bytes());
        Ok(())
    }

    fn serialize_char(self, character: char) -> Result {
        text(self.0, character.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Result {
        text(self.0, value)
    }

    #[inline]
    fn serialize_bytes(self, value: &[u8]) -> Result {
        binary(self.0, value)
    }

    fn serialize_unit(self) -> Result {
        self.0.push(NIL);
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Result {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        value.serialize(self)
    }

    fn serialize_unit_struct(self, _: &'static str) -> Result {
        Container::Array.header(self.0, 0)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Result {
        value.serialize(self)
    }

    #[inline]
    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Result {
        text(self.0, variant)
    }

    #[inline(always)]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result {
        value.serialize(self.variant(variant)?)
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<Collection<'a>> {
        Collection::open(self.0, Container::Array, len)
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Collection<'a>> {
        Collection::open(self.0, Container::Map, len)
    }

    fn serialize_tuple(self, len: usize) -> Result<Self> {
        self.open(Container::Array, len)
    }

    fn serialize_tuple_struct(self, _: &'static str, len: usize) -> Result<Self> {
        self.open(Container::Array, len)
    }

    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Self> {
        self.variant(variant)?.open(Container::Array, len)
    }

    #[inline]
    fn serialize_struct(self, _: &'static str, len: usize) -> Result<Self> {
        self.open(Container::Map, len)
    }

    fn serialize_struct_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Self> {
        self.variant(variant)?.open(Container::Map, len)
    }
}

/// serde has a trait for each kind of tuple and structure, and all are written alike.
macro_rules! fields {
    ($($trait:ident::$method:ident($($key:ident)?)),+) => {$(
        impl ser::$trait for Encoder<'_> {
            type Ok = ();
            type Error = Error;

            #[inline(always)]
            fn $method<T: Serialize + ?Sized>(&mut self, $($key: &'static str,)? value: &T) -> Result {
                $(name(self.0, $key)?;)?
                append(self.0, value)
            }

            #[inline]
            fn end(self) -> Result {
                Ok(())
            }
        }
    )+};
}

fields!(
    SerializeTuple::serialize_element(),
    SerializeTupleStruct::serialize_field(),
    SerializeTupleVariant::serialize_field(),
    SerializeStruct::serialize_field(key),
    SerializeStructVariant::serialize_field(key)
);

/// A list or a map, whose length may not be known until its end.
struct Collection<'a> {
    out: &'a mut Vec<u8>,
    len: usize,
    /// The header that is still to be written, and where.
    missing: Option<(Container, usize)>,
}

impl<'a> Collection<'a> {
    fn open(out: &'a mut Vec<u8>, container: Container, len: Option<usize>) -> Result<Self> {
        let missing = len.is_none().then_some((container, out.len()));
        len.map_or(Ok(()), |len| container.header(out, len))?;
        Ok(Self { out, len: 0, missing })
    }

    fn close(self) -> Result {
        let Some((container, start)) = self.missing else { return Ok(()) };
        let end = self.out.len();
        container.header(self.out, self.len)?;
        let header = self.out.len() - end;
        self.out[start..].rotate_right(header);
        Ok(())
    }
}

impl ser::SerializeSeq for Collection<'_> {
    type Ok = ();
    type Error = Error;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        self.len += 1;
        append(self.out, value)
    }

    fn end(self) -> Result {
        self.close()
    }
}

impl ser::SerializeMap for Collection<'_> {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result {
        self.len += 1;
        append(self.out, key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        append(self.out, value)
    }

    fn end(self) -> Result {
        self.close()
    }
}
