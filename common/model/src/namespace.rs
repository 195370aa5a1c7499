//! Namespaces: their mode, format and rules, and the timestamps that they accept.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::format_duration;
use crate::{Error, FieldIndex, Result, Schema, TextIndex, Timestamp, VectorIndex, limits};

/// How a namespace's writes are ordered. Fixed at creation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// By the core: writes are strictly serializable and may have conditions.
    #[default]
    Serial,
    /// By timestamp: writes merge in any order, and an edge accepts them without the core.
    Timestamp,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Serial => "serial",
            Self::Timestamp => "timestamp",
        })
    }
}

/// What a namespace's values are. Fixed at creation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// JSON, which is validated, stored byte for byte, and can be filtered.
    #[default]
    Json,
    /// Any bytes.
    Bytes,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Json => "json",
            Self::Bytes => "bytes",
        })
    }
}

/// The settings of a namespace that can be altered. A change holds for later writes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rules {
    /// The lifetime of items written without one.
    pub ttl: Option<Duration>,
    /// How far ahead of the core's clock a timestamp may be.
    pub max_future: Duration,
    /// How far behind the core's clock a timestamp may be.
    pub accept_window: Option<Duration>,
    /// How long tombstones are kept. Writes older than this are refused.
    pub purge_after: Option<Duration>,
    /// How long events are kept, from their own time. Older writes are refused.
    pub retention: Option<Duration>,
    /// Refuse writes that do not bring their own timestamp.
    pub require_timestamp: bool,
    /// The plugin that decides which items to keep. It sees earlier writes too.
    pub policy: Option<String>,
    /// The JSON Schema that each value must fit when it is written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<Schema>,
    /// The function that may refuse a write, as `PLUGIN:FUNCTION`, or as `PLUGIN` for its `validate`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub validator: Option<String>,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            ttl: None,
            max_future: Duration::from_mins(1),
            accept_window: None,
            purge_after: None,
            retention: None,
            require_timestamp: false,
            policy: None,
            schema: None,
            validator: None,
        }
    }
}

/// One of [`Rules`], to set. All but `Ttl`, `Policy`, `Schema` and `Validator` are for timestamp
/// namespaces.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Rule {
    /// Sets [`Rules::ttl`].
    Ttl(Option<Duration>),
    /// Sets [`Rules::max_future`].
    MaxFuture(Duration),
    /// Sets [`Rules::accept_window`].
    AcceptWindow(Option<Duration>),
    /// Sets [`Rules::purge_after`].
    PurgeAfter(Option<Duration>),
    /// Sets [`Rules::retention`].
    Retention(Option<Duration>),
    /// Sets [`Rules::require_timestamp`].
    RequireTimestamp(bool),
    /// Sets [`Rules::policy`].
    Policy(Option<String>),
    /// Sets [`Rules::schema`].
    Schema(Option<Schema>),
    /// Sets [`Rules::validator`].
    Validator(Option<String>),
}

/// A namespace's entry in the catalog.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Namespace {
    /// Unique in the cluster.
    pub name: String,
    /// How its writes are ordered.
    pub mode: Mode,
    /// The format of its values.
    pub format: Format,
    /// The settings that can be altered.
    pub rules: Rules,
    /// Its vector indexes. An item has one vector, so they all have the same dimension.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vector_indexes: Vec<VectorIndex>,
    /// Its indexes of JSON fields.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub field_indexes: Vec<FieldIndex>,
    /// Its indexes of words.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub text_indexes: Vec<TextIndex>,
    /// Tombstones older than this may have been purged, so older writes are refused. It never moves
    /// back.
    pub horizon: Option<Timestamp>,
    /// Distinguishes this namespace from dropped ones of the same name, whose rows may not be freed
    /// yet.
    #[doc(hidden)]
    pub incarnation: u32,
    /// When the policy, its version or the rules last changed. No two namespaces share one.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy_since: Option<Timestamp>,
}

impl Namespace {
    #[doc(hidden)]
    pub fn new(name: impl Into<String>, mode: Mode, format: Format, incarnation: u32) -> Self {
        Self {
            name: name.into(),
            mode,
            format,
            rules: Rules::default(),
            vector_indexes: Vec::new(),
            field_indexes: Vec::new(),
            text_indexes: Vec::new(),
            horizon: None,
            incarnation,
            policy_since: None,
        }
    }

    /// The names of its indexes of every kind.
    pub fn index_names(&self) -> impl Iterator<Item = &str> {
        let of_fields = self.field_indexes.iter().map(|index| &*index.name);
        let of_text = self.text_indexes.iter().map(|index| &*index.name);
        self.vector_indexes.iter().map(|index| &*index.name).chain(of_fields).chain(of_text)
    }

    /// Fails as not found unless it has the named index or, with no name, any index.
    pub fn check_has_index(&self, name: Option<&str>) -> Result<()> {
        if self.index_names().any(|own| name.is_none_or(|name| name == own)) {
            return Ok(());
        }
        let (ns, all) = (&self.name, Vec::from_iter(self.index_names()).join(", "));
        Err(Error::not_found(match name.filter(|_| !all.is_empty()) {
            Some(name) => format!("namespace {ns:?} has no index {name:?}, only {all}"),
            None => format!("namespace {ns:?} has no index; `index create` makes one"),
        }))
    }

