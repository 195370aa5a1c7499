//! Turns every `$ref` into a pointer from the root.
//!
//! A reference is a URL, relative to the nearest `$id` above it, and may end in an anchor. Here each is
//! resolved once, and the nested ids and anchors are then removed. So `cost` and boon cannot disagree
//! about where a reference leads.

use std::collections::{BTreeMap, HashMap};

use foreshore_model::{Error, Result, limits};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::Value;
use url::Url;

use crate::URL;

const DEFAULT_DRAFT: &str = "json-schema.org/draft/2020-12/schema";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/');
const ANCHORS: [&str; 2] = ["$anchor", "$dynamicAnchor"];

/// The keywords whose value is a subschema, or a list of them.
#[rustfmt::skip]
const WITH_SUBSCHEMAS: [&str; 16] = [
    "not", "if", "then", "else", "allOf", "anyOf", "oneOf", "contentSchema",
    "additionalProperties", "unevaluatedProperties", "propertyNames",
    "prefixItems", "items", "additionalItems", "unevaluatedItems", "contains",
];
/// Those whose value maps names to subschemas.
const WITH_NAMED_SUBSCHEMAS: [&str; 6] =
    ["$defs", "definitions", "dependentSchemas", "dependencies", "properties", "patternProperties"];

/// The pointer of each subschema that is an object, and that of its `$ref`'s target.
type Subschemas = BTreeMap<String, Option<String>>;

pub(crate) fn make_pointers(document: &mut Value) -> Result<()> {
    for (pointer, target) in resolve_all(document)? {
        let Some(Value::Object(schema)) = document.pointer_mut(&pointer) else { continue };
        if let Some(target) = target {
            let reference = format!("#{}", utf8_percent_encode(&target, ESCAPED));
            schema.insert("$ref".into(), reference.into());
        }
        if !pointer.is_empty() {
            schema.retain(|keyword, value| {
                let keyword = keyword.as_str();
                let is_name =
                    matches!(keyword, "$id" | "id" | "$schema") || ANCHORS.contains(&keyword);
                !(is_name && value.is_string())
            });
        }
    }
    Ok(())
}

pub(crate) fn unresolved(reference: &str) -> Error {
    Error::invalid(format!(
        "$ref \"{reference:.200}\" is not a pointer, an anchor or an $id within this schema, such as \
         \"#/$defs/name\"; a node fetches nothing"
    ))
}

fn resolve_all(root: &Value) -> Result<Subschemas> {
    let base = Url::parse(URL).expect("it is a URL");
    let mut index = Index {
        root,
        draft: draft_of(root).unwrap_or(DEFAULT_DRAFT),
        subschemas: Subschemas::new(),
        names: HashMap::from([((base.clone(), String::new()), String::new())]),
        references: Vec::new(),
    };
    index.visit("", root, &base)?;
    while let Some((from, base, reference)) = index.references.pop() {
        let (target, base) = index.locate(&base, reference).ok_or_else(|| unresolved(reference))?;
        // A pointer may lead under a keyword that no draft has.
        index.visit(&target, root.pointer(&target).ok_or_else(|| unresolved(reference))?, &base)?;
        index.subschemas.insert(from, Some(target));
    }
    Ok(index.subschemas)
}

/// Its `$schema`, without the parts that are written in several ways.
fn draft_of(schema: &Value) -> Option<&str> {
    let url = schema.get("$schema")?.as_str()?.trim_end_matches('#');
    Some(url.split_once("//").map_or(url, |(_, rest)| rest))
}

/// The URL that `text` stands for, and apart from it the decoded fragment.
fn join(base: &Url, text: &str) -> Option<(Url, String)> {
    let (address, fragment) = text.split_once('#').unwrap_or((text, ""));
    let url = if address.is_empty() { base.clone() } else { base.join(address).ok()? };
    Some((url, percent_decode_str(fragment).decode_utf8().ok()?.into_owned()))
}

