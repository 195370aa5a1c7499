//! An index from a name to the things that have it.

use std::sync::Arc;

use super::by_name::{ByName, NameSet};

/// Sets of ids, each under a name. Cloned in constant time.
#[derive(Clone, Debug, Default)]
pub(super) struct Groups(ByName<NameSet>);

impl Groups {
    pub fn insert(&mut self, name: &str, id: &str) {
        let mut ids = self.0.remove(name).unwrap_or_default();
        Arc::make_mut(&mut ids).insert(id);
        self.0.insert(name.to_owned(), ids);
    }

    pub fn remove(&mut self, name: &str, id: &str) {
        let Some(mut ids) = self.0.remove(name) else { return };
        Arc::make_mut(&mut ids).remove(id);
        if !ids.is_empty() {
            self.0.insert(name.to_owned(), ids);
        }
    }

    pub fn get(&self, name: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.0.get(name).map(|ids| ids.iter()).into_iter().flatten().map(String::as_str)
    }
}