    /// The vector index of that name, or with none, the only one.
    pub fn vector_index(&self, name: Option<&str>) -> Result<&VectorIndex> {
        self.choose_index("vectors", &self.vector_indexes, |index| &index.name, name)
    }

    /// The text index of that name, or with none, the only one.
    pub fn text_index(&self, name: Option<&str>) -> Result<&TextIndex> {
        self.choose_index("text", &self.text_indexes, |index| &index.name, name)
    }

    fn choose_index<'a, I>(
        &self,
        of: &str,
        all: &'a [I],
        name_of: fn(&I) -> &str,
        name: Option<&str>,
    ) -> Result<&'a I> {
        let ns = &self.name;
        let names = || all.iter().map(name_of).collect::<Vec<_>>().join(", ");
        match (name, all) {
            (_, []) => Err(Error::not_found(format!(
                "namespace {ns:?} has no index of {of}; `index create` makes one"
            ))),
            (None, [only]) => Ok(only),
            (None, _) => {
                Err(Error::invalid(format!("name one of the indexes of {ns:?}: {}", names())))
            }
            (Some(name), _) => all.iter().find(|index| name_of(index) == name).ok_or_else(|| {
                Error::not_found(format!(
                    "namespace {ns:?} has no index {name:?}, only {}",
                    names()
                ))
            }),
        }
    }

    /// Sets a rule, or refuses one that does not fit the mode.
    pub fn set(&mut self, rule: Rule) -> Result<()> {
        match &rule {
            Rule::Schema(Some(_)) if self.format != Format::Json => {
                let ns = &self.name;
                return Err(Error::invalid(format!(
                    "namespace {ns:?} holds bytes, and a schema is for JSON; use a validator"
                )));
            }
            Rule::Schema(Some(schema)) => schema.validate()?,
            Rule::Validator(Some(named)) => {
                named.splitn(2, ':').try_for_each(|it| limits::check_name("validator", it))?;
            }
            Rule::Ttl(_) | Rule::Policy(_) | Rule::Schema(None) | Rule::Validator(None) => {}
            _ if self.mode == Mode::Serial => {
                return Err(Error::invalid(format!(
                    "namespace {:?} is serial, so its only rules are the TTL, the policy, the schema and the validator; the others need timestamp mode",
                    self.name
                )));
            }
            _ => {}
        }
        if let Rule::Ttl(Some(Duration::ZERO))
        | Rule::AcceptWindow(Some(Duration::ZERO))
        | Rule::Retention(Some(Duration::ZERO))
        | Rule::PurgeAfter(Some(Duration::ZERO)) = rule
        {
            return Err(Error::invalid(
                "a duration of zero would keep nothing; use none to lift it",
            ));
        }
        match rule {
            Rule::Ttl(ttl) => self.rules.ttl = ttl,
            Rule::MaxFuture(ahead) => self.rules.max_future = ahead,
            Rule::AcceptWindow(window) => self.rules.accept_window = window,
            Rule::PurgeAfter(age) => self.rules.purge_after = age,
            Rule::Retention(age) => self.rules.retention = age,
            Rule::RequireTimestamp(required) => self.rules.require_timestamp = required,
            Rule::Policy(policy) => self.rules.policy = policy,
            Rule::Schema(schema) => self.rules.schema = schema,
            Rule::Validator(validator) => self.rules.validator = validator,
        }
        Ok(())
    }

    /// The horizon as `purge_after` and `retention` have moved it by `now`.
    pub fn horizon_at(&self, now: Timestamp) -> Option<Timestamp> {
        let ages = [self.rules.purge_after, self.rules.retention];
        self.horizon.max(ages.into_iter().flatten().min().map(|age| now - age))
    }

    /// Refuses a writer's timestamp that is too far ahead of `now`, or behind it.
    pub fn check_timestamp(&self, timestamp: Timestamp, now: Timestamp) -> Result<()> {
        let refuse = |why: String| {
            Err(Error::invalid(format!("namespace {:?}: timestamp {timestamp} {why}", self.name)))
        };
        if timestamp > now + self.rules.max_future {
            let cause = if timestamp.as_micros() / 100 > now.as_micros() {
                "it looks like nanoseconds, and timestamps are microseconds"
            } else {
                "check the writer's clock and time zone"
            };
            let allowed = format_duration(self.rules.max_future);
            return refuse(format!(
                "is in the future by more than max_future ({allowed}), as it is now {now}; {cause}"
            ));
        }
        if let Some(window) = self.rules.accept_window.filter(|window| timestamp < now - *window) {
            let window = format_duration(window);
            return refuse(format!(
                "is older than accept_window ({window}); widen it with `ns alter` for a backfill"
            ));
        }
        if let Some(horizon) = self.horizon_at(now).filter(|horizon| timestamp < *horizon) {
            return refuse(format!(
                "is older than the horizon ({horizon}), below which purge_after or retention has let things be forgotten"
            ));
        }
        Ok(())
    }
}
