//! Templates: grants in whose scopes and filters `{CLAIM}` stands for a claim about the holder.
//!
//! A claim is data. In a filter it is bound as a parameter, so it never becomes syntax. In a scope it
//! must stay within one segment of the id. A value that cannot be used gives nothing where it stands:
//! null, an object, empty text, and in a scope text with a `/`, a `*` or a control character.
//!
//! A list gives each of its elements. That is right only where more elements allow more, so under a
//! `not` a claim that is missing, or partly unusable, voids the whole filter.

use serde_json::{Map, Value};

use crate::rows::RowFilter;
use crate::scope::{Extent, SEPARATOR};
use crate::{Error, Filter, FilteredScope, Result, Rows, Scope, limits};

/// What is known of a user, as a JWT has it.
pub type Claims = Map<String, Value>;

const QUOTES: [char; 3] = ['\'', '"', '`'];

/// A text, split at its placeholders.
struct Template<'a> {
    /// Each claim's name, with the text before it.
    placeholders: Vec<(&'a str, &'a str)>,
    end: &'a str,
}

/// What a placeholder follows in a filter.
#[derive(Clone, Copy, PartialEq)]
enum Operator {
    In,
    Equals,
    Other,
}

/// One value for each of some claims.
type Binding<'a> = Vec<(&'a str, &'a Value)>;

/// The name, if `text` starts with a placeholder.
fn placeholder(text: &str) -> Option<&str> {
    let (name, _) = text.strip_prefix('{')?.split_once('}')?;
    let is_foreign = |c: char| c == '{' || c.is_whitespace() || QUOTES.contains(&c);
    (!name.is_empty() && !name.contains(is_foreign)).then_some(name)
}

impl<'a> Template<'a> {
    fn of_scope(scope: &'a Scope) -> Self {
        Self::split(scope.prefix(), &[])
    }

    /// Text in quotes is left alone, unless it is just a placeholder.
    fn of_filter(filter: &'a RowFilter) -> Self {
        Self::split(&filter.text, &QUOTES)
    }

    fn split(text: &'a str, quotes: &[char]) -> Self {
        let (mut placeholders, mut copied, mut at) = (Vec::new(), 0, 0);
        while let Some(first) = text[at..].chars().next() {
            let (name, len) = if quotes.contains(&first) {
                let Some((inside, _)) = text[at + 1..].split_once(first) else { break };
                (placeholder(inside).filter(|it| it.len() + 2 == inside.len()), inside.len() + 2)
            } else {
                let name = placeholder(&text[at..]);
                (name, name.map_or(first.len_utf8(), |name| name.len() + 2))
            };
            if let Some(name) = name {
                placeholders.push((&text[copied..at], name));
                copied = at + len;
            }
            at += len;
        }
        Self { placeholders, end: &text[copied..] }
    }

    fn texts(&self) -> impl Iterator<Item = &'a str> {
        self.placeholders.iter().map(|(before, _)| *before).chain([self.end])
    }

    fn names(&self) -> impl Iterator<Item = &'a str> {
        self.placeholders.iter().map(|(_, name)| *name)
    }

    /// The filter with these values. A list after `=` makes that `in`.
    fn bind(&self, values: Vec<Value>) -> Result<Filter> {
        let (mut source, mut params) = (String::new(), Claims::new());
        let following = self.texts().skip(1);
        for (((before, _), value), after) in self.placeholders.iter().zip(values).zip(following) {
            if value.is_array() && operator(before) == Operator::Equals {
                source.push_str(before.trim_end().trim_end_matches('=').trim_end());
                source.push_str(" in ");
            } else {
                source.push_str(before);
            }
            let name = format!("claim{}", params.len());
            let gap = if after.is_empty() || after.starts_with([' ', ')', ',']) { "" } else { " " };
            source.push_str(&format!(":{name}{gap}"));
            params.insert(name, value);
        }
        Filter::with_params(&(source + self.end), &params)
    }

    /// The filter with `value` of each placeholder's number in its place.
    fn sample(&self, value: fn(usize) -> Value) -> Result<Filter> {
        let sample = |(at, (before, _)): (usize, &(&str, &str))| match operator(before) {
            Operator::In => Value::Array(vec![value(at)]),
            _ => value(at),
        };
        self.bind(self.placeholders.iter().enumerate().map(sample).collect())
    }

    fn is_negated(&self, at: usize) -> bool {
        !self.sample(|at| marker(at).into()).is_ok_and(|filter| !filter.negates(&marker(at)))
    }
}

