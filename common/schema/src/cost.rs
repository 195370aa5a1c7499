//! An upper bound on the work of checking one value.
//!
//! A schema becomes a graph, with a node for each subschema. A walk over that graph and a value applies
//! every subschema that boon could, as if each branch were taken and each keyword failed. A step stands
//! for about 32 bytes of errors, or for the time that it takes to make them.
//!
//! The graph must have every edge that boon can follow. So it takes only references that are pointers
//! from the root, as `references` leaves them, and refuses one whose target depends on the way to it.

use std::collections::{HashMap, HashSet};
use std::ptr;

use foreshore_model::{Error, Result, limits};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::pattern::Patterns;
use crate::references;

/// Subschemas that are being applied at once. boon recurses as deeply.
const DEEPEST: usize = 256;
/// An error also takes one step for each level of the value above it.
const STEPS_PER_ERROR: usize = 4;
/// Of a pattern's positions times the bytes that it is matched with.
const MATCHED_PER_STEP: usize = 8;

pub(crate) struct Costs {
    /// The first is the root.
    nodes: Vec<Node>,
}

/// A subschema. It names others by their place in [`Costs::nodes`].
#[derive(Default)]
struct Node {
    keywords: usize,
    /// The steps for going through its own lists, such as `enum`.
    listed: usize,
    /// The positions of the patterns for a string, and for the names of fields.
    pattern: usize,
    name_patterns: usize,
    /// Checking a string's format takes its length to this power.
    format_degree: u32,
    has_unique_items: bool,
    /// These apply to the same value.
    in_place: Vec<usize>,
    by_name: HashMap<String, usize>,
    other_fields: Option<usize>,
    every_field: Vec<usize>,
    every_name: Option<usize>,
    by_index: Vec<(usize, usize)>,
    every_element: Vec<usize>,
}

/// How many values, and how many subschemas, are above.
#[derive(Clone, Copy, Default)]
struct Depth {
    values: usize,
    schemas: usize,
}

impl Costs {
    /// Also gives the address of each subschema.
    pub fn of(root: &Value) -> Result<(Self, HashSet<*const Value>)> {
        let mut graph = Graph {
            root,
            found: Vec::new(),
            places: HashMap::new(),
            patterns: Patterns::default(),
        };
        graph.place(root);
        let mut nodes = Vec::new();
        while let Some(&schema) = graph.found.get(nodes.len()) {
            nodes.push(graph.node(schema)?);
            limits::SUBSCHEMAS.check(graph.found.len())?;
        }
        let (costs, mut steps) = (Self { nodes }, limits::SCHEMA_STEPS.max);
        let walk_all = (0..costs.nodes.len())
            .try_for_each(|node| costs.walk(node, &Value::Null, Depth::default(), &mut steps));
        walk_all.map(|()| (costs, graph.places.into_keys().collect())).ok_or_else(|| {
            Error::invalid("its references go round in a circle, or apply too often to one value")
        })
    }

    /// Takes the cost of checking `value` from `steps`. None if they are too few.
    pub fn spend(&self, value: &Value, steps: &mut usize) -> Option<()> {
        self.walk(0, value, Depth::default(), steps)
    }

    fn walk(&self, node: usize, value: &Value, depth: Depth, steps: &mut usize) -> Option<()> {
        let node = &self.nodes[node];
        let here =
            (depth.schemas < DEEPEST).then_some(Depth { schemas: depth.schemas + 1, ..depth })?;
        let within = Depth { values: depth.values + 1, ..here };
        spend(steps, node.keywords.max(1) * (STEPS_PER_ERROR + depth.values) + node.listed)?;
        match value {
            Value::String(text) => {
                spend(steps, text.len().saturating_pow(node.format_degree) / 2)?;
                spend(steps, matching(text, node.pattern))?;
            }
            Value::Array(list) => {
                spend(steps, list.len())?;
                if node.has_unique_items {
                    spend(steps, comparing(list))?;
                }
                for &(index, schema) in &node.by_index {
                    list.get(index).map_or(Some(()), |it| self.walk(schema, it, within, steps))?;
                }
                for &schema in &node.every_element {
                    list.iter().try_for_each(|it| self.walk(schema, it, within, steps))?;
                }
            }
            Value::Object(fields) => {
                for (name, field) in fields {
                    spend(steps, matching(name, node.name_patterns))?;
                    let own = node.by_name.get(name).or(node.other_fields.as_ref());
                    for &schema in own.into_iter().chain(&node.every_field) {
                        self.walk(schema, field, within, steps)?;
                    }
                    if let Some(schema) = node.every_name {
                        self.walk(schema, &Value::String(name.clone()), within, steps)?;
                    }
                }
            }
            _ => {}
        }
        node.in_place.iter().try_for_each(|schema| self.walk(*schema, value, here, steps))
    }
}

fn spend(steps: &mut usize, cost: usize) -> Option<()> {
    steps.checked_sub(cost).map(|left| *steps = left)
}

