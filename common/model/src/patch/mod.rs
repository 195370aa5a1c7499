//! Patches: changes to some fields of an item's JSON value.

mod document;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::str::FromStr;

use bigdecimal::BigDecimal;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use self::document::Document;
use crate::filter::{Field, MOST_DIGITS};
use crate::{Condition, Error, FieldPath, Result, Version, json, limits};

/// Changes some fields of an item's JSON value, whatever the others are when the core applies it.
///
/// The item keeps its vector and its expiry, and the other fields keep their bytes and their order.
/// An item that is missing is created. The author must be allowed both to read and to write it.
///
/// ```
/// # use foreshore_model::Patch;
/// let sale = Patch::new("stock", "tea").merge(r#"{"on_offer":null}"#).add("count", -2).queued();
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Patch {
    /// The namespace, which must hold JSON.
    pub ns: String,
    /// The record.
    pub id: String,
    /// The item's key within the record.
    #[serde(default, skip_serializing_if = "Bytes::is_empty")]
    pub key: Bytes,
    /// See [`Patch::merge`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub merge: Option<Bytes>,
    /// Made in order, after the merge.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub add: Vec<Addition>,
    /// For serial namespaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub condition: Option<Condition>,
    /// See [`Patch::if_exists`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub if_exists: bool,
    /// See [`Patch::queued`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub queue: bool,
}

/// Adds to a number in a value. As text it is `FIELD=NUMBER`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Addition {
    /// A [`FieldPath`], or `$` for the value itself.
    pub field: String,
    /// The amount, in decimal, so that no digit is lost.
    pub by: String,
}

impl Patch {
    /// A patch of the item with the empty key in record `id`, which changes nothing yet.
    pub fn new(ns: impl Into<String>, id: impl Into<String>) -> Self {
        Self { ns: ns.into(), id: id.into(), ..Self::default() }
    }

    /// Patches the item with this key instead.
    pub fn key(self, key: impl Into<Bytes>) -> Self {
        Self { key: key.into(), ..self }
    }

    /// Sets the JSON merge patch (RFC 7396): objects are merged, `null` removes a field, and
    /// anything else replaces it.
    pub fn merge(self, json: impl Into<Bytes>) -> Self {
        Self { merge: Some(json.into()), ..self }
    }

    /// Adds exactly to the number at `field`. One that is missing or null counts as zero.
    pub fn add(mut self, field: impl Into<String>, by: impl Display) -> Self {
        self.add.push(Addition { field: field.into(), by: by.to_string() });
        self
    }

    /// Fails the write if the item has changed or gone. For serial namespaces.
    pub fn if_version(self, version: Version) -> Self {
        Self { condition: Some(Condition::Version(version)), ..self }
    }

    /// Fails the write if there is no such item, instead of creating it. An edge sets this on a
    /// patch that it queues for an item that it shows.
    pub fn if_exists(self) -> Self {
        Self { if_exists: true, ..self }
    }

    /// On an edge: answers at once, shows the result as pending, and has the core apply it once
    /// when it can. In a timestamp namespace an edge does so anyway.
    pub fn queued(self) -> Self {
        Self { queue: true, ..self }
    }

    /// The value that results from patching `value`, which is JSON, or none for a missing item.
    /// The patch must have passed [`Op::validate`](crate::Op::validate).
    #[doc(hidden)]
    pub fn apply(&self, value: Option<&[u8]>) -> Result<Bytes> {
        let mut document = Document::new(value.map(text).transpose()?);
        if let Some(merge) = &self.merge {
            document.merge(text(merge)?)?;
        }
        for addition in &self.add {
            let (path, by) = addition.parse()?;
            document.add(&path, &by).map_err(|error| addition.explain(error))?;
        }
        let patched = document.to_json();
        limits::PATCHED.check(patched.len()).map(|()| patched.into())
    }

    pub(crate) fn weight(&self) -> usize {
        let weight = |Addition { field, by }: &Addition| field.len() + by.len() + limits::ENVELOPE;
        self.merge.as_ref().map_or(0, Bytes::len) + self.add.iter().map(weight).sum::<usize>()
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if let Some(merge) = &self.merge {
            limits::PATCHED.check(merge.len())?;
            json::validate(merge).map_err(|error| error.context("the merge patch"))?;
        } else if self.add.is_empty() {
            return Err(Error::invalid("a patch needs JSON to merge, or a number to add"));
        }
        limits::ADDITIONS.check(self.add.len())?;
        self.add.iter().try_for_each(|addition| addition.parse().map(drop))
    }
}

fn text(json: &[u8]) -> Result<&str> {
    str::from_utf8(json).map_err(|_| Error::invalid(json::NOT_JSON))
}

impl Addition {
    fn parse(&self) -> Result<(FieldPath, BigDecimal)> {
        let path: FieldPath = self.field.parse().map_err(|error| self.explain(error))?;
        limits::JSON_DEPTH.check(path.steps().count()).map_err(|error| self.explain(error))?;
        let by = Field::read(&self.by).and_then(|number| number.exact()).ok_or_else(|| {
            let why = format!("`{:.40}` is not a number of up to {MOST_DIGITS} digits", self.by);
            self.explain(Error::invalid(why))
        })?;
        Ok((path, by))
    }

    fn explain(&self, error: Error) -> Error {
        error.context(format_args!("cannot add to {:.100}", self.field))
    }
}

impl FromStr for Addition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (field, by) = text.rsplit_once('=').ok_or_else(|| {
            Error::invalid(format!("`{text:.100}` is not FIELD=NUMBER, as in count=-1"))
        })?;
        Ok(Self { field: field.trim().into(), by: by.trim().into() })
    }
}
