//! A stable sort that is compiled once.
//!
//! The standard library's sorts add 4 to 10 kB of code for each comparison that they are given. This
//! one sorts indexes through a dynamic call, so it is for lists that are short or seldom sorted.

use std::cmp::Ordering;

/// As [`slice::sort_by`]. It allocates nothing if the items are in order.
pub fn sort_by<T>(items: &mut [T], mut compare: impl FnMut(&T, &T) -> Ordering) {
    if let Some(order) = order_of(items.len(), &mut |a, b| compare(&items[a], &items[b])) {
        permute(order, &mut |a, b| items.swap(a, b));
    }
}

/// For each place, the index of the item that belongs there. None if no item has to move.
fn order_of(len: usize, compare: &mut dyn FnMut(usize, usize) -> Ordering) -> Option<Vec<usize>> {
    if (1..len).all(|next| compare(next - 1, next).is_le()) {
        return None;
    }
    let mut order = Vec::from_iter(0..len);
    order.sort_by(|a, b| compare(*a, *b));
    Some(order)
}

/// Follows each cycle of the permutation, marking the places that it has filled.
fn permute(mut order: Vec<usize>, swap: &mut dyn FnMut(usize, usize)) {
    for start in 0..order.len() {
        let mut place = start;
        while order[place] != start {
            let source = std::mem::replace(&mut order[place], place);
            swap(place, source);
            place = source;
        }
        order[place] = place;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_short_list_is_sorted_as_the_standard_library_does_with_ties_in_order() {
        for len in 0..=6 {
            for digits in 0..4u32.pow(len) {
                let mut items = Vec::from_iter((0..len).map(|at| (digits >> (2 * at) & 3, at)));
                let mut expected = items.clone();
                expected.sort_by_key(|(key, _)| *key);
                sort_by(&mut items, |a, b| a.0.cmp(&b.0));
                assert_eq!(items, expected);
            }
        }
    }
}
