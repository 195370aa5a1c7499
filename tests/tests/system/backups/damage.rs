//! Backups that were interrupted, or have rotted.

use std::fs;
use std::process::Stdio;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn damage_to_any_file_is_named_and_never_restored() {
    let site = Site::start(&[]).await;
    site.put("a", 1).await;
    site.back_up();
    site.put("a", 2).await;
    let newest = site.back_up();
    let bare = site.cluster.core.cli();

    for file in files_in(&site.url) {
        let (whole, name) = (fs::read(&file).unwrap(), file.file_name().unwrap().to_str().unwrap());
        let mut flipped = whole.clone();
        flipped[whole.len() / 2] ^= 1;
        for damaged in [&flipped[..], &whole[..whole.len() - 1]] {
            fs::write(&file, damaged).unwrap();
            bare.run(&["backup", "verify", &site.url]).fails(1, name);
        }
        if !file.parent().unwrap().ends_with("backups") {
            fs::remove_file(&file).unwrap();
            bare.run(&["backup", "verify", &site.url]).fails(1, "missing");
        }
        fs::write(&file, whole).unwrap();
    }
    site.backup("verify", &[]).ok();

    let chunks = files_in(Path::new(&site.url).join("chunks"));
    chunks
        .iter()
        .for_each(|chunk| fs::write(chunk, vec![0; fs::read(chunk).unwrap().len()]).unwrap());
    site.try_restore("restored", &[]).fails(1, "checksum");
    assert_eq!(files_in(site.cluster.path("restored")), [] as [PathBuf; 0]);
    let full = site.cli.json(&["backup", "create", &site.url, "--full"]).remove(0);
    assert_eq!(site.stock_after_restore(&[]).await, ["a=2"]);

    let manifest =
        |backup: &Value| format!("{}/backups/{}.json", site.url, backup["name"].as_str().unwrap());
    fs::write(manifest(&full), "{").unwrap();
    site.try_restore("restored", &[]).fails(1, "--from");
    site.backup("prune", &["--keep", "1"]).fails(1, "nothing is pruned");
    assert!(Path::new(&manifest(&newest)).exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_interrupted_backup_is_never_taken_for_one_and_the_next_finishes() {
    let mut site = Site::start(&[]).await;
    fill(site.db(), "stock", "item", 2000, 1000).await;
    let slowly = ["backup", "create", &site.url, "--rate", "1"];
    let mut backup = site.cli.command(&slowly).stderr(Stdio::null()).spawn().unwrap();
    eventually("it has begun", async || files_in(Path::new(&site.url).join("chunks")).pop()).await;
    backup.kill().unwrap();
    backup.wait().unwrap();

    assert_eq!(site.list(), [] as [Value; 0]);
    site.backup("list", &[]).fails(0, "interrupted");
    site.backup("verify", &[]).fails(1, "interrupted");
    site.try_restore("restored", &[]).fails(1, "interrupted");
    let checkpoints = site.cluster.core.dir.join("checkpoints");
    eventually("the core lets go", async || {
        fs::read_dir(&checkpoints).unwrap().next().is_none().then_some(())
    })
    .await;

    site.back_up();
    assert_eq!(site.backup("verify", &[]).stderr, "");
    let (restored, ..) = site.restore("restored", &[]).await;
    assert_eq!(digest(&restored), digest(&site.cluster.core));

    // Nor does a backup that is under way hold up a core that is told to stop.
    let other = site.cluster.path("other");
    let slowly = ["backup", "create", other.to_str().unwrap(), "--rate", "1"];
    let mut backup = site.cli.command(&slowly).stderr(Stdio::null()).spawn().unwrap();
    eventually("it has begun", async || files_in(other.join("chunks")).pop()).await;
    site.cluster.core.stop();
    backup.kill().unwrap();
    backup.wait().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn pruning_frees_only_what_no_kept_backup_needs() {
    let site = Site::start(&[]).await;
    let mut positions = Vec::new();
    for count in 0..4 {
        positions.push(site.put("a", count * 2).await);
        site.put("a", count * 2 + 1).await;
        site.back_up();
    }
    let pruned = site.cli.json(&["backup", "prune", &site.url, "--keep", "2"]).remove(0);
    assert_eq!(pruned["deleted"], 2);
    assert!(pruned["bytes_freed"].as_u64().unwrap() > 0);
    site.backup("verify", &[]).ok();
    assert_eq!(site.stock_after_restore(&["--until", &positions[3]]).await, ["a=6"]);
    site.try_restore("none", &["--until", &positions[2]]).fails(3, "does not hold");
}

#[tokio::test(flavor = "multi_thread")]
async fn files_of_the_users_own_in_the_place_are_left_alone() {
    let site = Site::start(&[]).await;
    let own =
        ["running/backup_2024_notes", "running/a/b", "chunks/cafe", "backups/old.json", "log/1"];
    let own = own.map(|name| Path::new(&site.url).join(name));
    for path in &own {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::File::create(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    site.backup("prune", &["--keep", "1"]).fails(3, "no backup");
    site.back_up();
    site.back_up();
    site.backup("prune", &["--keep", "1"]).ok();
    site.backup("verify", &[]).ok();
    assert!(own.iter().all(|path| path.exists()));
}
