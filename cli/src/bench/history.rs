//! What has been written, and so what a read may return.
//!
//! The writes to a key are numbered from 1 as they begin; generation 0 is the key's absence. Writes
//! that overlap may take effect in any order. But a handle reads its own writes, so once one is
//! acknowledged, no later read may show a write that had ended before that one began.

use std::collections::{BTreeMap, BTreeSet};

use super::values::Key;

#[derive(Default)]
pub struct History {
    keys: BTreeMap<Key, Generations>,
    /// Writes that may yet take effect. One whose outcome is unknown stays for good.
    open: BTreeSet<(Key, u64)>,
}

#[derive(Clone, Copy, Default)]
struct Generations {
    oldest_readable: u64,
    newest: u64,
}

/// A write that has begun.
pub struct Attempt {
    pub key: Key,
    pub generation: u64,
    oldest_overlapping: u64,
}

/// The oldest generation that a read may show, taken as it begins.
#[derive(Clone, Copy)]
pub struct Expected {
    key: Key,
    oldest: u64,
}

/// What was wrong with a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Anomaly {
    Missing(Key),
    Stale(Key),
    NeverWritten(Key),
    /// A scan had too many items, or keys that are out of order or were never written.
    Disordered(Key),
}

impl std::fmt::Display for Anomaly {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Missing(key) => write!(f, "key {key} is missing"),
            Self::Stale(key) => write!(f, "key {key} has a value that had been replaced"),
            Self::NeverWritten(key) => write!(f, "key {key} has a value that was never written"),
            Self::Disordered(key) => write!(f, "a scan from key {key} has a key out of place"),
        }
    }
}

impl History {
    pub fn begin(&mut self, key: Key) -> Attempt {
        let generations = self.keys.entry(key).or_default();
        generations.newest += 1;
        let generation = generations.newest;
        let earlier = self.open.range((key, 0)..(key, generation)).next();
        let oldest_overlapping = earlier.map_or(generation, |(_, oldest)| *oldest);
        self.open.insert((key, generation));
        Attempt { key, generation, oldest_overlapping }
    }

    pub fn acknowledged(&mut self, attempt: Attempt) {
        let oldest = &mut self.keys.entry(attempt.key).or_default().oldest_readable;
        *oldest = attempt.oldest_overlapping.max(*oldest);
        self.open.remove(&(attempt.key, attempt.generation));
    }

    pub fn refused(&mut self, attempt: Attempt) {
        self.open.remove(&(attempt.key, attempt.generation));
    }

    pub fn expect(&self, key: Key) -> Expected {
        Expected { key, oldest: self.keys.get(&key).map_or(0, |it| it.oldest_readable) }
    }

    /// The first `length` keys from `from` on that are sure to be there.
    pub fn expect_scan(&self, from: Key, length: usize) -> Vec<Expected> {
        let known = self.keys.range(from..);
        let known = known.map(|(key, it)| Expected { key: *key, oldest: it.oldest_readable });
        known.filter(|it| it.oldest > 0).take(length).collect()
    }

    pub fn check(
        &self,
        Expected { key, oldest }: Expected,
        generation: u64,
    ) -> Result<(), Anomaly> {
        match generation {
            0 if oldest > 0 => Err(Anomaly::Missing(key)),
            _ if generation < oldest => Err(Anomaly::Stale(key)),
            _ if generation > self.keys.get(&key).map_or(0, |it| it.newest) => {
                Err(Anomaly::NeverWritten(key))
            }
            _ => Ok(()),
        }
    }

    /// Keys that were being inserted may be among those found, and push others past the end.
    pub fn check_scan(
        &self,
        from: Key,
        length: usize,
        expected: &[Expected],
        found: &[(Key, u64)],
    ) -> Result<(), Anomaly> {
        let ascends = found.is_sorted_by(|before, after| before.0 < after.0);
        if !ascends || found.len() > length || found.first().is_some_and(|first| first.0 < from) {
            return Err(Anomaly::Disordered(from));
        }
        let mut expected = expected.iter().copied().peekable();
        for &(key, generation) in found {
            match expected.next_if(|next| next.key <= key) {
                Some(skipped) if skipped.key < key => return Err(Anomaly::Missing(skipped.key)),
                known => self.check(known.unwrap_or(Expected { key, oldest: 0 }), generation)?,
            }
        }
        match expected.next() {
            Some(left) if found.len() < length => Err(Anomaly::Missing(left.key)),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(history: &mut History, key: Key) {
        let attempt = history.begin(key);
        history.acknowledged(attempt);
    }

    #[test]
    fn a_read_shows_the_last_write_that_ended_before_it_or_a_later_one() {
        let (mut history, key) = (History::default(), Key::of(0));
        assert_eq!(history.check(history.expect(key), 0), Ok(()));
        write(&mut history, key);
        let early = history.expect(key);
        write(&mut history, key);
        assert_eq!([1, 2].map(|it| history.check(early, it)), [Ok(()); 2]);
        assert_eq!(
            [0, 1, 2, 3].map(|it| history.check(history.expect(key), it)),
            [
                Err(Anomaly::Missing(key)),
                Err(Anomaly::Stale(key)),
                Ok(()),
                Err(Anomaly::NeverWritten(key))
            ]
        );
    }

    #[test]
    fn either_of_two_writes_that_overlap_may_win() {
        let (mut history, key) = (History::default(), Key::of(0));
        let slow = history.begin(key);
        write(&mut history, key);
        history.acknowledged(slow);
        assert_eq!([1, 2].map(|it| history.check(history.expect(key), it)), [Ok(()); 2]);
        write(&mut history, key);
        assert_eq!(history.check(history.expect(key), 2), Err(Anomaly::Stale(key)));
    }

    #[test]
    fn a_scan_has_every_key_in_order_and_may_have_new_ones() {
        let mut keys = [0, 1, 2, 3].map(Key::of);
        keys.sort();
        let ([a, new, b, c], mut history) = (keys, History::default());
        [a, b, c].into_iter().for_each(|key| write(&mut history, key));
        let expected = history.expect_scan(a, 3);
        let check = |history: &History, found: &[Key]| {
            history.check_scan(a, 3, &expected, &Vec::from_iter(found.iter().map(|key| (*key, 1))))
        };
        assert_eq!(check(&history, &[a, b, c]), Ok(()));
        assert_eq!(check(&history, &[a, c]), Err(Anomaly::Missing(b)));
        assert_eq!(check(&history, &[a, b]), Err(Anomaly::Missing(c)));
        assert_eq!(check(&history, &[a, c, b]), Err(Anomaly::Disordered(a)));
        assert_eq!(check(&history, &[a, new, b]), Err(Anomaly::NeverWritten(new)));
        history.begin(new);
        assert_eq!(check(&history, &[a, new, b]), Ok(()));
        assert_eq!(check(&history, &[a, new, b, c]), Err(Anomaly::Disordered(a)));
    }
}
