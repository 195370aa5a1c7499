//! Editing JSON so that whatever is not edited keeps its bytes.
//!
//! A value stays as its text until an edit reaches into it. It is then *opened*: split into its
//! children, which are still text, and the punctuation and spaces between them. Joining the pieces
//! gives the same text back. Nothing is opened twice, however many edits there are.

use std::borrow::Cow;
use std::collections::BTreeMap;

use bigdecimal::BigDecimal;

use crate::filter::{Field, Kind, MOST_DIGITS, Step, for_each_child};
use crate::{Error, FieldPath, Result};

/// A whole value, and the spaces around it.
pub(super) struct Document<'a> {
    before: &'a str,
    root: Slot<'a>,
    after: &'a str,
}

/// None for a value that is missing, or has been removed.
type Slot<'a> = Option<Node<'a>>;

enum Node<'a> {
    Raw(&'a str),
    Sum(String),
    Open(Container<'a>),
}

/// An object or a list.
struct Container<'a> {
    /// Its first bracket, and the spaces after that.
    opening: &'a str,
    children: Vec<Child<'a>>,
    /// Where the members with each name are. JSON allows several, and the last counts.
    by_name: BTreeMap<String, Vec<usize>>,
    closing: &'a str,
}

struct Child<'a> {
    /// The comma before it, with its spaces.
    separator: &'a str,
    /// A member's name and colon.
    label: Cow<'a, str>,
    value: Slot<'a>,
}

impl<'a> Document<'a> {
    /// `json` must be valid.
    pub fn new(json: Option<&'a str>) -> Self {
        let text = json.unwrap_or_default();
        let (before, rest) = text.split_at(text.len() - text.trim_ascii_start().len());
        let (value, after) = rest.split_at(rest.trim_ascii_end().len());
        Self { before, root: json.and(Some(Node::Raw(value))), after }
    }

    /// Applies a merge patch, which must be valid JSON.
    pub fn merge(&mut self, patch: &'a str) -> Result<()> {
        merge(&mut self.root, patch.trim_ascii())
    }

    /// Adds to the number at `path`, and creates the objects on the way to it.
    pub fn add(&mut self, path: &FieldPath, by: &BigDecimal) -> Result<()> {
        let mut slot = &mut self.root;
        for step in path.steps() {
            slot = descend(slot, step)?;
        }
        let sum = sum(slot.as_ref().map_or(Field::Null, Node::field), by)?;
        *slot = Some(Node::Sum(sum));
        Ok(())
    }

    pub fn to_json(&self) -> String {
        let mut json = self.before.to_owned();
        if let Some(root) = &self.root {
            root.write(&mut json);
        }
        json + self.after
    }
}

fn kind_of(slot: &Slot<'_>) -> Kind {
    slot.as_ref().map_or(Kind::Null, |node| node.field().kind())
}

fn merge<'a>(slot: &mut Slot<'a>, patch: &'a str) -> Result<()> {
    if !patch.starts_with('{') {
        *slot = Some(Node::Raw(patch));
        return Ok(());
    }
    if kind_of(slot) != Kind::Object {
        *slot = None;
    }
    let (object, mut merged) = (open(slot)?, Ok(()));
    for_each_child(patch, |step, value| match step {
        Step::Name(name) if value == "null" => *object.member(name) = None,
        Step::Name(name) if merged.is_ok() => merged = merge(object.member(name), value),
        _ => {}
    })?;
    merged
}

fn descend<'s, 'a>(slot: &'s mut Slot<'a>, step: Step<'_>) -> Result<&'s mut Slot<'a>> {
    match (step, kind_of(slot)) {
        (Step::Name(name), Kind::Object) => Ok(open(slot)?.member(name)),
        (Step::Name(name), Kind::Null) => {
            *slot = None;
            Ok(open(slot)?.member(name))
        }
        (Step::Index(index), Kind::List) => match open(slot)?.children.get_mut(index) {
            Some(element) => Ok(&mut element.value),
            None => Err(Error::invalid(format!("the list has no element {index}"))),
        },
        (Step::Name(_), found) => Err(wrong_type("an object on its path", found)),
        (Step::Index(_), found) => Err(wrong_type("a list on its path", found)),
    }
}

