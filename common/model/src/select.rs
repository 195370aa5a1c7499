//! Cutting a JSON value down to some of its fields.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::filter::{Step, for_each_child};
use crate::order::split_fields;
use crate::{Error, FieldPath, Result, limits};

/// The fields that a query returns, as in `name, size.width`.
///
/// The value keeps its shape, so that gives `{"name":"tea","size":{"width":3}}`. A field that an
/// item lacks is left out, and the others stay byte for byte as they were written.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Select(Arc<(Vec<FieldPath>, Node)>);

/// What is kept of one value.
#[derive(Default)]
struct Node {
    is_whole: bool,
    members: Vec<(String, Node)>,
    elements: Vec<(usize, Node)>,
}

impl Select {
    /// Its fields, as they were given.
    pub fn fields(&self) -> &[FieldPath] {
        &self.0.0
    }

    /// What is kept of a JSON value. It is `{}` if the value has none of the fields.
    pub fn apply(&self, json: &[u8]) -> Vec<u8> {
        let (json, mut kept) = (str::from_utf8(json.trim_ascii()).unwrap_or_default(), Vec::new());
        let root = Wanted { node: &self.0.1, is_in_list: false };
        if write(&[root], json, &mut kept) { kept } else { b"{}".into() }
    }
}

impl Node {
    fn child(&mut self, step: Step) -> &mut Self {
        fn entry<K: PartialEq>(children: &mut Vec<(K, Node)>, key: K) -> &mut Node {
            let at = children.iter().position(|(it, _)| *it == key).unwrap_or_else(|| {
                children.push((key, Node::default()));
                children.len() - 1
            });
            &mut children[at].1
        }
        match step {
            Step::Name(name) => entry(&mut self.members, name.to_owned()),
            Step::Index(index) => entry(&mut self.elements, index),
        }
    }
}

/// A node, as it applies to one value.
#[derive(Clone, Copy)]
struct Wanted<'a> {
    node: &'a Node,
    /// The value is an element of the list that the node stands for. As in a filter, the node's
    /// names then apply to it, and its indexes do not.
    is_in_list: bool,
}

impl Wanted<'_> {
    /// What applies to a member or an element of the value.
    fn under(self, step: Step) -> [Option<Self>; 2] {
        let Node { members, elements, .. } = self.node;
        let (child, passes_names) = match step {
            Step::Name(name) => (members.iter().find(|it| it.0 == name).map(|it| &it.1), false),
            Step::Index(index) => {
                let element = elements.iter().find(|it| it.0 == index && !self.is_in_list);
                (element.map(|it| &it.1), !members.is_empty())
            }
        };
        [
            child.map(|node| Self { node, is_in_list: false }),
            passes_names.then_some(Self { is_in_list: true, ..self }),
        ]
    }
}

/// Appends what is wanted of a value. If that is nothing, it returns false, and the caller discards
/// what was appended.
fn write(wanted: &[Wanted], json: &str, out: &mut Vec<u8>) -> bool {
    if wanted.iter().any(|it| it.node.is_whole) {
        out.extend_from_slice(json.as_bytes());
        return true;
    }
    let (open, close) = match json.as_bytes() {
        [b'{', ..] => (b'{', b'}'),
        [b'[', ..] => (b'[', b']'),
        _ => return false,
    };
    out.push(open);
    let start = out.len();
    let child = |step: Step, json: &str| {
        let wanted = Vec::from_iter(wanted.iter().flat_map(|it| it.under(step)).flatten());
        if wanted.is_empty() {
            return;
        }
        let before = out.len();
        out.extend((before > start).then_some(b','));
        if let Step::Name(name) = step {
            serde_json::to_writer(&mut *out, name).expect("a vector takes any text");
            out.push(b':');
        }
        if !write(&wanted, json, out) {
            out.truncate(before);
        }
    };
    let has_any = for_each_child(json, child).is_ok() && out.len() > start;
    out.push(close);
    has_any
}

impl FromStr for Select {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let fields = split_fields(text, limits::SELECT)?.into_iter().map(str::parse);
        let (fields, mut root) = (fields.collect::<Result<Vec<FieldPath>>>()?, Node::default());
        for field in &fields {
            limits::JSON_DEPTH.check(field.steps().count())?;
            field.steps().fold(&mut root, |node, step| node.child(step)).is_whole = true;
        }
        Ok(Self(Arc::new((fields, root))))
    }
}

impl TryFrom<String> for Select {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Select> for String {
    fn from(select: Select) -> Self {
        select.to_string()
    }
}

impl PartialEq for Select {
    fn eq(&self, other: &Self) -> bool {
        self.fields() == other.fields()
    }
}

impl Eq for Select {}

impl fmt::Display for Select {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.fields().iter().map(FieldPath::to_string)).join(", "))
    }
}

impl fmt::Debug for Select {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Select").field(&self.to_string()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_keeps_its_shape_and_its_digits() {
        let json = r#" {"n": 1.50, "a\"b": null, "size": {"w": 3, "h": [4, 5]},
            "lines": [{"sku": "tea", "qty": 1}, 7, {"qty": 2}, {"sku": "jam", "qty": 3}]}"#;
        for (select, kept) in [
            ("size.w, n, gone", r#"{"n":1.50,"size":{"w":3}}"#),
            ("size.w, size", r#"{"size":{"w": 3, "h": [4, 5]}}"#),
            ("size.h[1], 'a\"b'", r#"{"a\"b":null,"size":{"h":[5]}}"#),
            ("lines.sku", r#"{"lines":[{"sku":"tea"},{"sku":"jam"}]}"#),
            ("lines.sku, lines[0].qty", r#"{"lines":[{"sku":"tea","qty":1},{"sku":"jam"}]}"#),
            ("n.deeper, size.gone", "{}"),
            ("$", json.trim()),
        ] {
            let applied = select.parse::<Select>().unwrap().apply(json.as_bytes());
            assert_eq!(String::from_utf8(applied).unwrap(), kept, "{select}");
        }
    }
}
