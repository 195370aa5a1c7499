//! Functions that read and write where the argument says.

use std::time::Duration;

use foreshore_plugin::{Delete, DeleteRange, Item, Put, Query, Result, Timestamp, Transaction};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

pub type Json = Box<RawValue>;

#[derive(Serialize)]
pub struct Context {
    caller: String,
    time: Timestamp,
    config: Json,
}

pub fn context(tx: &Transaction, _: IgnoredAny) -> Result<Context> {
    Ok(Context { caller: tx.caller(), time: tx.time(), config: tx.config()? })
}

#[derive(Deserialize)]
pub struct Place {
    pub ns: String,
    pub id: String,
    #[serde(default)]
    key: String,
}

/// The item's value, or `null`.
pub fn get(tx: &Transaction, Place { ns, id, key }: Place) -> Result<Option<Json>> {
    tx.get_key(&ns, &id, key).map(|item| item.json()).transpose()
}

/// Writes to the record that this item's value names.
pub fn mark(tx: &Transaction, Place { ns, id, key }: Place) -> Result<()> {
    let named: Option<String> = tx.get_key(&ns, &id, key).map(|item| item.json()).transpose()?;
    named.iter().for_each(|id| tx.put(Put::new(&ns, id, "true")));
    Ok(())
}

pub fn delete(tx: &Transaction, Place { ns, id, key }: Place) -> Result<()> {
    tx.delete(Delete::new(ns, id).key(key));
    Ok(())
}

#[derive(Deserialize)]
pub struct Range {
    ns: String,
    id: String,
    #[serde(default)]
    from: String,
    to: Option<String>,
    timestamp: Option<Timestamp>,
}

pub fn delete_range(tx: &Transaction, Range { ns, id, from, to, timestamp }: Range) -> Result<()> {
    tx.delete_range(DeleteRange { ns, id, from: from.into(), to: to.map(Into::into), timestamp });
    Ok(())
}

#[derive(Deserialize)]
pub struct Write {
    ns: String,
    id: String,
    #[serde(default)]
    key: String,
    value: Json,
    /// Spaces to follow the value, which make it larger than an argument can be.
    #[serde(default)]
    padding: usize,
    vector: Option<Vec<f32>>,
    timestamp: Option<Timestamp>,
    ttl_seconds: Option<u64>,
}

pub fn put(tx: &Transaction, write: Write) -> Result<()> {
    let value = write.value.get().to_owned() + &" ".repeat(write.padding);
    let mut put = Put::new(write.ns, write.id, value).key(write.key);
    if let Some(vector) = write.vector {
        put = put.vector(vector);
    }
    if let Some(timestamp) = write.timestamp {
        put = put.timestamp(timestamp);
    }
    if let Some(seconds) = write.ttl_seconds {
        put = put.ttl(Duration::from_secs(seconds));
    }
    tx.put(put);
    Ok(())
}

pub fn write_then_fail(tx: &Transaction, write: Write) -> Result<()> {
    put(tx, write)?;
    Err("failed after writing".into())
}

pub fn write_then_trap(tx: &Transaction, write: Write) -> Result<()> {
    put(tx, write)?;
    panic!("trapped after writing")
}

/// The record `id` if there is one, and otherwise all that start with `prefix`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Selection {
    pub ns: String,
    id: Option<String>,
    pub prefix: String,
    from_id: Option<String>,
    to_id: Option<String>,
    from: String,
    to: Option<String>,
    pub filter: Option<String>,
    pub params: Map<String, Value>,
    order_by: Option<String>,
    select: Option<String>,
    reverse: bool,
    pub keys_only: bool,
    pub limit: Option<u64>,
    /// The record of `ns` that the function then writes, if it is one that does.
    pub into: Option<String>,
    /// For `aggregate`.
    pub statistics: String,
    pub group_by: Option<String>,
    pub time_zone: Option<String>,
    /// For `search`.
    pub text: String,
    pub index: Option<String>,
}

impl Selection {
    pub fn query(&self) -> Query {
        let mut query = match &self.id {
            Some(id) => Query::record(&self.ns, id),
            None => Query::scope(&self.ns, &self.prefix),
        }
        .from(self.from.as_str());
        if let Some(to) = &self.to {
            query = query.to(to.as_str());
        }
        if let Some(filter) = &self.filter {
            query = query.filter(filter);
        }
        query = self.params.iter().fold(query, |it, (name, value)| it.param(name, value.clone()));
        query = self.from_id.iter().fold(query, Query::from_id);
        query = self.to_id.iter().fold(query, Query::to_id);
        query = self.order_by.iter().fold(query, Query::order_by);
        query = self.select.iter().fold(query, Query::select);
        if let Some(limit) = self.limit {
            query = query.limit(limit);
        }
        if self.reverse {
            query = query.reverse();
        }
        if self.keys_only { query.keys_only() } else { query }
    }
}

/// The id and key of each item selected.
pub fn scan(tx: &Transaction, selection: Selection) -> Result<Vec<(String, String)>> {
    tx.scan(selection.query()).map(|item| Ok((item.id, String::from_utf8(item.key)?))).collect()
}

/// The total of the items selected, which are integers.
pub fn sum(tx: &Transaction, selection: Selection) -> Result<i64> {
    let total = tx.scan(selection.query()).map(|item| item.json::<i64>()).sum::<Result<i64>>()?;
    if let Some(id) = selection.into {
        tx.put(Put::json(selection.ns, id, &total)?);
    }
    Ok(total)
}

#[derive(Deserialize)]
pub struct Transfer {
    ns: String,
    from: String,
    to: String,
    amount: i64,
}

/// Moves an amount between two balances, never overdrawing, and returns both as read back.
pub fn transfer(tx: &Transaction, Transfer { ns, from, to, amount }: Transfer) -> Result<[i64; 2]> {
    let balance = |id| tx.get(&ns, id).as_ref().map_or(Ok(0), Item::json::<i64>);
    let held = balance(&from)?;
    if held < amount {
        return Err(format!("insufficient funds: {from} holds {held}").into());
    }
    tx.put(Put::json(&ns, &from, &(held - amount))?);
    tx.put(Put::json(&ns, &to, &(balance(&to)? + amount))?);
    Ok([balance(&from)?, balance(&to)?])
}