struct Index<'a> {
    root: &'a Value,
    draft: &'a str,
    subschemas: Subschemas,
    /// The pointer for a URL and an anchor. With no anchor, it is that of the subschema with this id.
    names: HashMap<(Url, String), String>,
    /// Those still to resolve: the subschema's pointer, its base, and the text of its `$ref`.
    references: Vec<(String, Url, &'a str)>,
}

impl<'a> Index<'a> {
    fn visit(&mut self, pointer: &str, schema: &'a Value, base: &Url) -> Result<()> {
        let Some(keywords) = schema.as_object() else { return Ok(()) };
        if self.subschemas.contains_key(pointer) {
            return Ok(());
        }
        self.subschemas.insert(pointer.into(), None);
        limits::SUBSCHEMAS.check(self.subschemas.len())?;
        if draft_of(schema).is_some_and(|draft| draft != self.draft) {
            return Err(Error::invalid(format!(
                "the $schema at #{pointer:.200} names another draft than that of the whole"
            )));
        }
        let base = self.add_names(pointer, schema, base)?;
        if let Some(Value::String(reference)) = keywords.get("$ref") {
            self.references.push((pointer.into(), base.clone(), reference.as_str()));
        }
        for (keyword, value) in keywords {
            match value {
                Value::Object(all) if WITH_NAMED_SUBSCHEMAS.contains(&keyword.as_str()) => {
                    for (name, part) in all {
                        let name = name.replace('~', "~0").replace('/', "~1");
                        self.visit(&format!("{pointer}/{keyword}/{name}"), part, &base)?;
                    }
                }
                _ if !WITH_SUBSCHEMAS.contains(&keyword.as_str()) => {}
                Value::Array(all) => {
                    for (at, part) in all.iter().enumerate() {
                        self.visit(&format!("{pointer}/{keyword}/{at}"), part, &base)?;
                    }
                }
                part => self.visit(&format!("{pointer}/{keyword}"), part, &base)?,
            }
        }
        Ok(())
    }

    /// Notes a subschema's id and anchors, and returns the base of what is within it.
    fn add_names(&mut self, pointer: &str, schema: &Value, base: &Url) -> Result<Url> {
        let text = |keyword: &str| schema.get(keyword).and_then(Value::as_str);
        let id = text(if self.draft.contains("/draft-04/") { "id" } else { "$id" });
        // Up to draft 7, whatever stands beside a `$ref` is ignored.
        let id = id.filter(|_| text("$ref").is_none() || !self.draft.contains("/draft-0"));
        let id = id.unwrap_or_default();
        let (own, fragment) = join(base, id).ok_or_else(|| {
            Error::invalid(format!(
                "the id \"{id:.200}\" is not a URL, or one relative to its parent's"
            ))
        })?;
        let resource = (own != *base).then_some("");
        let anchor = Some(fragment.as_str()).filter(|it| !it.is_empty() && !it.starts_with('/'));
        for name in [resource, anchor].into_iter().chain(ANCHORS.map(text)).flatten() {
            let first =
                self.names.entry((own.clone(), name.into())).or_insert_with(|| pointer.into());
            // Some tools write a part out in each place where it is used, with its id.
            if *first != pointer && self.root.pointer(first) != Some(schema) {
                return Err(Error::invalid(format!(
                    "two different parts have one id or anchor: #{first:.200} and #{pointer:.200}"
                )));
            }
        }
        Ok(own)
    }

    /// The pointer of a reference's target, and the URL of the part that it was found in.
    fn locate(&self, base: &Url, reference: &str) -> Option<(String, Url)> {
        let (url, fragment) = join(base, reference)?;
        let (anchor, within) =
            if fragment.starts_with('/') { ("", &*fragment) } else { (&*fragment, "") };
        let named = self.names.get(&(url.clone(), anchor.to_owned()))?;
        Some((format!("{named}{within}"), url))
    }
}
