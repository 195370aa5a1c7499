//! A first backup at the default rate, to a folder on the core's own disk.

use foreshore_tests::{Cluster, Process};

use crate::bystander::Bystander;
use crate::items::{Items, scattered_id};
use crate::load::timed;
use crate::report::{Bench, Figure};

pub async fn run(bench: &Bench) {
    let cluster = Cluster::start().await;
    let items = Items::create(&cluster.admin, "items", scattered_id).await.with_values_of(1000);
    items.load(&cluster.admin, bench.scale(300_000, 10_000)).await;
    let mut bystander = Bystander::join(&cluster).await;
    bystander.bound = 1.5;

    let cli = cluster.core.cli().with_env("FORESHORE_BACKUP_PASSPHRASE", "benchmark");
    let [url, restored] =
        ["backups", "restored"].map(|name| cluster.path(name).display().to_string());
    let run = async |args: &[&str]| {
        let mut command = cli.command(args);
        let running = tokio::task::spawn_blocking(move || command.output());
        let output = running.await.expect("it does not panic").expect("foreshore starts");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let mut took = Default::default();
    let backup = async { took = timed(run(&["backup", "create", &url])).await };
    bystander.compare(bench, "p99, during the backup", backup).await;
    bench.show(Figure::time(format!("a backup of {} items of 1 kB", items.written()), took));
    bench.show(Figure::time("the next backup", timed(run(&["backup", "create", &url])).await));
    bench
        .show(Figure::time("a restore", timed(run(&["restore", &url, "--data", &restored])).await));
    items.check(&Process::core(restored, &[]).db().await).await;
}
