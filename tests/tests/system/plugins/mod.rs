//! Functions and policies, as deployed components.

mod authoring;
mod containment;
mod functions;
mod languages;
mod lifecycle;
mod policies;
mod queries;
mod validation;

use foreshore::catalog::PluginSettings;
use foreshore::{Call, Db, Grant, Mode, Query, Result, Scope};
use foreshore_tests::{Cluster, plugin, scopes};
use futures::TryStreamExt;
use serde_json::Value;

/// Settings to read and write these scopes.
fn reaching(list: &str) -> PluginSettings {
    PluginSettings { read: scopes(list), write: scopes(list), ..PluginSettings::default() }
}

/// Deploys a built component under its own name.
async fn deploy(cluster: &Cluster, name: &str, settings: PluginSettings) {
    let component = std::fs::read(plugin(name)).unwrap();
    cluster.admin.deploy(name, component.into(), settings).await.unwrap();
}

/// A core with serial namespaces `n` and `secret`, and this plugin, which reaches only `n`.
async fn core_with(name: &str) -> Cluster {
    let cluster = Cluster::start().await;
    cluster.namespace("n", Mode::Serial).await;
    cluster.namespace("secret", Mode::Serial).await;
    deploy(&cluster, name, reaching("n")).await;
    cluster
}

/// A grant to call one plugin, and to read and write these scopes.
fn calling(plugin: &str, list: &str) -> Grant {
    Grant { call: [plugin.into()].into(), ..foreshore_tests::grant(list, list) }
}

async fn call(db: &Db, plugin: &str, function: &str, argument: Value) -> Result<Value> {
    let result = db.call(Call::new(plugin, function, argument.to_string())).await?;
    Ok(serde_json::from_slice(&result.value).unwrap())
}

/// A built component, as the command line takes it.
fn file(name: &str) -> String {
    plugin(name).to_str().unwrap().into()
}

/// Every item of a namespace, as `id/key=value`.
async fn contents(db: &Db, ns: &str) -> Vec<String> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let items = db.scan(Query::scope(Scope::new(ns, "")));
    let lines = items.map_ok(|it| format!("{}/{}={}", it.id, text(&it.key), text(&it.value)));
    lines.try_collect().await.unwrap()
}
