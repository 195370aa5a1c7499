//! The definition of a text index.

use serde::{Deserialize, Serialize};

use crate::json::{Field, FieldReader, for_each_child};
use crate::order::split_fields;
use crate::{Error, FieldPath, Result, limits};

/// An index of the words in some JSON fields of one namespace, for keyword searches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[must_use]
pub struct TextIndex {
    /// Unique among its namespace's indexes.
    pub name: String,
    /// It reads each one's text or number, or all of those inside a list or an object.
    pub fields: Vec<FieldPath>,
    /// See [`TextIndex::language`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub language: Option<String>,
}

impl TextIndex {
    /// An index that ignores case and accents, and does not stem.
    pub fn new(name: impl Into<String>, fields: impl IntoIterator<Item = FieldPath>) -> Self {
        Self { name: name.into(), fields: fields.into_iter().collect(), language: None }
    }

    /// Stems words as this language does, so that with `english` or `en`, "runs" finds "running".
    pub fn language(self, language: impl Into<String>) -> Self {
        Self { language: Some(language.into()), ..self }
    }

    /// Checks its name and its number of fields. The core checks the language.
    pub fn validate(&self) -> Result<()> {
        limits::check_name("index", &self.name)?;
        if self.fields.is_empty() {
            return Err(Error::invalid("a text index needs at least one field"));
        }
        limits::NAME.check(self.language.as_ref().map_or(0, String::len))?;
        limits::TEXT_FIELDS.check(self.fields.len())
    }

    /// Reads a list such as `title, body`.
    #[doc(hidden)]
    pub fn parse_fields(text: &str) -> Result<Vec<FieldPath>> {
        split_fields(text, limits::TEXT_FIELDS)?.into_iter().map(str::parse).collect()
    }
}

/// Finds the texts that an index reads in a value.
#[doc(hidden)]
pub struct TextReader(FieldReader);

#[doc(hidden)]
impl TextReader {
    pub fn new(index: &TextIndex) -> Self {
        Self(FieldReader::new(&index.fields))
    }

    pub fn visit(&self, json: &[u8], visit: &mut dyn FnMut(&str)) {
        self.0.visit(json, |_, field| {
            if let Some(field) = field {
                visit_texts(field, visit);
            }
        });
    }
}

fn visit_texts(field: &Field, visit: &mut dyn FnMut(&str)) {
    match field {
        Field::Null | Field::Bool(_) => {}
        Field::Integer(integer) => visit(&integer.to_string()),
        Field::Text(text) | Field::Decimal(_, text) => visit(text),
        Field::List(json) | Field::Object(json) => {
            for_each_child(json, |_, child| {
                if let Some(child) = Field::read(child) {
                    visit_texts(&child, visit);
                }
            })
            .ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_and_numbers_are_read_at_any_depth_of_the_named_fields_alone() {
        let index = TextIndex::new("i", TextIndex::parse_fields("title, more, lines.sku").unwrap());
        let value = br#"{"title":"caf\u00e9","other":"no","lines":[{"sku":1984},{"qty":2}],
                         "more":{"tags":["a",null,true,[2.50]]}}"#;
        let mut texts = Vec::new();
        TextReader::new(&index).visit(value, &mut |text| texts.push(text.to_owned()));
        texts.sort();
        assert_eq!(texts, ["1984", "2.50", "a", "café"]);
    }
}
