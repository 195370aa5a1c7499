//! A policy's side of a session.
//!
//! Each page renews the call's allowances, so a record may be of any width. A call still ends,
//! because a pass only moves forward and there are only so many passes.

use foreshore_model::plugin::Decision;
use foreshore_model::{ErrorKind, Item, PageToken, limits};
use wasmtime::{Error, Result, bail, ensure};

use super::{Access, LentRecord, Session, bad_request};

const MAX_PASSES: usize = 8;

pub(crate) struct Pass {
    reverse: bool,
    keys_only: bool,
    resume: Option<PageToken>,
    ended: bool,
}

/// An item, and whether the policy asked to go without its value.
pub(crate) struct Entry {
    pub item: Item,
    pub keys_only: bool,
}

pub(crate) struct EntryPage {
    pub entries: Vec<Entry>,
    pub more: bool,
}

impl Session {
    fn record(&mut self) -> Result<(&mut dyn LentRecord, &mut Vec<Pass>)> {
        match &mut self.access {
            Access::Record(record, passes) => Ok((&mut **record, passes)),
            _ => bail!("it used the record outside a call of its policy"),
        }
    }

    pub fn get_entry(&mut self, key: &[u8]) -> Result<Option<Entry>> {
        limits::KEY.check(key.len()).map_err(bad_request)?;
        self.admit(key.len())?;
        let item = self.record()?.0.get(key)?;
        self.host_bytes.spend(item.as_ref().map_or(0, Item::weight))?;
        Ok(item.map(|item| Entry { item, keys_only: false }))
    }

    pub fn begin_pass(&mut self, reverse: bool, keys_only: bool) -> Result<u32> {
        let (_, passes) = self.record()?;
        ensure!(passes.len() < MAX_PASSES, "passed the limit of {MAX_PASSES} passes over a record");
        passes.push(Pass { reverse, keys_only, resume: None, ended: false });
        Ok(passes.len() as u32 - 1)
    }

    pub fn read_pass(&mut self, pass: u32) -> Result<EntryPage> {
        let ran = self.time_spent();
        let (record, passes) = self.record()?;
        let Some(pass) = passes.get_mut(pass as usize).filter(|pass| !pass.ended) else {
            bail!("read from a pass that has ended, or was never begun");
        };
        let page = record.page(pass.reverse, pass.resume.take());
        let page = page.map(|page| {
            (pass.ended, pass.resume) = (page.next.is_none(), page.next);
            let entry = |item| Entry { item, keys_only: pass.keys_only };
            EntryPage { entries: page.items.into_iter().map(entry).collect(), more: !pass.ended }
        });
        self.renew(ran);
        Ok(page?)
    }

    pub fn decide(&mut self, decision: Decision) -> Result<()> {
        self.admit(decision.weight())?;
        self.record()?.0.decide(decision).map_err(|error| match error.kind() {
            ErrorKind::Invalid => bad_request(error),
            _ => Error::from(error),
        })
    }

    pub fn tolerate_puts(&mut self) -> Result<()> {
        self.record().map(|(record, _)| record.tolerate_puts())
    }
}
