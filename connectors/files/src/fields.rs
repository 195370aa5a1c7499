//! Looks up the columns that the flags name, in a row of either kind.

use std::borrow::Cow;

use foreshore_model::Result;
use serde_json::value::RawValue;

use super::cells::Cells;
use super::header::{Header, fold};
use super::{Content, Fault, Row, shown};
use foreshore_json::fields::{Object, Text, fault};

pub struct Column {
    pub name: String,
    /// Its place in a table.
    pub at: Option<usize>,
}

impl Column {
    pub fn find(name: &str, header: Option<&Header>) -> Result<Self> {
        let at = header.map(|header| header.column(name)).transpose()?;
        Ok(Self { name: name.trim().into(), at })
    }

    pub fn is(&self, other: &Self) -> bool {
        self.at == other.at && (self.at.is_some() || fold(&self.name) == fold(&other.name))
    }

    pub fn blame(&self, fault: Fault) -> Fault {
        let kind = if self.at.is_some() { "column" } else { "field" };
        fault.context(format_args!("{kind} {}", shown(&self.name)))
    }
}

pub enum Fields<'a> {
    Cells(&'a Cells),
    Object(&'a str, Object<'a>),
}

pub enum Field<'a> {
    /// Absent from an object, or null.
    Missing,
    /// A cell, or a JSON string.
    Text(Cow<'a, str>),
    /// Any other JSON, as written.
    Json(&'a str),
}

impl<'a> Field<'a> {
    pub fn of(json: &'a str) -> Result<Self, Fault> {
        match json {
            "null" => Ok(Self::Missing),
            _ if json.starts_with('"') => match serde_json::from_str(json) {
                Ok(Text(text)) => Ok(Self::Text(text)),
                Err(error) => Err(Fault::new(fault(&error))),
            },
            _ => Ok(Self::Json(json)),
        }
    }
}

impl<'a> Fields<'a> {
    pub fn of(row: &'a Row) -> Result<Self, Fault> {
        match row.content.as_ref().map_err(Fault::clone)? {
            Content::Cells(cells) => Ok(Self::Cells(cells)),
            Content::Json => {
                let json = json_text(row)?;
                Ok(Self::Object(json, Object::parse(json)?))
            }
        }
    }

    pub fn get(&self, column: &Column) -> Result<Field<'a>, Fault> {
        let object = match self {
            Self::Object(_, object) => object,
            Self::Cells(cells) => {
                return Ok(column
                    .at
                    .map_or(Field::Missing, |at| Field::Text(cells.bare(at).into())));
            }
        };
        let json = find(object, &column.name).map_or("null", RawValue::get);
        Field::of(json).map_err(|fault| column.blame(fault))
    }

    /// A string, or a number or boolean as written.
    pub fn scalar(&self, column: &Column) -> Result<Cow<'a, str>, Fault> {
        let why = match self.get(column)? {
            Field::Text(text) => return Ok(text),
            Field::Json(json) if !json.starts_with(['{', '[']) => return Ok(json.into()),
            Field::Json(_) => "expected a string or a number, not an object or a list",
            Field::Missing => "it is missing or null",
        };
        Err(column.blame(Fault::new(why)))
    }
}

pub fn json_text(row: &Row) -> Result<&str, Fault> {
    row.content.as_ref().map_err(Fault::clone)?;
    str::from_utf8(&row.origin.text).map_err(|_| Fault::not_utf8())
}

/// A field by its name, by a path such as `location.lat`, or by its name in another case.
pub fn find<'a>(object: &Object<'a>, name: &str) -> Option<&'a RawValue> {
    let nested = || {
        let (outer, inner) = name.split_once('.')?;
        find(&Object::parse(find(object, outer)?.get()).ok()?, inner)
    };
    let recased = || {
        let name = fold(name);
        object.0.iter().find(|(field, _)| fold(field) == name).map(|(_, value)| *value)
    };
    object.get(name).or_else(nested).or_else(recased)
}
