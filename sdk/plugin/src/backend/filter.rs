//! Filters, for the transaction in memory. Each test has a plain field and literals or parameters.

use std::cmp::Ordering;
use std::collections::{BTreeSet, VecDeque};
use std::mem::discriminant;

use serde_json::{Map, Value};

use super::values::{compare, names, needs_a_node};

const QUOTES: [char; 3] = ['\'', '"', '`'];

/// Whether an item's value matches.
pub type Filter = Box<dyn Fn(&Value) -> bool>;
/// Whether a field, which may be missing, passes.
type Test = Box<dyn Fn(Option<&Value>) -> bool>;
/// Whether a field stands in some relation to a literal.
type Relation = fn(&Value, &Value) -> bool;

pub fn parse(text: &str, params: Option<&str>) -> Filter {
    let params: Map<String, Value> =
        serde_json::from_str(params.unwrap_or("{}")).expect("the parameters are an object");
    let unused = params.keys().cloned().collect();
    let mut parser = Parser { text, tokens: tokens(text), params, unused };
    let filter = parser.any();
    if !parser.tokens.is_empty() {
        parser.give_up();
    }
    assert!(parser.unused.is_empty(), "the filter `{text}` does not use {:?}", parser.unused);
    filter
}

fn tokens(mut text: &str) -> VecDeque<&str> {
    let mut tokens = VecDeque::new();
    loop {
        text = text.trim_start();
        let Some(first) = text.chars().next() else { return tokens };
        let rest = &text[first.len_utf8()..];
        let rest = match first {
            '(' | ')' | ',' => rest,
            '<' | '>' | '=' | '!' => rest.trim_start_matches(['=', '>']),
            _ if QUOTES.contains(&first) => after_quoted(text, first),
            _ => rest.trim_start_matches(|c: char| c.is_alphanumeric() || "_-.+".contains(c)),
        };
        tokens.push_back(&text[..text.len() - rest.len()]);
        text = rest;
    }
}

/// A doubled quote reads as one quoted text that ends where the next begins.
fn after_quoted(mut text: &str, quote: char) -> &str {
    while let Some(inside) = text.strip_prefix(quote) {
        text = inside.split_once(quote).expect("the filter closes each of its quotes").1;
    }
    text
}

struct Parser<'a> {
    text: &'a str,
    tokens: VecDeque<&'a str>,
    params: Map<String, Value>,
    unused: BTreeSet<String>,
}

impl<'a> Parser<'a> {
    fn any(&mut self) -> Filter {
        let terms = self.joined_by("or", Self::all);
        Box::new(move |value| terms.iter().any(|term| term(value)))
    }

    fn all(&mut self) -> Filter {
        let terms = self.joined_by("and", Self::term);
        Box::new(move |value| terms.iter().all(|term| term(value)))
    }

    fn term(&mut self) -> Filter {
        if self.accept(&["not"]) {
            let term = self.term();
            return Box::new(move |value| !term(value));
        }
        if self.accept(&["("]) {
            let inner = self.any();
            self.require(")");
            return inner;
        }
        let is_call = self.accept(&["exists", "("]);
        let path = Vec::from_iter(names(self.token()).into_iter().map(String::from));
        let (is_negated, test) = if is_call {
            self.require(")");
            (false, is_present())
        } else if self.accept(&["is"]) {
            (self.accept(&["not"]), self.type_test())
        } else if self.accept(&["!="]) || self.accept(&["<>"]) {
            self.tokens.push_front("=");
            (true, self.test())
        } else {
            let is_named = self.tokens.get(1).is_some_and(|it| it.starts_with(char::is_alphabetic));
            (is_named && self.accept(&["not"]), self.test())
        };
        Box::new(move |value| {
            let start = (path.is_empty() || value.is_object()).then_some(value);
            any_passes(start, &path, &test) != is_negated
        })
    }

    fn type_test(&mut self) -> Test {
        let is_type: fn(&Value) -> bool = match self.token().to_ascii_lowercase().as_str() {
            "present" => return is_present(),
            "null" => Value::is_null,
            "boolean" => Value::is_boolean,
            "number" => Value::is_number,
            "text" => Value::is_string,
            "list" => Value::is_array,
            "object" => Value::is_object,
            _ => self.give_up(),
        };
        Box::new(move |field| is_type(field.unwrap_or(&Value::Null)))
    }

    fn test(&mut self) -> Test {
        let operator = self.token().to_ascii_lowercase();
        if operator == "starts" {
            self.require("with");
        }
        let relation: Relation = match operator.as_str() {
            "exists" => return is_present(),
            "=" | "==" | "in" => equals,
            "<" => |a, b| order(a, b).is_some_and(Ordering::is_lt),
            "<=" => |a, b| order(a, b).is_some_and(Ordering::is_le),
            ">" => |a, b| order(a, b).is_some_and(Ordering::is_gt),
            ">=" => |a, b| order(a, b).is_some_and(Ordering::is_ge),
            "contains" => contains,
            "starts" => |a, b| a.as_str().zip(b.as_str()).is_some_and(|(a, b)| a.starts_with(b)),
            _ => self.give_up(),
        };
        let literals = if operator == "in" { self.list() } else { vec![self.literal()] };
        if literals.iter().any(|it| it.is_array() || it.is_object()) {
            self.give_up();
        }
        let prepare: fn(&Value) -> Value =
            if self.accept(&["ignoring", "case"]) { fold_case } else { Value::clone };
        Box::new(move |field| {
            let field = field.map(prepare).unwrap_or_default();
            literals.iter().any(|literal| relation(&field, &prepare(literal)))
        })
    }

