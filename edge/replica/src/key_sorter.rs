//! Sorting many keys that share long prefixes, as the entries of an index do.
//!
//! Comparing whole keys would read each prefix again and again, from all over memory. So the keys
//! are sorted by a number made of their first few bytes, those that tie by the next few, and so on.

use std::ops::Range;

use bytes::Bytes;

/// How many of a key's bytes a digit has.
const DIGIT_BYTES: usize = 7;
/// The last byte of a digit after which its key goes on.
const CONTINUES: u8 = DIGIT_BYTES as u8 + 1;

#[derive(Default)]
pub(crate) struct KeySorter {
    /// All the keys, end to end.
    bytes: Vec<u8>,
    keys: Vec<Key>,
}

struct Key {
    digit: u64,
    span: Range<usize>,
}

/// The first bytes of `rest`, padded with zeros, and then its length, which tells those from its own.
fn digit_of(rest: &[u8]) -> u64 {
    let mut digit = [0; DIGIT_BYTES + 1];
    match rest.first_chunk() {
        Some(first) => digit = *first,
        None => digit[..rest.len()].copy_from_slice(rest),
    }
    digit[DIGIT_BYTES] = rest.len().min(CONTINUES.into()) as u8;
    u64::from_be_bytes(digit)
}

impl KeySorter {
    pub fn push(&mut self, key: &[u8]) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(key);
        self.keys.push(Key { digit: 0, span: start..self.bytes.len() });
    }

    /// In ascending order. They share one allocation.
    pub fn into_sorted(self) -> impl Iterator<Item = Bytes> {
        let Self { bytes, mut keys } = self;
        // Each run of keys that are yet to be sorted, and how many bytes they are known to share.
        let mut runs = vec![(0..keys.len(), 0)];
        while let Some((run, shared)) = runs.pop() {
            let (mut start, run) = (run.start, &mut keys[run]);
            for key in &mut *run {
                key.digit = digit_of(&bytes[key.span.start + shared..key.span.end]);
            }
            run.sort_unstable_by_key(|key| key.digit);
            for tied in run.chunk_by(|a, b| a.digit == b.digit) {
                if tied.len() > 1 && tied[0].digit as u8 == CONTINUES {
                    runs.push((start..start + tied.len(), shared + DIGIT_BYTES));
                }
                start += tied.len();
            }
        }
        let bytes = Bytes::from(bytes);
        keys.into_iter().map(move |key| bytes.slice(key.span))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_sorted_wherever_they_differ_or_end() {
        assert_eq!(KeySorter::default().into_sorted().count(), 0);
        let tails: [&[u8]; 7] = [&[255], &[], &[0, 0], &[8], &[0], &[0, 1], &[8]];
        let mut keys = Vec::new();
        for fill in [8, 0, 255] {
            for shared in (0..=3 * DIGIT_BYTES).rev() {
                keys.extend(tails.map(|tail| [&vec![fill; shared][..], tail].concat()));
            }
        }
        let mut sorter = KeySorter::default();
        keys.iter().for_each(|key| sorter.push(key));
        keys.sort();
        assert_eq!(Vec::from_iter(sorter.into_sorted()), keys);
    }
}
