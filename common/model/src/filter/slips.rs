//! The usual slips in a filter that a person has typed: a field that no item has, or a wrong type.
//!
//! To a node a missing field is null, so the command and the console look for slips themselves. They
//! do it with ordinary reads, which keep to the caller's grant, and skip what a match has proved.

use std::collections::BTreeSet;

use super::field::{Field, Kind, Step, for_each_child};
use super::parse::spell;
use super::paths::PathId;
use super::{Condition, Expression, FieldPath, Filter, Test};
use crate::{Error, Item, Namespace, Page, Query, Result};

/// How much is read from each end of a scope, to find the name that was meant.
const SAMPLE_BYTES: usize = 4 << 20;
/// These bound the work for values whose names are data.
const MOST_NAMES: usize = 5_000;
const LONGEST_NAME: usize = 256;
/// Most fields that are tested for null are in one of this many items, which spares the sample.
const FIRST_ITEMS: u64 = 100;

/// A way to read, as the person who typed.
pub trait ItemSource {
    /// Whether the pages of a query without a filter or a limit have every item.
    const READS_ALL: bool = true;

    /// One page of a query.
    fn page(&mut self, query: Query) -> impl Future<Output = Result<Page>>;

    /// A namespace's definition.
    fn namespace(&mut self, name: &str) -> impl Future<Output = Result<Namespace>>;
}

/// Fails if `query` reads items, and none of them has some field of its filter. With `has_matches`,
/// the query is known to have found an item. A field that is tested for null may be absent, unless
/// an item has one of nearly its name.
pub async fn check_filter(
    source: &mut impl ItemSource,
    query: &Query,
    has_matches: bool,
) -> Result<()> {
    let fields =
        query.filter.as_ref().map(|it| it.unproved_fields(has_matches)).unwrap_or_default();
    if fields.is_empty() {
        return Ok(());
    }
    // A field with an index is no slip, and looking for it could take a scan that the query does not.
    let indexes = source.namespace(query.scope.ns()).await?.field_indexes;
    for (field, is_optional) in &fields {
        if !indexes.iter().any(|it| it.field.is_same(field)) {
            look_for(source, query, field, *is_optional).await?;
        }
    }
    Ok(())
}

/// Fails if there are items among the records and keys of `query`, and none of them has `field`.
pub async fn check_field<S: ItemSource>(
    source: &mut S,
    query: &Query,
    field: &FieldPath,
) -> Result<()> {
    look_for(source, query, field, false).await
}

async fn look_for<S: ItemSource>(
    source: &mut S,
    query: &Query,
    field: &FieldPath,
    is_optional: bool,
) -> Result<()> {
    let all = Query { filter: None, keys_only: false, limit: None, resume: None, ..query.clone() };
    let path = in_a_filter(field);
    let present: Filter = format!("{path} is present").parse()?;
    // This settles nearly every right field, and in words that a node of the last release knows too.
    let valued = format!("{path} != null or {path} >= -1e999 or {path} >= '' or {path} >= false");
    let has_field = |items: &[Item]| items.iter().any(|item| present.matches(&item.value));
    // An optional field is worth a scan only once a near name has turned up.
    let is_found = if is_optional {
        has_field(&source.page(all.clone().limit(FIRST_ITEMS)).await?.items)
    } else {
        finds_any(source, &all, valued.parse()?).await?
    };
    if is_found {
        return Ok(());
    }
    let (mut sample, has_more) = read_up_to(source, all.clone(), SAMPLE_BYTES).await?;
    if sample.is_empty() || has_field(&sample) {
        return Ok(());
    }
    let is_partial = has_more || !S::READS_ALL || sample.iter().any(|item| item.large.is_some());
    if has_more {
        let from_the_end = Query { reverse: !all.reverse, ..all.clone() };
        sample.extend(read_up_to(source, from_the_end, SAMPLE_BYTES).await?.0);
    }
    let nearest = nearest_name(field, &sample, is_optional);
    if is_optional && nearest.is_none() || is_partial && finds_any(source, &all, present).await? {
        return Ok(());
    }
    let advice = match nearest {
        Some(name) if is_optional => format!(
            "the nearest is `{name}`. If the name is right, test it both for null and with `is present`"
        ),
        Some(name) => format!("the nearest is `{name}`"),
        None => "to name the value itself, write `$`".into(),
    };
    Err(Error::invalid(format!("no item that was read has the field `{field}`; {advice}")))
}

/// Alone, a path may start with the name `not`. In a filter that needs quotes.
fn in_a_filter(field: &FieldPath) -> String {
    let path = field.to_string();
    let (first, rest) = path.split_at(path.find(['.', '[']).unwrap_or(path.len()));
    let quote = if first.trim().eq_ignore_ascii_case("not") { "'" } else { "" };
    format!("{quote}{first}{quote}{rest}")
}

async fn finds_any(source: &mut impl ItemSource, all: &Query, filter: Filter) -> Result<bool> {
    let first = all.clone().filter(filter).keys_only().limit(1);
    read_up_to(source, first, 1).await.map(|(found, _)| !found.is_empty())
}

/// Reads pages until their items weigh `bytes`. Also says whether the query goes on.
async fn read_up_to(
    source: &mut impl ItemSource,
    query: Query,
    bytes: usize,
) -> Result<(Vec<Item>, bool)> {
    let (mut items, mut weight, mut rest) = (Vec::new(), 0, Some(query));
    while let Some(query) = rest.take_if(|_| weight < bytes) {
        let page = source.page(query.clone()).await?;
        weight += page.items.iter().map(Item::weight).sum::<usize>();
        items.extend(page.items);
        rest = page.next.map(|token| query.resume(token));
    }
    Ok((items, rest.is_some()))
}

