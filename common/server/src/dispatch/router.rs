//! Finding who gets which of a range's effects.
//!
//! Visiting each subscriber for each effect would cost their product. So the effects are first listed
//! by audience, and each audience that has any is then visited once. Subscribers that are in the same
//! of those audiences form a *group*, whose message can be made once for all of them.

use std::{iter, mem, ptr};

use super::index::{Audience, Index, Interest, Values};

/// The group of those who get nothing, which all others descend from.
const UNTOUCHED: usize = 0;

#[derive(Default)]
pub(crate) struct Router {
    index: Index,
    /// Each subscriber's group while a range is routed, and [`UNTOUCHED`] otherwise.
    group_of: Vec<usize>,
}

/// It gets what its parent gets, and one list of effects more.
#[derive(Clone, Copy, Default)]
pub(super) struct Group {
    pub parent: usize,
    pub list: usize,
    pub subscribers: usize,
    /// The last group that was split off this one.
    child: usize,
}

/// Each subscriber that gets any effect, with its group.
pub(super) type Touched = Vec<(usize, usize)>;

/// Which effects each group gets.
pub(super) struct Routes {
    /// The numbers of each audience's effects, ascending.
    pub lists: Vec<Vec<u32>>,
    /// A parent comes before its children.
    pub groups: Vec<Group>,
}

impl Routes {
    /// The numbers of a group's effects, ascending.
    pub fn effects_of(&self, group: usize) -> Vec<u32> {
        let mut effects = Vec::new();
        self.lists_of(group).for_each(|list| effects.extend_from_slice(list));
        effects.sort_unstable();
        effects.dedup();
        effects
    }

    /// The lists that make up a group's effects. None is empty.
    pub fn lists_of(&self, mut group: usize) -> impl Iterator<Item = &[u32]> {
        iter::from_fn(move || {
            let Group { parent, list, .. } =
                *self.groups.get(group).filter(|_| group != UNTOUCHED)?;
            group = parent;
            Some(&self.lists[list][..])
        })
    }
}

impl Router {
    /// Subscribers should be numbered densely.
    pub fn insert(&mut self, subscriber: usize, interest: &Interest) {
        self.group_of.resize(self.group_of.len().max(subscriber + 1), UNTOUCHED);
        self.index.set(subscriber, interest, true);
    }

    pub fn remove(&mut self, subscriber: usize, interest: &Interest) {
        self.index.set(subscriber, interest, false);
    }

