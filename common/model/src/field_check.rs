//! Detecting a misspelt field name in a filter or an aggregate that a person has typed.
//!
//! To a node a missing field is null, so a typo would silently match nothing. The command and the
//! console therefore check that some item has each field, and suggest the nearest name if none
//! does. They use ordinary reads, which keep to the caller's grant, and skip the fields that a
//! match has proved to exist.

use std::collections::BTreeSet;

use crate::filter::{Step, for_each_child, quote_name};
use crate::{Error, FieldPath, Filter, Item, Namespace, Order, Page, Query, Result};

/// How much is read from each end of a scope, to find the name that was meant.
const SAMPLE_BYTES: usize = 4 << 20;
/// These bound the work for values whose names are data.
const MAX_NAMES: usize = 5_000;
const MAX_NAME_BYTES: usize = 256;
/// How many items are read first for a field that is tested for null. It usually appears among
/// them, which saves reading the sample.
const FIRST_ITEMS: u64 = 100;

/// Reads with the grant of the person who typed the filter.
pub trait ItemSource {
    /// Whether the pages of a query without a filter or a limit have every item.
    const READS_ALL: bool = true;

    /// One page of a query.
    fn page(&mut self, query: Query) -> impl Future<Output = Result<Page>>;

    /// A namespace's definition.
    fn namespace(&mut self, name: &str) -> impl Future<Output = Result<Namespace>>;
}

/// Fails if `query` reads items, and none of them has some field of its filter or its order. With `has_matches`,
/// the query is known to have found an item. A field that is tested for null may be absent, unless
/// an item has one of nearly its name.
pub async fn check_filter(
    source: &mut impl ItemSource,
    query: &Query,
    has_matches: bool,
) -> Result<()> {
    let mut fields =
        query.filter.as_ref().map(|it| it.unproved_fields(has_matches)).unwrap_or_default();
    let sorted_by = query.order_by.as_ref().map_or(&[][..], Order::fields);
    fields.extend(sorted_by.iter().map(|field| (field.path.clone(), false)));
    if fields.is_empty() {
        return Ok(());
    }
    // An indexed field is not a typo, and looking for it could need a scan that the query does not.
    let indexes = source.namespace(query.scope.ns()).await?.field_indexes;
    for (field, is_optional) in &fields {
        if !indexes.iter().any(|it| it.has_field(field)) {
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
    let all = Query { filter: None, reverse: query.reverse, ..query.unordered() };
    let path = in_a_filter(field);
    let present: Filter = format!("{path} is present").parse()?;
    // This finds nearly every correct field, and uses only syntax that nodes of format 1 accept.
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

/// Reads pages until their items take `bytes`. Also returns whether the query has more.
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

/// The name in `sample` that is most like `field`. A path also counts as near if its last name is,
/// as `lines.sku` is to `sku`.
fn nearest_name(field: &FieldPath, sample: &[Item], only_typos: bool) -> Option<String> {
    let mut names = BTreeSet::new();
    for json in sample.iter().filter_map(|item| str::from_utf8(item.value.trim_ascii()).ok()) {
        add_names(json, if json.starts_with('[') { "$" } else { "" }, &mut names);
    }
    let plain =
        |path: &str| path.trim_start_matches("$.").replace(['"', '\'', '`'], "").to_lowercase();
    let typed = plain(&field.to_string());
    let most_edits = (typed.rsplit('.').next().unwrap_or_default().chars().count() / 3).min(2);
    let is_typo = |name: &str| {
        name.rsplit('.').next() == Some(&*typed) || strsim::osa_distance(&typed, name) <= most_edits
    };
    names.retain(|name| !only_typos || is_typo(&plain(name)));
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
        let path = [parent, if parent.is_empty() { "" } else { "." }, &quote_name(name)].concat();
        if names.len() < MAX_NAMES
            && path.len() <= MAX_NAME_BYTES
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
