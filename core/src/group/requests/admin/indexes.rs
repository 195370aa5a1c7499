//! Creating and dropping indexes. Each node builds its own of vectors and of text, and the sweeper
//! builds those of fields.

use foreshore_engine::Txn;
use foreshore_model::plugin::PluginKind;
use foreshore_model::{
    Error, FieldIndex, Format, Namespace, Order, Result, TextIndex, VectorIndex, limits,
};
use foreshore_state::{Catalog, Entry, Snapshot};
use foreshore_text::Analyzer;

fn namespace(catalog: &Catalog, name: &str) -> Result<Namespace> {
    limits::check_name("namespace", name).and_then(|()| catalog.namespace(name).cloned())
}

fn check_new_index(catalog: &Catalog, ns: &str, index: &str) -> Result<Namespace> {
    limits::check_name("index", index)?;
    let ns = namespace(catalog, ns)?;
    limits::INDEXES.check(ns.index_names().count() + 1)?;
    if ns.index_names().any(|other| other == index) {
        return Err(Error::condition_failed(format!(
            "namespace {:?} has an index {index:?} already",
            ns.name
        )));
    }
    Ok(ns)
}

fn check_has_fields(ns: &Namespace) -> Result<()> {
    if ns.format != Format::Json {
        return Err(Error::invalid(format!(
            "namespace {:?} holds bytes, which have no fields",
            ns.name
        )));
    }
    Ok(())
}

pub(super) fn create_on_text(
    txn: &mut Txn<impl Snapshot>,
    ns: &str,
    index: TextIndex,
) -> Result<()> {
    index.validate()?;
    Analyzer::new(index.language.as_deref())?;
    let mut ns = check_new_index(txn.catalog(), ns, &index.name)?;
    check_has_fields(&ns)?;
    ns.text_indexes.push(index);
    txn.set_entry(Entry::Namespace(&ns.name), &ns)
}

pub(super) fn create_on_field(
    txn: &mut Txn<impl Snapshot>,
    ns: &str,
    name: String,
    fields: Order,
) -> Result<()> {
    let mut ns = check_new_index(txn.catalog(), ns, &name)?;
    check_has_fields(&ns)?;
    let number = txn.new_number()?;
    ns.field_indexes.push(FieldIndex::new(name, fields, number));
    txn.plan_field_indexes(&mut ns)?;
    txn.set_entry(Entry::Namespace(&ns.name), &ns)
}

pub(super) fn create(txn: &mut Txn<impl Snapshot>, ns: &str, index: VectorIndex) -> Result<()> {
    index.validate()?;
    let mut ns = check_new_index(txn.catalog(), ns, &index.name)?;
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
    ns.check_has_index(Some(name))?;
    ns.vector_indexes.retain(|index| index.name != name);
    ns.text_indexes.retain(|index| index.name != name);
    ns.field_indexes.retain(|index| index.name != name);
    txn.plan_field_indexes(&mut ns)?;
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
