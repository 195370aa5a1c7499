//! A piece of a JSON value, read only as far as comparing it needs.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// A field of a value, or a literal of a filter. Lists and objects stay as their JSON text.
#[derive(Clone)]
pub(crate) enum Field<'a> {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(Cow<'a, str>),
    List(&'a str),
    Object(&'a str),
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

    pub(super) fn number(text: &str) -> Option<Self> {
        // Rust would also read `inf` and `nan`.
        if !text.ends_with(|c: char| c.is_ascii_digit()) {
            return None;
        }
        text.parse().map(Self::Integer).or_else(|_| text.parse().map(Self::Float)).ok()
    }

    /// Fields of different types have no order.
    pub(crate) fn compare(&self, other: &Field) -> Option<Ordering> {
        match (self, other) {
            (Self::Null, Field::Null) => Some(Ordering::Equal),
            (Self::Bool(ours), Field::Bool(theirs)) => Some(ours.cmp(theirs)),
            (Self::Text(ours), Field::Text(theirs)) => Some(ours.cmp(theirs)),
            (Self::Integer(ours), Field::Integer(theirs)) => Some(ours.cmp(theirs)),
            (Self::Float(ours), Field::Float(theirs)) => ours.partial_cmp(theirs),
            (Self::Integer(ours), Field::Float(theirs)) => {
                // Many integers round to one float, so a tie is settled among integers.
                let roughly = (*ours as f64).partial_cmp(theirs)?;
                Some(roughly.then(ours.cmp(&(*theirs as i128))))
            }
            (Self::Float(_), Field::Integer(_)) => other.compare(self).map(Ordering::reverse),
            _ => None,
        }
    }

    pub(super) fn equals(&self, other: &Field) -> bool {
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
pub(super) enum Step<'a> {
    Name(&'a str),
    Index(usize),
}

/// Shows `visit` the JSON text of each member of an object, or element of a list.
pub(super) fn for_each_child<'a>(
    json: &'a str,
    visit: impl FnMut(Step, &'a str),
) -> serde_json::Result<()> {
    serde_json::Deserializer::from_str(json).deserialize_any(Children(visit))
}

struct Children<F>(F);

impl<'a, F: FnMut(Step, &'a str)> Visitor<'a> for Children<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or a list")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut members: A) -> Result<(), A::Error> {
        while let Some((Text(name), json)) = members.next_entry::<Text, &RawValue>()? {
            self.0(Step::Name(&name), json.get());
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut elements: A) -> Result<(), A::Error> {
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