fn marker(at: usize) -> String {
    format!("{{{at}}}")
}

fn operator(before: &str) -> Operator {
    let before = before.trim_end();
    let last_word = before.rsplit(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
    match before.strip_suffix('=') {
        Some(rest) if !rest.ends_with(['<', '>', '!']) => Operator::Equals,
        None if last_word.eq_ignore_ascii_case("in") => Operator::In,
        _ => Operator::Other,
    }
}

/// A claim's usable values, and whether that is all of it. Dots lead into objects, unless a claim has
/// the whole name.
fn values<'a>(claims: &'a Claims, name: &str) -> (Vec<&'a Value>, bool) {
    let nested = || {
        let (first, rest) = name.split_once('.')?;
        rest.split('.').try_fold(claims.get(first)?, |value, step| value.get(step))
    };
    // Some providers let anyone claim any address, and say so only here.
    let is_unverified = name == "email"
        && claims.get("email_verified").is_some_and(|it| *it != true && *it != "true");
    let all = match claims.get(name).or_else(nested).filter(|_| !is_unverified) {
        Some(Value::Array(elements)) => &elements[..],
        Some(value) => std::slice::from_ref(value),
        None => return (Vec::new(), false),
    };
    let is_usable = |value: &&Value| match value {
        Value::String(text) => !text.is_empty(),
        other => other.is_number() || other.is_boolean(),
    };
    let usable = Vec::from_iter(all.iter().filter(is_usable));
    let is_complete = usable.len() == all.len();
    (usable, is_complete)
}

/// Every way to give each of these claims one of its values.
fn bindings<'a>(claims: &'a Claims, names: Vec<&'a str>) -> Result<Vec<Binding<'a>>> {
    let mut bindings = vec![Binding::new()];
    for (at, name) in names.iter().enumerate() {
        if names[..at].contains(name) {
            continue;
        }
        let (values, _) = values(claims, name);
        limits::SCOPES.check(bindings.len().saturating_mul(values.len()))?;
        let mut longer = Vec::new();
        for binding in &bindings {
            longer.extend(values.iter().map(|value| [&binding[..], &[(*name, *value)]].concat()));
        }
        bindings = longer;
    }
    Ok(bindings)
}

fn bound<'a>(binding: &Binding<'a>, name: &str) -> Option<&'a Value> {
    binding.iter().find(|(bound, _)| *bound == name).map(|(_, value)| *value)
}

fn fill_scope(scope: &Scope, binding: &Binding) -> Option<Scope> {
    let (template, mut prefix) = (Template::of_scope(scope), String::new());
    for (before, name) in &template.placeholders {
        let segment = match bound(binding, name)? {
            Value::String(text) => text.clone(),
            Value::Number(number) => number.to_string(),
            _ => return None,
        };
        if segment.contains(|c: char| matches!(c, SEPARATOR | '*') || c.is_control()) {
            return None;
        }
        prefix.extend([*before, &segment]);
    }
    prefix.push_str(template.end);
    limits::ID.check(prefix.len() + usize::from(scope.is_subtree())).ok()?;
    let extent = if scope.is_subtree() { Extent::Subtree } else { Extent::Prefix };
    Some(Scope::new(scope.ns(), prefix).with_extent(extent))
}

fn fill_filter(filter: &RowFilter, claims: &Claims, binding: &Binding) -> Option<RowFilter> {
    let template = Template::of_filter(filter);
    if template.placeholders.is_empty() {
        return Some(filter.clone());
    }
    let mut filled = Vec::new();
    for (at, (before, name)) in template.placeholders.iter().enumerate() {
        let (operator, (values, is_complete)) = (operator(before), values(claims, name));
        let element = bound(binding, name).filter(|_| operator != Operator::In);
        let is_partial = !is_complete || (element.is_some() && values.len() > 1);
        if is_partial && template.is_negated(at) {
            return None;
        }
        filled.push(match (element, &values[..]) {
            (Some(value), _) => value.clone(),
            (None, [only]) if operator == Operator::Equals => Value::clone(only),
            (None, all) => all.iter().copied().cloned().collect(),
        });
    }
    template.bind(filled).ok().map(RowFilter::from)
}