/// The steps for reading a text, and matching it with patterns of so many positions.
fn matching(text: &str, positions: usize) -> usize {
    1 + text.len() / 32 + (text.len() + 1).saturating_mul(positions) / MATCHED_PER_STEP
}

/// The steps for finding equal elements. boon hashes them, but lists or objects that differ can be made
/// to have one hash, and are then compared in pairs.
fn comparing(list: &[Value]) -> usize {
    let is_nested = list.iter().any(|it| it.is_array() || it.is_object());
    let passes = if is_nested { 1 + list.len() / 16 } else { 4 };
    list.iter().map(size).sum::<usize>().saturating_mul(passes)
}

/// The steps for reading all of a value.
fn size(value: &Value) -> usize {
    match value {
        Value::String(text) => matching(text, 0),
        Value::Array(list) => 1 + list.iter().map(size).sum::<usize>(),
        Value::Object(fields) => {
            1 + fields.iter().map(|(name, field)| matching(name, 0) + size(field)).sum::<usize>()
        }
        _ => 1,
    }
}

/// The subschemas that have been found so far.
struct Graph<'a> {
    root: &'a Value,
    found: Vec<&'a Value>,
    /// By address.
    places: HashMap<*const Value, usize>,
    patterns: Patterns,
}

impl<'a> Graph<'a> {
    fn place(&mut self, schema: &'a Value) -> usize {
        *self.places.entry(ptr::from_ref(schema)).or_insert_with(|| {
            self.found.push(schema);
            self.found.len() - 1
        })
    }

    fn node(&mut self, schema: &'a Value) -> Result<Node> {
        let (mut node, is_root) = (Node::default(), ptr::eq(schema, self.root));
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            node.keywords += 1;
            match (keyword.as_str(), value) {
                ("$ref", Value::String(target)) => {
                    let target = self.resolve(target)?;
                    node.in_place.push(self.place(target));
                }
                ("$dynamicRef" | "$recursiveRef", _) => {
                    return Err(Error::invalid(format!(
                        "{keyword} is not supported, since the work of a check could not be counted \
                         beforehand; use $ref"
                    )));
                }
                ("$id" | "id" | "$schema", Value::String(_)) if !is_root => {
                    return Err(Error::internal(format!("{keyword} was left in a subschema")));
                }
                ("$defs" | "definitions", Value::Object(all)) => {
                    all.values().for_each(|it| _ = self.place(it));
                }
                ("contentSchema", _) => _ = self.place(value),
                ("not" | "if" | "then" | "else", _) => node.in_place.push(self.place(value)),
                ("allOf" | "anyOf" | "oneOf", Value::Array(all)) => {
                    node.in_place.extend(all.iter().map(|it| self.place(it)));
                }
                ("dependentSchemas" | "dependencies", Value::Object(all)) => {
                    node.in_place.extend(all.values().map(|it| self.place(it)));
                    node.listed += all.values().filter(|it| it.is_array()).map(size).sum::<usize>();
                }
                ("properties", Value::Object(all)) => {
                    node.by_name
                        .extend(all.iter().map(|(name, it)| (name.clone(), self.place(it))));
                }
                ("patternProperties", Value::Object(all)) => {
                    for (pattern, schema) in all {
                        node.name_patterns += MATCHED_PER_STEP.max(self.patterns.add(pattern)?);
                        node.every_field.push(self.place(schema));
                    }
                }
                ("additionalProperties", _) => node.other_fields = Some(self.place(value)),
                ("unevaluatedProperties", _) => node.every_field.push(self.place(value)),
                ("propertyNames", _) => node.every_name = Some(self.place(value)),
                ("prefixItems" | "items", Value::Array(all)) => {
                    node.by_index.extend(all.iter().map(|it| self.place(it)).enumerate());
                    node.listed += all.len();
                }
                ("items" | "additionalItems" | "unevaluatedItems" | "contains", _) => {
                    node.every_element.push(self.place(value));
                }
                ("enum" | "const" | "required", _) => node.listed += size(value),
                ("dependentRequired", _) => node.listed += STEPS_PER_ERROR * size(value),
                ("uniqueItems", Value::Bool(true)) => node.has_unique_items = true,
                ("pattern", Value::String(pattern)) => node.pattern = self.patterns.add(pattern)?,
                ("format", Value::String(format)) => {
                    let is_quadratic = matches!(&**format, "regex" | "idn-hostname" | "idn-email");
                    node.format_degree = if is_quadratic { 2 } else { 1 };
                }
                // It may become a subschema with a format, in `multiples`.
                ("multipleOf", Value::Number(factor)) if factor.is_f64() => node.keywords += 3,
                ("title" | "description" | "default" | "examples" | "$comment", _) => {
                    node.keywords -= 1;
                }
                _ => {}
            }
        }
        Ok(node)
    }

    fn resolve(&self, reference: &str) -> Result<&'a Value> {
        let pointer = reference.strip_prefix('#').map(percent_decode_str);
        let target = pointer.and_then(|it| self.root.pointer(&it.decode_utf8().ok()?));
        target.ok_or_else(|| references::unresolved(reference))
    }
}
