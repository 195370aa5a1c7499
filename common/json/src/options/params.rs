//! Reading options from named values: a query string, a JSON body, or a program's arguments.
//!
//! Nothing that is given is ignored, since a misspelt name may have been meant as a condition.

use std::borrow::Cow;
use std::convert::Infallible;
use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use bytes::Bytes;
#[cfg(feature = "flags")]
use clap::builder::{PossibleValuesParser, TypedValueParser};
use foreshore_model::units::{parse_duration, parse_plain_time, parse_size};
use foreshore_model::{
    EdgeState, Error, Expiry, FieldPath, FilterParams, Format, GroupBy, MemberOrder, Metric, Mode,
    Order, PageToken, Position, Result, Role, Schema, Scope, Select, TextIndex, Timestamp, Version,
};
use serde::de::{DeserializeOwned, IntoDeserializer};

use crate::fields::{Object, fault};

/// A group of options, declared with [`parameters!`](crate::parameters), or a tuple of groups.
pub trait Options: Sized {
    fn read(params: &mut Params) -> Result<Self>;
    fn describe() -> Vec<Description>;
}

/// One option, as OpenAPI and the packages need to know it.
pub struct Description {
    pub name: &'static str,
    pub help: String,
    pub kind: Kind,
}

/// What an option's value is.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Switch,
    Integer,
    Size,
    Text,
    Texts,
    /// Text that lists fields, with commas between them. Python also takes a list.
    Fields,
    OneOf(&'static [&'static str]),
    Key,
    Keys,
    Time,
    Duration,
    /// A JSON object.
    Object,
    /// A JSON array of pairs of texts. Python also takes a mapping.
    Pairs,
}

