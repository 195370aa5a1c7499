//! Functions for a namespace to use as its validator.

use foreshore_plugin::{Change, Result, Transaction};
use serde_json::Value;

/// Refuses to change an item that is `locked`, unless the author's claims say `unlocks`.
pub fn guard(tx: &Transaction, Change { author, before, after, .. }: Change) -> Result<()> {
    let Some(before) = before else { return Ok(()) };
    let unlocks = tx.claims::<Value>()?.is_some_and(|claims| claims["unlocks"] == true);
    let before: Value = before.json()?;
    if unlocks || before["locked"] != true {
        return Ok(());
    }
    let after = after.map(|after| after.json::<Value>()).transpose()?;
    let after = after.map_or("nothing".into(), |after| after.to_string());
    Err(format!("{author} may not change {before} to {after}").into())
}
