//! Range deletes and their sweep, against a reference and against a count of their work.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use foreshore_model::codec::Encode;
use foreshore_model::{DeleteRange, Epoch, Format, Position, Priority, merge};
use foreshore_state::conformance::seeded;
use foreshore_state::{Catalog, Direction, Row};
use proptest::prelude::*;

use super::*;
use crate::Sweeper;

thread_local! {
    static WORK: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn count_work() {
    WORK.set(WORK.get() + 1);
}

/// Like an LSM tree, it keeps a marker for each removed row, and a scan has to step over those.
#[derive(Default)]
struct Store(BTreeMap<Bytes, Option<Bytes>>);

impl Snapshot for Store {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        count_work();
        Ok(self.0.get(key).cloned().flatten())
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let rows = (!range.is_empty()).then(|| self.0.range(range)).into_iter().flatten();
        let rows = direction.walk(rows).inspect(|_| count_work());
        rows.filter_map(|(key, row)| Some(Ok((key.clone(), row.clone()?))))
    }
}

/// The first key, the end and the timestamp of a delete in record `r`.
type Delete = (u32, u32, u32);

struct Core {
    store: Store,
    catalog: Arc<Catalog>,
    position: Position,
    now: Timestamp,
    ns: Namespace,
}

fn at(stamp: u32) -> Timestamp {
    Timestamp::from_micros(stamp.into())
}

impl Core {
    fn new(mode: Mode) -> Self {
        let (position, now) = (Position { epoch: Epoch(1), seq: 0 }, at(1 << 30));
        let ns = Namespace::new("n", mode, Format::Bytes, 1);
        let mut core = Self { store: Store::default(), catalog: Arc::default(), position, now, ns };
        core.commit(|txn, ns| txn.set_namespace(ns.clone()));
        core
    }

    fn commit<T>(&mut self, work: impl FnOnce(&mut Txn<&Store>, &Namespace) -> Result<T>) -> T {
        let next = Position { seq: self.position.seq + 1, ..self.position };
        let mut txn =
            Txn::new(&self.store, self.catalog.clone(), self.position, next, self.now.next());
        let value = work(&mut txn, &self.ns).unwrap();
        if let Some((commit, catalog)) = txn.finish("test", Priority::Foreground) {
            let writes = commit.effects.iter().filter_map(Effect::write);
            self.store.0.extend(writes.map(|(key, row)| (key.clone(), row.clone())));
            (self.catalog, self.position, self.now) = (catalog, next, commit.time);
        }
        value
    }

    fn sweep(&mut self) {
        let mut sweeper = Sweeper::default();
        while self.commit(|txn, _| sweeper.step(txn, Timestamp::MAX, &mut |_| ())) {}
    }

    fn rows(&self, table: Table) -> Vec<Row> {
        self.store.scan(table.range(), Direction::Forward).map(Result::unwrap).collect()
    }
}

fn key(ns: &Namespace, n: u32) -> Bytes {
    keys::item(ns, "r", &n.to_be_bytes())
}

fn delete(txn: &mut Txn<&Store>, ns: &Namespace, (from, to, stamp): Delete) -> Result<Outcome> {
    let range = DeleteRange::record("n", "r")
        .from(from.to_be_bytes().to_vec())
        .to(to.to_be_bytes().to_vec());
    txn.delete_range(ns, "r", Fragment::of(ns, &range, at(stamp)))
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn outcomes_tombstones_and_the_sweep_match_a_timestamp_for_each_key(
        commits in prop::collection::vec(prop::collection::vec((0..24u32, 1..12u32, 1..9u32), 1..6), 1..8),
    ) {
        let (mut core, mut latest) = (Core::new(Mode::Timestamp), [None; 36]);
        let stamp_of = |n: u32| at(n % 10);
        core.commit(|txn, ns| (0..36).try_for_each(|n| {
            let cell = merge::Cell::deleted(stamp_of(n), txn.version());
            txn.set_row(key(ns, n), Some(cell.to_bytes()))
        }));
        for deletes in commits {
            core.commit(|txn, ns| {
                for (from, len, stamp) in deletes {
                    let range = &mut latest[from as usize..(from + len) as usize];
                    let least = range.iter().copied().min().flatten().filter(|it| *it > at(stamp));
                    let expected = least.map_or(Outcome::Applied(at(stamp)), Outcome::Superseded);
                    assert_eq!(delete(txn, ns, (from, from + len, stamp))?, expected);
                    range.iter_mut().for_each(|it| *it = Some(at(stamp)).max(*it));
                    for (n, latest) in (0..).zip(latest) {
                        assert_eq!(txn.tombstone_over(ns, &key(ns, n))?, latest);
                        assert_eq!(txn.reader().tombstone_over(ns, &key(ns, n))?, latest);
                    }
                }
                Ok(())
            });
            prop_assert_eq!(core.rows(Table::Range).len(), core.rows(Table::TombstoneIndex).len());
        }
        core.sweep();
        let kept = (0..36).filter(|n| latest[*n as usize] < Some(stamp_of(*n))).map(|n| key(&core.ns, n));
        prop_assert!(core.rows(Table::Item).into_iter().map(|(key, _)| key).eq(kept));
    }
}

/// Delete `n` of `count`.
type Pattern = fn(u32, u32) -> Delete;

const NARROWING: Pattern = |n, count| (n, 2 * count - n, n + 1);
const WIDENING: Pattern = |n, count| (count - n, count + n + 1, n + 1);
const TRIMMING: Pattern = |n, _| (0, n + 1, n + 1);
const WIDENING_OLDER: Pattern = |n, count| (count - n, count + n + 1, count - n);
/// Many small deletes, and then wide ones that lose to them all.
const SUPERSEDED: Pattern =
    |n, count| if n < count / 2 { (n, n + 1, count + n) } else { (0, count / 2, n) };
/// Many small deletes, a wide one, and small ones again.
const REFILLED: Pattern = |n, count| match n % (count / 2) {
    0 => (0, count, n + 1),
    small => (small, small + 1, n + 1),
};

/// Four times the deletes must take well under sixteen times the work.
fn assert_near_linear(mode: Mode, pattern: Pattern, per_commit: usize) {
    let [small, large] = [400, 1_600].map(|count| {
        let mut core = Core::new(mode);
        WORK.set(0);
        for deletes in Vec::from_iter((0..count).map(|n| pattern(n, count))).chunks(per_commit) {
            core.commit(|txn, ns| deletes.iter().try_for_each(|it| delete(txn, ns, *it).map(drop)));
        }
        let deleting = WORK.take();
        core.sweep();
        let sweeping = WORK.take();
        assert!(mode == Mode::Timestamp || core.rows(Table::Range).is_empty());
        [deleting, sweeping]
    });
    assert!((0..2).all(|phase| large[phase] < 8 * small[phase]), "{small:?} grew to {large:?}");
}

#[test]
fn a_batch_of_overlapping_deletes_and_its_sweep_take_near_linear_work() {
    for pattern in [NARROWING, WIDENING, REFILLED] {
        assert_near_linear(Mode::Serial, pattern, usize::MAX);
    }
    for pattern in [NARROWING, WIDENING_OLDER, SUPERSEDED] {
        assert_near_linear(Mode::Timestamp, pattern, usize::MAX);
    }
}

#[test]
fn a_delete_does_not_pass_over_the_fragments_that_earlier_commits_replaced() {
    for pattern in [NARROWING, WIDENING, TRIMMING] {
        assert_near_linear(Mode::Timestamp, pattern, 1);
    }
}