/// Where named values came from.
#[derive(Clone, Copy)]
pub enum Source {
    QueryString,
    /// Each value is JSON text.
    JsonBody,
    /// With the options that Python names differently, as (declared name, Python's name).
    Python(&'static [(&'static str, &'static str)]),
    /// The same for JavaScript, where every name is in camel case.
    JavaScript(&'static [(&'static str, &'static str)]),
}

impl Source {
    /// What users of this source call an option.
    pub fn name(self, declared: &'static str) -> Cow<'static, str> {
        let declared = declared.trim_start_matches("r#");
        let (Self::Python(renamed) | Self::JavaScript(renamed)) = self else {
            return declared.into();
        };
        let name = renamed.iter().find(|(from, _)| *from == declared).map_or(declared, |it| it.1);
        match self {
            Self::JavaScript(_) if name.contains('_') => camel_case(name).into(),
            _ => name.into(),
        }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::QueryString => "parameter",
            Self::JsonBody => "field",
            Self::Python(_) => "argument",
            Self::JavaScript(_) => "option",
        }
    }
}

fn camel_case(name: &str) -> String {
    let mut words = name.split('_');
    let mut joined = String::from(words.next().unwrap_or_default());
    for mut letters in words.map(str::chars) {
        joined.extend(letters.next().map(|first| first.to_ascii_uppercase()));
        joined.push_str(letters.as_str());
    }
    joined
}

/// The named values that no option has read yet.
pub struct Params {
    source: Source,
    /// Values stay bytes, since a key need not be text.
    given: Vec<(String, Bytes)>,
    known: Vec<Cow<'static, str>>,
}

impl Params {
    pub fn new(source: Source, given: Vec<(String, Bytes)>) -> Self {
        Self { source, given, known: Vec::new() }
    }

    /// A field that is `null` counts as absent.
    pub fn from_json(Object(fields): Object) -> Self {
        let given = fields.into_iter().filter(|(_, value)| value.get() != "null");
        let given = given.map(|(name, value)| (name.into(), value.get().to_owned().into()));
        Self::new(Source::JsonBody, given.collect())
    }

    /// For changing settings. A field that is `null` says `none`, which removes its setting.
    pub fn from_json_patch(Object(fields): Object) -> Self {
        let text = |json: &str| if json == "null" { "\"none\"" } else { json }.to_owned();
        let given = fields.into_iter().map(|(name, value)| (name.into(), text(value.get()).into()));
        Self::new(Source::JsonBody, given.collect())
    }

    /// Reads the options, and refuses any value that is left over.
    pub fn finish<O: Options>(mut self) -> Result<O> {
        let options = O::read(&mut self)?;
        let Some((name, _)) = self.given.first() else { return Ok(options) };
        let (noun, known) = (self.source.noun(), self.known.join(", "));
        Err(Error::invalid(format!("unknown {noun} \"{name:.64}\"; this takes {known}")))
    }

    /// Reads a field of a JSON body that is not an option.
    pub fn required<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<T> {
        let value = self.optional(name)?;
        value.ok_or_else(|| Error::invalid(format!("the body: missing field `{name}`")))
    }

    /// As [`Self::required`], for a field that may be absent.
    pub fn optional<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.one(name, |json| from_json(&json))
    }

    /// Reads one value with `parse`, and names the option in any error.
    fn one<T>(
        &mut self,
        name: &'static str,
        parse: impl FnOnce(Bytes) -> Result<T, String>,
    ) -> Result<Option<T>> {
        let mut values = self.all(name)?.into_iter();
        let (noun, name) = (self.source.noun(), self.source.name(name));
        let refuse = |why| Error::invalid(format!("{noun} {name}: {why:.400}"));
        match (values.next(), values.next()) {
            (value, None) => value.map(parse).transpose().map_err(refuse),
            _ => Err(Error::invalid(format!("{noun} {name} is given twice"))),
        }
    }

    fn all(&mut self, name: &'static str) -> Result<Vec<Bytes>> {
        let name = self.source.name(name);
        let values = self.given.extract_if(.., |(given, _)| *given == name);
        let values = values.map(|(_, it)| it).collect();
        self.known.push(name);
        Ok(values)
    }

    fn texts<T: FromStr<Err: Display>>(&mut self, name: &'static str) -> Result<Vec<T>> {
        let (values, noun, name) = (self.all(name)?, self.source.noun(), self.source.name(name));
        let parse = |value: &Bytes| {
            let text = str::from_utf8(value).map_err(|_| "it is not UTF-8")?;
            text.parse().map_err(|why: T::Err| why.to_string())
        };
        let refuse = |why| Error::invalid(format!("{noun} {name}: {why:.400}"));
        values.iter().map(parse).collect::<Result<_, String>>().map_err(refuse)
    }

    /// As [`Self::texts`], except that a JSON body gives them as one array.
    fn list<T: FromStr<Err: Display>>(&mut self, name: &'static str) -> Result<Vec<T>> {
        if !matches!(self.source, Source::JsonBody) {
            return self.texts(name);
        }
        let parse = |text: &String| text.parse().map_err(|why: T::Err| why.to_string());
        let list = self.one(name, |json| {
            from_json::<Vec<String>>(&json)?.iter().map(parse).collect::<Result<Vec<T>, String>>()
        });
        list.map(Option::unwrap_or_default)
    }

    fn text<T, E: Display>(
        &mut self,
        name: &'static str,
        kind: Kind,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let is_json = matches!(self.source, Source::JsonBody);
        self.one(name, |value| {
            let text = match kind {
                _ if !is_json => String::from_utf8(value.into()).map_err(|_| "it is not UTF-8")?,
                Kind::Switch => from_json::<bool>(&value)?.to_string(),
                Kind::Integer | Kind::Size => from_json::<u64>(&value)?.to_string(),
                _ => from_json(&value)?,
            };
            parse(&text).map_err(|why| why.to_string())
        })
    }

    /// The error for two options that exclude each other.
    pub fn conflict(&self, one: &'static str, other: &'static str) -> Error {
        let (one, other) = (self.source.name(one), self.source.name(other));
        Error::invalid(format!("give only one of {one} and {other}"))
    }
}

fn from_json<T: DeserializeOwned>(value: &[u8]) -> Result<T, String> {
    serde_json::from_slice(value).map_err(|cause| fault(&cause))
}

/// A type that an option can have.
pub trait Field: Default {
    const KIND: Kind;
    fn read(params: &mut Params, name: &'static str) -> Result<Self>;
    fn is_given(&self) -> bool;
}

impl Field for bool {
    const KIND: Kind = Kind::Switch;