    /// Routes the effects on these keys. `concerns_client` tells whether the effect with a given number
    /// changes a client, and `values` gives the values of its items.
    pub(super) fn route<'a>(
        &mut self,
        keys: impl Iterator<Item = &'a [u8]>,
        concerns_client: impl Fn(u32) -> bool,
        values: &dyn Fn(u32) -> Values,
    ) -> (Routes, Touched) {
        let (mut audiences, mut lists) = (Vec::<&Audience>::new(), Vec::<Vec<u32>>::new());
        for (effect, key) in (0..).zip(keys) {
            self.index.visit(
                key,
                || concerns_client(effect),
                || values(effect),
                |audience| {
                    let hint = audience.listed_at.get();
                    if !audiences.get(hint).is_some_and(|listed| ptr::eq(*listed, audience)) {
                        audience.listed_at.set(audiences.len());
                        audiences.push(audience);
                        lists.push(Vec::new());
                    }
                    lists[audience.listed_at.get()].push(effect);
                },
            );
        }

        if lists.is_empty() {
            return (Routes { lists, groups: Vec::new() }, Vec::new());
        }

        // Each audience splits every group in two: those who are in it move to a child.
        let (mut groups, mut touched) = (vec![Group::default()], Vec::new());
        for (list, audience) in audiences.into_iter().enumerate() {
            let first_child = groups.len();
            for &subscriber in &audience.subscribers {
                let parent = self.group_of[subscriber];
                if parent == UNTOUCHED {
                    touched.push((subscriber, UNTOUCHED));
                }
                if groups[parent].child < first_child {
                    let child = groups.len();
                    groups[parent].child = child;
                    groups.push(Group { parent, list, ..Group::default() });
                }
                self.group_of[subscriber] = groups[parent].child;
            }
        }
        for (subscriber, group) in &mut touched {
            *group = mem::replace(&mut self.group_of[*subscriber], UNTOUCHED);
            groups[*group].subscribers += 1;
        }
        (Routes { lists, groups }, touched)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use bytes::Bytes;
    use foreshore_model::{Filter, Format, Mode, Namespace, Scope, Scopes};
    use foreshore_state::conformance::seeded;
    use foreshore_state::{Entry, Table, keys, replication};
    use proptest::prelude::*;

    use super::*;

    const ENTRIES: [Entry; 5] = [
        Entry::Cluster,
        Entry::Member("a"),
        Entry::Member("ab"),
        Entry::Namespace("a"),
        Entry::Namespace("n"),
    ];

    /// Scopes, whole entries, and examples of kinds of entry.
    type Wanted = (Scopes, Vec<Entry<'static>>, Vec<Entry<'static>>);

    fn wanted() -> impl Strategy<Value = Wanted> {
        let ns = prop::sample::select(vec!["n", "nn", "*", "$plugins"]);
        let scope = (ns, "[ab/\\x00]{0,3}\\*?").prop_map(|(ns, prefix)| Scope::new(ns, prefix));
        let scopes = prop::collection::vec(scope, 0..4).prop_map(Scopes::from);
        let entries = |most| prop::collection::vec(prop::sample::select(ENTRIES.to_vec()), 0..most);
        (scopes, entries(3usize), entries(2usize))
    }

    fn key() -> impl Strategy<Value = Bytes> {
        let tables = vec![Table::Item, Table::Range, Table::Chunk, Table::Outcome];
        let namespaces = vec!["n", "nn", "m", "$plugins"];
        let place = (prop::sample::select(tables), prop::sample::select(namespaces));
        let row = (place, "[ab/\\x00]{1,4}").prop_map(|((table, ns), id)| {
            keys::scoped(table, &Namespace::new(ns, Mode::Serial, Format::Bytes, 1), &id, b"/a")
        });
        prop_oneof![4 => row, 1 => prop::sample::select(ENTRIES.to_vec()).prop_map(Entry::key)]
    }

    fn interest((scopes, entries, kinds): &Wanted) -> Interest {
        let mut interest = Interest::new(scopes.clone());
        entries.iter().for_each(|entry| interest.add_entry(*entry));
        kinds.iter().for_each(|example| interest.add_kind(*example));
        interest
    }

    fn wants((scopes, entries, kinds): &Wanted, key: &[u8]) -> bool {
        let Some(entry) = Entry::parse(key) else { return replication::covers(scopes, key) };
        entries.iter().any(|it| it.key() == key)
            || kinds.iter().any(|it| mem::discriminant(it) == mem::discriminant(&entry))
    }

    fn route(router: &mut Router, keys: &[Bytes]) -> (Routes, Touched) {
        router.route(keys.iter().map(|key| &key[..]), |_| false, &|_| Values::Unknown)
    }

    #[test]
    fn equalities_beyond_the_room_for_their_fields_get_their_scopes_and_all_can_leave() {
        let interest = |subscriber: usize| {
            let filter: Filter =
                format!("f{} = {}", subscriber / 2, subscriber % 2).parse().unwrap();
            Interest::new(Scopes::only(Scope::new("n", "a"))).with_equality(filter.equality())
        };
        let (mut router, ns) =
            (Router::default(), Namespace::new("n", Mode::Serial, Format::Json, 1));
        (0..34).for_each(|subscriber| router.insert(subscriber, &interest(subscriber)));
        let mut touched = |id: &str, values: &[&'static str]| {
            let key = keys::item(&ns, id, b"");
            let values = |_: u32| Values::Known(values.iter().copied().map(Bytes::from).collect());
            let (_, touched) = router.route([&key[..]].into_iter(), |_| false, &values);
            let mut subscribers = Vec::from_iter(touched.into_iter().map(|it| it.0));
            subscribers.sort_unstable();
            subscribers
        };
        assert_eq!(touched("a", &[r#"{"f0":1}"#, r#"{"f0":2,"f3":0}"#]), [1, 6, 32, 33]);
        assert_eq!(touched("a", &[]), [32, 33]);
        assert!(touched("b", &[r#"{"f0":1}"#]).is_empty());
        assert_eq!(route(&mut router, &[keys::item(&ns, "a", b"")]).1.len(), 34);
        (0..34).for_each(|subscriber| router.remove(subscriber, &interest(subscriber)));
        assert!(router.index.is_empty());
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn the_index_routes_as_a_scan_of_all_subscriptions_would(
            steps in prop::collection::vec(
                (0..12usize, prop::option::weighted(0.8, wanted()), prop::collection::vec(key(), 0..12)),
                1..25,
            ),
        ) {
            let (mut router, mut all) = (Router::default(), BTreeMap::<usize, Wanted>::new());
            for (subscriber, wanted, keys) in steps {
                if let Some(old) = all.remove(&subscriber) {
                    router.remove(subscriber, &interest(&old));
                }
                if let Some(wanted) = wanted {
                    router.insert(subscriber, &interest(&wanted));
                    all.insert(subscriber, wanted);
                }

                let (routes, touched) = route(&mut router, &keys);
                let mut routed = Vec::from_iter(
                    touched.iter().map(|&(subscriber, group)| (subscriber, routes.effects_of(group))),
                );
                routed.sort();
                let scan = |(subscriber, wanted): (&usize, &Wanted)| {
                    let effects = (0u32..).zip(&keys).filter(|(_, key)| wants(wanted, key));
                    (*subscriber, Vec::from_iter(effects.map(|(effect, _)| effect)))
                };
                let scanned = all.iter().map(scan).filter(|(_, effects)| !effects.is_empty());
                prop_assert_eq!(routed, Vec::from_iter(scanned));
            }
            all.iter().for_each(|(subscriber, wanted)| router.remove(*subscriber, &interest(wanted)));
            prop_assert!(router.index.is_empty());
        }
    }

    #[test]
    fn effects_for_everyone_make_one_list_and_one_group() {
        let (mut router, ns) =
            (Router::default(), Namespace::new("n", Mode::Serial, Format::Bytes, 1));
        for subscriber in 0..1_000 {
            let scopes = vec![Scope::new("n", "all/"), Scope::new("n", format!("{subscriber}/"))];
            router.insert(subscriber, &Interest::new(scopes.into()));
        }
        let ids = (0..500).map(|n| format!("all/{n}")).chain(["7/own".into()]);
        let keys = Vec::from_iter(ids.map(|id| keys::item(&ns, &id, b"")));
        let (routes, touched) = route(&mut router, &keys);
        assert_eq!(Vec::from_iter(routes.lists.iter().map(Vec::len)), [500, 1]);
        assert_eq!(Vec::from_iter(routes.groups.iter().map(|it| it.subscribers)), [0, 999, 1]);
        assert_eq!(routes.effects_of(touched[7].1).len(), 501);
    }
}
