//! A piece of a JSON value, read only as far as comparing it needs.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;

use bigdecimal::BigDecimal;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// The most digits, and the largest exponent, of a number that is handled exactly. It bounds the
/// work for one number.
pub(crate) const MOST_DIGITS: usize = 1_000;

/// A field of a value, or a literal of a filter. Lists and objects stay as their JSON text.
#[derive(Clone)]
pub(crate) enum Field<'a> {
    Null,
    Bool(bool),
    Integer(i128),
    /// Any other number: the nearest float, and its digits.
    Decimal(f64, Cow<'a, str>),
    Text(Cow<'a, str>),
    List(&'a str),
    Object(&'a str),
}

/// The type of a field.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Null,
    Boolean,
    Number,
    Text,
    List,
    Object,
}

impl Kind {
    pub(super) const ALL: [Self; 6] =
        [Self::Null, Self::Boolean, Self::Number, Self::Text, Self::List, Self::Object];

    /// As a filter writes it, after `is`.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean => "boolean",
            Self::Number => "number",
            Self::Text => "text",
            Self::List => "list",
            Self::Object => "object",
        }
    }
}

impl<'a> Field<'a> {
    pub(crate) fn read(json: &'a str) -> Option<Self> {
        match json.as_bytes() {
            b"null" => Some(Self::Null),
            b"true" => Some(Self::Bool(true)),
            b"false" => Some(Self::Bool(false)),
            [b'[', ..] => Some(Self::List(json)),
            [b'{', ..] => Some(Self::Object(json)),
            [b'"', ..] => serde_json::from_str(json).ok().map(|Text(text)| Self::Text(text)),
            _ => Self::number(json),
        }
    }

    pub(super) fn number(text: &'a str) -> Option<Self> {
        // Rust would also read `inf` and `nan`.
        if !text.ends_with(|c: char| c.is_ascii_digit()) {
            return None;
        }
        let decimal = |_| text.parse().map(|float| Self::Decimal(float, text.into()));
        text.parse().map(Self::Integer).or_else(decimal).ok()
    }

    pub(crate) fn kind(&self) -> Kind {
        match self {
            Self::Null => Kind::Null,
            Self::Bool(_) => Kind::Boolean,
            Self::Integer(_) | Self::Decimal(..) => Kind::Number,
            Self::Text(_) => Kind::Text,
            Self::List(_) => Kind::List,
            Self::Object(_) => Kind::Object,
        }
    }

    /// A copy that borrows nothing. None for a list or an object.
    pub(crate) fn to_scalar(&self) -> Option<Field<'static>> {
        Some(match self {
            Self::Null => Field::Null,
            Self::Bool(truth) => Field::Bool(*truth),
            Self::Integer(integer) => Field::Integer(*integer),
            Self::Decimal(float, text) => Field::Decimal(*float, text.to_string().into()),
            Self::Text(text) => Field::Text(text.to_string().into()),
            Self::List(_) | Self::Object(_) => return None,
        })
    }

    /// The number that a text such as `"15"` spells.
    pub(crate) fn number_in_text(&self) -> Option<Field<'_>> {
        if let Self::Text(text) = self { Field::number(text.trim()) } else { None }
    }

    /// The float nearest to a number.
    pub(super) fn float(&self) -> Option<f64> {
        match self {
            Self::Integer(integer) => Some(*integer as f64),
            Self::Decimal(float, _) => Some(*float),
            _ => None,
        }
    }

    /// A number with all its digits, unless it is past [`MOST_DIGITS`].
    pub(crate) fn exact(&self) -> Option<BigDecimal> {
        let is_near =
            |it: &BigDecimal| it.fractional_digit_count().unsigned_abs() <= MOST_DIGITS as u64;
        match self {
            Self::Integer(integer) => Some((*integer).into()),
            Self::Decimal(_, text) if text.len() <= MOST_DIGITS => {
                text.parse().ok().filter(is_near)
            }
            _ => None,
        }
    }

    /// Fields of different types have no order.
    pub(crate) fn compare(&self, other: &Field) -> Option<Ordering> {
        match (self, other) {
            (Self::Null, Field::Null) => Some(Ordering::Equal),
            (Self::Bool(ours), Field::Bool(theirs)) => Some(ours.cmp(theirs)),
            (Self::Text(ours), Field::Text(theirs)) => Some(ours.cmp(theirs)),
            (Self::Integer(ours), Field::Integer(theirs)) => Some(ours.cmp(theirs)),
            (Self::Decimal(_, ours), Field::Decimal(_, theirs)) if ours == theirs => {
                Some(Ordering::Equal)
            }
            _ => {
                // Many numbers round to one float, so their digits settle a tie.
                let roughly = self.float()?.partial_cmp(&other.float()?)?;
                Some(roughly.then_with(|| self.exact().cmp(&other.exact())))
            }
        }
    }

    pub(crate) fn equals(&self, other: &Field) -> bool {
        self.compare(other) == Some(Ordering::Equal)
    }

    pub(super) fn contains(&self, wanted: &Field) -> bool {
        match (self, wanted) {
            (Self::Text(text), Field::Text(part)) => text.contains(part.as_ref()),
            (Self::List(list), _) => {
                let mut found = false;
                let read = for_each_child(list, |_, json| {
                    found = found || Field::read(json).is_some_and(|field| field.equals(wanted));
                });
                read.is_ok() && found
            }
            _ => false,
        }
    }
}

/// Where a child sits in an object or a list.
pub(crate) enum Step<'a> {
    Name(&'a str),
    Index(usize),
}

/// Calls `visit` with the JSON text of each member of an object, or element of a list.
pub(crate) fn for_each_child<'a>(
    json: &'a str,
    mut visit: impl FnMut(Step, &'a str),
) -> serde_json::Result<()> {
    Children(&mut visit).read(json)
}

/// Not generic, or the JSON parser would be compiled again for each caller.
struct Children<'a, 'v>(&'v mut dyn FnMut(Step, &'a str));

impl<'a> Children<'a, '_> {
    fn read(self, json: &'a str) -> serde_json::Result<()> {
        serde_json::Deserializer::from_str(json).deserialize_any(self)
    }
}

impl<'a> Visitor<'a> for Children<'a, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or a list")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some((Text(name), json)) = members.next_entry::<Text, &RawValue>()? {
            self.0(Step::Name(&name), json.get());
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut elements: A) -> Result<(), A::Error> {
        let mut index = 0;
        while let Some(json) = elements.next_element::<&RawValue>()? {
            self.0(Step::Index(index), json.get());
            index += 1;
        }
        Ok(())
    }
}

/// A JSON string, borrowed unless it has escapes. It is read as bytes because JSON allows half a
/// surrogate pair, which must not hide the rest of the value.
struct Text<'a>(Cow<'a, str>);

impl<'a> Deserialize<'a> for Text<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        struct Lossy;

        impl<'a> Visitor<'a> for Lossy {
            type Value = Text<'a>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string")
            }

            fn visit_borrowed_bytes<E: de::Error>(self, bytes: &'a [u8]) -> Result<Text<'a>, E> {
                Ok(Text(String::from_utf8_lossy(bytes)))
            }

            fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Text<'a>, E> {
                Ok(Text(String::from_utf8_lossy(bytes).into_owned().into()))
            }
        }

        deserializer.deserialize_bytes(Lossy)
    }
}
