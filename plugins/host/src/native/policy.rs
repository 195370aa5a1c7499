//! Translates between a policy's generated types and a [`Session`]. Only a core runs policies.

use foreshore_model::Timestamp;
use foreshore_model::plugin::Decision;
use wasmtime::Result;

use super::Store;
use super::bindings::policy_v0_1::PolicyPlugin;
use super::bindings::policy_v0_1::exports::foreshore::plugin::policy;
use super::bindings::policy_v0_1::foreshore::plugin::compaction;
use crate::call::Subject;
use crate::session::{Entry, EntryPage, Returned, Session};

impl PolicyPlugin {
    pub(crate) fn compact(
        &self,
        store: &mut Store,
        subject: &Subject,
    ) -> Returned<Option<Timestamp>> {
        let subject = policy::Subject {
            ns: subject.ns.clone(),
            id: subject.id.clone(),
            time: subject.time.as_micros(),
            horizon: subject.horizon.map(Timestamp::as_micros),
        };
        let returned = self.foreshore_plugin_policy().call_compact(store, &subject)?;
        Ok(returned.map(|again| again.map(Timestamp::from_micros)))
    }
}

impl compaction::Host for Session {
    fn get(&mut self, key: Vec<u8>) -> Result<Option<compaction::Entry>> {
        Ok(self.get_entry(&key)?.map(Into::into))
    }

    fn begin(&mut self, reverse: bool, keys_only: bool) -> Result<u32> {
        self.begin_pass(reverse, keys_only)
    }

    fn read(&mut self, pass: u32) -> Result<compaction::Page> {
        let EntryPage { entries, more } = self.read_pass(pass)?;
        Ok(compaction::Page { entries: entries.into_iter().map(Into::into).collect(), more })
    }

    fn drop_item(&mut self, key: Vec<u8>) -> Result<()> {
        self.decide(Decision::Drop { key: key.into() })
    }

    fn rewrite(&mut self, key: Vec<u8>, value: Vec<u8>) -> Result<()> {
        self.decide(Decision::Rewrite { key: key.into(), value: value.into() })
    }

    fn summarise(&mut self, sources: Vec<Vec<u8>>, key: Vec<u8>, value: Vec<u8>) -> Result<()> {
        let sources = sources.into_iter().map(Into::into).collect();
        self.decide(Decision::Summarise { sources, key: key.into(), value: value.into() })
    }

    fn tolerate_puts(&mut self) -> Result<()> {
        Session::tolerate_puts(self)
    }
}

impl From<Entry> for compaction::Entry {
    fn from(Entry { item, keys_only }: Entry) -> Self {
        let vector = item.vector.filter(|_| !keys_only);
        Self {
            key: item.key.into(),
            size: item.large.as_ref().map_or(item.value.len() as u64, |large| large.len),
            value: (!keys_only && item.large.is_none()).then(|| item.value.into()),
            vector: vector.map(|vector| vector.components().collect()),
            timestamp: item.timestamp.as_micros(),
            expires_at: item.expires_at.map(Timestamp::as_micros),
        }
    }
}
