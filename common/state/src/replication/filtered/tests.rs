//! What a copy under a filter reads, and what it and a feed tell the edge.

use foreshore_model::codec::Encode;
use foreshore_model::commit::{Batch, Commit};
use foreshore_model::feed::{CopyPlan, FeedEvent, Members};
use foreshore_model::splice::Outline;
use foreshore_model::{FieldIndex, FieldPath, Format, Grant, Mode, Position, Priority, Version};

use super::*;
use crate::conformance::MemorySnapshot;
use crate::replication::{granted, read_chunk};
use crate::{Entry, Replica, Row, fields};

const ITEMS: usize = 10_000;
/// Ann has one item in this many.
const SPACING: usize = 2_000;

fn view(is_indexed: bool) -> View<MemorySnapshot> {
    let mut ns = Namespace::new("n", Mode::Serial, Format::Json, 1);
    let index = FieldIndex::new("owner".into(), "owner".parse::<FieldPath>().unwrap().into(), 1);
    ns.field_indexes.extend(is_indexed.then_some(FieldIndex { is_built: true, ..index }));
    let mut rows = MemorySnapshot::from_iter([(Entry::Namespace("n").key(), Entry::encode(&ns))]);
    let replica = Replica::load(&rows).unwrap();
    for number in 0..ITEMS {
        let owner = if number % SPACING == SPACING / 2 { "ann" } else { "bob" };
        let value = Value::Inline(format!(r#"{{"owner":"{owner}"}}"#).into());
        let deleted = Cell::deleted(Timestamp::MIN, Version::default());
        let content = Some(Content { value, vector: None });
        let cell = Cell { content, expires_at: Timestamp::MAX, ..deleted };
        let row = (keys::item(&ns, &format!("{number:05}-{owner}"), b""), cell.to_bytes());
        rows.extend(fields::derived_from(&replica.catalog, &row).unwrap().into_iter().chain([row]));
    }
    View::without_log(rows, replica)
}

/// How many chunks a copy of Ann's items takes.
fn chunks(view: &View<MemorySnapshot>) -> usize {
    let grant = Grant::default().read_where(Scope::new("n", ""), "owner = 'ann'");
    let mut plan =
        CopyPlan { target: granted(&Scopes::all().into(), &grant), ..CopyPlan::default() };
    let (mut searched_to, mut items, mut count) = (None, 0, 0);
    loop {
        let (rows, until) = read_chunk(view, (&plan, &mut searched_to), 1 << 10).unwrap();
        let told = [&rows[..], until.as_deref().unwrap_or_default()].concat();
        assert!(!told.windows(3).any(|text| text == b"bob"), "{}", told.escape_ascii());
        let rows = Vec::<Row>::from_bytes(rows).unwrap();
        items += rows.iter().filter(|(key, _)| Table::Item.holds(key)).count();
        count += 1;
        let Some(cursor) = until else { break };
        plan.cursor = cursor;
    }
    assert_eq!(items, ITEMS / SPACING);
    count
}

#[test]
fn a_copy_reads_only_what_an_index_lists_and_without_one_its_cursor_names_no_other_item() {
    let [indexed, scanned] = [true, false].map(|is_indexed| chunks(&view(is_indexed)));
    assert!(indexed <= 2 && scanned >= 4, "{indexed} and {scanned} chunks");
}

#[test]
fn an_edge_gets_the_marker_of_a_clients_patch_of_any_item_in_its_grant() {
    let (ns, scope) = (Namespace::new("n", Mode::Serial, Format::Json, 1), Scope::new("n", ""));
    let grant = Grant::default().read_where(scope.clone(), "shop = 7");
    let wanted = Rows::new(Scopes::default(), [FilteredScope::new(scope, "open = true")]);
    let members = Members::none().with("edge").with("till");
    let filter = ReplicationFilter { members, ..granted(&wanted, &grant) };
    let view = View::without_log(MemorySnapshot::new(), Replica::default());
    for (value, is_sent) in [(r#"{"shop":7}"#, true), (r#"{"shop":8}"#, false)] {
        let content = Some(Content { value: Value::Inline(value.into()), vector: None });
        let deleted = Cell::deleted(Timestamp::MIN, Version::default());
        let row = Some(Cell { content, expires_at: Timestamp::MAX, ..deleted }.to_bytes());
        let effects = vec![
            Effect::Item { key: keys::item(&ns, "a", b""), row, previous: None },
            Effect::Row { key: keys::patch_marker(&ns, "a", 1), row: None },
        ];
        let (position, time) = (Position { seq: 1, ..Position::ORIGIN }, Timestamp::MIN);
        let (author, priority) = ("till".into(), Priority::Foreground);
        let mut batch = Batch::starting(Position::ORIGIN, time);
        batch.push(Commit { position, time, author, priority, effects });
        let outline = Outline::new(vec![batch.to_bytes()], batch.after).unwrap();
        let message = Message { edge: "edge", filter: &filter, copy: None, max_previous: 0 };
        let sent = message.splice(&view, &Vec::from_iter(outline.effects()), &batch).unwrap();
        batch.commits[0].effects.remove(0);
        assert_eq!(sent, is_sent.then(|| FeedEvent::Batch(batch.to_bytes())), "{value}");
    }
}

#[test]
fn a_copy_in_place_keeps_what_both_filters_hold_unless_it_brings_other_kinds_of_row() {
    let holding = |read: &str, filters: &[&str]| {
        let read = read.split_whitespace().map(|scope| scope.parse().unwrap()).collect();
        let add = |grant: Grant, filter: &&str| grant.read_where(Scope::new("n", ""), *filter);
        granted(
            &Scopes::all().into(),
            &filters.iter().fold(Grant { read, ..Grant::default() }, add),
        )
    };
    let (one, two) = (holding("", &["a = 1"]), holding("", &["a = 1", "a = 2"]));
    let none = FilteredScopes::default();
    for (old, new, due) in [
        (&one, &two, (&one.filtered, false)),
        (&two, &one, (&one.filtered, false)),
        (&one, &holding("other", &["a = 1"]), (&one.filtered, true)),
        (&holding("n", &[]), &one, (&one.filtered, false)),
        (&holding("n/a", &["a = 1"]), &one, (&one.filtered, false)),
        (&one, &holding("n/a", &["a = 1"]), (&none, false)),
    ] {
        let (kept, is_same) = kept_where((old, &old.rows()), new);
        assert_eq!((&kept, is_same), due, "from {} to {}", old.rows(), new.rows());
    }
}
