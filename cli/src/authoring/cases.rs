//! A project's `cases.toml`: what to set up, what to do, and what must come of it.
//!
//! Values are JSON inside TOML strings, as on the command line, because TOML has no `null`. A
//! misspelt field or a case that expects nothing is refused: either would pass without checking anything.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use foreshore::limits::Limit;
use foreshore::units::{parse_duration, parse_time};
use foreshore::{
    Delete, Error, Format, Mode, Op, Patch, Put, Result, Scopes, TextIndex, Timestamp, Write,
};
use foreshore_model::Claims;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::users::OWN_CLAIMS;
use crate::input;

const FILE: Limit = Limit { what: "cases file", unit: "bytes", max: 16 << 20 };

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Suite {
    #[serde(default = "Scopes::all", deserialize_with = "granted")]
    pub read: Scopes,
    #[serde(default = "Scopes::all", deserialize_with = "granted")]
    pub write: Scopes,
    /// For cases with none of their own.
    pub config: Option<Json>,
    /// Once loaded, also every namespace that a scope or a case names.
    #[serde(default)]
    pub namespaces: BTreeMap<String, NamespaceSetup>,
    #[serde(default, rename = "case")]
    pub cases: Vec<Case>,
}

/// Scopes as `plugin deploy` takes them.
fn granted<'de, D: serde::Deserializer<'de>>(scopes: D) -> Result<Scopes, D::Error> {
    Vec::<foreshore::Scope>::deserialize(scopes).map(Scopes::from)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NamespaceSetup {
    pub mode: Mode,
    pub format: Format,
    #[serde(deserialize_with = "duration")]
    pub purge_after: Option<Duration>,
    /// No other kind of index changes what a function reads.
    #[serde(deserialize_with = "text_indexes")]
    pub text_indexes: Vec<TextIndex>,
    /// This and the validator hold for a case's own writes, and not for the items that it is given.
    pub schema: Option<Json>,
    /// One of the plugin's functions.
    pub validator: Option<String>,
}

/// A table from each index's name to what `index create` takes.
fn text_indexes<'de, D: Deserializer<'de>>(field: D) -> Result<Vec<TextIndex>, D::Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Written {
        text: String,
        language: Option<String>,
    }
    let mut indexes = Vec::new();
    for (name, Written { text, language }) in BTreeMap::<String, Written>::deserialize(field)? {
        let fields = TextIndex::parse_fields(&text).map_err(D::Error::custom)?;
        let mut index = TextIndex::new(name, fields);
        index.language = language;
        indexes.push(index);
    }
    Ok(indexes)
}

#[derive(Deserialize)]
#[serde(try_from = "WrittenCase")]
pub struct Case {
    pub name: String,
    pub config: Option<Json>,
    pub given: Vec<Given>,
    /// The claims of the user who acts, with `sub`. None for an administrator.
    pub user: Option<Claims>,
    pub action: Action,
    pub expected: ExpectedOutcome,
    /// All that the namespaces hold afterwards.
    pub items: Option<Vec<ExpectedItem>>,
}

pub enum Action {
    Call {
        function: String,
        argument: String,
    },
    Compact {
        ns: String,
    },
    /// For a validator to refuse or to let through.
    Write(Write),
    Measure {
        from: Vec<f32>,
        to: Vec<f32>,
    },
}

