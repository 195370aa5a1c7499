//! A page token, given to a query over known items. The input's first byte chooses the query.

use std::sync::LazyLock;

use bytes::Bytes;
use foreshore_model::ErrorKind::Invalid;
use foreshore_model::codec::Encode;
use foreshore_model::{Item, Namespace, PageToken, Query, Result, Scope};
use foreshore_state::{View, keys};

use crate::samples::{self, NOW, Rows, cell, stock};
use crate::{Budget, Parser, accepted};

pub const PAGE_TOKENS: Parser = Parser { seeds, check };

const BUDGET: Budget = Budget { fixed: 16 << 10, per_byte: 8 };
const PAGE_ITEMS: u64 = 3;

/// Items on both sides of every query's scope, some of them deleted, and a dropped namespace's.
static VIEW: LazyLock<View<Rows>> = LazyLock::new(|| {
    let mut rows = Vec::new();
    for ns in [stock(), Namespace { incarnation: 2, ..stock() }] {
        for id in ["depot", "shop/", "shop/\0", "shop/1", "shop0"] {
            for (key, json) in [("", "0"), ("a", "1"), ("c", "1"), ("e", "0")] {
                rows.push((keys::item(&ns, id, key.as_bytes()), cell(json).to_bytes()));
            }
        }
    }
    let deleted = samples::range_delete("shop/1");
    rows.push((deleted.key(), deleted.row()));
    samples::view(rows)
});

/// Each with its whole answer.
static QUERIES: LazyLock<Vec<(Query, Vec<Item>)>> = LazyLock::new(|| {
    let shops = Query::scope(Scope::new("stock", "shop/"));
    let forward = [
        Query::scope(Scope::new("stock", "")),
        Query::record("stock", "shop/"),
        shops.clone().keys(["a", "e"]),
        shops.clone().from("a").to("e"),
        shops.filter("$ = 1".parse().unwrap()),
    ];
    let both_ways = forward.into_iter().flat_map(|query| [query.clone(), query.reverse()]);
    let answered = |query: Query| {
        let items = VIEW.reader(NOW).page(&query, || false).unwrap().items;
        (query.limit(PAGE_ITEMS), items)
    };
    both_ways.map(answered).collect()
});

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (choice, (query, _)) in (0u8..).zip(&*QUERIES) {
        let (_, tokens) = read_on(query.clone()).unwrap();
        seeds.extend(tokens.iter().map(|token| [&[choice], &token.0[..]].concat()));
    }
    seeds
}

fn check(input: &[u8]) -> bool {
    let Some((choice, token)) = input.split_first() else { return false };
    let text = String::from_utf8_lossy(token);
    if let Some(typed) = accepted(text.parse::<PageToken>(), Invalid) {
        assert_eq!(typed.to_string(), text);
    }
    let token = PageToken(Bytes::copy_from_slice(token));
    assert_eq!(token.to_string().parse().as_ref(), Ok(&token));

    let (query, all) = &QUERIES[usize::from(*choice) % QUERIES.len()];
    let read = accepted(read_on(query.clone().resume(token.clone())), Invalid);
    let Some((items, _)) = read else { return false };
    // After its direction, a token is a place among the keys.
    let is_left = |item: &&Item| {
        (keys::item(&stock(), &item.id, &item.key) < token.0.slice(1..)) == query.reverse
    };
    assert_eq!(items, Vec::from_iter(all.iter().filter(is_left).cloned()));
    true
}

/// The items of every page, and the tokens between them.
fn read_on(mut query: Query) -> Result<(Vec<Item>, Vec<PageToken>)> {
    let (reader, mut items, mut tokens) = (VIEW.reader(NOW), Vec::new(), Vec::new());
    loop {
        let len = query.resume.as_ref().map_or(0, |token| token.0.len());
        let page = match BUDGET.hold(len, || reader.page(&query, || false)) {
            Err(error) if !tokens.is_empty() => panic!("the node refused its own token: {error}"),
            page => page?,
        };
        let behind = reader.read_range(&query, &page).unwrap();
        let is_behind = |item: &Item| behind.contains(&keys::item(&stock(), &item.id, &item.key));
        assert!(page.items.iter().all(is_behind), "a function would miss a change to this page");
        items.extend(page.items);
        let Some(next) = page.next else { return Ok((items, tokens)) };
        assert!(!tokens.contains(&next), "the pages go round in a circle");
        tokens.push(next.clone());
        query = query.resume(next);
    }
}