impl Rows {
    /// What this template gives someone with these claims. It fails if lists make too many scopes.
    pub fn for_claims(&self, claims: &Claims) -> Result<Self> {
        if self.placeholders().next().is_none() {
            return Ok(self.clone());
        }
        let (mut whole, mut filtered) = (Vec::new(), Vec::new());
        for scope in self.whole.iter() {
            let bindings = bindings(claims, Template::of_scope(scope).names().collect())?;
            whole.extend(bindings.iter().filter_map(|binding| fill_scope(scope, binding)));
            limits::SCOPES.check(whole.len())?;
        }
        for FilteredScope { scope, filters } in self.filtered.iter() {
            let mut names = Vec::from_iter(Template::of_scope(scope).names());
            for (before, name) in filters.iter().flat_map(|it| Template::of_filter(it).placeholders)
            {
                names.extend((operator(before) == Operator::Other).then_some(name));
            }
            let bindings = bindings(claims, names)?;
            limits::FILTERED_SCOPES.check(filtered.len() + bindings.len())?;
            filtered.extend(bindings.iter().filter_map(|binding| {
                let filters = filters.iter().map(|filter| fill_filter(filter, claims, binding));
                let filters = filters.collect::<Option<_>>()?;
                Some(FilteredScope::of_all(fill_scope(scope, binding)?, filters))
            }));
        }
        Ok(Self::new(whole.into(), filtered))
    }