/// Opens the object or the list in `slot`. An empty slot is given an empty object.
fn open<'s, 'a>(slot: &'s mut Slot<'a>) -> Result<&'s mut Container<'a>> {
    let node = slot.get_or_insert(Node::Raw("{}"));
    if let Node::Raw(json) = *node {
        *node = Node::Open(Container::read(json)?);
    }
    match node {
        Node::Open(container) => Ok(container),
        _ => Err(Error::internal("a number was opened as an object")),
    }
}

fn wrong_type(expected: &str, found: Kind) -> Error {
    Error::invalid(format!("expected {expected}, and found a value of type {}", found.name()))
}

/// The exact sum, with as many decimal places as the longer of the two has.
fn sum(field: Field<'_>, by: &BigDecimal) -> Result<String> {
    let too_long = || Error::invalid(format!("the sum would have over {MOST_DIGITS} digits"));
    let number = match field.kind() {
        Kind::Null => BigDecimal::default(),
        Kind::Number => field.exact().ok_or_else(too_long)?,
        other => return Err(wrong_type("a number", other)),
    };
    let places = number.fractional_digit_count().max(by.fractional_digit_count()).max(0);
    let sum = (number + by.clone()).with_scale(places).to_plain_string();
    // Most readers of JSON would take it for infinity.
    if !sum.parse().is_ok_and(f64::is_finite) {
        return Err(Error::invalid("the sum would be beyond a 64-bit float"));
    }
    if sum.len() > MOST_DIGITS { Err(too_long()) } else { Ok(sum) }
}

impl Node<'_> {
    /// For a container that is open, it gives only the type.
    fn field(&self) -> Field<'_> {
        let json = match self {
            Self::Raw(json) => *json,
            Self::Sum(sum) => sum.as_str(),
            Self::Open(container) => container.opening,
        };
        Field::read(json).unwrap_or(Field::Null)
    }

    fn write(&self, out: &mut String) {
        match self {
            Self::Raw(json) => out.push_str(json),
            Self::Sum(sum) => out.push_str(sum),
            Self::Open(container) => container.write(out),
        }
    }
}

impl<'a> Container<'a> {
    fn read(json: &'a str) -> Result<Self> {
        let (mut children, mut by_name) = (Vec::new(), BTreeMap::<String, Vec<usize>>::new());
        let (mut opening, mut read) = (&json[..1], 1);
        for_each_child(json, |step, value| {
            let start = value.as_ptr().addr() - json.as_ptr().addr();
            let gap = &json[read..start];
            let (mut separator, label) = gap.split_at(gap.find('"').unwrap_or(gap.len()));
            if children.is_empty() {
                (opening, separator) = (&json[..read + separator.len()], ",");
            }
            if let Step::Name(name) = step {
                by_name.entry(name.to_owned()).or_default().push(children.len());
            }
            children.push(Child { separator, label: label.into(), value: Some(Node::Raw(value)) });
            read = start + value.len();
        })?;
        Ok(Self { opening, children, by_name, closing: &json[read..] })
    }

    /// The member that counts for `name`, which is added last if it is new. Earlier members of that
    /// name are removed, or one would show again if this one were.
    fn member(&mut self, name: &str) -> &mut Slot<'a> {
        let places = self.by_name.entry(name.to_owned()).or_default();
        let last = places.pop().unwrap_or(self.children.len());
        for earlier in std::mem::replace(places, vec![last]) {
            self.children[earlier].value = None;
        }
        if last == self.children.len() {
            let label = serde_json::to_string(name).expect("text serialises") + ":";
            self.children.push(Child { separator: ",", label: label.into(), value: None });
        }
        &mut self.children[last].value
    }

    fn write(&self, out: &mut String) {
        out.push_str(self.opening);
        let present = self.children.iter().filter_map(|it| Some((it, it.value.as_ref()?)));
        for (index, (child, value)) in present.enumerate() {
            if index > 0 {
                out.push_str(child.separator);
            }
            out.push_str(&child.label);
            value.write(out);
        }
        out.push_str(self.closing);
    }
}