    fn list(&mut self) -> Vec<Value> {
        if self.accept(&["(", ")"]) {
            return Vec::new();
        }
        if !self.accept(&["("]) {
            let Value::Array(list) = self.literal() else { self.give_up() };
            return list;
        }
        let list = self.joined_by(",", Self::literal);
        self.require(")");
        list
    }

    fn literal(&mut self) -> Value {
        let token = self.token();
        if let Some(name) = token.strip_prefix(':') {
            self.unused.remove(name);
            let value = self.params.get(name).cloned();
            return value.unwrap_or_else(|| panic!("the parameter `{token}` has no value"));
        }
        if token.starts_with(QUOTES) {
            let quote = &token[..1];
            return token[1..token.len() - 1].replace(quote.repeat(2).as_str(), quote).into();
        }
        serde_json::from_str(&token.to_ascii_lowercase()).unwrap_or_else(|_| self.give_up())
    }

    fn joined_by<T>(&mut self, word: &str, part: fn(&mut Self) -> T) -> Vec<T> {
        let first = part(self);
        let others = std::iter::from_fn(|| self.accept(&[word]).then(|| part(self)));
        std::iter::once(first).chain(others).collect()
    }

    /// Takes these tokens if they come next.
    fn accept(&mut self, words: &[&str]) -> bool {
        let found = words.len() <= self.tokens.len()
            && words.iter().zip(&self.tokens).all(|(word, it)| word.eq_ignore_ascii_case(it));
        if found {
            self.tokens.drain(..words.len());
        }
        found
    }

    fn require(&mut self, word: &str) {
        if !self.accept(&[word]) {
            self.give_up();
        }
    }

    fn token(&mut self) -> &'a str {
        self.tokens.pop_front().unwrap_or_else(|| self.give_up())
    }

    fn give_up(&self) -> ! {
        needs_a_node(&format!("`{}`, if it is a valid filter", self.text))
    }
}

fn is_present() -> Test {
    Box::new(|field| field.is_some())
}

/// A name that follows a list applies to each of its elements.
fn any_passes(value: Option<&Value>, path: &[String], test: &Test) -> bool {
    let Some((name, rest)) = path.split_first() else { return test(value) };
    match value {
        Some(Value::Array(list)) if !list.is_empty() => {
            list.iter().any(|element| any_passes(Some(element), path, test))
        }
        _ => any_passes(value.and_then(|it| it.get(name)), rest, test),
    }
}

/// Values of different types have no order.
fn order(field: &Value, literal: &Value) -> Option<Ordering> {
    (discriminant(field) == discriminant(literal)).then(|| compare(field, literal))
}

fn equals(field: &Value, literal: &Value) -> bool {
    order(field, literal) == Some(Ordering::Equal)
}

fn contains(field: &Value, literal: &Value) -> bool {
    match (field, literal) {
        (Value::String(text), Value::String(part)) => text.contains(part.as_str()),
        (Value::Array(list), _) => list.iter().any(|element| equals(element, literal)),
        _ => false,
    }
}

/// Going through capitals makes `ß` and `ss` one. It would also make the dotless `ı` an `i`.
fn fold_case(value: &Value) -> Value {
    let fold = |text: &str| {
        String::from_iter(text.to_lowercase().to_uppercase().chars().flat_map(char::to_lowercase))
    };
    match value {
        Value::String(text) => Vec::from_iter(text.split('ı').map(fold)).join("ı").into(),
        Value::Array(list) => list.iter().map(fold_case).collect(),
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn filters_hold_as_the_reference_says() {
        let sale = json!({
            "name": "L'été", "street": "Straße", "price": 15, "code": "15", "note": null,
            "tags": ["Sale", 3], "lines": [{"sku": "tea", "qty": 2}, {"sku": "cake", "qty": 1}],
        });
        for (text, holds) in [
            ("price=15.0 AND price<2e1 and price >= -1", true),
            ("price < 15 or price > 15 or price <> 15", false),
            ("code < 20 or code >= 20 or code = 15", false),
            ("price = 1 and price = 2 or price = 15", true),
            ("price = 1 and (price = 2 or price = 15)", false),
            ("not price = 1 and price = 2", false),
            ("name = 'L''été' and name contains \"'\" and name starts with 'L'", true),
            ("name starts with 'l' or tags contains 'sale' or tags contains 'Sal'", false),
            ("street = 'STRASSE' ignoring case and tags contains 'sale' ignoring case", true),
            ("price in (1, 15) and price not in () and tags contains 3", true),
            ("gone = null and gone != 1 and gone is null and gone not exists", true),
            ("exists(note) and note is present and price is not text and $ is object", true),
            ("lines.sku = 'tea' and lines.qty = 1 and lines.note = null", true),
            ("lines.sku != 'tea'", false),
        ] {
            assert_eq!(parse(text, None)(&sale), holds, "{text}");
        }
        let params = r#"{"skus": ["jam", "tea"], "name": "' or '"}"#;
        assert!(parse("lines.sku in :skus and name != :name", Some(params))(&sale));
        assert!(!parse("sku = 'tea'", None)(&sale["lines"]));
    }

    #[test]
    fn a_filter_that_is_wrong_or_needs_a_node_gets_no_answer() {
        for (text, params) in [
            ("country = FR", None),
            ("a = 1 b", None),
            ("(a = 1", None),
            ("a not = 1", None),
            ("a < b", None),
            ("tags[0] = 1", None),
            ("distance(lat, lon, 1, 2) < 3", None),
            ("a = :missing", None),
            ("a = 1", Some(r#"{"unused": 1}"#)),
            ("a = :list", Some(r#"{"list": [1]}"#)),
        ] {
            assert!(std::panic::catch_unwind(|| drop(parse(text, params))).is_err(), "{text}");
        }
    }
}