pub enum ExpectedOutcome {
    Success,
    Result(Json),
    /// A distance, give or take rounding.
    Near(f64),
    /// With a message that contains this.
    Error(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Given {
    pub ns: String,
    pub id: String,
    #[serde(default)]
    pub key: String,
    pub value: String,
    #[serde(default, deserialize_with = "time")]
    pub timestamp: Option<Timestamp>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExpectedItem {
    pub ns: String,
    pub id: String,
    #[serde(default)]
    pub key: String,
    pub value: String,
}

/// One operation of a case's write: a put if it has a `value`, or else a `patch` or a `delete`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenOp {
    ns: String,
    id: String,
    #[serde(default)]
    key: String,
    value: Option<String>,
    patch: Option<Json>,
    #[serde(default)]
    delete: bool,
}

impl WrittenOp {
    fn into_op(self) -> Option<Op> {
        let Self { ns, id, key, value, patch, delete } = self;
        match (value, patch, delete) {
            (Some(value), None, false) => Some(Put::new(ns, id, value).key(key).into()),
            (None, Some(Json(json)), false) => Some(Patch::new(ns, id).key(key).merge(json).into()),
            (None, None, true) => Some(Delete::new(ns, id).key(key).into()),
            _ => None,
        }
    }
}

/// Text that is known to be JSON.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Json(pub String);

impl TryFrom<String> for Json {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        foreshore::json::validate(text.as_bytes()).map(|()| Self(text))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenCase {
    name: String,
    config: Option<Json>,
    #[serde(default)]
    given: Vec<Given>,
    user: Option<String>,
    claims: Option<Json>,
    call: Option<String>,
    argument: Option<Json>,
    compact: Option<String>,
    write: Option<Vec<WrittenOp>>,
    distance: Option<[Vec<f32>; 2]>,
    result: Option<Json>,
    error: Option<String>,
    items: Option<Vec<ExpectedItem>>,
}

impl TryFrom<WrittenCase> for Case {
    type Error = String;

    fn try_from(written: WrittenCase) -> Result<Self, String> {
        let WrittenCase {
            name,
            config,
            given,
            user,
            claims,
            call,
            argument,
            compact,
            write,
            distance,
            result,
            error,
            items,
        } = written;
        let refuse = |fault| Err(format!("case {name:?} {fault}"));
        let action = match (call, compact, distance) {
            (None, None, None) if write.is_some() => {
                let ops = write.into_iter().flatten().map(WrittenOp::into_op);
                match ops.collect::<Option<Write>>() {
                    _ if argument.is_some() || result.is_some() => {
                        return refuse("writes, so it has no `argument` or `result`");
                    }
                    Some(write) => Action::Write(write),
                    None => {
                        return refuse("needs one of `value`, `patch` and `delete` for each write");
                    }
                }
            }
            _ if write.is_some() => return refuse("writes, so it can do nothing else"),
            (Some(function), None, None) => {
                Action::Call { function, argument: argument.map_or("null".into(), |json| json.0) }
            }
            (None, Some(_), None) if argument.is_some() || result.is_some() => {
                return refuse("compacts, so it has no `argument` or `result`");
            }
            (None, Some(ns), None) => Action::Compact { ns },
            (None, None, Some(_)) if argument.is_some() || items.is_some() => {
                return refuse("measures, so it has no `argument` or `items`");
            }
            (None, None, Some([from, to])) if from.is_empty() || from.len() != to.len() => {
                return refuse("needs two vectors of the same length");
            }
            (None, None, Some([from, to])) => Action::Measure { from, to },
            _ => return refuse("needs one of `call`, `compact`, `distance` and `write`"),
        };
        let expected = match (result, error) {
            (Some(Json(number)), None) if matches!(action, Action::Measure { .. }) => {
                let Ok(number) = number.trim().parse() else {
                    return refuse("measures, so its `result` is a number");
                };
                ExpectedOutcome::Near(number)
            }
            (Some(result), None) => ExpectedOutcome::Result(result),
            (None, Some(words)) => ExpectedOutcome::Error(words),
            (None, None) if items.is_some() => ExpectedOutcome::Success,
            (None, None) => return refuse("expects nothing; add `result`, `error` or `items`"),
            (Some(_), Some(_)) => return refuse("cannot expect both a `result` and an `error`"),
        };
        let claims = claims.map(|Json(text)| serde_json::from_str::<Claims>(&text));
        let user = match (user, claims.transpose()) {
            (None, Ok(None)) => None,
            (None, _) => return refuse("has `claims`, so it needs a `user`"),
            _ if !matches!(action, Action::Call { .. } | Action::Write(_)) => {
                return refuse("has a `user`, so it must `call` or `write`");
            }
            (_, Err(_)) => return refuse("needs a JSON object as its `claims`"),
            (_, Ok(Some(claims))) if OWN_CLAIMS.iter().any(|it| claims.contains_key(*it)) => {
                return refuse("cannot set `iss`, `aud`, `exp` or `sub` in its `claims`");
            }
            (Some(subject), Ok(claims)) => {
                let mut claims = claims.unwrap_or_default();
                claims.insert("sub".into(), subject.into());
                Some(claims)
            }
        };
        Ok(Self { name, config, given, user, action, expected, items })
    }
}

impl Case {
    fn namespaces(&self) -> impl Iterator<Item = &str> {
        let compacted = if let Action::Compact { ns } = &self.action { Some(ns) } else { None };
        let given = self.given.iter().map(|item| &item.ns);
        let held = self.items.iter().flatten().map(|item| &item.ns);
        let written = if let Action::Write(write) = &self.action { &write.ops[..] } else { &[] };
        given.chain(held).chain(compacted).map(String::as_str).chain(written.iter().map(Op::ns))
    }
}

impl Suite {
    pub fn load(path: &Path) -> Result<Self> {
        let text = input::decode(input::read_file(path, FILE)?);
        text.and_then(|text| Self::parse(&text)).map_err(|error| error.context(path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let mut suite: Self =
            toml::from_str(text).map_err(|cause| Error::invalid(cause.to_string().trim_end()))?;
        if suite.cases.is_empty() {
            return Err(Error::invalid("it has no cases; each starts with a line `[[case]]`"));
        }
        let scopes = suite.read.iter().chain(suite.write.iter()).filter(|scope| !scope.is_all());
        let in_cases = suite.cases.iter().flat_map(Case::namespaces);
        let named: BTreeSet<_> = scopes.map(|scope| scope.ns()).chain(in_cases).collect();
        for ns in named {
            suite.namespaces.entry(ns.into()).or_default();
        }
        Ok(suite)
    }
}

fn duration<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Duration>, D::Error> {
    parse_duration(&String::deserialize(field)?).map(Some).map_err(D::Error::custom)
}

/// A TOML date-time, or a time as the command line takes it.
fn time<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Timestamp>, D::Error> {
    let text = match toml::Value::deserialize(field)? {
        toml::Value::String(text) => text,
        toml::Value::Datetime(time) => time.to_string(),
        other => other.to_string(),
    };
    parse_time(&text, None).map(Some).map_err(D::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_case_that_could_pass_without_checking_what_was_meant_is_refused() {
        for (fields, words) in [
            ("call = 'f'", "expects nothing"),
            ("call = 'f'\nreslut = '1'", "unknown field `reslut`"),
            ("call = 'f'\nresult = '1'\nerror = 'no'", "both"),
            ("call = 'f'\ncompact = 'n'\nitems = []", "one of `call`, `compact`"),
            ("write = [{ ns = 'n', id = 'i' }]\nitems = []", "one of `value`, `patch`"),
            ("call = 'f'\nwrite = []\nitems = []", "nothing else"),
            ("distance = [[1], [1, 2]]\nresult = '1'", "the same length"),
            ("compact = 'n'\nresult = '1'", "has no `argument` or `result`"),
            ("call = 'f'\nresult = '{a: 1}'", "line 4"),
            ("call = 'f'\nitems = []\nclaims = '{}'", "needs a `user`"),
            ("compact = 'n'\nitems = []\nuser = 'ann'", "must `call` or `write`"),
            ("call = 'f'\nitems = []\nuser = 'ann'\nclaims = '[]'", "a JSON object"),
            ("call = 'f'\nitems = []\nuser = 'ann'\nclaims = '{\"sub\": 1}'", "cannot set"),
        ] {
            let error = Suite::parse(&format!("[[case]]\nname = 'c'\n{fields}")).err().unwrap();
            assert!(error.message().contains(words), "{fields}: {error}");
        }
        assert!(Suite::parse("").err().unwrap().message().contains("no cases"));
    }

    #[test]
    fn every_namespace_that_is_named_is_set_up() {
        let text = "
            write = ['a/shop/']
            read = ['b/shop/']
            namespaces.c = { mode = 'timestamp' }
            [[case]]
            name = 'c'
            given = [{ ns = 'c', id = 'i', value = '1', timestamp = 1970-01-01T00:00:01Z }]
            compact = 'd'
            items = [{ ns = 'e', id = 'i', value = '1' }]";
        let suite = Suite::parse(text).unwrap();
        assert_eq!(Vec::from_iter(suite.namespaces.keys()), ["a", "b", "c", "d", "e"]);
        assert_eq!(suite.namespaces["c"].mode, Mode::Timestamp);
        assert_eq!(suite.cases[0].given[0].timestamp, Some(Timestamp::from_micros(1_000_000)));
    }
}
