//! What became of the issuers after the commit at which a restore stops.
//!
//! An earlier entry could give back a withdrawn key, a wider template or a revoked user. So an issuer
//! that is restored gets the newest entry that the repository knows of, or stays removed.

use std::collections::HashMap;

use foreshore_engine::Txn;
use foreshore_model::user::Issuer;
use foreshore_model::{Result, Timestamp};
use foreshore_state::{Catalog, Entry, Snapshot};

/// By name, the newest entry and its time. None for a removal.
#[derive(Default)]
pub(super) struct LaterIssuers(HashMap<String, (Timestamp, Option<Issuer>)>);

/// The names of the issuers that stay removed, and of those whose users' access is as it was later.
#[derive(Default)]
pub(super) struct Kept {
    pub removed: Vec<String>,
    pub changed: Vec<String>,
}

impl LaterIssuers {
    pub fn observe(&mut self, name: &str, time: Timestamp, entry: Option<Issuer>) {
        if self.0.get(name).is_none_or(|(newest, _)| *newest <= time) {
            self.0.insert(name.into(), (time, entry));
        }
    }

    /// `after_gap` is the catalog of a backup that the log does not lead to, and that backup's time.
    pub fn apply(
        mut self,
        txn: &mut Txn<impl Snapshot>,
        after_gap: Option<(&Catalog, Timestamp)>,
    ) -> Result<Kept> {
        let (restored, mut kept) = (txn.catalog().issuers.clone(), Kept::default());
        for (name, old) in &restored {
            if let Some((later, time)) = after_gap {
                self.observe(name, time, later.issuers.get(name).map(|it| Issuer::clone(it)));
            }
            let Some((_, newest)) = self.0.remove(name) else { continue };
            match newest.filter(|newest| newest.issuer == old.issuer) {
                Some(newest) if newest == **old => {}
                Some(newest) => {
                    txn.set_entry(Entry::Issuer(name), &newest)?;
                    let has_only_new_keys = Issuer { keys: old.keys.clone(), ..newest } == **old;
                    kept.changed.extend((!has_only_new_keys).then(|| name.clone()));
                }
                None => {
                    txn.set_row(Entry::Issuer(name).key(), None)?;
                    kept.removed.push(name.clone());
                }
            }
        }
        Ok(kept)
    }
}
