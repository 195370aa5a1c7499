//! A first backup at the default rate, to a folder on the core's own disk.

use foreshore_tests::{Cluster, Process};

use crate::bystander::Bystander;
use crate::items::{Items, scattered_id};
use crate::load::timed;
use crate::report::{Bench, Figure, Unit};
use crate::rounds::Series;

pub async fn run(bench: &Bench) {
    let cluster = Cluster::start().await;
    let items = Items::create(&cluster.admin, "items", scattered_id).await.with_values_of(1000);
    items.load(&cluster.admin, bench.scale(300_000, 10_000)).await;
    let mut bystander = Bystander::join(&cluster).await;

    let cli = cluster.core.cli().with_env("FORESHORE_BACKUP_PASSPHRASE", "benchmark");
    let [url, restored] =
        ["backups", "restored"].map(|name| cluster.path(name).display().to_string());
    let run = async |args: &[&str]| {
        let mut command = cli.command(args);
        let running = tokio::task::spawn_blocking(move || command.output());
        let output = running.await.expect("it does not panic").expect("foreshore starts");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let mut took = Series::default();
    for _ in bench.rounds() {
        // So that each is a first backup.
        std::fs::remove_dir_all(&url).ok();
        let create = ["backup", "create", &url, "--start-anew"];
        let backup = async { took.push(timed(run(&create)).await.as_secs_f64()) };
        bystander.write_beside(bench, backup).await;
    }
    bystander.show(bench, "p99, during the backup", 1.5).await;
    let label = format!("a backup of {} items of 1 kB", items.written());
    bench.show(Figure::new(label, took, Unit::Seconds));
    bench.show(Figure::time("the next backup", timed(run(&["backup", "create", &url])).await));
    bench
        .show(Figure::time("a restore", timed(run(&["restore", &url, "--data", &restored])).await));
    items.check(&Process::core(restored, &[]).db().await).await;
}
