//! Creating and dropping indexes. The catalog only defines them; each node builds its own.

use foreshore_engine::Txn;
use foreshore_model::plugin::PluginKind;
use foreshore_model::{Error, Namespace, Result, VectorIndex, limits};
use foreshore_state::{Catalog, Entry, Snapshot};

fn namespace(catalog: &Catalog, name: &str) -> Result<Namespace> {
    limits::check_name("namespace", name).and_then(|()| catalog.namespace(name).cloned())
}

pub(super) fn create(txn: &mut Txn<impl Snapshot>, ns: &str, index: VectorIndex) -> Result<()> {
    index.validate()?;
    let mut ns = namespace(txn.catalog(), ns)?;
    limits::INDEXES.check(ns.vector_indexes.len() + 1)?;
    if ns.vector_indexes.iter().any(|other| other.name == index.name) {
        return Err(Error::condition_failed(format!(
            "namespace {:?} has an index {:?} already",
            ns.name, index.name
        )));
    }
    if let Some(VectorIndex { name, dim, .. }) =
        ns.vector_indexes.iter().find(|other| other.dim != index.dim)
    {
        return Err(Error::invalid(format!(
            "an item has one vector, and index {name:?} holds those of {:?} to {dim} dimensions",
            ns.name
        )));
    }
    if let Some(plugin) = index.plugin() {
        txn.catalog().plugin(plugin)?.check_kind(PluginKind::Metric)?;
    }
    ns.vector_indexes.push(index);
    txn.set_entry(Entry::Namespace(&ns.name), &ns)
}

pub(super) fn drop(txn: &mut Txn<impl Snapshot>, ns: &str, name: &str) -> Result<()> {
    let mut ns = namespace(txn.catalog(), ns)?;
    let _exists = ns.vector_index(Some(name))?;
    ns.vector_indexes.retain(|index| index.name != name);
    txn.set_entry(Entry::Namespace(&ns.name), &ns)
}

/// For a plugin that is about to stop being a metric.
pub(super) fn check_unused(catalog: &Catalog, plugin: &str) -> Result<()> {
    for ns in catalog.namespaces.values() {
        if let Some(index) = ns.vector_indexes.iter().find(|index| index.plugin() == Some(plugin)) {
            return Err(Error::condition_failed(format!(
                "plugin {plugin:?} is in use as the metric of an index; first `index drop {} {}`",
                ns.name, index.name
            )));
        }
    }
    Ok(())
}