    fn read(params: &mut Params, name: &'static str) -> Result<Self> {
        Ok(params.text(name, Self::KIND, parse_switch)?.unwrap_or(false))
    }

    fn is_given(&self) -> bool {
        *self
    }
}

macro_rules! fields {
    ($($type:ty: $kind:expr, $method:ident($($argument:expr),*);)*) => {$(
        impl Field for $type {
            const KIND: Kind = $kind;

            fn read(params: &mut Params, name: &'static str) -> Result<Self> {
                params.$method(name, $($argument),*)
            }

            fn is_given(&self) -> bool {
                self.iter().next().is_some()
            }
        }
    )*};
}

fields! {
    Vec<Bytes>: Kind::Keys, all();
    Vec<FilterParams>: Kind::Object, texts();
    Vec<Scope>: Kind::Texts, list();
    Vec<String>: Kind::Texts, list();
    Option<Bytes>: Kind::Key, one(Ok);
    Option<JsonText>: Kind::Object, one(JsonText::parse);
    Option<bool>: Kind::Switch, text(Self::KIND, parse_switch);
    Option<Size>: Kind::Size, text(Self::KIND, str::parse);
    Option<Lifetime>: Kind::Duration, text(Self::KIND, str::parse);
    Option<TokenLifetime>: Kind::Duration, text(Self::KIND, str::parse);
    Option<Metric>: Kind::Text, text(Self::KIND, str::parse);
    Option<Mode>: Kind::OneOf(MODES), text(Self::KIND, by_name);
    Option<Format>: Kind::OneOf(FORMATS), text(Self::KIND, by_name);
    Option<Role>: Kind::OneOf(ROLES), text(Self::KIND, by_name);
    Option<EdgeState>: Kind::OneOf(EDGE_STATES), text(Self::KIND, by_name);
    Option<MemberOrder>: Kind::OneOf(MEMBER_ORDERS), text(Self::KIND, by_name);
    Option<u32>: Kind::Integer, text(Self::KIND, str::parse);
    Option<u64>: Kind::Integer, text(Self::KIND, str::parse);
    Option<String>: Kind::Text, text(Self::KIND, str::parse);
    Option<FieldPath>: Kind::Text, text(Self::KIND, str::parse);
    Option<Order>: Kind::Fields, text(Self::KIND, str::parse);
    Option<Select>: Kind::Fields, text(Self::KIND, str::parse);
    Option<TextFields>: Kind::Fields, text(Self::KIND, str::parse);
    Option<PageToken>: Kind::Text, text(Self::KIND, str::parse);
    Option<Position>: Kind::Text, text(Self::KIND, str::parse);
    Option<Version>: Kind::Text, text(Self::KIND, str::parse);
    Option<Expiry>: Kind::Duration, text(Self::KIND, str::parse);
    Option<Duration>: Kind::Duration, text(Self::KIND, parse_duration);
    Option<Time>: Kind::Time, text(Self::KIND, parse_time);
    Option<Level>: Kind::OneOf(&["local", "latest"]), text(Self::KIND, parse_level);
    Option<GroupBy>: Kind::Fields, text(Self::KIND, str::parse);
}

#[derive(Clone, Copy)]
#[cfg_attr(feature = "flags", derive(clap::ValueEnum))]
pub enum Level {
    Local,
    Latest,
}

/// A point in time. On the command line it stays text until `--timestamp-unit` has been read.
#[derive(Clone)]
pub enum Time {
    Parsed(Timestamp),
    Text(String),
}

impl FromStr for Time {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self::Text(text.into()))
    }
}

/// The text of a JSON Schema, or `none`. A JSON body may also have the schema itself.
#[derive(Clone)]
pub struct SchemaText(pub String);

impl SchemaText {
    pub fn schema(self) -> Option<Schema> {
        (self.0 != "none").then(|| self.0.into())
    }
}

