//! A piece of a JSON value, read only as far as comparing it needs.

use std::borrow::Cow;
use std::cmp::Ordering;

use bigdecimal::BigDecimal;

use super::syntax;
use crate::item_json::compact;
use crate::sort_key::push_part;
use crate::{Error, Result};

/// The most digits, and the largest exponent, of a number that is added or rewritten. It bounds the
/// work for one number.
pub(crate) const MOST_DIGITS: usize = 1_000;

/// A field of a value, or a literal of a filter. Lists and objects stay as their JSON text.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub enum Field<'a> {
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[doc(hidden)]
pub enum Kind {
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

#[doc(hidden)]
impl<'a> Field<'a> {
    /// From JSON with no white space around it.
    pub fn read(json: &'a str) -> Option<Self> {
        match json.as_bytes() {
            [b'[', ..] => Some(Self::List(json)),
            [b'{', ..] => Some(Self::Object(json)),
            scalar => Self::from_bytes(scalar),
        }
    }

    #[inline]
    pub(super) fn from_bytes(json: &'a [u8]) -> Option<Self> {
        match json {
            [b'"', ..] => syntax::text(json).map(Self::Text),
            [b'[', ..] => str::from_utf8(json).ok().map(Self::List),
            [b'{', ..] => str::from_utf8(json).ok().map(Self::Object),
            b"null" => Some(Self::Null),
            b"true" => Some(Self::Bool(true)),
            b"false" => Some(Self::Bool(false)),
            _ => match short_integer(json) {
                Some(integer) => Some(Self::Integer(integer.into())),
                None => Self::number(str::from_utf8(json).ok()?),
            },
        }
    }

    pub(super) fn number(text: &'a str) -> Option<Self> {
        // Rust would also read `inf` and `nan`.
        if !text.ends_with(|c: char| c.is_ascii_digit()) {
            return None;
        }
        if !text.bytes().any(|byte| byte == b'.')
            && let Ok(integer) = text.parse()
        {
            return Some(Self::Integer(integer));
        }
        text.parse().ok().map(|float| Self::Decimal(float, text.into()))
    }

    #[inline]
    pub fn kind(&self) -> Kind {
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
    pub fn to_scalar(&self) -> Option<Field<'static>> {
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
    pub fn float(&self) -> Option<f64> {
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
    pub fn compare(&self, other: &Field) -> Option<Ordering> {
        match (self, other) {
            (Self::Null, Field::Null) => Some(Ordering::Equal),
            (Self::Bool(ours), Field::Bool(theirs)) => Some(ours.cmp(theirs)),
            (Self::Text(ours), Field::Text(theirs)) => Some(ours.cmp(theirs)),
            (Self::Integer(ours), Field::Integer(theirs)) => Some(ours.cmp(theirs)),
            (Self::Decimal(_, ours), Field::Decimal(_, theirs)) if ours == theirs => {
                Some(Ordering::Equal)
            }
            _ => {
                // Many numbers round to one float, so their digits settle a tie, as in an index.
                let roughly = self.float()?.partial_cmp(&other.float()?)?;
                Some(roughly.then_with(|| {
                    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
                    push_part(&mut ours, self);
                    push_part(&mut theirs, other);
                    ours.cmp(&theirs)
                }))
            }
        }
    }

    pub fn equals(&self, other: &Field) -> bool {
        self.compare(other) == Some(Ordering::Equal)
    }

    /// By type, and then by value. Lists and objects go by their text, without its white space.
    pub(super) fn total_order(&self, other: &Field) -> Ordering {
        match (self, other) {
            (Self::List(ours), Field::List(theirs))
            | (Self::Object(ours), Field::Object(theirs)) => {
                compact(ours.as_bytes()).cmp(compact(theirs.as_bytes()))
            }
            _ => self.compare(other).unwrap_or_else(|| self.kind().cmp(&other.kind())),
        }
    }

    /// Whether it is a list with an element that passes `test`.
    pub(super) fn has_element(&self, test: impl Fn(Field) -> bool) -> bool {
        let Self::List(list) = self else { return false };
        let mut found = false;
        let read = for_each_child(list, |_, json| {
            found = found || Field::read(json).is_some_and(&test);
        });
        read.is_ok() && found
    }
}

/// A short integer, which most numbers are. Parsing an `i128` is several times slower.
#[inline]
fn short_integer(json: &[u8]) -> Option<i64> {
    let digits = json.strip_prefix(b"-").unwrap_or(json);
    if !(1..=18).contains(&digits.len()) {
        return None;
    }
    let append =
        |sum: i64, digit: &u8| digit.is_ascii_digit().then(|| sum * 10 + i64::from(digit - b'0'));
    let magnitude = digits.iter().try_fold(0, append)?;
    Some(if digits.len() < json.len() { -magnitude } else { magnitude })
}

/// Where a child sits in an object or a list.
#[derive(Clone, Copy, PartialEq, Eq)]
#[doc(hidden)]
pub enum Step<'a> {
    Name(&'a str),
    Index(usize),
}

/// Calls `visit` with the JSON text of each member of an object, or element of a list. It does not
/// check that the text is JSON.
#[doc(hidden)]
pub fn for_each_child<'a>(json: &'a str, mut visit: impl FnMut(Step, &'a str)) -> Result<()> {
    children(json, &mut visit).ok_or_else(|| Error::invalid("expected a JSON object or list"))
}

/// Not generic, or the scanner would be compiled again for each caller.
fn children<'a>(json: &'a str, visit: &mut dyn FnMut(Step, &'a str)) -> Option<()> {
    // Every boundary that the scanner finds is beside an ASCII byte, and so between characters.
    if json.trim_ascii_start().starts_with('[') {
        return syntax::elements(json.as_bytes(), &mut |index, at| {
            visit(Step::Index(index), &json[at]);
        });
    }
    syntax::members(json.as_bytes(), |name, at| {
        visit(Step::Name(str::from_utf8(name).unwrap_or_default()), &json[at]);
    })
}
