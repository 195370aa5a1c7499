//! Parsing scopes, and the encoding of a set of them.
//!
//! This is apart from `scope` because it can fail, and an error may itself hold a scope.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::scope::{EVERY_NAMESPACE, Extent, SEPARATOR};
use crate::{Error, Result, Scope, Scopes, limits};

impl Scope {
    /// Parses a scope, with no special meaning for a final `*`.
    fn decode(text: &str) -> Result<Self> {
        if text == EVERY_NAMESPACE {
            return Ok(Self::all());
        }
        let (ns, prefix) = text.split_once(SEPARATOR).unwrap_or((text, ""));
        limits::check_name("namespace", ns.strip_prefix(limits::SYSTEM_MARK).unwrap_or(ns))?;
        limits::ID.check(prefix.len())?;
        Ok(Self::new(ns, prefix))
    }
}

impl FromStr for Scope {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::decode(text).map(Self::with_wildcard)
    }
}

/// As on the wire, where a `*` at the end is part of the prefix.
impl TryFrom<String> for Scope {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::decode(&text)
    }
}

/// Ends the entry that marks a subtree in an encoded set.
const SUBTREE_END: char = '\0';

/// On disk and between nodes a set is a list of prefixes, with no `*` after them. A subtree is the
/// prefix `NS/ID/` and the mark `$NS/ID\0`. An edge that knows no subtrees takes that mark for a
/// namespace that does not exist, so it allows less than the grant does, and never more.
impl Serialize for Scopes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut entries = Vec::new();
        for scope in self.iter() {
            let text = String::from(scope.clone());
            if scope.is_subtree() {
                entries.push(format!("{}{text}{SUBTREE_END}", limits::SYSTEM_MARK));
                entries.push(format!("{text}{SEPARATOR}"));
            } else {
                entries.push(text);
            }
        }
        entries.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Scopes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let decode = |entry: &String| -> Result<Scope> {
            let marked = entry.strip_prefix(limits::SYSTEM_MARK);
            Ok(match marked.and_then(|it| it.strip_suffix(SUBTREE_END)) {
                Some(subtree) => Scope::decode(subtree)?.with_extent(Extent::Subtree),
                None => Scope::decode(entry)?.with_extent(Extent::Prefix),
            })
        };
        let entries = Vec::<String>::deserialize(deserializer)?;
        entries.iter().map(decode).collect::<Result<_>>().map_err(de::Error::custom)
    }
}
