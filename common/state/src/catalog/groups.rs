//! An index from a name to the things that have it.

use imbl::{OrdMap, OrdSet};

/// Sets of ids, each under a name. Cloned in constant time.
#[derive(Clone, Debug, Default)]
pub(super) struct Groups(OrdMap<String, OrdSet<String>>);

impl Groups {
    pub fn insert(&mut self, name: &str, id: &str) {
        self.0.entry(name.to_owned()).or_default().insert(id.to_owned());
    }

    pub fn remove(&mut self, name: &str, id: &str) {
        let Some(ids) = self.0.get_mut(name) else { return };
        ids.remove(id);
        if ids.is_empty() {
            self.0.remove(name);
        }
    }

    pub fn get(&self, name: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.0.get(name).into_iter().flatten().map(String::as_str)
    }
}
