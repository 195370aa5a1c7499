//! A row of a table or of JSON, and how the columns that flags name are looked up in either.

use std::borrow::Cow;

use foreshore_json::fields::{Object, Text, fault};
use foreshore_model::Result;
use serde_json::value::RawValue;

use crate::cells::Cells;
use crate::error::RowError;
use crate::header::Header;
use crate::input::Origin;
use crate::text::{fold, shown};

pub struct Row {
    pub origin: Origin,
    pub content: Result<Content, RowError>,
}

pub enum Content {
    Cells(Cells),
    /// The row's text is one JSON value.
    Json,
}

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

    pub fn annotate(&self, error: RowError) -> RowError {
        let kind = if self.at.is_some() { "column" } else { "field" };
        error.context(format_args!("{kind} {}", shown(&self.name)))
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
    pub fn of(json: &'a str) -> Result<Self, RowError> {
        match json {
            "null" => Ok(Self::Missing),
            _ if json.starts_with('"') => match serde_json::from_str(json) {
                Ok(Text(text)) => Ok(Self::Text(text)),
                Err(error) => Err(RowError::new(fault(&error))),
            },
            _ => Ok(Self::Json(json)),
        }
    }
}

impl<'a> Fields<'a> {
    pub fn of(row: &'a Row) -> Result<Self, RowError> {
        match row.content.as_ref().map_err(RowError::clone)? {
            Content::Cells(cells) => Ok(Self::Cells(cells)),
            Content::Json => {
                let json = json_text(row)?;
                Ok(Self::Object(json, Object::parse(json)?))
            }
        }
    }

    pub fn get(&self, column: &Column) -> Result<Field<'a>, RowError> {
        let object = match self {
            Self::Object(_, object) => object,
            Self::Cells(cells) => {
                return Ok(column
                    .at
                    .map_or(Field::Missing, |at| Field::Text(cells.bare(at).into())));
            }
        };
        let json = find_field(object, &column.name).map_or("null", RawValue::get);
        Field::of(json).map_err(|error| column.annotate(error))
    }

    /// A string, or a number or boolean as written.
    pub fn scalar(&self, column: &Column) -> Result<Cow<'a, str>, RowError> {
        let why = match self.get(column)? {
            Field::Text(text) => return Ok(text),
            Field::Json(json) if !json.starts_with(['{', '[']) => return Ok(json.into()),
            Field::Json(_) => "expected a string or a number, not an object or a list",
            Field::Missing => "it is missing or null",
        };
        Err(column.annotate(RowError::new(why)))
    }
}

pub fn json_text(row: &Row) -> Result<&str, RowError> {
    row.content.as_ref().map_err(RowError::clone)?;
    str::from_utf8(&row.origin.text).map_err(|_| RowError::not_utf8())
}

/// A field by its name, by a path such as `location.lat`, or by its name in another case.
pub fn find_field<'a>(object: &Object<'a>, name: &str) -> Option<&'a RawValue> {
    let nested = || {
        let (outer, inner) = name.split_once('.')?;
        find_field(&Object::parse(find_field(object, outer)?.get()).ok()?, inner)
    };
    let recased = || {
        let name = fold(name);
        object.0.iter().find(|(field, _)| fold(field) == name).map(|(_, value)| *value)
    };
    object.get(name).or_else(nested).or_else(recased)
}
