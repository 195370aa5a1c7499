//! Parameters: values that are given beside a filter's text, which names them as `:name`.
//!
//! They are bound once, where the filter is parsed. The parser accepts a parameter only where a
//! literal may stand, and writes its value there as a literal. The resulting filter is therefore
//! plain text that needs nothing else, and is sent and stored like any other.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::Serialize;

use super::field::{Field, Step, for_each_child};
use super::{Filter, parse};
use crate::{Error, Result, json};

/// Parameters as the command and HTTP take them: a JSON object, or `NAME=TEXT`.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct FilterParams(Vec<(String, String)>);

impl Filter {
    /// Parses a filter in which `:name` stands for a member of `params`, which is a struct, a map or
    /// a JSON object. A value never becomes part of the filter's syntax, so it may come from a user.
    ///
    /// ```
    /// # use foreshore_model::Filter;
    /// let params = serde_json::json!({"typed": "O'B", "shops": ["north", "east"]});
    /// let filter = Filter::with_params("name starts with :typed and shop in :shops", &params)?;
    /// assert!(filter.matches(br#"{"name": "O'Brien", "shop": "east"}"#));
    /// # Ok::<(), foreshore_model::Error>(())
    /// ```
    ///
    /// It is an error if a parameter is missing, or is given and not used.
    pub fn with_params(source: &str, params: &impl Serialize) -> Result<Self> {
        let object = serde_json::to_string(params).map_err(|cause| refuse(&cause.to_string()))?;
        bind(source, &[FilterParams::from_json(&object)?])
    }

    /// From the options `where` and `params`.
    #[doc(hidden)]
    pub fn from_options(source: Option<&str>, params: &[FilterParams]) -> Result<Option<Self>> {
        match (source, params.iter().flat_map(|it| &it.0).next()) {
            (Some(source), _) => bind(source, params).map(Some),
            (None, None) => Ok(None),
            (None, Some((name, _))) => {
                Err(refuse(&format!("`{name:.64}` is given, but there is no filter")))
            }
        }
    }
}

fn bind(source: &str, params: &[FilterParams]) -> Result<Filter> {
    let mut literals = BTreeMap::new();
    for (name, literal) in params.iter().flat_map(|it| &it.0) {
        if literals.insert(name.as_str(), literal.as_str()).is_some() {
            return Err(refuse(&format!("`{name:.64}` is given twice")));
        }
    }
    if literals.is_empty() { source.parse() } else { parse::bind(source, literals)?.try_into() }
}

impl FilterParams {
    fn from_json(object: &str) -> Result<Self> {
        json::validate(object.as_bytes()).map_err(|error| refuse(error.message()))?;
        if !object.trim_start().starts_with('{') {
            return Err(refuse("expected an object, with a member for each name"));
        }
        let mut params = Vec::new();
        for_each_child(object, |step, json| {
            let Step::Name(name) = step else { return };
            let unusable = || {
                refuse(&format!(
                    "`{name:.64}` must be text, a number, true, false or null, or a list of those"
                ))
            };
            let literal = if json.starts_with('[') { list(json) } else { scalar(json) };
            params.push(literal.map(|literal| (name.to_owned(), literal)).ok_or_else(unusable));
        })?;
        params.into_iter().collect::<Result<_>>().map(Self)
    }
}

impl FromStr for FilterParams {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        if given.trim_start().starts_with('{') {
            return Self::from_json(given);
        }
        match given.split_once('=') {
            Some((name, text)) if !name.is_empty() && name.chars().all(parse::in_word) => {
                Ok(Self(vec![(name.into(), quoted(text))]))
            }
            _ => Err(refuse(r#"expected NAME=TEXT, or a JSON object like {"max": 20}"#)),
        }
    }
}

/// A JSON value as a filter writes it.
fn scalar(json: &str) -> Option<String> {
    match Field::read(json)? {
        Field::Text(text) => Some(quoted(&text)),
        Field::List(_) | Field::Object(_) => None,
        _ => Some(json.into()),
    }
}

fn list(json: &str) -> Option<String> {
    let mut elements = Vec::new();
    for_each_child(json, |_, element| elements.push(scalar(element))).ok()?;
    Some(format!("({})", elements.into_iter().collect::<Option<Vec<_>>>()?.join(",")))
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

fn refuse(why: &str) -> Error {
    Error::invalid(format!("the filter's parameters: {why}"))
}