impl FromStr for SchemaText {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.into()))
    }
}

impl Field for Option<SchemaText> {
    const KIND: Kind = Kind::Text;

    fn read(params: &mut Params, name: &'static str) -> Result<Self> {
        let is_json = matches!(params.source, Source::JsonBody);
        params.one(name, |value| match is_json && value.starts_with(b"\"") {
            true => from_json(&value).map(SchemaText),
            false => String::from_utf8(value.into()).map(SchemaText).map_err(|it| it.to_string()),
        })
    }

    fn is_given(&self) -> bool {
        self.is_some()
    }
}

/// A duration, or `none` for no limit.
#[derive(Clone, Copy)]
pub struct Lifetime(pub Option<Duration>);

impl FromStr for Lifetime {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        (text != "none").then(|| parse_duration(text)).transpose().map(Self)
    }
}

/// The text of a JSON object, which is checked by whatever takes it.
pub struct JsonText(pub String);

impl JsonText {
    fn parse(json: Bytes) -> Result<Self, String> {
        let text = String::from_utf8(json.into()).ok().filter(|text| text.starts_with('{'));
        text.map(Self).ok_or_else(|| "expected a JSON object".into())
    }
}

/// A duration, or `never`.
#[derive(Clone, Copy)]
pub struct TokenLifetime(pub Option<Duration>);

impl FromStr for TokenLifetime {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        (text != "never").then(|| parse_duration(text)).transpose().map(Self)
    }
}

/// The fields of a text index, with commas between them.
#[derive(Clone)]
pub struct TextFields(pub Vec<FieldPath>);

impl FromStr for TextFields {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        TextIndex::parse_fields(text).map(Self)
    }
}

/// A number of bytes. As text it may have a unit.
#[derive(Clone, Copy)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_size(text).map(Self)
    }
}

pub const MODES: &[&str] = &["serial", "timestamp"];
pub const FORMATS: &[&str] = &["json", "bytes"];
pub const ROLES: &[&str] = &["client", "edge", "core", "admin"];
pub const EDGE_STATES: &[&str] = &["level", "behind", "silent", "unknown"];
pub const MEMBER_ORDERS: &[&str] = &["name", "lag"];

/// The variant of an enum that has this name in JSON.
pub fn by_name<T: DeserializeOwned>(name: &str) -> Result<T> {
    T::deserialize(name.into_deserializer())
        .map_err(|cause: serde::de::value::Error| Error::invalid(cause.to_string()))
}

/// For a flag that takes these variants of an enum.
#[cfg(feature = "flags")]
pub fn one_of<T>(names: &'static [&'static str]) -> impl TypedValueParser<Value = T>
where
    T: DeserializeOwned + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(names.iter().copied()).try_map(|name| by_name::<T>(&name))
}

/// Its name alone turns it on.
fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match &*text.to_ascii_lowercase() {
        "" | "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => Err("expected true or false"),
    }
}

fn parse_level(text: &str) -> Result<Level, &'static str> {
    match text {
        "local" => Ok(Level::Local),
        "latest" => Ok(Level::Latest),
        _ => Err("expected local or latest"),
    }
}

fn parse_time(text: &str) -> Result<Time> {
    // In a query string, the unescaped plus of a zone's offset has become a space.
    let time = parse_plain_time(text).or_else(|error| match text.rsplit_once(' ') {
        Some((time, offset)) if time.contains(':') => parse_plain_time(&format!("{time}+{offset}")),
        _ => Err(error),
    });
    time.map(Time::Parsed)
}

macro_rules! tuples {
    ($(($($group:ident)*))*) => {$(
        impl<$($group: Options),*> Options for ($($group,)*) {
            fn read(_params: &mut Params) -> Result<Self> {
                Ok(($($group::read(_params)?,)*))
            }

            fn describe() -> Vec<Description> {
                std::iter::empty()$(.chain($group::describe()))*.collect()
            }
        }
    )*};
}

tuples! { () (A B) (A B C) (A B C D) (A B C D E) }

