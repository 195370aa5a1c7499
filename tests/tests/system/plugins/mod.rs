//! Functions and policies, as deployed components.

mod policies;

use foreshore::catalog::PluginSettings;
use foreshore::{Db, Query, Scope};
use foreshore_tests::{Cluster, plugin, scopes};
use futures::TryStreamExt;

/// Settings to read and write these scopes.
fn reaching(list: &str) -> PluginSettings {
    PluginSettings { read: scopes(list), write: scopes(list), ..PluginSettings::default() }
}

/// Deploys a built component under its own name.
async fn deploy(cluster: &Cluster, name: &str, settings: PluginSettings) {
    let component = std::fs::read(plugin(name)).unwrap();
    cluster.admin.deploy(name, component.into(), settings).await.unwrap();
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