    /// The claims that it names, with repeats.
    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        let in_filters = self.row_filters().map(Template::of_filter);
        let templates = self.scopes().map(Template::of_scope).chain(in_filters);
        templates.flat_map(|template| template.placeholders).map(|(_, name)| name)
    }

    pub(crate) fn scopes(&self) -> impl Iterator<Item = &Scope> {
        self.whole.iter().chain(self.filtered.iter().map(FilteredScope::scope))
    }

    fn row_filters(&self) -> impl Iterator<Item = &RowFilter> {
        self.filtered.iter().flat_map(|part| &part.filters)
    }

    /// Refuses a filter that does not parse as it stands.
    pub fn check_filters(&self) -> Result<()> {
        for filter in self.row_filters().filter(|filter| filter.parsed.is_none()) {
            if let Some(name) = Template::of_filter(filter).names().next() {
                return Err(Error::invalid(format!(
                    "{{{name:.64}}} is filled in only in a shared grant or an issuer's; \
                     write the value in quotes"
                )));
            }
            filter.text.parse::<Filter>()?;
        }
        Ok(())
    }

    /// Refuses a filter that would not parse once it was filled in, and braces that are no placeholder.
    pub(crate) fn check_template(&self) -> Result<()> {
        for scope in self.scopes() {
            if Template::of_scope(scope).texts().any(|text| text.contains(['{', '}'])) {
                let scope = scope.to_string();
                return Err(Error::invalid(format!("{scope:?} has braces around no name")));
            }
        }
        for filter in self.row_filters() {
            limits::FILTER.check(filter.text.len())?;
            let template = Template::of_filter(filter);
            let in_filter = |error: Error| error.context(format_args!("in `{:.200}`", filter.text));
            let with_text = template.sample(|at| marker(at).into());
            with_text
                .or_else(|error| template.sample(|_| 1.into()).or(Err(error)))
                .map_err(in_filter)?;
            let has_placeholder = |text: &str| {
                text.match_indices('{').any(|(at, _)| placeholder(&text[at..]).is_some())
            };
            if template.texts().any(has_placeholder) {
                return Err(in_filter(Error::invalid(
                    "a placeholder stands for a whole value, and cannot be part of a text",
                )));
            }
        }
        Ok(())
    }

    /// Refuses a scope in which one user's claims could spell the start of another's.
    pub(crate) fn check_segments(&self) -> Result<()> {
        for scope in self.scopes() {
            let template = Template::of_scope(scope);
            let ends_segment = |text: &str| text.contains(SEPARATOR);
            let is_ended = template.placeholders.is_empty()
                || scope.is_subtree()
                || ends_segment(template.end);
            if !is_ended || !template.placeholders.iter().skip(1).all(|(it, _)| ends_segment(it)) {
                return Err(Error::invalid(format!(
                    "{:?} would let one user into the records of another; put a / between a \
                     placeholder and any * or placeholder after it",
                    scope.to_string()
                )));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::Grant;

    fn template(text: &str) -> Grant {
        match text.split_once(" where ") {
            Some((scope, filter)) => Grant::default().read_where(scope.parse().unwrap(), filter),
            None => Grant { read: vec![text.parse().unwrap()].into(), ..Grant::default() },
        }
    }

    #[test]
    fn a_claim_is_data_and_one_that_cannot_be_used_gives_nothing() {
        let claims = json!({
            "sub": "ann", "n": 7, "teams": ["a", "b"], "odd": ["a/b", "", "c*", null, "ok"],
            "quote": "x' or a != 'y", "empty": "", "none": [], "realm": {"roles": ["r"]},
            "https://x.example/org": "acme", "email": "bob@x.example", "email_verified": false,
        });
        for (text, expected) in [
            ("n/{sub}/", "n/ann/"),
            ("n/{n}/{sub}", "n/7/ann"),
            ("n/{teams}/x/{teams}", "n/a/x/a, n/b/x/b"),
            ("n/{odd}/", "n/ok/"),
            ("n/{realm.roles}/{https://x.example/org}/", "n/r/acme/"),
            ("n/{empty}", "nothing"),
            ("n/{missing}/", "nothing"),
            ("n/{email}/", "nothing"),
            ("n where owner = {sub}", "n where owner = 'ann'"),
            ("n where owner = '{sub}'or n={n}", "n where owner = 'ann' or n=7"),
            ("n where owner = {quote}", "n where owner = 'x'' or a != ''y'"),
            ("n where team = {teams} and x != 1", "n where team in ('a','b') and x != 1"),
            ("n where team in {sub}", "n where team in ('ann')"),
            ("n where a = {sub} or b = {missing}", "n where a = 'ann' or b in ()"),
            ("n where owner = {empty}", "n where owner in ()"),
            ("n where name starts with {empty}", "nothing"),
            ("n where to contains {teams}", "n where to contains 'a', n where to contains 'b'"),
            ("n/{teams}/ where t = {teams}", "n/a/ where t = 'a', n/b/ where t = 'b'"),
            ("n where team not in {teams}", "n where team not in ('a','b')"),
            ("n where team not in {none}", "n where team not in ()"),
            ("n where team not in {missing}", "nothing"),
            ("n where team not in {odd}", "nothing"),
            ("n where team != {teams}", "nothing"),
            ("n where not (owner = {empty})", "nothing"),
        ] {
            let grant = template(text);
            assert_eq!(grant.validate_template(), Ok(()), "{text}");
            let filled = grant.for_claims(claims.as_object().unwrap()).unwrap();
            assert_eq!(filled.readable().to_string(), expected, "{text}");
            assert_eq!(filled.validate(), Ok(()), "{text}");
        }
    }

    #[test]
    fn a_template_that_is_unsafe_or_malformed_is_refused() {
        for (text, cause) in [
            ("n/{sub}*", "another"),
            ("n/{sub}-*", "another"),
            ("n/{org}-{sub}/", "another"),
            ("n/{sub", "braces"),
            ("n where path starts with 'u/{sub}/'", "whole value"),
            ("n where {sub} = 1", "field name"),
            ("n where owner = ", "the end"),
        ] {
            let refusal = template(text).validate_template().unwrap_err();
            assert!(refusal.message().contains(cause), "{text}: {refusal}");
        }
        let refusal = template("n where owner = {sub}").validate().unwrap_err();
        assert!(refusal.message().contains("only in a shared grant"), "{refusal}");
    }

    #[test]
    fn lists_that_make_too_many_scopes_are_refused() {
        let many = Vec::from_iter(0..40);
        let claims = json!({"a": many, "b": many});
        assert!(template("n/{a}/{b}").for_claims(claims.as_object().unwrap()).is_err());
    }
}
