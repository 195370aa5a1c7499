use foreshore_model::codec::Encode;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{Grant, Mode, Position, Scope, Timestamp, Value, Version};

use super::*;
use crate::conformance::MemorySnapshot;
use crate::{Replica, View};

#[test]
fn under_a_row_filter_a_token_names_only_an_item_of_its_page() {
    let ns = Namespace::new("n", Mode::Serial, Format::Json, 1);
    let row = |n: u32| {
        let (id, owner) = match n % 2_000 {
            1_000 => (format!("{n:05}"), "ann"),
            _ => (format!("{n:05}-hidden"), "bob"),
        };
        let value = Value::Inline(format!(r#"{{"owner":"{owner}"}}"#).into());
        let deleted = Cell::deleted(Timestamp::default(), Version(Position::ORIGIN));
        let content = Some(Content { value, vector: None });
        let cell = Cell { content, expires_at: Timestamp::MAX, ..deleted };
        (keys::item(&ns, &id, &[]), cell.to_bytes())
    };
    let (rows, mut replica): (MemorySnapshot, _) =
        ((0..6_000).map(row).collect(), Replica::default());
    std::sync::Arc::make_mut(&mut replica.catalog).namespaces.insert("n".into(), ns.clone().into());
    let (view, scope) = (View::without_log(rows, replica), Scope::new("n", ""));
    let grant = Grant::default().read_where(scope.clone(), "owner = 'ann'");

    for (reverse, expected) in
        [(false, ["01000", "03000", "05000"]), (true, ["05000", "03000", "01000"])]
    {
        let mut query = Query { reverse, ..Query::scope(scope.clone()) };
        grant.confine_query(&mut query).unwrap();
        let (mut ids, mut tokens) = (Vec::new(), 0);
        loop {
            let page = view.reader(Timestamp::default()).page(&query, || true).unwrap();
            ids.extend(page.items.into_iter().map(|item| item.id));
            let Some(token) = page.next else { break };
            assert!(!String::from_utf8_lossy(&token.0).contains("hidden"));
            (query.resume, tokens) = (Some(token), tokens + 1);
        }
        assert_eq!(ids, expected);
        assert!(tokens >= 2, "no page ran out of time");
    }
}
