//! Changes to the catalog.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_engine::{Once, Txn};
use foreshore_model::admin::{Admin, NewNamespace};
use foreshore_model::catalog::{Cluster, PLUGIN_NAMESPACE, Plugin, PluginSettings, plugin_record};
use foreshore_model::plugin::{Finding, Inquiry};
use foreshore_model::{
    Delete, Error, Grant, Item, Namespace, Position, Priority, Put, RequestId, Result, Rule, Scope,
    Timestamp, Value, Write, json, limits,
};
use foreshore_serve::{Ask, Node, blocking};
use foreshore_state::{Entry, Snapshot};

use crate::node::CoreNode;
use crate::{members, sweeper};

/// The hash of a component that has compiled, and its functions.
type Checked = (String, Vec<String>);

impl CoreNode {
    pub async fn administer(
        self: &Arc<Self>,
        change: Admin,
        request: RequestId,
        ask: Ask,
    ) -> Result<Position> {
        let checked = match &change {
            Admin::Deploy { name, component, settings } => {
                self.check_plugin(name, component, settings).await?
            }
            _ => Checked::default(),
        };
        let evaluated = self.inbox.run(ask.lane, ask.deadline, move |sequencer| {
            let author = &ask.caller.member.name;
            let once = Once::new(author, &request, &change);
            sequencer.transact(author, Priority::Foreground, |txn| {
                txn.once(Some(&once), |txn| apply(txn, change, checked).map(|()| Bytes::new()))
            })
        });
        Ok(evaluated.await?.position)
    }

    pub async fn inquire(self: &Arc<Self>, inquiry: Inquiry, ask: Ask) -> Result<Finding> {
        match inquiry {
            Inquiry::Compact { ns } => {
                sweeper::compact(self, ns, ask.deadline).await.map(Finding::Compacted)
            }
        }
    }

    /// Compiles the component, so that what cannot run is refused now and not at its first call.
    async fn check_plugin(
        self: &Arc<Self>,
        name: &str,
        component: &Value,
        settings: &PluginSettings,
    ) -> Result<Checked> {
        self.check_room()?;
        limits::check_name("plugin", name)?;
        Grant { read: settings.read.clone(), write: settings.write.clone(), ..Grant::default() }
            .validate()?;
        if let Some(config) = &settings.config {
            limits::PLUGIN_CONFIG.check(config.len())?;
            json::validate(config.as_bytes()).map_err(|error| error.context("the config"))?;
        }
        let mut stored = Item { id: plugin_record(name), ..Item::default() };
        match component.clone() {
            Value::Inline(bytes) => stored.value = bytes,
            Value::Large(large) => {
                limits::PLUGIN.check(large.len.try_into().unwrap_or(usize::MAX))?;
                stored.large = Some(large);
            }
        }
        let (node, view) = (self.clone(), self.view());
        blocking(move || {
            view.reader(Timestamp::MIN)
                .load(view.catalog().namespace(PLUGIN_NAMESPACE)?, &mut stored)?;
            node.calls.plugins.check(&stored.value)
        })
        .await
    }
}

fn apply(txn: &mut Txn<impl Snapshot>, change: Admin, (hash, functions): Checked) -> Result<()> {
    match change {
        Admin::CreateNamespace(new) => create_namespace(txn, new),
        Admin::AlterNamespace { name, rules } => {
            limits::check_name("namespace", &name)?;
            let mut ns = txn.catalog().namespace(&name)?.clone();
            // Writes that were refused as too old stay refused, whatever `purge_after` becomes.
            ns.horizon = ns.horizon_at(txn.now());
            set_rules(txn, ns, rules)
        }
        Admin::DropNamespace { name } => {
            limits::check_name("namespace", &name).and_then(|()| txn.drop_namespace(&name))
        }
        Admin::SetGrant { member, grant } => members::set_grant(txn, &member, grant),
        Admin::Revoke { member } => members::revoke(txn, &member),
        Admin::Deploy { name, component, settings } => {
            let put =
                Put { value: component, ..Put::new(PLUGIN_NAMESPACE, plugin_record(&name), "") };
            replace_component(txn, &name, Some(put.key(hash.clone())))?;
            let plugin = Plugin { name, hash, functions, settings, deployed_at: txn.now() };
            txn.set_entry(Entry::Plugin(&plugin.name), &plugin)
        }
        Admin::RemovePlugin { name } => {
            txn.catalog().plugin(&name)?;
            replace_component(txn, &name, None)?;
            txn.set_row(Entry::Plugin(&name).key(), None)
        }
    }
}

pub(crate) fn create_namespace(txn: &mut Txn<impl Snapshot>, new: NewNamespace) -> Result<()> {
    let NewNamespace { name, mode, format, rules } = new;
    limits::check_name("namespace", &name)?;
    if txn.catalog().find_namespace(&name).is_some() {
        return Err(Error::condition_failed(format!("namespace {name:?} exists already")));
    }
    let mut cluster = Cluster::clone(&txn.catalog().cluster);
    cluster.incarnations += 1;
    txn.set_entry(Entry::Cluster, &cluster)?;
    set_rules(txn, Namespace::new(name, mode, format, cluster.incarnations), rules)
}

fn set_rules(txn: &mut Txn<impl Snapshot>, mut ns: Namespace, rules: Vec<Rule>) -> Result<()> {
    rules.into_iter().try_for_each(|rule| ns.set(rule))?;
    txn.set_entry(Entry::Namespace(&ns.name), &ns)
}

/// Components are items, so they are chunked, replicated and swept as any data is.
fn replace_component(txn: &mut Txn<impl Snapshot>, name: &str, new: Option<Put>) -> Result<()> {
    let mut write = Write::new();
    if let Some(old) = txn.catalog().plugins.get(name) {
        write = write.and(Delete::new(PLUGIN_NAMESPACE, plugin_record(name)).key(old.hash.clone()));
    }
    write.ops.extend(new.map(Into::into));
    let system = Grant { write: vec![Scope::new(PLUGIN_NAMESPACE, "")].into(), ..Grant::default() };
    txn.apply(&system, &write).map(drop)
}
