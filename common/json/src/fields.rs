//! Reading back the JSON form of an item, for `import` and `batch`.

use std::borrow::Cow;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use foreshore_model::item_json::compact;
use foreshore_model::{Error, Format, Result, Timestamp, Vector};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// Every field that `write_item` can write.
const ITEM_FIELDS: [&str; 11] = [
    "id",
    "key",
    "key_base64",
    "value",
    "value_text",
    "value_base64",
    "timestamp",
    "version",
    "expires_at",
    "vector",
    "pending",
];

/// What is wrong with some JSON, without serde's position, which is relative to a fragment.
pub fn fault(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(fault, _)| fault).to_owned()
}

/// A JSON string, borrowed unless it has escapes.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// The fields of a JSON object in order, each value as it was written.
pub struct Object<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Object<'a> {
    pub fn parse(json: &'a str) -> Result<Self> {
        if !json.trim_start().starts_with('{') {
            return Err(Error::invalid("expected a JSON object, like {\"id\":\"a\"}"));
        }
        serde_json::from_str(json)
            .map_err(|error| Error::invalid(format!("not valid JSON: {}", fault(&error))))
    }

    /// Of fields with the same name, the last.
    pub fn get(&self, name: &str) -> Option<&'a RawValue> {
        self.0.iter().rfind(|(field, _)| field == name).map(|(_, value)| *value)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().map(|(name, _)| &**name)
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields;

        impl<'de> Visitor<'de> for Fields {
            type Value = Object<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
                let mut fields = Vec::new();
                while let Some((Text(name), value)) = map.next_entry()? {
                    fields.push((name, value));
                }
                Ok(Object(fields))
            }
        }

        deserializer.deserialize_map(Fields)
    }
}

/// Reads the parts of an item back from an object like those of `write_item`.
pub struct ItemFields<'a>(Object<'a>);

impl<'a> ItemFields<'a> {
    /// Refuses a field that is neither an item's nor in `extra`, lest it be dropped unnoticed.
    pub fn parse(json: &'a str, extra: &[&str]) -> Result<Self> {
        let object = Object::parse(json)?;
        let is_known = |name: &&str| ITEM_FIELDS.contains(name) || extra.contains(name);
        if let Some(name) = object.names().find(|name| !is_known(name)) {
            let name: String = name.chars().take(64).collect();
            return Err(Error::invalid(format!("{name:?} is not a field of an item")));
        }
        Ok(Self(object))
    }

