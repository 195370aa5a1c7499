//! Parses JSON into a tree of bounded size.
//!
//! A tree can take a hundred times the memory of its text, so each part is counted as it is made. An
//! object that repeats a name is refused, since the schema would see only one of the two values.

use std::cell::Cell;
use std::fmt;

use foreshore_model::{Error, Result, limits};
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// A value's place in a list or an object, which may be half empty.
const VALUE_BYTES: usize = 2 * size_of::<Value>();
const NAME_BYTES: usize = 2 * size_of::<String>();
/// The first node of an object's B-tree.
const OBJECT_BYTES: usize = 640;

pub(crate) fn parse(json: &[u8]) -> Result<Value> {
    let (used, mut text) = (Cell::new(0), serde_json::Deserializer::from_slice(json));
    let value = Builder { used: &used }.deserialize(&mut text);
    value.and_then(|value| text.end().map(|()| value)).map_err(|it| Error::invalid(it.to_string()))
}

#[derive(Clone, Copy)]
struct Builder<'a> {
    used: &'a Cell<usize>,
}

impl Builder<'_> {
    fn reserve<E: de::Error>(self, bytes: usize) -> Result<(), E> {
        self.used.set(self.used.get() + bytes);
        limits::SCHEMA_MEMORY.check(self.used.get()).map_err(E::custom)
    }
}

impl<'de> DeserializeSeed<'de> for Builder<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, text: D) -> Result<Value, D::Error> {
        self.reserve::<D::Error>(VALUE_BYTES)?;
        text.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Builder<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<Value, E> {
        self.reserve(value.len()).map(|()| value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(element) = elements.next_element_seed(self)? {
            list.push(element);
        }
        self.reserve::<A::Error>(VALUE_BYTES)?;
        Ok(Value::Array(list))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(name) = fields.next_key::<String>()? {
            if object.contains_key(&name) {
                return Err(de::Error::custom(format_args!("field \"{name:.64}\" is given twice")));
            }
            let node = if object.is_empty() { OBJECT_BYTES } else { 0 };
            self.reserve::<A::Error>(node + NAME_BYTES + name.len())?;
            object.insert(name, fields.next_value_seed(self)?);
        }
        Ok(Value::Object(object))
    }
}
