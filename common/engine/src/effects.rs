//! A transaction's effects, which are also the overlay through which it reads its own writes.

use std::collections::BTreeMap;

use bytes::Bytes;
use foreshore_model::commit::Effect;
use foreshore_state::{KeyRange, Layer};

/// Most transactions have no more effects than this, and are searched without an index.
const UNINDEXED: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct Effects {
    list: Vec<Effect>,
    /// Where the newest write of each key is. It is empty while the list is short.
    index: BTreeMap<Bytes, usize>,
}

impl Effects {
    pub fn count(&self) -> usize {
        self.list.len()
    }

    pub fn push(&mut self, effect: Effect) {
        if self.list.is_empty() {
            // A plain put has one, and its commit may stay in memory for long.
            self.list.reserve_exact(1);
        }
        self.list.push(effect);
        if self.list.len() > UNINDEXED {
            let from = if self.list.len() == UNINDEXED + 1 { 0 } else { self.list.len() - 1 };
            let new = (from..).zip(&self.list[from..]);
            self.index.extend(new.filter_map(|(at, effect)| Some((effect.write()?.0.clone(), at))));
        }
    }

    pub fn list(&self) -> &[Effect] {
        &self.list
    }

    pub fn into_list(self) -> Vec<Effect> {
        self.list
    }

    /// The writes that the index lacks, newest first.
    fn unindexed(&self) -> impl Iterator<Item = (&Bytes, &Option<Bytes>)> {
        let list = if self.list.len() > UNINDEXED { &[] } else { &self.list[..] };
        list.iter().rev().filter_map(Effect::write)
    }
}

impl Layer for Effects {
    fn lookup(&self, key: &[u8]) -> Option<&Option<Bytes>> {
        let indexed = || self.list[*self.index.get(key)?].write();
        self.unindexed().find(|(own, _)| own[..] == *key).or_else(indexed).map(|(_, row)| row)
    }

    fn within(&self, range: KeyRange) -> impl DoubleEndedIterator<Item = (&Bytes, &Option<Bytes>)> {
        let mut unindexed =
            Vec::from_iter(self.unindexed().filter(|(key, _)| range.contains(*key)));
        unindexed.sort_by_key(|(key, _)| *key);
        unindexed.dedup_by_key(|(key, _)| *key);
        let indexed = self.index.range(range).filter_map(|(_, at)| self.list[*at].write());
        unindexed.into_iter().chain(indexed)
    }
}
