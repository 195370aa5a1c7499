//! What to group by, and how it is written.
//!
//! ```text
//! terms   = term { "," term }
//! term    = source | span "(" source [ "," unit ] ")"
//! source  = path | "@id" | "@key" | "@timestamp" | "@time"
//! ```

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::bucket::Bucket;
use crate::units::TimeUnit;
use crate::{Error, FieldPath, Result, limits};

/// What an [`Aggregate`](crate::Aggregate) groups by, as in `shop, day(sold_at)`.
///
/// Each term is a field, or an item's `@id`, `@key` or `@timestamp`, or an event's `@time`. Around
/// a time, `minute`, `hour`, `day`, `week`, `month`, `quarter`, `year` or a length such as `15m`
/// makes a bucket of it. A time that is a number counts microseconds, unless a unit follows it, as
/// in `day(sold_at, ms)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct GroupBy(pub(super) Vec<Term>);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Term {
    pub text: String,
    pub source: Source,
    pub bucket: Option<Bucket>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Source {
    Field(FieldPath),
    Id,
    Key,
    Timestamp,
    EventTime,
}

impl GroupBy {
    /// Each term, as it was written.
    pub fn terms(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|term| &*term.text)
    }

    /// The fields that it reads.
    pub fn fields(&self) -> impl Iterator<Item = &FieldPath> {
        self.0.iter().filter_map(Term::field)
    }

    pub(super) fn has_bucket(&self) -> bool {
        self.0.iter().any(|term| term.bucket.is_some())
    }
}

impl Term {
    pub fn field(&self) -> Option<&FieldPath> {
        if let Source::Field(path) = &self.source { Some(path) } else { None }
    }

    fn parse(text: &str) -> Result<Self> {
        let Some((span, arguments)) = split_call(text) else {
            return Ok(Self { text: text.into(), source: Source::parse(text)?, bucket: None });
        };
        let mut arguments = split_list(arguments);
        let source = Source::parse(arguments.next().unwrap_or_default())?;
        let unit = arguments.next().map(TimeUnit::from_str).transpose()?;
        let is_micros = matches!(source, Source::Timestamp | Source::EventTime);
        if arguments.next().is_some() || is_micros && unit.is_some() {
            return Err(Error::invalid("a bucket takes a time and, for a field, perhaps its unit"));
        }
        let bucket = Bucket::new(span, unit.or(is_micros.then_some(TimeUnit::Micros)))?;
        Ok(Self { text: text.into(), source, bucket: Some(bucket) })
    }
}

impl Source {
    fn parse(text: &str) -> Result<Self> {
        Ok(match text {
            "@id" => Self::Id,
            "@key" => Self::Key,
            "@timestamp" => Self::Timestamp,
            "@time" => Self::EventTime,
            _ if text.starts_with('@') => {
                return Err(Error::invalid(
                    "expected @id, @key, @timestamp or @time; a field with such a name needs quotes",
                ));
            }
            _ => Self::Field(text.parse()?),
        })
    }
}

/// The parts between the commas that are outside quotes and parentheses. There is at least one.
pub(super) fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let (mut quote, mut depth) = (None::<char>, 0_usize);
    let is_separator = move |c: char| {
        match (quote, c) {
            (Some(open), _) => quote = (c != open).then_some(open),
            (None, '\'' | '"' | '`') => quote = Some(c),
            (None, '(') => depth += 1,
            (None, ')') => depth = depth.saturating_sub(1),
            (None, _) => return c == ',' && depth == 0,
        }
        false
    };
    text.split(is_separator).map(str::trim)
}

/// The name and the arguments of `name(arguments)`.
pub(super) fn split_call(text: &str) -> Option<(&str, &str)> {
    let (name, arguments) = text.strip_suffix(')')?.split_once('(')?;
    Some((name.trim(), arguments.trim()))
}

impl FromStr for GroupBy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut terms = Vec::new();
        for term in split_list(text) {
            let explain = |error: Error| error.context(format!("cannot group by `{term:.64}`"));
            terms.push(Term::parse(term).map_err(explain)?);
            limits::GROUP_BY.check(terms.len())?;
        }
        Ok(Self(terms))
    }
}

impl TryFrom<String> for GroupBy {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<GroupBy> for String {
    fn from(terms: GroupBy) -> Self {
        terms.to_string()
    }
}

impl fmt::Display for GroupBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.terms()).join(", "))
    }
}