    /// Any field, with `null` read as absent.
    pub fn get<T: Deserialize<'a>>(&self, name: &str) -> Result<Option<T>> {
        self.0.get(name).map_or(Ok(None), |json| {
            serde_json::from_str(json.get())
                .map_err(|error| Error::invalid(format!("field {name:?}: {}", fault(&error))))
        })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.names()
    }

    pub fn id(&self) -> Result<String> {
        self.get("id")?.ok_or_else(|| Error::invalid("an item needs an \"id\""))
    }

    /// A missing key is the empty key.
    pub fn key(&self) -> Result<Bytes> {
        match self.base64("key")? {
            Some(key) => Ok(key),
            None => Ok(self.get::<String>("key")?.unwrap_or_default().into()),
        }
    }

    /// The bytes to store in a namespace of this format. `"value":null` is a value.
    pub fn value(&self, format: Format) -> Result<Option<Bytes>> {
        if let Some(value) = self.base64("value")? {
            return Ok(Some(value));
        }
        let Some(json) = self.0.get("value").map(RawValue::get) else { return Ok(None) };
        // `value_text` only restores whitespace: if someone has edited `value`, that counts.
        let exact = self.get::<String>("value_text")?;
        let exact = exact.filter(|text| compact(text.as_bytes()).eq(compact(json.as_bytes())));
        Ok(match exact {
            Some(text) => Some(text.into()),
            None if format == Format::Bytes && json.starts_with('"') => {
                self.get::<String>("value")?.map(Bytes::from)
            }
            None => Some(Bytes::copy_from_slice(json.as_bytes())),
        })
    }

    pub fn timestamp(&self) -> Result<Option<Timestamp>> {
        self.time("timestamp")
    }

    pub fn expires_at(&self) -> Result<Option<Timestamp>> {
        self.time("expires_at")
    }

    pub fn vector(&self) -> Result<Option<Vector>> {
        Ok(self.get::<Vec<f32>>("vector")?.map(|components| components.as_slice().into()))
    }

    /// Integer microseconds, taken at their word, or RFC 3339.
    fn time(&self, name: &str) -> Result<Option<Timestamp>> {
        let Ok(Some(text)) = self.get::<String>(name) else { return self.get(name) };
        let time: jiff::Timestamp = text.parse().map_err(|_| {
            Error::invalid(format!("field {name:?} must be integer microseconds or RFC 3339"))
        })?;
        Ok(Some(Timestamp::from_micros(time.as_microsecond())))
    }

    fn base64(&self, plain: &str) -> Result<Option<Bytes>> {
        let name = format!("{plain}_base64");
        let Some(Text(text)) = self.get(&name)? else { return Ok(None) };
        if self.0.get(plain).is_some() {
            return Err(Error::invalid(format!("give {plain:?} or {name:?}, not both")));
        }
        match BASE64_STANDARD.decode(&*text) {
            Ok(bytes) => Ok(Some(bytes.into())),
            Err(error) => Err(Error::invalid(format!("field {name:?} is not base64: {error}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::Item;
    use foreshore_model::item_json::{has_line_break, write_item};
    use proptest::prelude::*;

    use super::*;

    fn line(item: &Item, format: Format) -> String {
        let mut out = Vec::new();
        write_item(&mut out, item, format);
        assert!(!has_line_break(&out));
        String::from_utf8(out).unwrap()
    }

    fn read_back(line: &str, format: Format) -> Item {
        let fields = ItemFields::parse(line, &[]).unwrap();
        Item {
            id: fields.id().unwrap(),
            key: fields.key().unwrap(),
            value: fields.value(format).unwrap().unwrap(),
            timestamp: fields.timestamp().unwrap().unwrap(),
            expires_at: fields.expires_at().unwrap(),
            vector: fields.vector().unwrap(),
            ..Item::default()
        }
    }

    #[test]
    fn json_values_come_back_byte_for_byte() {
        let values = ["null", "\"a\"", "1.10", " 1 ", "{\"a\": 1}", "{\r\n\t\"a b\": \"\\\\\" }\n"];
        for value in values {
            let item = Item { id: "a".into(), value: value.into(), ..Item::default() };
            let line = line(&item, Format::Json);
            assert_eq!(read_back(&line, Format::Json), item);
            let parse = |json| serde_json::from_str::<serde_json::Value>(json).unwrap();
            assert_eq!(parse(&line)["value"], parse(value));
        }
    }

    #[test]
    fn an_edited_value_wins_over_its_old_text() {
        let line = r#"{"id":"a","value":[2],"value_text":"[\n1]","timestamp":1}"#;
        assert_eq!(read_back(line, Format::Json).value, "[2]");
    }

    #[test]
    fn a_field_that_would_be_dropped_is_refused() {
        let line = r#"{"id":"a","value":1,"ns":"x"}"#;
        assert!(
            ItemFields::parse(line, &[]).is_err_and(|error| error.message().contains("\"ns\""))
        );
        assert_eq!(ItemFields::parse(line, &["ns"]).unwrap().get("ns"), Ok(Some("x")));
    }

    fn text_or_binary() -> impl Strategy<Value = Bytes> {
        prop_oneof![any::<Vec<u8>>().prop_map(Bytes::from), "(?s).{0,9}".prop_map(Bytes::from)]
    }

    proptest! {
        #![proptest_config(foreshore_state::conformance::seeded(256))]

        #[test]
        fn any_item_of_bytes_comes_back(
            id in "(?s).{1,9}",
            key in text_or_binary(),
            value in text_or_binary(),
            (timestamp, expires_at) in any::<(i64, Option<i64>)>(),
            vector in prop::option::of(prop::collection::vec(any::<f32>(), 1..9)),
        ) {
            let item = Item {
                id,
                key,
                value,
                timestamp: Timestamp::from_micros(timestamp),
                expires_at: expires_at.map(Timestamp::from_micros),
                vector: vector.map(|components| components.as_slice().into()),
                ..Item::default()
            };
            prop_assert_eq!(read_back(&line(&item, Format::Bytes), Format::Bytes), item);
        }
    }
}