/// Declares a struct that implements [`Options`]. A field's doc comment is the option's help.
/// `[not a, b]` after a field's type names the options that it excludes.
#[macro_export]
macro_rules! parameters {
    ($(
        $(#[$outer:meta])*
        $visibility:vis struct $name:ident {$(
            $(#[doc = $help:tt])+
            $(#[arg $arg:tt])*
            $field:ident: $type:ty $([not $($other:ident),+])?,
        )*}
    )*) => {$(
        $(#[$outer])*
        $visibility struct $name {$(
            $(#[doc = $help])+
            $(#[cfg_attr(feature = "flags", arg $arg)])*
            pub $field: $type,
        )*}

        impl $crate::options::Options for $name {
            fn read(params: &mut $crate::options::Params) -> ::foreshore_model::Result<Self> {
                use $crate::options::Field;
                let options = Self { $($field: Field::read(params, stringify!($field))?,)* };
                $($($(if options.$field.is_given() && options.$other.is_given() {
                    return Err(params.conflict(stringify!($other), stringify!($field)));
                })+)?)*
                Ok(options)
            }

            fn describe() -> Vec<$crate::options::Description> {
                vec![$($crate::options::Description {
                    name: stringify!($field).trim_start_matches("r#"),
                    help: [$($help),+].concat().trim().into(),
                    kind: <$type as $crate::options::Field>::KIND,
                }),*]
            }
        }
    )*};
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::{DelayOptions, Freshness, SearchOptions, WriteOptions};

    fn read<O: Options>(source: Source, given: &[(&str, &'static str)]) -> Result<O> {
        let given = given.iter().map(|&(name, value)| (name.into(), value.into()));
        Params::new(source, given.collect()).finish()
    }

    fn refusal<O: Options>(given: &[(&str, &'static str)]) -> String {
        read::<O>(Source::QueryString, given).err().unwrap().message().into()
    }

    #[test]
    fn a_zone_means_the_same_whether_or_not_its_plus_was_escaped() {
        for time in ["1970-01-01T01:00:01 01:00", "1970-01-01 01:00:01+01:00"] {
            let options: DelayOptions = read(Source::QueryString, &[("at", time)]).unwrap();
            let at = options.delay(None).unwrap().unwrap().at;
            assert_eq!(at, Some(Timestamp::from_micros(1_000_000)));
        }
    }

    #[test]
    fn nothing_is_ignored() {
        assert!(refusal::<WriteOptions>(&[("wait", ""), ("wait", "0")]).contains("twice"));
        let both = refusal::<Freshness>(&[("read", "local"), ("max_stale", "1s")]);
        assert!(both.contains("only one of"));
        let misspelt = refusal::<WriteOptions>(&[("if_absnet", "")]);
        assert!(misspelt.contains("\"if_absnet\"; this takes request_id, wait"));
    }

    #[test]
    fn errors_use_pythons_names() {
        let given = [("after", "1s"), ("at", "2030-01-01T00:00:00Z")];
        let error = read::<DelayOptions>(Source::Python(&[("delay", "after")]), &given).err();
        assert_eq!(error.unwrap().message(), "give only one of after and at");
    }

    #[test]
    fn javascripts_names_are_in_camel_case() {
        let given = [("level", "local"), ("maxStale", "1s")];
        let error = read::<Freshness>(Source::JavaScript(&[("read", "level")]), &given).err();
        assert_eq!(error.unwrap().message(), "give only one of level and maxStale");
    }

    #[test]
    fn a_json_field_must_have_the_options_type() {
        let read = |json| Params::from_json(Object::parse(json).unwrap()).finish::<SearchOptions>();
        let options = read(r#"{"k":3,"index":"a\u0062","exact":true,"where":null}"#).unwrap();
        assert_eq!((options.k, options.index, options.exact), (Some(3), Some("ab".into()), true));
        for wrong in [r#"{"k":"3"}"#, r#"{"index":1}"#, r#"{"exact":1}"#, r#"{"exactly":true}"#] {
            assert!(read(wrong).is_err(), "{wrong}");
        }
    }
}
