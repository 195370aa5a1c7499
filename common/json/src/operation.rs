//! Reading the operations of a batch.

use bytes::Bytes;
use foreshore_model::{
    Condition, Delete, DeleteRange, Error, Expiry, Format, Op, Patch, Put, Result, Timestamp,
};
use serde_json::value::RawValue;

use crate::fields::{ItemFields, Object};

const ANY_FIELDS: &[&str] = &["op", "ns", "id", "timestamp"];
const ITEM_FIELDS: &[&str] = &["key", "key_base64", "if_version"];
const PUT_FIELDS: &[&str] =
    &["value", "value_text", "value_base64", "vector", "ttl", "expires_at", "if_absent"];
const PATCH_FIELDS: &[&str] = &["merge", "add", "if_exists", "queue"];
const RANGE_FIELDS: &[&str] = &["from", "to", "all"];

type ReadTime<'a> = &'a dyn Fn(&str) -> Result<Timestamp>;

#[derive(Clone, Copy)]
enum Kind {
    Put,
    Patch,
    Delete,
    DeleteRange,
}

/// One operation of a batch, whose value is read once the namespace's format is known.
pub struct Operation<'a> {
    kind: Kind,
    ns: String,
    fields: ItemFields<'a>,
}

impl<'a> Operation<'a> {
    /// Refuses a field that the operation has no use for: it may be a misspelt condition.
    pub fn parse(json: &'a str) -> Result<Self> {
        let known = [ANY_FIELDS, ITEM_FIELDS, PUT_FIELDS, PATCH_FIELDS, RANGE_FIELDS].concat();
        let fields = ItemFields::parse(json, &known)?;
        let (from, to) = (fields.get::<String>("from")?, fields.get::<String>("to")?);
        let (all, bounded) = (fields.get("all")? == Some(true), from.is_some() || to.is_some());
        let (kind, what, own) = match fields.get::<String>("op")?.as_deref() {
            None | Some("put") => (Kind::Put, "a put", [ITEM_FIELDS, PUT_FIELDS]),
            Some("patch") => (Kind::Patch, "a patch", [ITEM_FIELDS, PATCH_FIELDS]),
            Some("delete") if all => {
                (Kind::DeleteRange, "a delete of a record", [&["all"][..], &[]])
            }
            Some("delete") if bounded => {
                (Kind::DeleteRange, "a delete of a range", [RANGE_FIELDS, &[]])
            }
            Some("delete") => (Kind::Delete, "a delete", [ITEM_FIELDS, &["all"]]),
            Some(_) => return Err(Error::invalid(r#""op" must be "put", "patch" or "delete""#)),
        };
        let allowed = [ANY_FIELDS, own[0], own[1]].concat();
        if let Some(name) = fields.names().find(|name| !allowed.contains(name)) {
            let allowed = allowed.join(", ");
            return Err(Error::invalid(format!("{what} has no {name:?}; it takes {allowed}")));
        }
        let ns =
            fields.get("ns")?.ok_or_else(|| Error::invalid(r#"an operation needs an "ns""#))?;
        Ok(Self { kind, ns, fields })
    }

    pub fn ns(&self) -> &str {
        &self.ns
    }

    pub fn into_op(self, format: Format, read_time: ReadTime) -> Result<Op> {
        let (ns, id, timestamp) =
            (self.ns.clone(), self.fields.id()?, self.time("timestamp", read_time)?);
        let (key, condition) = (self.fields.key()?, self.condition()?);
        Ok(match self.kind {
            Kind::Put => {
                let value = self.fields.value(format)?;
                let value = value.ok_or_else(|| Error::invalid(r#"a put needs a "value""#))?;
                if format == Format::Json {
                    foreshore_model::json::validate(&value)
                        .map_err(|error| error.context("the value"))?;
                }
                let (vector, expiry) = (self.fields.vector()?, self.expiry(read_time)?);
                Put { key, vector, timestamp, expiry, condition, ..Put::new(ns, id, value) }.into()
            }
            Kind::Patch if timestamp.is_some() => {
                return Err(Error::invalid(r#"a patch has no "timestamp""#));
            }
            Kind::Patch => self.patch(Patch { key, condition, ..Patch::new(ns, id) })?.into(),
            Kind::Delete => Delete { ns, id, key, timestamp, condition }.into(),
            Kind::DeleteRange => {
                let bound = |name| self.fields.get::<String>(name).map(|key| key.map(Bytes::from));
                let (from, to) = (bound("from")?.unwrap_or_default(), bound("to")?);
                DeleteRange { ns, id, from, to, timestamp }.into()
            }
        })
    }

    fn patch(&self, mut patch: Patch) -> Result<Patch> {
        let merge = self.fields.get::<&RawValue>("merge")?;
        patch.merge = merge.map(|json| Bytes::copy_from_slice(json.get().as_bytes()));
        patch.if_exists = self.fields.get("if_exists")? == Some(true);
        patch.queue = self.fields.get("queue")? == Some(true);
        for (field, by) in self.fields.get::<Object>("add")?.map(|it| it.0).unwrap_or_default() {
            // An amount may be in quotes, for writers whose own numbers would round it.
            patch = patch.add(field, by.get().trim_matches('"'));
        }
        Ok(patch)
    }

    fn time(&self, field: &str, read_time: ReadTime) -> Result<Option<Timestamp>> {
        let json = self.fields.get::<&RawValue>(field)?;
        json.map(|json| read_time(json.get().trim_matches('"'))).transpose()
    }

    fn expiry(&self, read_time: ReadTime) -> Result<Option<Expiry>> {
        match (self.fields.get::<String>("ttl")?, self.time("expires_at", read_time)?) {
            (Some(_), Some(_)) => Err(Error::invalid(r#"give "ttl" or "expires_at", not both"#)),
            (Some(ttl), None) => ttl.parse().map(Some),
            (None, time) => Ok(time.map(Expiry::At)),
        }
    }

    fn condition(&self) -> Result<Option<Condition>> {
        match (
            self.fields.get::<String>("if_version")?,
            self.fields.get("if_absent")? == Some(true),
        ) {
            (Some(_), true) => Err(Error::invalid(r#"give "if_version" or "if_absent", not both"#)),
            (Some(version), false) => Ok(Some(Condition::Version(version.parse()?))),
            (None, absent) => Ok(absent.then_some(Condition::Absent)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use foreshore_model::units::parse_time;

    use super::*;

    fn op(fields: &str) -> Result<Op> {
        let line = format!(r#"{{"ns":"n","id":"i",{fields}}}"#);
        Operation::parse(&line)?.into_op(Format::Json, &|text| parse_time(text, None))
    }

    #[test]
    fn a_line_is_a_put_unless_it_says_otherwise() {
        let put =
            Put::new("n", "i", "{\"a\": 1.0}").key("k").ttl(Duration::from_secs(5)).if_absent();
        assert_eq!(
            op(r#""key":"k","value":{"a": 1.0},"ttl":"5s","if_absent":true"#),
            Ok(put.into())
        );
    }

    #[test]
    fn a_delete_takes_an_item_a_range_or_a_record() {
        let record = || DeleteRange::record("n", "i");
        assert_eq!(op(r#""op":"delete","all":false"#), Ok(Delete::new("n", "i").into()));
        assert_eq!(
            op(r#""op":"delete","from":"a","to":"b""#),
            Ok(record().from("a").to("b").into())
        );
        let stamped = record().timestamp(Timestamp::from_micros(1_000_000));
        let fields = r#""op":"delete","all":true,"timestamp":"1970-01-01T00:00:01Z""#;
        assert_eq!(op(fields), Ok(stamped.into()));
    }

    #[test]
    fn no_field_is_ignored() {
        for (fields, words) in [
            (r#""value":1,"if_absnet":true"#, "if_absnet"),
            (r#""value":1,"version":"v""#, r#"a put has no "version""#),
            (r#""all":true"#, r#"a put has no "all""#),
            (r#""op":"delete","value":1"#, r#"a delete has no "value""#),
            (r#""op":"delete","all":true,"to":"b""#, r#"has no "to""#),
            (r#""op":"delete","from":"a","if_version":"v""#, r#"has no "if_version""#),
            (r#""op":"patch","value":1"#, r#"a patch has no "value""#),
            (r#""op":"get""#, "must be"),
            (r#""key":"k""#, r#"needs a "value""#),
            (r#""value":1,"timestamp":1700000000"#, "--timestamp-unit s"),
            (r#""value":1,"expires_at":1900000000"#, "--timestamp-unit s"),
        ] {
            let error = op(fields).unwrap_err();
            assert!(error.message().contains(words), "{fields}: {error}");
        }
    }
}
