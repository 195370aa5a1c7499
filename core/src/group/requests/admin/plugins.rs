//! Deploying, rolling back and removing plugins.
//!
//! Components are items, so they are chunked, replicated and swept as any data is. A plugin's entry
//! and its components change in one commit, so every node switches version at one position.

use std::collections::BTreeSet;
use std::sync::Arc;

use foreshore_engine::{Checked, Txn};
use foreshore_model::catalog::{PLUGIN_NAMESPACE, Plugin, PluginSettings, plugin_record};
use foreshore_model::plugin::PluginKind;
use foreshore_model::{
    Delete, Error, Grant, Item, Namespace, Op, Put, Result, Scope, Timestamp, Value, Write, json,
    limits,
};
use foreshore_server::blocking;
use foreshore_state::{Catalog, Entry, Snapshot};

use crate::group::Group;

impl Group {
    /// Compiles the component, so that what cannot run is refused now and not at its first call.
    pub(super) async fn check_plugin(
        self: &Arc<Self>,
        name: String,
        component: Value,
        settings: PluginSettings,
    ) -> Result<Checked> {
        self.check_disk_space()?;
        limits::check_name("plugin", &name)?;
        Grant { read: settings.read.clone(), write: settings.write.clone(), ..Grant::default() }
            .validate()?;
        if let Some(config) = &settings.config {
            limits::PLUGIN_CONFIG.check(config.len())?;
            json::validate(config.as_bytes()).map_err(|error| error.context("the config"))?;
        }
        let mut stored = Item { id: plugin_record(&name), ..Item::default() };
        match component {
            Value::Inline(bytes) => stored.value = bytes,
            Value::Large(large) => {
                limits::PLUGIN.check(large.len.try_into().unwrap_or(usize::MAX))?;
                stored.large = Some(large);
            }
        }
        let (group, view) = (self.clone(), self.view());
        blocking(move || {
            view.reader(Timestamp::MIN)
                .load(view.catalog().namespace(PLUGIN_NAMESPACE)?, &mut stored)?;
            // Compiling may take long, and a view holds on to old rows.
            drop(view);
            group.plugins().check(&name, stored.value, settings)
        })
        .await
    }
}

pub(super) fn deploy(txn: &mut Txn<impl Snapshot>, new: Plugin, component: Value) -> Result<()> {
    let (old, name) = (txn.catalog().plugins.get(&new.name).cloned(), new.name.clone());
    if old.as_ref().is_none_or(|old| old.hashes().all(|kept| kept != new.hash)) {
        let put = Put { value: component, ..Put::new(PLUGIN_NAMESPACE, plugin_record(&name), "") };
        write_component(txn, put.key(new.hash.clone()))?;
    }
    let new = Plugin { deployed_at: txn.now(), ..new };
    let new = match old {
        Some(old) => Plugin::clone(&old).replaced_by(new),
        None => new,
    };
    replace(txn, &name, Some(new))
}

pub(super) fn roll_back(txn: &mut Txn<impl Snapshot>, name: &str) -> Result<()> {
    let previous = Plugin::clone(txn.catalog().plugin(name)?).rolled_back(txn.now())?;
    replace(txn, name, Some(previous))
}

pub(super) fn remove(txn: &mut Txn<impl Snapshot>, name: &str) -> Result<()> {
    txn.catalog().plugin(name)?;
    replace(txn, name, None)
}

/// Lets go of the replaced versions whose time is up.
pub(crate) fn forget_old_versions(txn: &mut Txn<&impl Snapshot>) -> Result<()> {
    for (name, plugin) in &txn.catalog().plugins.clone() {
        let mut plugin = Plugin::clone(plugin);
        if plugin.forget_old_versions(txn.now()) {
            replace(txn, name, Some(plugin))?;
        }
    }
    Ok(())
}

/// Refuses a name that is not that of a deployed policy.
pub(crate) fn check_policy(catalog: &Catalog, name: &str) -> Result<()> {
    catalog.plugin(name)?.check_kind(PluginKind::Policy)
}

/// Refuses a namespace whose validator is not a function of a deployed plugin.
pub(super) fn check_validator(catalog: &Catalog, ns: &Namespace) -> Result<()> {
    let Some((name, function)) = ns.validator() else { return Ok(()) };
    let plugin = catalog.plugin(name)?;
    plugin.check_kind(PluginKind::Function)?;
    if plugin.functions.iter().any(|it| it == function) {
        return Ok(());
    }
    Err(Error::not_found(format!(
        "plugin {name:?} has no function {function:?}; it has {}, and `{name}:FUNCTION` names one",
        plugin.functions.join(", ")
    )))
}

/// Refuses to leave a namespace without its validator. `new` is what plugin `name` is to become.
fn check_keeps_validators(catalog: &Catalog, name: &str, new: Option<&Plugin>) -> Result<()> {
    for ns in catalog.namespaces.values() {
        if let Some((_, function)) = ns.validator().filter(|(plugin, _)| *plugin == name)
            && new.is_none_or(|new| new.functions.iter().all(|it| it != function))
        {
            return Err(Error::condition_failed(format!(
                "function {function:?} of plugin {name:?} is in use as the validator of {0:?}; first \
                 lift it, as with `ns alter {0} --validator none`",
                ns.name
            )));
        }
    }
    Ok(())
}

fn replace(txn: &mut Txn<impl Snapshot>, name: &str, new: Option<Plugin>) -> Result<()> {
    let catalog = txn.catalog().clone();
    let old = catalog.plugins.get(name).map(Arc::as_ref);
    if old == new.as_ref() {
        return Ok(());
    }
    if new.as_ref().is_none_or(|new| new.kind != PluginKind::Metric) {
        super::indexes::check_unused(&catalog, name)?;
    }
    check_keeps_validators(&catalog, name, new.as_ref())?;
    let is_user = |ns: &&Arc<Namespace>| ns.rules.policy.as_deref() == Some(name);
    let users: Vec<_> = catalog.namespaces.values().filter(is_user).collect();
    if let [user, ..] = users[..]
        && new.as_ref().is_none_or(|new| new.kind != PluginKind::Policy)
    {
        let all: Vec<_> = users.iter().map(|ns| format!("{:?}", ns.name)).collect();
        return Err(Error::condition_failed(format!(
            "plugin {name:?} is in use as the policy of {}; first lift it, as with \
             `ns alter {} --policy none`",
            all.join(", "),
            user.name
        )));
    }
    if old.map(|old| old.deployed_at) != new.as_ref().map(|new| new.deployed_at) {
        users.into_iter().try_for_each(|ns| txn.set_namespace(Namespace::clone(ns)))?;
    }
    let [held, kept] = [old, new.as_ref()]
        .map(|plugin| plugin.into_iter().flat_map(Plugin::hashes).collect::<BTreeSet<_>>());
    for hash in held.difference(&kept) {
        let delete = Delete::new(PLUGIN_NAMESPACE, plugin_record(name)).key(hash.to_string());
        write_component(txn, delete)?;
    }
    txn.set_row(Entry::Plugin(name).key(), new.as_ref().map(Entry::encode))
}

fn write_component(txn: &mut Txn<impl Snapshot>, op: impl Into<Op>) -> Result<()> {
    let system = Grant { write: vec![Scope::new(PLUGIN_NAMESPACE, "")].into(), ..Grant::default() };
    txn.apply(&system, &Write::new().and(op)).map(drop)
}
