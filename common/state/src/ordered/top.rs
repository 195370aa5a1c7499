//! A top-k that is bounded both in items and in bytes.

use std::collections::BTreeMap;

use foreshore_model::{Item, limits};

use super::place::Place;
use crate::scan::weight_in_page;

/// The first items among those offered so far, up to a limit or the one that fills its bytes.
pub(super) struct TopK {
    /// A map, so that an item which is offered twice counts once.
    items: BTreeMap<Place, Item>,
    bytes: usize,
    max_items: u64,
    max_bytes: usize,
    is_full: bool,
}

fn weight(place: &Place, item: &Item) -> usize {
    place.key.0.len() + weight_in_page(item)
}

impl TopK {
    pub fn new(limit: Option<u64>, max_bytes: usize) -> Self {
        let max_items = limit.unwrap_or(u64::MAX);
        Self { items: BTreeMap::new(), bytes: 0, max_items, max_bytes, is_full: false }
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Once it is full, the place that an item must come before.
    pub fn last(&self) -> Option<&Place> {
        self.is_full.then(|| self.items.last_key_value())?.map(|(place, _)| place)
    }

    pub fn insert(&mut self, place: Place, item: Item) {
        let added = weight(&place, &item);
        if self.items.insert(place, item).is_none() {
            self.bytes += added;
        }
        while let Some((place, item)) = self.items.last_key_value() {
            let without = self.bytes - weight(place, item);
            if self.items.len() as u64 <= self.max_items && without < self.max_bytes {
                break;
            }
            self.items.pop_last();
            self.bytes = without;
        }
        self.is_full = self.items.len() as u64 == self.max_items || self.bytes >= self.max_bytes;
    }

    /// Removes a page of items from the front. Returns the place of the last, if more may follow.
    pub fn take_page(&mut self) -> (Vec<Item>, Option<Place>) {
        let most = self.items.len().min(limits::PAGE_BYTES / limits::ENVELOPE);
        let (mut items, mut bytes, mut last) = (Vec::with_capacity(most), 0, None);
        while bytes < limits::PAGE_BYTES
            && let Some((place, item)) = self.items.pop_first()
        {
            bytes += weight(&place, &item);
            items.push(item);
            last = Some(place);
        }
        (items, last.filter(|_| self.is_full || !self.items.is_empty()))
    }
}