/// A path is also near if its last name is, as `lines.sku` is to `sku`.
fn nearest_name(field: &FieldPath, sample: &[Item], only_slips: bool) -> Option<String> {
    let mut names = BTreeSet::new();
    for json in sample.iter().filter_map(|item| str::from_utf8(item.value.trim_ascii()).ok()) {
        add_names(json, if json.starts_with('[') { "$" } else { "" }, &mut names);
    }
    let plain = |path: &str| path.replace(['"', '\'', '`'], "").to_lowercase();
    let typed = plain(&field.to_string());
    let most_edits = (typed.rsplit('.').next().unwrap_or_default().chars().count() / 3).min(2);
    let is_slip = |name: &str| {
        name.rsplit('.').next() == Some(&*typed) || strsim::osa_distance(&typed, name) <= most_edits
    };
    names.retain(|name| !only_slips || is_slip(&plain(name)));
    let likeness = |name: &str| {
        let name = plain(name);
        let whole = strsim::jaro(&typed, &name);
        let last = strsim::jaro(&typed, name.rsplit('.').next().unwrap_or_default());
        (whole.max(last), whole)
    };
    let ranked = names.into_iter().map(|name| (likeness(&name), name));
    ranked.reduce(|best, next| if next.0 > best.0 { next } else { best }).map(|(_, name)| name)
}

fn add_names(json: &str, parent: &str, names: &mut BTreeSet<String>) {
    let add = |step: Step, json| {
        let Step::Name(name) = step else { return add_names(json, parent, names) };
        let path = [parent, if parent.is_empty() { "" } else { "." }, &spell(name)].concat();
        if names.len() < MOST_NAMES
            && path.len() <= LONGEST_NAME
            && !name.contains(char::is_control)
        {
            add_names(json, &path, names);
            names.insert(path);
        }
    };
    if json.starts_with(['{', '[']) {
        for_each_child(json, add).ok();
    }
}

impl Filter {
    /// The fields to look for, each once, and whether it is tested for null. `is present` beside
    /// another test of a field says that its name is meant.
    fn unproved_fields(&self, has_matches: bool) -> Vec<(FieldPath, bool)> {
        let parsed = &*self.0;
        let unproved = |(path, places): (PathId, &Vec<usize>)| {
            let first = &parsed.conditions[*places.first()?];
            let is_optional = places.iter().any(|at| parsed.conditions[*at].test.is_for_null());
            let is_proved = has_matches && parsed.expression.needs(path, &parsed.conditions);
            let is_meant = places.len() > 1
                && places.iter().any(|at| matches!(parsed.conditions[*at].test, Test::Present));
            if is_meant || is_proved && !is_optional {
                return None;
            }
            Some((self.path_of(first).parse().ok()?, is_optional))
        };
        parsed.by_path.iter().enumerate().filter_map(unproved).collect()
    }

    pub(super) fn path_of(&self, condition: &Condition) -> &str {
        self.0.source[condition.path_text.clone()].trim_end()
    }

    /// Whether it compares a number with a field of this value that holds one as text, such as
    /// `"15"`. That is the usual reason why a filter finds nothing.
    pub fn meets_number_as_text(&self, json: &[u8]) -> bool {
        self.find_comparison(json, |field, literal| is_number_as_text(field, literal).then_some(()))
            .is_some()
    }

    /// Advice, if the filter compares a field of this value with a literal that only looks alike.
    #[doc(hidden)]
    pub fn type_mismatch(&self, json: &[u8]) -> Option<String> {
        self.find_comparison(json, mismatch).map(|(path, cause)| format!("`{path}` {cause}"))
    }

    /// The first field and literal of which `judge` has something to say, by the field's path.
    fn find_comparison<T>(
        &self,
        json: &[u8],
        judge: impl Fn(&Field, &Field) -> Option<T>,
    ) -> Option<(&str, T)> {
        let mut found = None;
        self.0.paths.walk(json, |path, field| {
            for condition in self.0.by_path[path].iter().map(|at| &self.0.conditions[*at]) {
                if let Some(said) =
                    condition.test.compared().iter().find_map(|it| judge(field?, it))
                {
                    found.get_or_insert((self.path_of(condition), said));
                }
            }
        })?;
        found
    }
}

fn is_number_as_text(text: &Field, number: &Field) -> bool {
    number.kind() == Kind::Number && text.number_in_text().is_some()
}

fn mismatch(field: &Field, literal: &Field) -> Option<&'static str> {
    if is_number_as_text(field, literal) {
        Some(
            "holds text, and the filter compares it with a number; \
             `import --number COL` stores a column as numbers",
        )
    } else if is_number_as_text(literal, field) {
        Some("holds a number, and the filter compares it with text; leave out the quotes")
    } else {
        let is_list = field.kind() == Kind::List && literal.kind() != Kind::Null;
        is_list.then_some("holds a list; `contains` tests its elements")
    }
}

impl Expression {
    /// Whether it holds only of values in which a test of `path` passes.
    fn needs(&self, path: PathId, conditions: &[Condition]) -> bool {
        match self {
            Self::Any(terms) => terms.iter().all(|term| term.needs(path, conditions)),
            Self::All(terms) => terms.iter().any(|term| term.needs(path, conditions)),
            Self::Not(_) => false,
            Self::Condition(at) => conditions[*at].path == path,
        }
    }
}

impl Test {
    /// The literals that the field as a whole is compared with.
    pub(super) fn compared(&self) -> &[Field<'static>] {
        match self {
            Self::OneOf(literals) => literals,
            Self::Order(_, literal) => std::slice::from_ref(literal),
            Self::Contains(_) | Self::Is(_) | Self::Present => &[],
        }
    }

    fn is_for_null(&self) -> bool {
        matches!(self, Self::Present) || self.passes(None)
    }
}
