//! Orders, selections, statistics and patches, for the transaction in memory.
//!
//! The SDK is copied into each project, so it cannot use the node's code. This has only the plain
//! cases, and panics on the rest instead of giving an answer that a node would not.

use std::cmp::Ordering;

use serde_json::{Map, Value};

use crate::{Item, wit};

pub fn needs_a_node(what: &str) -> ! {
    panic!("only a node evaluates {what}; test this with `foreshore plugin test`")
}

pub fn parse(json: &[u8]) -> Value {
    serde_json::from_slice(json).expect("the text is JSON")
}

/// The names in a path such as `size.width`, of which `$` has none.
pub fn names(path: &str) -> Vec<&str> {
    let path = path.trim();
    if path == "$" {
        return Vec::new();
    }
    if !path.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c)) {
        needs_a_node(&format!("`{path}`"));
    }
    path.split('.').collect()
}

fn find<'a>(value: &'a Value, path: &str) -> Option<&'a Value> {
    names(path).into_iter().try_fold(value, |value, name| match value {
        Value::Array(_) => needs_a_node("a path through a list"),
        _ => value.get(name),
    })
}

/// A field that is missing counts as null.
fn field<'a>(value: &'a Value, path: &str) -> &'a Value {
    find(value, path).unwrap_or(&Value::Null)
}

fn scalar<'a>(value: &'a Value, path: &str) -> &'a Value {
    match field(value, path) {
        Value::Array(_) | Value::Object(_) => needs_a_node("an aggregate of lists or objects"),
        other => other,
    }
}

/// Creates the field, and the objects on the way to it.
fn field_mut<'a>(value: &'a mut Value, path: &str) -> &'a mut Value {
    names(path).into_iter().fold(value, |value, name| &mut value[name])
}

pub fn compare(a: &Value, b: &Value) -> Ordering {
    let rank = |value: &Value| match value {
        Value::Null => 0,
        Value::Bool(is_true) => 1 + u8::from(*is_true),
        Value::Number(_) => 3,
        Value::String(_) => 4,
        Value::Array(_) => 5,
        Value::Object(_) => 6,
    };
    let by_number = match (a.as_i64(), b.as_i64()) {
        (Some(a), Some(b)) => a.cmp(&b),
        _ => a.as_f64().partial_cmp(&b.as_f64()).unwrap_or(Ordering::Equal),
    };
    rank(a).cmp(&rank(b)).then(by_number).then(a.as_str().cmp(&b.as_str()))
}

fn first_difference(mut orderings: impl Iterator<Item = Ordering>) -> Ordering {
    orderings.find(|it| it.is_ne()).unwrap_or(Ordering::Equal)
}

/// Null counts as zero. The sum is rounded to its terms' decimal places, so 0.1 and 0.2 make 0.3.
fn add(a: &Value, b: &Value) -> Value {
    let zero = Value::from(0);
    let a = if a.is_null() { &zero } else { a };
    if let Some(sum) = a.as_i64().zip(b.as_i64()).and_then(|(a, b)| a.checked_add(b)) {
        return sum.into();
    }
    let [a, b] = [a, b].map(|it| it.as_f64().unwrap_or_else(|| panic!("{it} is not a number")));
    let decimals = |number: f64| number.to_string().split_once('.').map_or(0, |it| it.1.len());
    let places = decimals(a).max(decimals(b));
    parse(format!("{:.places$}", a + b).as_bytes())
}

/// Ties keep their order.
pub fn sort(items: &mut [Item], order: &str) {
    let terms = Vec::from_iter(order.split(',').map(|term| match term.trim().rsplit_once(' ') {
        Some((path, word)) if word.eq_ignore_ascii_case("desc") => (path, true),
        Some((path, word)) if word.eq_ignore_ascii_case("asc") => (path, false),
        _ => (term, false),
    }));
    items.sort_by(|a, b| {
        let (a, b) = (parse(&a.value), parse(&b.value));
        first_difference(terms.iter().map(|&(path, is_descending)| {
            let ascending = compare(field(&a, path), field(&b, path));
            if is_descending { ascending.reverse() } else { ascending }
        }))
    });
}

pub fn select(json: &[u8], fields: &str) -> Vec<u8> {
    let (value, mut kept) = (parse(json), Value::Object(Map::new()));
    for path in fields.split(',') {
        if let Some(found) = find(&value, path) {
            *field_mut(&mut kept, path) = found.clone();
        }
    }
    kept.to_string().into()
}

pub fn patch(json: Option<&[u8]>, change: &wit::ItemPatch) -> Vec<u8> {
    let mut value = json.map(parse).unwrap_or_default();
    if let Some(json) = &change.merge {
        merge(&mut value, parse(json.as_bytes()));
    }
    for addition in &change.add {
        let number = field_mut(&mut value, &addition.field);
        *number = add(number, &parse(addition.by.as_bytes()));
    }
    value.to_string().into()
}

fn merge(target: &mut Value, patch: Value) {
    let Value::Object(changes) = patch else {
        *target = patch;
        return;
    };
    let mut members = if let Value::Object(old) = target.take() { old } else { Map::new() };
    for (name, change) in changes {
        if change.is_null() {
            members.remove(&name);
        } else {
            merge(members.entry(name).or_insert(Value::Null), change);
        }
    }
    *target = Value::Object(members);
}

pub fn aggregate(items: &[Item], request: &wit::Aggregation) -> Vec<wit::Group> {
    let terms = Vec::from_iter(request.group_by.iter().flat_map(|terms| terms.split(',')));
    let by_terms =
        |a: &&Item, b: &&Item| {
            first_difference(terms.iter().map(|term| {
                compare(scalar(&parse(&a.value), term), scalar(&parse(&b.value), term))
            }))
        };
    let summarise = |items: &[&Item]| {
        let name = terms.iter().map(|term| scalar(&parse(&items[0].value), term).clone());
        let statistics = request.statistics.split(',').map(|it| statistic(items, it.trim()));
        let value = match &Vec::from_iter(statistics)[..] {
            [only] => only.to_string(),
            several => Value::from(several).to_string(),
        };
        wit::Group { group: Value::from_iter(name).to_string(), value }
    };
    let mut items = Vec::from_iter(items);
    if terms.is_empty() {
        return vec![summarise(&items)];
    }
    items.sort_by(by_terms);
    items.chunk_by(|a, b| by_terms(a, b).is_eq()).map(summarise).collect()
}

fn statistic(items: &[&Item], text: &str) -> Value {
    if matches!(text, "count" | "count(*)") {
        return items.len().into();
    }
    let (name, path) =
        text.strip_suffix(')').and_then(|it| it.split_once('(')).unwrap_or((text, "$"));
    let mut values = Vec::from_iter(items.iter().map(|it| scalar(&parse(&it.value), path).clone()));
    values.retain(|value| !value.is_null());
    values.sort_by(compare);
    let sum = |values: &[Value]| values.iter().fold(Value::from(0), |sum, it| add(&sum, it));
    match name {
        "count" => values.len().into(),
        "sum" => sum(&values),
        "avg" if values.is_empty() => Value::Null,
        "avg" => sum(&values).as_f64().map(|sum| sum / values.len() as f64).into(),
        "min" => values.first().cloned().into(),
        "max" => values.pop().into(),
        "distinct" => {
            values.dedup_by(|a, b| compare(a, b).is_eq());
            values.into()
        }
        _ => needs_a_node(&format!("`{text}`")),
    }
}
