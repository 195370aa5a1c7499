use std::collections::BTreeMap;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, Error as _};
use serde_json::value::RawValue;

use crate::{Result, Timestamp};

/// What a write would do to one item. It is the argument of a namespace's validator: a function that
/// may read, and refuses the write by returning an error.
///
/// ```
/// use foreshore_plugin::{Change, Result, Transaction};
///
/// fn validate(_: &Transaction, change: Change) -> Result<()> {
///     let Some(before) = change.before else { return Ok(()) };
///     let after = change.after.ok_or("a reading is never deleted")?;
///     if after.json::<u64>()? < before.json::<u64>()? {
///         return Err("a reading never goes down".into());
///     }
///     Ok(())
/// }
///
/// foreshore_plugin::functions!(validate);
///
/// let (tx, meter) = (Transaction::in_memory(), Change::new("meters", "gas").with_before("7"));
/// assert!(validate(&tx, meter.clone().with_after("8")).is_ok());
/// assert!(validate(&tx, meter.with_after("6")).is_err());
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Change {
    /// The item's namespace.
    pub ns: String,
    /// Its record.
    pub id: String,
    /// Its key within the record, which may be empty.
    pub key: Vec<u8>,
    /// The member or user that is writing, as in [`Transaction::caller`](crate::Transaction::caller).
    pub author: String,
    /// None if there is no such item yet.
    pub before: Option<Content>,
    /// None for a delete. For a patch, it is the result.
    pub after: Option<Content>,
}

/// An item on one side of a [`Change`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Content {
    value: Option<Vec<u8>>,
    /// The value's length in bytes.
    pub size: u64,
    /// When it was written. If the core stamps the write, its commit gets a slightly later time.
    pub timestamp: Timestamp,
    /// When it ends, if ever.
    pub expires_at: Option<Timestamp>,
    /// The vector stored with it.
    pub vector: Option<Vec<f32>>,
}

impl Content {
    /// The value. Fails if it is stored in chunks, as one over 1 MiB is.
    pub fn bytes(&self) -> Result<&[u8]> {
        Ok(self.value.as_deref().ok_or("the value is too large for a validator to read")?)
    }

    /// Parses the value.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_slice(self.bytes()?)?)
    }

    fn of(value: Vec<u8>) -> Self {
        Self { size: value.len() as u64, value: Some(value), ..Self::default() }
    }
}

/// For unit tests.
impl Change {
    /// A change with no item on either side.
    pub fn new(ns: impl Into<String>, id: impl Into<String>) -> Self {
        Self { ns: ns.into(), id: id.into(), ..Self::default() }
    }

    /// Sets who is writing.
    #[must_use]
    pub fn with_author(self, author: impl Into<String>) -> Self {
        Self { author: author.into(), ..self }
    }

    /// Sets the value that is stored.
    #[must_use]
    pub fn with_before(self, value: impl Into<Vec<u8>>) -> Self {
        Self { before: Some(Content::of(value.into())), ..self }
    }

    /// Sets the value that is being written.
    #[must_use]
    pub fn with_after(self, value: impl Into<Vec<u8>>) -> Self {
        Self { after: Some(Content::of(value.into())), ..self }
    }
}

/// An object, with the text of each field, so that a value keeps its exact bytes.
type Fields = BTreeMap<String, Box<RawValue>>;

impl<'de> Deserialize<'de> for Change {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        change(&Fields::deserialize(json)?).map_err(D::Error::custom)
    }
}

fn change(fields: &Fields) -> Result<Change> {
    let is_json = field::<String>(fields, "format")? == "json";
    let side =
        |name| field::<Option<Fields>>(fields, name)?.map(|it| content(&it, is_json)).transpose();
    Ok(Change {
        ns: field(fields, "ns")?,
        id: field(fields, "id")?,
        key: bytes(fields, "key")?.unwrap_or_default(),
        author: field(fields, "author")?,
        before: side("before")?,
        after: side("after")?,
    })
}

fn content(fields: &Fields, is_json: bool) -> Result<Content> {
    let value = match is_json {
        true => fields.get("value").map(|json| json.get().into()),
        false => bytes(fields, "value")?,
    };
    Ok(Content {
        value,
        size: field(fields, "size")?,
        timestamp: field(fields, "timestamp")?,
        expires_at: field(fields, "expires_at")?,
        vector: field(fields, "vector")?,
    })
}

fn field<T: DeserializeOwned>(fields: &Fields, name: &str) -> Result<T> {
    let json = fields.get(name).map_or("null", |json| json.get());
    serde_json::from_str(json).map_err(|cause| format!("field {name}: {cause}").into())
}

/// Bytes come as text, or else in the field `NAME_base64`.
fn bytes(fields: &Fields, name: &str) -> Result<Option<Vec<u8>>> {
    match field::<Option<String>>(fields, &format!("{name}_base64"))? {
        Some(text) => from_base64(&text).map(Some),
        None => Ok(field::<Option<String>>(fields, name)?.map(String::into_bytes)),
    }
}

fn from_base64(text: &str) -> Result<Vec<u8>> {
    let (mut bytes, mut waiting, mut bits) = (Vec::with_capacity(text.len()), 0u16, 0);
    for digit in text.trim_end_matches('=').bytes() {
        let six = match digit {
            b'A'..=b'Z' => digit - b'A',
            b'a'..=b'z' => digit - b'a' + 26,
            b'0'..=b'9' => digit - b'0' + 52,
            b'+' => 62,
            b'/' => 63,
            _ => return Err("it is not base64".into()),
        };
        (waiting, bits) = ((waiting << 6) | u16::from(six), bits + 6);
        if bits >= 8 {
            bits -= 8;
            bytes.push((waiting >> bits) as u8);
        }
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_read_from_text_or_base64_and_a_large_value_is_an_error() {
        let json = r#"{"ns":"n","format":"bytes","id":"a","key_base64":"AP/+AQ==","author":"ann",
            "before":{"size":2000000,"timestamp":1},"after":{"size":2,"value":"hi","timestamp":2}}"#;
        let Change { key, before, after, .. } = serde_json::from_str(json).unwrap();
        assert_eq!(key, [0, 255, 254, 1]);
        assert!(before.unwrap().bytes().is_err());
        assert_eq!(after.unwrap().bytes().unwrap(), b"hi");
    }

    #[test]
    fn a_null_value_is_not_a_delete() {
        let json = r#"{"ns":"n","format":"json","id":"a","key":"","author":"ann","before":null,
            "after":{"size":4,"value":null,"timestamp":2}}"#;
        let Change { before, after, .. } = serde_json::from_str(json).unwrap();
        assert_eq!(before, None);
        assert_eq!(after.unwrap().bytes().unwrap(), b"null");
    }
}
