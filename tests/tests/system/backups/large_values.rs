//! Backups of values that a core keeps in blob files.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn large_values_are_stored_once_outlast_pruning_and_are_restored() {
    let site = Site::start(&[]).await;
    fill(site.db(), "stock", "item", 400, 10_000).await;
    let in_chunks = format!("{:?}", "x".repeat(1_500_000));
    put(site.db(), "notes", "in chunks", &in_chunks).await;
    let first = site.back_up();
    site.cli.ok(&["delete", "stock", "item00001"]);
    fill(site.db(), "stock", "later", 1, 10_000).await;
    let second = site.back_up();
    let added = |backup: &Value| backup["bytes_added"].as_u64().unwrap();
    assert!(added(&second) < added(&first) / 10, "{first} {second}");
    site.backup("prune", &["--keep", "1"]).ok();
    site.backup("verify", &[]).ok();

    let (restored, db, _) = site.restore("restored", &[]).await;
    let is_blob = |file: &PathBuf| file.extension().is_some_and(|it| it == "blob");
    assert!(files_in(restored.dir.join("state")).iter().any(is_blob));
    assert!(items(&db, "stock").await == items(site.db(), "stock").await);
    assert!(value(&db, "notes", "in chunks").await == Some(in_chunks));
    assert!(db.disk_use().await.unwrap().namespaces["stock"] > 2_000_000);
}
