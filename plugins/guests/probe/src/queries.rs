//! Functions that sort, aggregate, search and patch as the argument says.

use foreshore_plugin::{GroupBy, Patch, Put, Result, Search, Transaction};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::to_raw_value;

use crate::data::{Json, Selection};

/// The id and value of each item selected.
pub fn values(tx: &Transaction, selection: Selection) -> Result<Vec<(String, Json)>> {
    tx.scan(selection.query()).map(|item| Ok((item.id.clone(), item.json()?))).collect()
}

/// One more than the first number selected, which it writes too.
pub fn next_number(tx: &Transaction, selection: Selection) -> Result<u64> {
    let first = tx.scan(selection.query()).next().map(|item| item.json::<u64>()).transpose()?;
    let next = first.unwrap_or(0) + 1;
    write(tx, &selection, &next).map(|()| next)
}

/// The statistics, or a list of groups with theirs. It writes the answer too.
pub fn aggregate(tx: &Transaction, asked: Selection) -> Result<Json> {
    let answer: Json = match &asked.group_by {
        None => tx.aggregate(asked.query(), &asked.statistics)?,
        Some(terms) => {
            let by = asked.time_zone.iter().fold(GroupBy::new(terms), GroupBy::time_zone);
            let groups: Vec<(Json, Json)> = tx.groups(asked.query(), &asked.statistics, by)?;
            to_raw_value(&groups)?
        }
    };
    write(tx, &asked, &answer).map(|()| answer)
}

/// The id, score and length of each hit. It then writes an item whose `name` is the text.
pub fn search(tx: &Transaction, asked: Selection) -> Result<Vec<(String, f32, usize)>> {
    let mut search = Search::keywords(&asked.ns, &asked.prefix, &asked.text);
    search = asked.index.iter().fold(search, Search::index);
    search = asked.limit.iter().fold(search, |it, k| it.k(*k as u32));
    search = asked.filter.iter().fold(search, Search::filter);
    search = asked.params.iter().fold(search, |it, (name, value)| it.param(name, value.clone()));
    let hits = tx.search(if asked.keys_only { search.keys_only() } else { search });
    write(tx, &asked, &json!({"name": asked.text}))?;
    Ok(hits.into_iter().map(|hit| (hit.item.id, hit.score, hit.item.value.len())).collect())
}

fn write(tx: &Transaction, selection: &Selection, value: &impl serde::Serialize) -> Result<()> {
    if let Some(id) = &selection.into {
        tx.put(Put::json(&selection.ns, id, value)?);
    }
    Ok(())
}

#[derive(Deserialize)]
pub struct Patches {
    ns: String,
    changes: Vec<Change>,
    then: Option<Selection>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Change {
    id: String,
    key: String,
    merge: Option<Json>,
    add: Vec<(String, String)>,
    if_exists: bool,
}

/// Makes the changes, and returns the [`values`] that `then` selects.
pub fn patch(tx: &Transaction, asked: Patches) -> Result<Option<Vec<(String, Json)>>> {
    for Change { id, key, merge, add, if_exists } in asked.changes {
        let mut patch = Patch::new(&asked.ns, id).key(key);
        patch = merge.iter().fold(patch, |it, json| it.merge(json.get()));
        patch = add.into_iter().fold(patch, |it, (field, by)| it.add(field, by));
        tx.patch(if if_exists { patch.if_exists() } else { patch });
    }
    asked.then.map(|selection| values(tx, selection)).transpose()
}
