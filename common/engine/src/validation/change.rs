//! A change to one item, as a validator is shown it, and the wording of refusals.

use bytes::Bytes;
use foreshore_model::catalog::Member;
use foreshore_model::item_json::{write_bytes, write_field, write_json};
use foreshore_model::merge::Cell;
use foreshore_model::{
    Call, DeleteRange, Error, Format, Item, Mode, Namespace, Query, Result, Timestamp,
};
use foreshore_state::{Reader, Snapshot};

pub struct Change<'a> {
    pub ns: &'a Namespace,
    pub id: &'a str,
    pub key: Bytes,
    pub before: Option<Item>,
    pub after: Option<Item>,
}

/// How a validator's call ended.
pub struct Returned {
    pub value: Result<Bytes>,
    pub has_written: bool,
}

impl<'a> Change<'a> {
    pub fn new(
        (ns, id, key): (&'a Namespace, &'a str, &[u8]),
        before: Option<&Cell>,
        after: Option<&Cell>,
    ) -> Self {
        let item =
            |cell: Option<&Cell>| cell?.clone().into_item(String::new(), Bytes::new(), false);
        Self { ns, id, key: Bytes::copy_from_slice(key), before: item(before), after: item(after) }
    }

    /// The call of the namespace's validator.
    pub fn call(&self, author: &Member) -> Call {
        let mut json = b"{\"ns\":".to_vec();
        write_json(&mut json, &self.ns.name);
        write_field(&mut json, "format", &self.ns.format);
        write_field(&mut json, "id", self.id);
        write_bytes(&mut json, "key", &self.key);
        write_field(&mut json, "author", &author.name);
        for (name, item) in [(",\"before\":", &self.before), (",\"after\":", &self.after)] {
            json.extend_from_slice(name.as_bytes());
            match item {
                Some(item) => write_content(&mut json, item, self.ns.format),
                None => json.extend_from_slice(b"null"),
            }
        }
        json.push(b'}');
        let (plugin, function) = self.ns.validator().unwrap_or_default();
        Call::new(plugin, function, json)
    }

    /// Any doubt about what the function meant is a refusal.
    pub fn verdict(&self, Returned { value, has_written }: Returned) -> Result<()> {
        let verdict = value.and_then(|value| match value.trim_ascii() {
            _ if has_written => Err(Error::plugin("it wrote, and a validator may only read")),
            b"null" | b"true" => Ok(()),
            b"false" => Err(Error::plugin("it returned false")),
            _ => Err(Error::plugin("a validator must return nothing, true, false or an error")),
        });
        let (ns, item) = (&self.ns.name, place(self.id, &self.key));
        verdict.map_err(|error| {
            error.context(format_args!("the validator of namespace {ns:?} refused {item}"))
        })
    }
}

/// A value that is stored in chunks is left out.
fn write_content(json: &mut Vec<u8>, item: &Item, format: Format) {
    json.extend_from_slice(b"{\"size\":");
    write_json(json, &item.large.as_ref().map_or(item.value.len() as u64, |large| large.len));
    match format {
        _ if item.large.is_some() => {}
        Format::Json => {
            json.extend_from_slice(b",\"value\":");
            json.extend_from_slice(&item.value);
        }
        Format::Bytes => write_bytes(json, "value", &item.value),
    }
    write_field(json, "timestamp", &item.timestamp);
    if let Some(expires_at) = item.expires_at {
        write_field(json, "expires_at", &expires_at);
    }
    if let Some(vector) = &item.vector {
        write_field(json, "vector", &vector.components().collect::<Vec<_>>());
    }
    json.push(b'}');
}

fn place(id: &str, key: &[u8]) -> String {
    match key {
        b"" => format!("item {id:?}"),
        key => format!("item {id:?} key \"{}\"", key.escape_ascii()),
    }
}

/// Says which item a schema has refused.
pub fn breach(ns: &Namespace, id: &str, key: &[u8], error: Error) -> Error {
    error.context(format_args!("the schema of namespace {:?} refused {}", ns.name, place(id, key)))
}

/// Passes on each change that a range delete makes. `go_on` is asked between pages, and may end it.
pub fn for_each_deletion<S: Snapshot>(
    reader: &Reader<S>,
    ns: &Namespace,
    (delete, stamp): (&DeleteRange, Timestamp),
    go_on: &dyn Fn() -> Result<()>,
    each: &mut dyn FnMut(Change<'_>) -> Result<()>,
) -> Result<()> {
    let change = |key, before| Change { ns, id: &delete.id, key, before, after: None };
    let mut query = Query::record(&delete.ns, &delete.id).from(delete.from.clone());
    query.to = delete.to.clone();
    let mut has_found_any = false;
    loop {
        go_on()?;
        let page = reader.page(&query, || true)?;
        let is_hidden = |item: &Item| ns.mode == Mode::Serial || item.timestamp <= stamp;
        for item in page.items.into_iter().filter(is_hidden) {
            has_found_any = true;
            each(change(item.key.clone(), Some(item)))?;
        }
        query.resume = page.next;
        if query.resume.is_none() {
            break;
        }
    }
    // In timestamp mode, a delete of nothing still keeps older writes out.
    match has_found_any || ns.mode == Mode::Serial {
        true => Ok(()),
        false => each(change(delete.from.clone(), None)),
    }
}
