//! Backups, the archived log, and restores.

mod damage;
mod encryption;
mod large_values;
mod later;
mod restores;
mod revocations;
mod s3;
mod schedules;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use foreshore::{Db, Grant, Put};
use foreshore_tests::{Cli, Cluster, Output, Process, eventually};
use serde_json::{Value, json};

use crate::scene::*;

const PASSPHRASE: (&str, &str) = ("FORESHORE_BACKUP_PASSPHRASE", "low tide");

/// A cluster and a place for its backups.
struct Site {
    cluster: Cluster,
    cli: Cli,
    url: String,
}

impl Site {
    async fn start(args: &[&str]) -> Self {
        let cluster = cluster(args).await;
        let cli = cluster.core.cli().with_env(PASSPHRASE.0, PASSPHRASE.1);
        Self { url: cluster.path("my backups").to_str().unwrap().into(), cluster, cli }
    }

    fn db(&self) -> &Db {
        &self.cluster.admin
    }

    async fn put(&self, id: &str, value: u32) -> String {
        let receipt = self.db().write(Put::new("stock", id, value.to_string())).await.unwrap();
        receipt.position.to_string()
    }

    fn back_up(&self) -> Value {
        self.cli.json(&["backup", "create", &self.url]).remove(0)
    }

    fn backup(&self, command: &str, args: &[&str]) -> Output {
        self.cli.run(&[&["backup", command, &self.url], args].concat())
    }

    fn list(&self) -> Vec<Value> {
        self.cli.json(&["backup", "list", &self.url])
    }

    fn try_restore(&self, name: &str, args: &[&str]) -> Output {
        let dir = self.cluster.path(name);
        self.cli.run(
            &[&["--json", "restore", &self.url, "--data", dir.to_str().unwrap()], args].concat(),
        )
    }

    /// The restored core, a connection to it, and what `restore` said.
    async fn restore(&self, name: &str, args: &[&str]) -> (Process, Db, Value) {
        let report = serde_json::from_str(&self.try_restore(name, args).ok()).unwrap();
        let core = Process::core(self.cluster.path(name), &[]);
        let db = core.db().await;
        (core, db, report)
    }

    async fn stock_after_restore(&self, args: &[&str]) -> Vec<String> {
        let (_core, db, _) = self.restore(&format!("{:x}", rand::random::<u32>()), args).await;
        let show =
            |item: foreshore::Item| format!("{}={}", item.id, str::from_utf8(&item.value).unwrap());
        items(&db, "stock").await.into_iter().map(show).collect()
    }
}

/// Of every namespace's settings and every item, with its version, timestamp and expiry.
fn digest(core: &Process) -> u64 {
    let (cli, mut hasher) = (core.cli(), DefaultHasher::new());
    for ns in cli.json(&["ns", "list"]) {
        let items = cli.ok(&["--json", "scan", ns["name"].as_str().unwrap()]);
        (ns["name"].as_str(), ns["mode"].as_str(), items).hash(&mut hasher);
    }
    hasher.finish()
}
